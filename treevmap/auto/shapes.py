"""Ops whose output shape depends on values. Rows that give the same shape run as one group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treevmap.auto.context import Context
from treevmap.auto.values import answer
from treevmap.compat.tensors import requires_grad


def is_mask(context: Context, value: object) -> bool:
    return context.level.maps(value) and value.dtype is torch.bool and value.dim() > 0  # type: ignore[attr-defined]


def _places(context: Context, mask: Tensor) -> Tensor:
    """Where the flattened `mask` is true."""
    flat = mask.reshape(-1)
    count = answer(context, flat.sum())
    slots = torch.where(flat, flat.cumsum(0) - 1, count)  # the rest goes to a spare slot
    numbers = torch.arange(len(flat), device=mask.device)
    return torch.zeros(count + 1, dtype=torch.long, device=mask.device).scatter(0, slots, numbers)[
        :count
    ]


def indices_of(context: Context, mask: Tensor) -> tuple[Tensor, ...]:
    """`mask.nonzero(as_tuple=True)`."""
    places, found = _places(context, mask), []
    for size in mask.shape[:0:-1]:
        found.append(places % max(size, 1))
        places = places // max(size, 1)
    return places, *found[::-1]


def _nonzero(context: Context, func: Any, x: Tensor, *others: Any, **options: Any) -> Any:
    as_tuple = options.pop("as_tuple", func is torch.where)
    if others or options or not context.level.maps(x) or not x.dim():
        return NotImplemented
    indices = indices_of(context, x != 0)
    return indices if as_tuple else torch.stack(indices, 1)


def _masked_select(context: Context, func: Any, x: Tensor, mask: Tensor, **options: Any) -> Any:
    if options or not is_mask(context, mask):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[_places(context, mask)]


def _unique(context: Context, func: Any, x: Tensor, **options: Any) -> Any:
    if options.get("dim") is not None or not context.level.maps(x) or not x.numel():
        return NotImplemented
    if x.is_floating_point() and requires_grad(x):  # `unique` has no derivative
        return NotImplemented
    flat = x.reshape(-1)
    ordered, order = (flat, None) if "consecutive" in func.__name__ else flat.sort()
    is_first = torch.cat(
        [torch.ones_like(ordered[:1], dtype=torch.bool), ordered[1:] != ordered[:-1]]
    )
    starts = _places(context, is_first)
    results = [ordered[starts]]
    if options.get("return_inverse"):
        numbers = is_first.cumsum(0) - 1
        results.append(
            (numbers if order is None else numbers.scatter(0, order, numbers)).reshape(x.shape)
        )
    if options.get("return_counts"):
        results.append(torch.cat([starts[1:], starts.new_full((1,), len(flat))]) - starts)
    return tuple(results) if len(results) > 1 else results[0]


DYNAMIC: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere), _nonzero),
    torch.where: _nonzero,
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
    **dict.fromkeys((torch.unique, Tensor.unique), _unique),
    **dict.fromkeys((torch.unique_consecutive, Tensor.unique_consecutive), _unique),
}
