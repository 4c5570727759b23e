"""Autograd's graph and hooks."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def nodes_behind(tensors: Iterable[Tensor], since: int | None = None) -> list[Any]:
    """The nodes of autograd's graph that lead to `tensors`, or only those made `since`."""
    with DisableTorchFunction():
        pending, found = [tensor.grad_fn for tensor in tensors], {}
    while pending:
        node: Any = pending.pop()
        if node is None or node in found:
            continue
        if since is None or (node._sequence_nr() >= since and not hasattr(node, "variable")):
            found[node] = True
            pending += [following for following, _ in node.next_functions]
    return [*found]


def is_older_than(tensor: Tensor, node_number: int) -> bool:
    """Whether `tensor` is a leaf, or got its history before the node of that number was made."""
    return tensor.grad_fn is None or tensor.grad_fn._sequence_nr() < node_number


@contextlib.contextmanager
def hooks_paused(tensor: Tensor) -> Iterator[None]:
    table = tensor._backward_hooks or {}
    hooks = dict(table)
    table.clear()
    try:
        yield
    finally:
        table.update(hooks)
