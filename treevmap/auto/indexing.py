"""Mapped integers and masks, where Python indexes with them or torch wants a number."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.auto.context import Context
from treevmap.auto.values import answer, indices_of, is_mask
from treevmap.compat.dispatch import raw_access
from treevmap.compat.tensors import storage_key
from treevmap.compat.transforms import is_wrapped, physical
from treevmap.watch.lookups import with_aliases
from treevmap.watch.storages import map_tensors, tensors_among


def _without_masks(context: Context, tensor: Tensor, index: Any) -> Any:
    """`index`, with each mapped mask replaced by the indices of its true entries."""
    items = index if type(index) is tuple else (index,)
    if not any(is_mask(context, item) for item in items):
        return index
    blanks = map_tensors(
        lambda t: torch.zeros(t.shape, dtype=t.dtype) if context.level.maps(t) else t, items
    )
    torch.empty((), device="meta").expand(tensor.shape)[
        map_tensors(Tensor.cpu, blanks)
    ]  # checks the shapes
    return tuple(
        i
        for item in items
        for i in (indices_of(context, item) if is_mask(context, item) else [item])
    )


def _index(context: Context, func: Any, tensor: Tensor, index: Any) -> Any:
    if type(index) in (int, slice) or not any(map(context.level.maps, tensors_among([index]))):
        return NotImplemented
    index = _without_masks(context, tensor, index)
    _check_bounds(context, tensor, index)
    return func(tensor, index)


def _check_bounds(context: Context, tensor: Tensor, index: Any) -> None:
    """Check integer indices on the host, as a loop does. On a GPU, a bad one ends the process."""
    integers = [item for item in tensors_among([index]) if _is_mapped_int(context, item)]
    if tensor.is_cpu or not integers or tensor.is_meta:
        return
    with raw_access():
        ends = torch.stack([torch.stack(physical(i).long().aminmax()).cpu() for i in integers])
        blank = torch.empty((), device="meta").expand(tensor.shape)
        for column in ends.T.tolist():
            values = dict(zip(map(id, integers), column, strict=True))
            blank[map_tensors(functools.partial(_value_or_zeros, values), index)]


def _value_or_zeros(values: dict[int, int], tensor: Tensor) -> Any:
    if id(tensor) in values:
        return values[id(tensor)]
    if tensor.dtype is torch.bool and not is_wrapped(tensor):
        return tensor.cpu()  # a mask's values decide the shape of the result
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")


def _assign_item(context: Context, func: Any, tensor: Tensor, index: Any, value: Any) -> Any:
    given = tensors_among([index])
    if not given and isinstance(value, Tensor) and storage_key(value) == storage_key(tensor):
        context.refuse_overlap(tensor[index], [value])
    if not any(map(context.level.maps, given)):
        return NotImplemented
    # Keep the mask in `y[y < 0] = 0`, which has no dynamic shape and has its own batching rule.
    is_one_value = isinstance(index, Tensor) and (not isinstance(value, Tensor) or not value.dim())
    index = index if is_one_value else _without_masks(context, tensor, index)
    _check_bounds(context, tensor, index)
    for target in with_aliases([tensor]):
        context.before_write(target, [tensor, *given, *tensors_among([value])])
    return func(tensor, index, value)


def _is_mapped_int(context: Context, value: Any) -> bool:
    if not context.level.maps(value) or value.dim():
        return False
    is_flag = value.dtype in (torch.bool, torch.uint8)  # as an index, uint8 is a mask
    return not (value.is_floating_point() or value.is_complex() or is_flag)


def _answered(context: Context, value: Any, found: list[Tensor]) -> Any:
    if type(value) is slice:
        return slice(*_answered(context, (value.start, value.stop, value.step), found))
    if type(value) in (list, tuple):
        return type(value)(_answered(context, item, found) for item in value)
    if not _is_mapped_int(context, value):
        return value
    found.append(value)
    return answer(context, value)


def answer_int_arguments(
    context: Context, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]] | None:
    """Turn mapped integers into Python's, for calls such as `x[:n]` and `torch.zeros(n)`."""
    found: list[Tensor] = []
    args, values = _answered(context, (tuple(args), list(kwargs.values())), found)
    return (args, dict(zip(kwargs, values, strict=True))) if found else None


INDEXING: dict[Any, Any] = {Tensor.__getitem__: _index, Tensor.__setitem__: _assign_item}
