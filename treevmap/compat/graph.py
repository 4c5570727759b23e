"""Autograd's graph and hooks."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction

__all__ = ["BackwardHookFunction"]


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def nodes_behind(tensors: Iterable[Tensor], ends: Collection[object] = ()) -> list[Any]:
    """The nodes of autograd's graph that lead to `tensors`, back to but without those in `ends`."""
    with DisableTorchFunction():
        pending, found = [tensor.grad_fn for tensor in tensors], {}
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in found and node not in ends:
            found[node] = True
            pending += [following for following, _ in node.next_functions]
    return [*found]


@contextlib.contextmanager
def hooks_paused(tensor: Tensor) -> Iterator[None]:
    table = tensor._backward_hooks or {}
    hooks = dict(table)
    table.clear()
    try:
        yield
    finally:
        table.update(hooks)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_custom_node(node: object) -> bool:
    """Whether an autograd.Function has made it."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def has_setup_context(function: Any) -> bool:
    """Not by the attribute, which on the newest torch we answer for as long as we watch."""
    classes = {*function.__mro__} - {*torch.autograd.Function.__mro__}
    found = [vars(cls)["setup_context"] for cls in classes if "setup_context" in vars(cls)]
    default = _SingleLevelFunction.setup_context
    return any(getattr(method, "__func__", method) is not default for method in found)


def is_formula_of_op(function: type) -> bool:
    """Whether `register_autograd` has made this Function."""
    return function.__name__.startswith("GeneratedBackwardFor_")


def apply_as_formula(function: Any, args: Any) -> Any:
    """Record `function` for the innermost transform alone, as a built-in op's formula is.

    Its forward sends the op on to the other transforms, which see it as one op.
    """
    with enable_single_level_autograd_function():
        return _for_one_level(function).apply(*args)


@functools.cache
def _for_one_level(function: Any) -> Any:
    def forward(ctx: Any, *args: Any) -> Any:
        with torch.enable_grad(), _set_fwd_grad_enabled(True):  # for the outer transforms
            return function.forward(ctx, *args)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    return type(function.__name__, (_SingleLevelFunction,), methods)


def leads_to_other_leaves(tensor: Tensor, own: set[Any]) -> bool:
    """Whether the graph of `tensor` has a leaf outside of `own`. If not, `own` gains its nodes."""
    pending, seen = [torch.autograd.graph.get_gradient_edge(tensor).node], set()
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in own and node not in seen:
            if hasattr(node, "variable"):
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    own |= seen
    return False


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return [*(tensor._backward_hooks or {}).values()]
