"""Gives each example its rows of an input's `.grad`, and takes back what is assigned to that."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.tensors import is_dense
from treevmap.compat.transforms import current_level
from treevmap.core.output import Assignment
from treevmap.core.rows import Rows
from treevmap.members.source import Members
from treevmap.runtime.level import Level


class InputGradients:
    """`watched` are the indices of the inputs that have a gradient, or may get one.

    A gradient becomes one more input, so a write to it goes back like any other.
    """

    def __init__(self, leaves: list[Any], dims: list[int], watched: list[int], size: int) -> None:
        self.leaves, self.dims, self.watched, self.size = leaves, dims, watched, size
        self.index_of: dict[int, int] = {}  # of each gradient, by the index of its input
        self.cleared: dict[int, int] = {}  # by input: how many rows have been assigned None
        for index in watched:
            if (gradient := _gradient_of(leaves[index])) is not None:
                self.index_of[index] = len(leaves)
                leaves.append(gradient)
                dims.append(dims[index])

    def give(self, leaves: Sequence[Tensor]) -> None:
        """Set `.grad` of each of a run's `leaves` to the leaf that holds its gradient."""
        with no_function_modes():
            for index, gradient in self.index_of.items():
                leaves[index].grad = leaves[gradient]

    def given_in_loop(self, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
        """Like `give`. A loop's inputs are views, which get a `.grad` only with `retain_grad`."""
        with no_function_modes():
            for index in self.watched if current_level() is None else ():  # transforms refuse it
                if leaves[index].requires_grad and not isinstance(self.leaves[index], Members):
                    leaves[index].retain_grad()
        self.give(leaves)
        return leaves

    def assigned(
        self, leaves: Sequence[Tensor], level: Level | None, rows: Rows
    ) -> list[Assignment]:
        found: list[Assignment] = []
        with no_function_modes():
            for index in self.watched:
                given = leaves[self.index_of[index]] if index in self.index_of else None
                if has_gradient_field(leaf := leaves[index]) and (new := leaf.grad) is not given:
                    value = None if new is None else _rows_of(new, level)
                    found.append(functools.partial(self._assign, index, rows, value))
        return found

    def _assign(self, index: int, rows: Rows, value: Tensor | None) -> None:
        leaf = self.leaves[index]
        if isinstance(leaf, Members):
            for row, position in enumerate(rows.positions()):
                leaf.members[position].grad = None if value is None else value[row].clone()
            return
        if index not in self.cleared:  # the caller may still hold the old gradient
            leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.clone()
        positions = torch.tensor(rows.positions(), device=leaf.device)
        leaf.grad.movedim(self.dims[index], 0)[positions] = 0 if value is None else value
        self.cleared[index] = self.cleared.get(index, 0) + (rows.count if value is None else 0)
        if self.cleared[index] == self.size:
            leaf.grad = None


def watched_inputs(leaves: Sequence[Any]) -> list[int]:
    with no_function_modes():
        return [*itertools.compress(range(len(leaves)), map(_is_watched, leaves))]


def _is_watched(leaf: Any) -> bool:
    if type(leaf) is Members:
        return any(map(_is_watched, leaf.members))
    if leaf.requires_grad:
        return has_gradient_field(leaf) and is_dense(leaf)
    return leaf.grad is not None


def has_gradient_field(tensor: Tensor) -> bool:
    """torch warns when `.grad` of any other tensor is read."""
    return tensor.is_leaf or tensor.retains_grad


def _gradient_of(leaf: Any) -> Tensor | Members | None:
    """A member without a gradient counts as having zeros, if another has one."""
    tensors = leaf.members if type(leaf) is Members else [leaf]
    gradients = [t.grad if has_gradient_field(t) else None for t in tensors]
    if all(gradient is None or not is_dense(gradient) for gradient in gradients):
        return None
    if type(leaf) is not Members:
        return gradients[0]
    pairs = zip(tensors, gradients, strict=True)
    return Members([torch.zeros_like(t) if gradient is None else gradient for t, gradient in pairs])


def _rows_of(gradient: Tensor, level: Level | None) -> Tensor:
    if level is None:
        return gradient[None]
    rows, dim = level.unwrap(gradient)
    return rows.expand(level.size, *rows.shape) if dim is None else rows.movedim(dim, 0)
