"""Reading and writing by index or by mask. `scatter` and `gather` check the bounds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op
from treevmap.core.level import Level
from treevmap.rules.registry import (
    is_any_batched,
    raise_as_one_example,
    raise_for_any_example,
    rewrite,
    rule,
)


def _spread(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor | None:
    """Expand `index` to the shape of `source`, for a scatter. None if the shapes do not fit."""
    if (
        index.dim() > 1
        or index.dtype not in (torch.int, torch.long)
        or target.dim() != source.dim()
    ):
        return None
    shape, fitting = [1] * target.dim(), [*target.shape]
    if target.dim():
        shape[dim] = fitting[dim] = index.numel()
    if [*source.shape] != fitting or (not target.dim() and index.numel() != 1):
        return None
    return index.long().reshape(shape).expand(fitting)


@rule("index_add", "index_add_", replaces=True)
def _index_add(
    level: Level, op: Op, target: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1
) -> Any:
    if (spread := _spread(target, dim, index, source)) is None:
        return raise_as_one_example(op, target, dim, index, source)
    if not is_any_batched([index]):
        return NotImplemented
    is_inexact = source.is_floating_point() or source.is_complex()
    add = target.scatter_add_ if op.name().endswith("_") else target.scatter_add
    return add(
        dim, spread, source if alpha == 1 else source * (alpha if is_inexact else int(alpha))
    )


@rewrite("index_reduce")
def _index_reduce(
    target: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Any:
    if (spread := _spread(target, dim, index, source)) is None:
        return NotImplemented
    return target.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


_FILLS = [f"index_fill{end}.int_{kind}" for end in ("", "_") for kind in ("Scalar", "Tensor")]


@rule(*_FILLS, replaces=True)
def _index_fill(level: Level, op: Op, target: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    if not is_any_batched((index, value)) or index.dim() > 1:
        return NotImplemented
    shape = [1] * target.dim()
    if shape:
        shape[dim] = target.shape[dim]
    places = torch.arange(target.shape[dim] if shape else 1, device=target.device)
    mask = torch.zeros_like(places, dtype=torch.bool)
    mask = mask.scatter(0, places[index.reshape(-1)], True).reshape(shape)
    fill = target.masked_fill_ if "_." in op.name() else target.masked_fill
    return fill(mask, value)


@rewrite("masked_fill.Tensor", replaces=True)
def _masked_fill_without_overflow(target: Tensor, mask: Tensor, value: Tensor) -> Any:
    def fill_with_extremes(values: Tensor) -> None:
        one = torch.zeros((), dtype=target.dtype, device="cpu")
        # An integer target cannot hold NaN or inf either, so those are checked too.
        is_whole = not one.is_floating_point()
        for end in (values if is_whole else values.nan_to_num(0, 0, 0)).aminmax():
            one.masked_fill(one == 0, end.item())

    may_overflow = torch.promote_types(value.dtype, target.dtype) != target.dtype
    if may_overflow and not (value.dim() or value.is_complex()):
        raise_for_any_example(fill_with_extremes, value)
    return _masked_fill(target, mask, value)


def _masked_fill(target: Tensor, mask: Tensor, value: Tensor) -> Any:
    if value.dim() or mask.dtype is not torch.bool:
        return NotImplemented
    return torch.where(mask, value.to(target.device, target.dtype), target).contiguous()


@rewrite("fill.Tensor")
def _fill(target: Tensor, value: Tensor) -> Any:
    return _masked_fill(target, torch.ones((), dtype=torch.bool, device=target.device), value)


@rewrite("fill.Scalar")
def _fill_with_number(target: Tensor, value: Any) -> Tensor:
    return target.clone().fill_(value)


@rule("index_put", "index_put_", "_index_put_impl_", replaces=True)
def _put_under_mask(
    level: Level, op: Op, target: Tensor, indices: Sequence[Any], value: Tensor, *flags: bool
) -> Any:
    """Run `y[y < 0] = 0` as a `where`. With one value for all places, no shape is dynamic."""
    *skipped, mask = indices
    if not level.maps(mask) or mask.dtype is not torch.bool or any(i is not None for i in skipped):
        return NotImplemented
    end = len(skipped) + mask.dim()
    rest = target.dim() - end
    is_one_value = value.numel() == 1 or value.dim() <= rest
    if target.shape[len(skipped) : end] != mask.shape or not is_one_value:
        return NotImplemented
    value = (value.reshape(()) if value.numel() == 1 else value).to(target.device, target.dtype)
    mask = mask.to(target.device).reshape(*mask.shape, *[1] * rest)
    result = torch.where(mask, target + value if flags and flags[0] else value, target)
    if result.shape != target.shape:
        return NotImplemented
    return target.copy_(result) if op.name().endswith("_") else result


@rule("constant_pad_nd", replaces=True)
def _pad(level: Level, op: Op, x: Tensor, widths: Sequence[int], *value: Any) -> Any:
    """Raise if `widths` covers more dims than `x` has. torch's rule would pad the batch dim."""
    return raise_as_one_example(op, x, widths) if len(widths) > 2 * x.dim() else NotImplemented


@rewrite("take")
def _take(source: Tensor, index: Tensor) -> Any:
    if index.dtype is not torch.long:
        return NotImplemented
    return source.reshape(-1)[index.reshape(-1)].reshape(index.shape)


@rewrite("put")
def _put(target: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    if index.numel() != source.numel() or index.dtype is not torch.long:
        return NotImplemented
    flat = target.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate)
    return flat.reshape(target.shape)


@rewrite("masked_scatter")
def _masked_scatter(target: Tensor, mask: Tensor, source: Tensor) -> Any:
    if source.dtype is not target.dtype or mask.dtype is not torch.bool:
        return NotImplemented
    target, mask = torch.broadcast_tensors(target, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1).gather(0, places).reshape(mask.shape), target)


@rewrite("masked_scatter_backward")
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    count, mask = torch.Size(shape).numel(), mask.expand(grad.shape).reshape(-1)
    # Entries outside the mask go to an extra slot, which is dropped.
    places = torch.where(mask, mask.cumsum(0) - 1, count)
    spare = torch.zeros(count + 1, dtype=grad.dtype, device=grad.device)
    return spare.scatter(0, places, grad.reshape(-1))[:count].reshape(shape)


@rule("unfold_backward")
def _unfold_backward(
    level: Level, op: Op, grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int
) -> Any:
    if not shape:
        return grad.sum()
    return level.wrap(op(level.rows(grad), [level.size, *shape], dim % len(shape) + 1, size, step))


@rewrite("searchsorted.Scalar")
def _search_for_number(sequence: Tensor, value: Any, **options: Any) -> Any:
    if sequence.dim() != 1:
        return NotImplemented
    dtype = torch.result_type(sequence, value)
    values = torch.full((1,), value, dtype=dtype, device=sequence.device)
    return torch.searchsorted(sequence, values, **options)[0]
