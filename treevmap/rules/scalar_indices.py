"""A mapped scalar as an index. A loop takes it for an int, and vmap for an array."""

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


def _gathered(ndim: int, indices: Indices) -> tuple[list[int], list[Any]] | None:
    """An order of dims that puts the scalars just before the first array, and the indices for it.

    There they do not affect where the arrays' dims go. None if there are too many indices.
    """
    entries, start = [], 0
    for index in indices:
        width = index.dim() if index is not None and index.dtype in _MASKS else 1
        entries.append((index, range(start, start := start + width)))
    if start > ndim:
        return None
    # Copies, since the function may change a scalar while autograd or a lookup still needs it.
    scalars = [(torch.stack([i]), dims) for i, dims in entries if i is not None and _is_scalar(i)]
    others = [entry for entry in entries if not _is_scalar(entry[0])]
    first = next((place for place, (index, _) in enumerate(others) if index is not None), 0)
    entries = [*others[:first], *scalars, *others[first:]]
    order = [*[dim for _, dims in entries for dim in dims], *range(start, ndim)]
    while entries[-1][0] is None:
        entries.pop()
    return order, [index for index, _ in entries]


def _permuted(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else x.permute(order)


def _are_all_scalars(indices: Indices) -> bool:
    return all(index is None or _is_scalar(index) for index in indices)


@before_transforms("index.Tensor")
def _look_up(op: Op, x: Tensor, indices: Indices) -> Any:
    if not _has_mapped_scalar(indices) or (found := _gathered(x.dim(), indices)) is None:
        return NotImplemented
    order, moved = found
    copy = op(_permuted(x, order), moved)
    if not _are_all_scalars(indices):
        return copy
    view = copy.squeeze(0)
    follow(Lookup(x, order, moved, copy))
    return view


@before_transforms("index_put_")
def _assign(op: Op, x: Tensor, indices: Indices, value: Tensor, *accumulate: bool) -> Any:
    if not _has_mapped_scalar(indices) or (found := _gathered(x.dim(), indices)) is None:
        return NotImplemented
    if _are_all_scalars(indices):  # in a loop this is `copy_`, which casts and may read from `x`
        value = value.to(x.dtype, copy=storage_key(value) == storage_key(x))
    op(_permuted(x, found[0]), found[1], value, *accumulate)
    return x
