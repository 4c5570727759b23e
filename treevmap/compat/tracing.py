"""What Dynamo and torch.export need from code that they trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    get_eval_frame_callback,
    set_code_exec_strategy,
)

F = TypeVar("F", bound=Callable[..., Any])

DYNAMO_LISTS_ATTRIBUTES = torch.__version__ >= "2.13"  # whether it can trace obj.__dict__.items()

# True in eager code after a graph break, where Dynamo would compile each callee on its own.
dynamo_is_waiting = get_eval_frame_callback


def constant_while_tracing(function: F) -> F:
    """torch.compiler.assume_constant_result, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: F) -> F:
    """Dynamo leaves the frames of `function` and of its callees alone."""
    skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, skip)
    return function


def break_graph() -> None:
    torch._dynamo.graph_break()


is_jit_tracing = torch._C._is_tracing
