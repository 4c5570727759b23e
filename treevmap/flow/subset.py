"""Subsets of the running maps' examples, and moving rows between a subset and the full batch.

A predicate may be batched at several vmap levels. Each example of a `Subset` is then a combination
of one index per level, and all lie along one dim. Moves descend through the transforms one level at
a time, so that an inner `grad` differentiates them like any other op.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_function_modes, no_transforms, raw_access
from treevmap.compat.transforms import (
    all_rows,
    current_level,
    forward_ad_is_on,
    is_wrapped,
    level_of,
    top_transform,
    unwrap_at,
    without_top_level,
    wrap_at,
)
from treevmap.core.level import Numbers, level_numbered

Levels = tuple[int, ...]  # outermost first
SUBSET_LEVEL = 0  # stands for the level that has one row for each example of a subset


class Subset:
    """`count` examples of the vmap levels in `sizes`, which maps each level to its batch size.

    `find` computes their positions in the flattened batch, when those are first needed.
    """

    def __init__(self, sizes: dict[int, int], count: int, find: Callable[[], Tensor]) -> None:
        self.sizes, self.count, self.find = sizes, count, find
        self.levels: Levels = tuple(sizes)
        self.found: Tensor | None = None

    @property
    def positions(self) -> Tensor:
        if self.found is None:
            with raw_access():
                self.found = self.find()
        return self.found

    def examples(self) -> Numbers:
        """The numbers of these examples in the whole batch."""
        columns = []
        for number, size in self.sizes.items():
            level = level_numbered(number)
            with raw_access():
                positions = self.index(number, self.positions.device).tolist()
            for column in [range(size)] if level is None else level.examples():
                columns.append([column[position] for position in positions])
        return columns

    def is_all(self) -> bool:
        return self.count == math.prod(self.sizes.values())

    def others(self) -> "Subset":
        total = math.prod(self.sizes.values())

        def find() -> Tensor:
            mask = self.positions.new_ones(total, dtype=torch.bool)
            return _where(mask.index_fill_(0, self.positions, False))

        return Subset(self.sizes, total - self.count, find)

    def part(self, among: Tensor) -> "Subset":
        with raw_access():
            positions = self.positions.index_select(0, among)
        return Subset(self.sizes, positions.shape[0], lambda: positions)

    def index(self, level: int, device: torch.device) -> Tensor:
        """Where each example is along `level`."""
        if level != SUBSET_LEVEL and len(self.levels) == 1 and device == self.positions.device:
            return self.positions
        with raw_access():
            if level == SUBSET_LEVEL:
                return torch.arange(self.count, device=device)
            step = math.prod(size for other, size in self.sizes.items() if other > level)
            return (self.positions // step % self.sizes[level]).to(device)

    @functools.cached_property
    def inverse(self) -> Tensor:
        """For a subset that has all examples: the row at which it has each one."""
        with raw_access():
            positions = torch.arange(self.count, device=self.positions.device)
            return torch.empty_like(positions).index_copy_(0, self.positions, positions)

    def take(self, tensor: Tensor) -> Tensor:
        """The subset's rows of `tensor` along a new dim 0, unbatched at the subset's levels."""
        return Take(self, self.levels, ())(tensor)

    def put(self, rows: Tensor) -> Tensor:
        """The inverse of `take`. Examples outside the subset get zeros."""
        return Put(self, self.levels, ())(rows)


def _where(mask: Tensor) -> Tensor:
    return mask.reshape(-1).nonzero(as_tuple=True)[0]


def union(subsets: list[Subset]) -> Subset:
    count = sum(subset.count for subset in subsets)
    return Subset(subsets[0].sizes, count, lambda: torch.cat([s.positions for s in subsets]))


class Split(NamedTuple):
    """The examples for which `predicate` is true, and the others."""

    predicate: Tensor
    true: Subset
    false: Subset


def split_by(predicate: Tensor) -> Split | bool:
    """Split the examples by a batched `predicate`. Returns its value if all examples agree."""
    with no_function_modes(), no_transforms():
        sizes, rows = all_rows(predicate)
        count, total = int(rows.count_nonzero()), math.prod(sizes.values())
        if count in (0, total):
            return count > 0
        # A copy, as a branch may write to the predicate.
        mask = rows.reshape(*sizes.values()).to(torch.bool, copy=True)
    predicate = functools.reduce(lambda tensor, level: wrap_at(tensor, 0, level), sizes, mask)
    true = Subset(sizes, count, lambda: _where(mask))
    return Split(predicate, true, Subset(sizes, total - count, lambda: _where(~mask)))


class Move:
    """A linear function of one tensor, which acts at the vmap levels in `remaining`."""

    __slots__ = ()
    remaining: Levels
    skips_constants = True  # whether to skip a transform that does not track the tensor

    def at_vmap(self, level: int, rows: Tensor, dim: int | None) -> tuple[Tensor, int | None]:
        """The batching rule. `level` is off the stack."""
        raise NotImplementedError

    def finish(self, tensor: Tensor) -> Tensor:
        """Complete the move, once no level is left in `remaining`."""
        raise NotImplementedError

    def transposed(self, gradient: Tensor) -> Tensor:
        raise NotImplementedError

    def marker(self) -> Tensor:
        """A dummy input, batched at the remaining levels so that torch calls our vmap rule."""
        with raw_access():
            marker = torch.empty([*map(self.size_of, self.remaining)], device="meta")
        for level in self.remaining:
            marker = wrap_at(marker, 0, level)
        return marker

    def size_of(self, level: int) -> int:
        raise NotImplementedError

    def __call__(self, tensor: Tensor) -> Tensor:
        if not self.remaining:
            return self.finish(tensor)
        level, is_vmap = top_transform()
        if is_vmap:
            with without_top_level():
                rows, dim = self.at_vmap(level, *unwrap_at(tensor, level))
            return rows if dim is None else wrap_at(rows, dim, level)
        if self.skips_constants and 0 <= level_of(tensor) < level:
            with without_top_level():
                return self(tensor)
        moved: Tensor = _Differentiable.apply(tensor, self.marker(), self)  # type: ignore[no-untyped-call]
        return moved


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, marker: Tensor, move: Move) -> Tensor:
        raise RuntimeError("vmap: a branch was differentiated after its map had ended.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.move = inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move.transposed(gradient), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: object) -> Tensor:
        moved: Tensor = ctx.move(tangent)
        return moved

    @staticmethod
    def vmap(info: Any, dims: Any, rows: Tensor, marker: Tensor, move: Move) -> Any:
        rows, dim = move.at_vmap((current_level() or 0) + 1, rows, dims[0])
        # Forward mode writes the tangent in the result's layout, which must not be expanded.
        return rows.contiguous() if forward_ad_is_on() else rows, dim


@dataclass(slots=True)
class _Between(Move):
    """A move between the full batch and `subset`.

    `passed` are the levels already handled. On the full batch's side, their batch dims come first.
    """

    subset: Subset
    remaining: Levels
    passed: Levels

    def size_of(self, level: int) -> int:
        return self.subset.count if level == SUBSET_LEVEL else self.subset.sizes[level]

    def indices(self, device: torch.device) -> tuple[Tensor, ...]:
        return tuple(self.subset.index(level, device) for level in self.passed)


class Take(_Between):
    __slots__ = ()

    def at_vmap(self, level: int, rows: Tensor, dim: int | None) -> tuple[Tensor, int | None]:
        if level != self.remaining[-1]:
            return (
                (self(rows), None)
                if dim is None
                else (self(rows.movedim(dim, len(self.passed))), 1)
            )
        passed = self.passed if dim is None else (level, *self.passed)
        rows = rows.movedim(dim, 0) if dim else rows
        return Take(self.subset, self.remaining[:-1], passed)(rows), None

    def finish(self, tensor: Tensor) -> Tensor:
        # Avoid index_select under an outer map. It would save the tensor for backward there, and
        # a branch may still write to that tensor.
        if len(self.passed) == 1 and not is_wrapped(tensor):
            return tensor.index_select(0, self.subset.index(self.passed[0], tensor.device))
        if self.passed:
            return tensor[self.indices(tensor.device)]
        return tensor.expand(self.subset.count, *tensor.shape)

    def transposed(self, gradient: Tensor) -> Tensor:
        return Put(self.subset, self.remaining, self.passed)(gradient)


class Put(_Between):
    __slots__ = ()
    skips_constants = False  # torch.func refuses writes to a tensor that it does not track

    def at_vmap(self, level: int, rows: Tensor, dim: int | None) -> tuple[Tensor, int | None]:
        subset = self.subset
        if level != self.remaining[-1]:
            return (
                (self(rows), None)
                if dim is None
                else (self(rows.movedim(dim, 1)), len(self.passed))
            )
        # If `rows` is batched here, each example has a version of every row. Keep only its own.
        if dim is not None:
            rows = Take(subset, (), (level, SUBSET_LEVEL))(rows.movedim(dim, 0))
        return Put(subset, self.remaining[:-1], (level, *self.passed))(rows), 0

    def finish(self, tensor: Tensor) -> Tensor:
        subset, sizes = self.subset, [*map(self.size_of, self.passed)]
        if self.passed == subset.levels and subset.is_all():
            rows = tensor.index_select(0, subset.inverse.to(tensor.device))
            return rows if len(sizes) == 1 else rows.unflatten(0, sizes)
        zeros = tensor.new_zeros(*sizes, *tensor.shape[1:])
        return zeros.index_put(self.indices(tensor.device), tensor, accumulate=True)

    def transposed(self, gradient: Tensor) -> Tensor:
        return Take(self.subset, self.remaining, self.passed)(gradient)
