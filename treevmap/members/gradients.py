"""Gives each example its rows of an input's `.grad`, and writes back assignments to `.grad`."""

import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.graph import after_backward
from treevmap.compat.tensors import is_dense, is_view_from_no_grad, version
from treevmap.compat.transforms import current_level
from treevmap.core.frame import current_frame
from treevmap.core.level import Level
from treevmap.core.output import Assignment
from treevmap.core.rows import Rows
from treevmap.members.slots import Members

# Marks a view whose `.grad` we set, so that an inner map finds that gradient too.
_GIVEN = "_has_given_gradient"


class InputGradients:
    """The `.grad` of a call's inputs. `watched` indexes those that have one, or may get one.

    Each gradient becomes one more input, so a write to it is copied back like any other.
    """

    def __init__(self, leaves: list[Any], dims: list[int], watched: list[int], size: int) -> None:
        self.leaves, self.dims, self.watched, self.size = leaves, dims, watched, size
        self.index_of: dict[int, int] = {}  # of each gradient, by the index of its input
        self.cleared: dict[int, int] = {}  # by input: how many rows have been assigned None
        found = {index: _gradient_of(leaves[index]) for index in watched}
        gradients = {index: gradient for index, gradient in found.items() if gradient is not None}
        # The caller may pass a gradient as an argument too, and the two must stay one tensor.
        known = {_identity(leaves[i], dims[i]): i for i in range(len(leaves)) if gradients}
        for index, gradient in gradients.items():
            self.index_of[index] = known.setdefault(_identity(gradient, dims[index]), len(leaves))
            if self.index_of[index] == len(leaves):
                leaves.append(gradient)
                dims.append(dims[index])

    def give(self, leaves: Sequence[Tensor]) -> None:
        """Set `.grad` of each of a run's `leaves` to the leaf that holds its gradient."""
        with no_function_modes():
            for index, gradient in self.index_of.items():
                leaves[index].grad = leaves[gradient]

    def given_in_loop(
        self, of_members: Collection[int], leaves: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Like `give`, for one example of a loop.

        `of_members` indexes an ensemble's weights, whose `.grad` a backward pass also updates.
        """
        leaves = [*leaves]
        for index in self.index_of:
            if is_view_from_no_grad(view := leaves[index]):  # it may refuse to be given a `.grad`
                alias = view.detach().requires_grad_(view.requires_grad)
                leaves = [alias if leaf is view else leaf for leaf in leaves]
        self.give(leaves)
        for index in self.index_of:
            vars(leaves[index])[_GIVEN] = True
        with no_function_modes():
            # torch's transforms refuse hooks, so add them only outside any transform.
            has_graph = torch.is_grad_enabled() and current_level() is None
            for index in self.watched if has_graph else ():
                view = leaves[index]
                if not view.requires_grad or view.is_leaf or type(self.leaves[index]) is Members:
                    continue
                if index in of_members:
                    view.retain_grad()
                    view.register_hook(
                        functools.partial(_only_in_backward, weakref.ref(view), self.leaves[index])
                    )
                elif index in self.index_of:
                    view.register_hook(
                        functools.partial(
                            _retain_afresh, weakref.ref(view), leaves[self.index_of[index]]
                        )
                    )
        return leaves

    def assigned(
        self,
        leaves: Sequence[Tensor],
        level: Level | None,
        rows: Rows,
        of_members: Collection[int] = (),
    ) -> list[Assignment]:
        found: list[Assignment] = []
        with no_function_modes():
            for index in self.watched:
                given = leaves[self.index_of[index]] if index in self.index_of else None
                if level is None and leaves[index].retains_grad and index not in of_members:
                    # Autograd filled this `.grad`, and adds to the input's gradient by itself.
                    continue
                if (new := _read_gradient(leaves[index])) is not given:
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


def _only_in_backward(ref: "weakref.ref[Tensor]", weight: Tensor, _: Tensor) -> None:
    """Restore the view's `.grad` after a backward pass that left `weight.grad` unchanged.

    That is a call of `autograd.grad`, in which `retain_grad` also acts, but should not.
    """

    def state() -> object:
        return weight.grad is None or (id(weight.grad), version(weight.grad))

    if (view := ref()) is not None:
        before, gradient = state(), view.grad
        after_backward(lambda: setattr(view, "grad", gradient) if state() == before else None)


def _retain_afresh(ref: "weakref.ref[Tensor]", given: Tensor, _: Tensor) -> None:
    """If the function called `retain_grad`, drop `given`, so it sees only the new gradient."""
    if (view := ref()) is not None and view.retains_grad and view.grad is given:
        view.grad = None


def _identity(leaf: Any, dim: int) -> tuple[int, ...]:
    return dim, *map(id, leaf.members if type(leaf) is Members else [leaf])


def watched_inputs(leaves: Sequence[Any]) -> list[int]:
    with no_function_modes():
        return [*itertools.compress(range(len(leaves)), map(_is_watched, leaves))]


def differs_in_gradients(leaf: Any) -> bool:
    """Whether only some members require grad, or have a gradient. Stacking would hide that."""
    if type(leaf) is not Members or is_compiling():
        return False
    with no_function_modes():
        return len({(m.requires_grad, _read_gradient(m) is None) for m in leaf.members}) > 1


def _is_watched(leaf: Any) -> bool:
    if type(leaf) is Members:
        return any(map(_is_watched, leaf.members))
    if leaf.requires_grad:
        return (_has_gradient_field(leaf) or _GIVEN in vars(leaf)) and is_dense(leaf)
    return leaf.grad is not None


def _has_gradient_field(tensor: Tensor) -> bool:
    """Whether `.grad` can be read without a warning from torch."""
    try:
        return tensor.retains_grad or tensor.is_leaf
    except RuntimeError:  # it is a view that was made and written to under no_grad
        return False


def _read_gradient(tensor: Tensor) -> Tensor | None:
    if _has_gradient_field(tensor):
        return tensor.grad
    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        return tensor.grad  # a loop's example is no leaf, but we may have set its `.grad`
    return None


def _gradient_of(leaf: Any) -> Tensor | Members | None:
    """The gradient of an input. A member without one counts as zeros, if another member has one."""
    tensors = leaf.members if type(leaf) is Members else [leaf]
    # Auto mode falls back to a loop when it sees `.grad` being read. That is needed only while it
    # has deferred gradients, so hide this read from it otherwise.
    runs = () if is_compiling() else current_frame().auto_runs
    if not runs and type(leaf) is not Members and _read_gradient(leaf) is None:
        return None
    are_plain = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
    hides = runs and are_plain and not any(run.gradients for run in runs)
    with no_function_modes() if hides else contextlib.nullcontext():
        found = [*map(_read_gradient, tensors)]
    if all(gradient is None for gradient in found):
        return None
    pairs = zip(tensors, found, strict=True)
    dense = [torch.zeros_like(t) if g is None else _densified(g).to(t.dtype) for t, g in pairs]
    return Members(dense) if type(leaf) is Members else dense[0]


def _densified(gradient: Tensor) -> Tensor:
    """Skip `to_dense` for a dense tensor. It has no batching rule, so it would loop even then."""
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def _rows_of(gradient: Tensor, level: Level | None) -> Tensor:
    if level is None:
        return gradient[None]
    rows, dim = level.unwrap(gradient)
    return rows.expand(level.size, *rows.shape) if dim is None else rows.movedim(dim, 0)
