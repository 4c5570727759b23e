"""Indexing by mapped tensors. A loop treats a 0-dim index as an int, but vmap as an array."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op
from treevmap.compat.tensors import storage_key
from treevmap.compat.transforms import is_batched
from treevmap.rules.registry import before_transforms
from treevmap.watch.lookups import Lookup, follow

Indices = Sequence[Tensor | None]
_MASKS = (torch.bool, torch.uint8)


def _is_scalar(index: Tensor | None) -> bool:
    return index is not None and not index.dim() and index.dtype not in _MASKS


def _has_mapped_scalar(indices: Indices) -> bool:
    given = [index for index in indices if index is not None]
    if any(index.dtype is torch.uint8 and is_batched(index) for index in given):
        raise RuntimeError(
            "vmap cannot index by a mapped uint8 tensor, which torch reads as a mask."
        )
    return any(_is_scalar(index) and is_batched(index) for index in given)


def _width(index: Tensor | None) -> int:
    return index.dim() if index is not None and index.dtype in _MASKS else 1


def _with_dims(indices: Indices) -> list[tuple[Tensor | None, range]]:
    bounds = itertools.pairwise(itertools.accumulate(map(_width, indices), initial=0))
    return [(index, range(*ends)) for index, ends in zip(indices, bounds, strict=True)]


def _gathered(ndim: int, indices: Indices) -> tuple[list[int], list[Any]] | None:
    """The dim order and indices that put the scalar indices just before the first array index.

    In that position, the scalars do not affect where the arrays' dims go in the result. Returns
    None if there are too many indices.
    """
    entries, end = _with_dims(indices), sum(map(_width, indices))
    if end > ndim:
        return None
    # `stack` copies each scalar, since the function may change it while autograd or a lookup still
    # needs it.
    scalars = [(torch.stack([i]), dims) for i, dims in entries if i is not None and _is_scalar(i)]
    others = [entry for entry in entries if not _is_scalar(entry[0])]
    first = next((place for place, (index, _) in enumerate(others) if index is not None), 0)
    entries = [*others[:first], *scalars, *others[first:]]
    order = [*[dim for _, dims in entries for dim in dims], *range(end, ndim)]
    while entries[-1][0] is None:
        entries.pop()
    return order, [index for index, _ in entries]


def _permuted(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else x.permute(order)


def _are_all_scalars(indices: Indices) -> bool:
    return all(index is None or _is_scalar(index) for index in indices)


@before_transforms("index.Tensor")
def _look_up(op: Op, x: Tensor, indices: Indices) -> Any:
    return look_up(x, indices) if _has_mapped_scalar(indices) else NotImplemented


def look_up(x: Tensor, indices: Indices) -> Tensor:
    """`x[indices]`, with each scalar taken as an int."""
    if (found := _gathered(x.dim(), indices)) is None:
        raise IndexError(f"too many indices for a tensor with {x.dim()} dims.")
    order, moved = found
    copy: Tensor = torch.ops.aten.index(_permuted(x, order), moved)
    if not _are_all_scalars(indices):
        return copy
    view = copy.squeeze(0)
    follow(Lookup(x, order, moved, copy))
    return view


@before_transforms("index_put_")
def _assign(op: Op, x: Tensor, indices: Indices, value: Tensor, *accumulate: bool) -> Any:
    target = x
    if _has_mapped_scalar(indices) and (found := _gathered(x.dim(), indices)) is not None:
        is_copy = _are_all_scalars(indices)  # a loop would call `copy_`, which casts
        target, indices = _permuted(x, found[0]), found[1]
        # A loop also allows `x[i] = x[0]`, as the two slices are the same or disjoint. Copy such a
        # value, so that it does not overlap the target.
        if is_copy:
            is_parallel = value.stride() == target.stride()[len(indices) :]
            value = value.to(x.dtype, copy=is_parallel and storage_key(value) == storage_key(x))
    elif not _is_misplaced(x, indices, value):
        return NotImplemented
    if _is_misplaced(x, indices, value):
        target, indices, value = _with_arrays_first(target, indices, value)
    op(target, indices, value, *accumulate)
    return x


def _is_misplaced(x: Tensor, indices: Indices, value: Tensor) -> bool:
    """Whether torch's rule may transpose `value`, as for some indices like `x[:, array]`."""
    arrays = [index for index in indices if index is not None]
    if not arrays or len(arrays) == len(indices) or not is_batched(x):
        return False
    is_mapped_mask = any(index.dtype in _MASKS and is_batched(index) for index in arrays)
    return not is_mapped_mask and sum(map(_width, indices)) <= x.dim()


def _with_arrays_first(
    x: Tensor, indices: Indices, value: Tensor
) -> tuple[Tensor, Indices, Tensor]:
    arrays = [index for index in indices if index is not None]
    taken = [dim for index, dims in _with_dims(indices) if index is not None for dim in dims]
    # If the arrays are not adjacent, torch puts their dims first already.
    if taken[-1] - taken[0] < len(taken):
        made = max(1 if index.dtype in _MASKS else index.dim() for index in arrays)
        value = value[(None,) * (x.dim() - len(taken) + made - value.dim())]
        value = value.movedim([*range(taken[0], taken[0] + made)], [*range(made)])
    return x.movedim(taken, [*range(len(taken))]), arrays, value
