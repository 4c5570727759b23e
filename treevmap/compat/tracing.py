"""What Dynamo and torch.export need from code that they trace."""

from collections.abc import Callable, Sequence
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
DYNAMO_READS_GRAD = torch.__version__ >= "2.13"  # whether it can trace `.grad` of a mapped tensor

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


def is_compiler_tracing() -> bool:
    """Whether a compiler is tracing on this thread. `is_compiling` covers all threads."""
    return torch._guards.TracingContext.try_get() is not None


def break_graph() -> None:
    torch._dynamo.graph_break()


is_jit_tracing = torch._C._is_tracing


def dynamo_function_call() -> tuple[object, str]:
    """The class and the name of the method by which Dynamo traces `Function.apply`."""
    return torch._dynamo.variables.misc.AutogradFunctionVariable, "call_apply"


def traced_tensors(variables: Sequence[Any]) -> list[torch.Tensor]:
    """The fake tensor behind each of Dynamo's `variables` that is a tensor."""
    found = [variable.realize() for variable in variables]
    tensors = [v for v in found if isinstance(v, torch._dynamo.variables.TensorVariable)]
    return [variable.as_proxy().node.meta["example_value"] for variable in tensors]


def trace_as_one_call(function: Any, *call: Any) -> Any:
    """Make Dynamo put a Function's `apply` into its graph, and not the ops of its forward."""
    allowed = torch._dynamo.trace_rules._allowed_callable_ids
    allowed.add(id(function.fn_cls))
    try:
        return function.call_method(call[0], "apply", *call[1:])
    finally:
        allowed.remove(id(function.fn_cls))


def for_any_size(tensor: torch.Tensor, dim: int | None) -> torch.Tensor:
    """A new tensor object with standard strides. Dynamo compiles it for any size of `dim`."""
    alias = tensor.contiguous().view(-1).view(tensor.shape)
    alias = alias if alias.requires_grad else alias.detach()
    if dim is not None:
        torch._dynamo.maybe_mark_dynamic(alias, dim)
    return alias


def is_failure_of_compiler(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)
