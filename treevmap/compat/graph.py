"""Autograd's graph and hooks."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction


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
