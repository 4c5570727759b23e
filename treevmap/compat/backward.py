"""Backward passes.

`torch.func.grad` is spared the graph of its own, where nothing could ever use it.
That graph keeps every activation and every gradient of one alive, which doubles the peak memory.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._functorch import CGradInterpreterPtr, TransformType, get_interpreter_stack
from torch._functorch import eager_transforms

from treevmap.compat.kernels import is_in_call
from treevmap.compat.threads import replacing_names

_ORIGINAL = eager_transforms._autograd_grad
_users: set[object] = set()


def _is_last_derivative() -> bool:
    """Whether the running `grad` was called under no_grad, with only vmaps around it."""
    *outer, own = get_interpreter_stack()
    return (
        own.key() == TransformType.Grad
        and not CGradInterpreterPtr(own).prevGradMode()
        and all(layer.key() == TransformType.Vmap for layer in outer)
    )


def _autograd_grad(outputs: Any, inputs: Any, *args: Any, **options: Any) -> Any:
    is_of_grad = not args and options == {"create_graph": True}  # vjp passes more
    if is_of_grad and not torch.compiler.is_compiling() and is_in_call() and _is_last_derivative():
        options = {"create_graph": False}
    return _ORIGINAL(outputs, inputs, *args, **options)


@contextlib.contextmanager
def without_needless_graphs() -> Iterator[None]:
    user = object()
    try:
        with replacing_names:
            _users.add(user)
            eager_transforms._autograd_grad = _autograd_grad
        yield
    finally:
        with replacing_names:
            _users.discard(user)
            if not _users:
                eager_transforms._autograd_grad = _ORIGINAL


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
