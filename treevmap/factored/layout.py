"""Maps the dims of a factored tensor onto the memory of its operands, from sizes alone.

A reshape can merge dims that lie apart in an operand. So an index along a dim is written as
mixed-radix digits, each with a size and a stride in the operand. The fastest digit comes first.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

Digit = tuple[int, int]  # size, stride
Dims = tuple[tuple[Digit, ...], ...]  # the digits of each dim
Label = tuple[int, int, int]  # a digit that all operands share: its dim, its first step, its size
Strides = dict[Label, int]  # of the labels along which an operand varies, slowest first
_cached = functools.lru_cache(4096)


class NoFactors(Exception):
    """The factors cannot answer this op, so it needs the dense value."""


def size_of(labels: Iterable[Label]) -> int:
    return math.prod([label[2] for label in labels])


def merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    found: list[Digit] = []
    for size, stride in digits:
        if found and found[-1][0] * found[-1][1] == stride:
            found[-1] = found[-1][0] * size, found[-1][1]
        elif size > 1:
            found.append((size, stride))
    return tuple(found)


@_cached
def of_strides(shape: Sequence[int], strides: Sequence[int]) -> Dims:
    return tuple(merged([digit]) for digit in zip(shape, strides, strict=True))


@_cached
def strides_for(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps for `shape`. `order` lists the dims from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


@_cached
def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The inverse of `strides_for`. None if these strides have gaps or repeat entries."""
    order = tuple(sorted(range(len(shape)), key=lambda dim: (-strides[dim], -shape[dim])))
    is_dense = of_strides(shape, strides) == of_strides(shape, strides_for(shape, order))
    return order if is_dense else None


@_cached
def in_memory(dims: Dims, order: Sequence[int] | None) -> tuple[Digit, ...]:
    """The digits of a position in memory, if the dims lie there in this `order`."""
    return merged(digit for dim in reversed(order or range(len(dims))) for digit in dims[dim])


@_cached
def viewed(digits: tuple[Digit, ...], shape: Sequence[int], strides: Sequence[int]) -> Dims:
    """The inverse of `in_memory`, for any view."""
    pairs = zip(shape, strides, strict=True)
    return tuple(_span(digits, step, size) if step else merged([(size, 0)]) for size, step in pairs)


def _span(digits: Sequence[Digit], step: int, count: int) -> tuple[Digit, ...]:
    """The part of `digits` that runs through `count` positions, each `step` after the last."""
    found, start = [], 1
    for size, stride in digits:
        low, high = max(start, step), min(start * size, step * count)
        if low < high:
            if low % start or high % low or start * size % high:
                raise NoFactors
            found.append((high // low, stride * (low // start)))
        start *= size
    if math.prod(size for size, _ in found) != count:
        raise NoFactors
    return tuple(found)


@_cached
def labelled(
    operands: tuple[tuple[Dims, tuple[int, ...]], ...],
) -> tuple[list[list[Label]], list[Strides]]:
    """Cut the dims into digits that suit all operands, as an einsum needs them.

    Each operand comes with the strides at which its own axes begin. This gives the labels of each
    dim, slowest first, and the strides of each operand.
    """
    labels = []
    for dim in range(len(operands[0][0])):
        cuts = sorted({cut for dims, axes in operands for cut in _cuts(dims[dim], axes)})
        if any(high % low for low, high in itertools.pairwise(cuts)):
            raise NoFactors
        labels.append([(dim, low, high // low) for low, high in itertools.pairwise(cuts)][::-1])
    found = []
    for dims, _ in operands:
        pairs = [(x, _span(dims[x[0]], *x[1:])[0][1]) for x in itertools.chain(*labels)]
        found.append(dict(sorted([pair for pair in pairs if pair[1]], key=lambda pair: -pair[1])))
    return labels, found


def _cuts(digits: Sequence[Digit], axes: Sequence[int]) -> list[int]:
    cuts, start = [1], 1
    for size, stride in digits:
        inside = [axis for axis in axes if stride < axis < stride * size]
        if any(axis % stride for axis in inside):
            raise NoFactors
        cuts += [start * axis // stride for axis in inside]
        cuts.append(start := start * size)
    return cuts


def dims_for(labels: Sequence[Sequence[Label]], axes: Sequence[Label]) -> Dims:
    """The `Dims` of a contiguous operand with `axes`, within a tensor whose dims have `labels`."""
    strides = dict(zip(axes, strides_for(tuple(axis[2] for axis in axes)), strict=True))
    return tuple(merged((x[2], strides.get(x, 0)) for x in reversed(dim)) for dim in labels)
