"""Table lookups. torch's rules skip the bounds check, and treat all examples as one."""

from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op
from treevmap.compat.transforms import is_any_map_running, is_gradient_wrapper
from treevmap.core.level import Level
from treevmap.rules.registry import before_transforms, decomposition, rule

_SUM, _MEAN, _MAX = range(3)


@rule("one_hot", replaces=True)
def _one_hot(level: Level, op: Op, indices: Tensor, classes: int = -1) -> Any:
    if classes == -1:
        return NotImplemented
    return level.wrap(op(level.rows(indices), classes))


@rule("embedding", replaces=True)
def _embedding(
    level: Level,
    op: Op,
    table: Tensor,
    indices: Tensor,
    padding: int = -1,
    scales_grad: bool = False,
    sparse: bool = False,
) -> Any:
    if table.dim() != 2 or not (level.maps(table) or scales_grad):
        return NotImplemented
    if not level.maps(table):
        rows = op(table, indices, -1, False, sparse)
    else:
        ids, count = level.rows(indices), len(table)
        starts = torch.arange(level.size, device=ids.device).view(-1, *[1] * indices.dim()) * count
        # A bad index becomes -1, so that it raises and does not read another example's table.
        places = torch.where((ids >= 0) & (ids < count), ids + starts, -1)
        rows = level.wrap(op(level.fold(table), places, -1, False, sparse))
    if scales_grad:
        flat = indices.reshape(-1).long()
        counts = torch.zeros(len(table), dtype=torch.long, device=flat.device)
        counts = counts.scatter_add(0, flat, torch.ones_like(flat))
        # The value is zero, but the gradient of `rows` flows through it.
        zero = torch.where(rows.isfinite(), rows - rows.detach(), 0)
        rows = rows.detach() + zero / counts[flat].view(*indices.shape, 1)
    if padding >= 0:
        rows = torch.where((indices == padding)[..., None], rows.detach(), rows)
    return rows


@before_transforms("embedding")
def _dense_gradient(op: Op, table: Tensor, indices: Tensor, *options: Any) -> Any:
    """vmap cannot batch a sparse gradient, so under a map the table gets a dense one."""
    is_sparse = len(options) > 2 and options[2] and is_gradient_wrapper(table)
    return (
        op(table, indices, *options[:2]) if is_sparse and is_any_map_running() else NotImplemented
    )


@decomposition("embedding_bag", "embedding_bag.padding_idx")
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_grad: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> Any:
    if (
        scales_grad
        or indices.dim() != 1
        or not len(indices)
        or (weights is not None and mode != _SUM)
    ):
        return NotImplemented
    count = len(offsets) - has_last_offset
    places = torch.arange(len(indices), device=indices.device)
    offsets = torch.arange(len(indices) + 1, device=indices.device).gather(
        0, offsets.long()
    )  # `gather` checks that the offsets are in range
    bags = torch.searchsorted(offsets.contiguous(), places, right=True) - 1
    if padding is not None:
        # Padding goes to an extra bag, which is dropped at the end.
        bags = torch.where(indices == padding % len(table), count, bags)
    rows = torch.embedding(table, indices, -1, False, sparse)
    rows = rows if weights is None else rows * weights[:, None]
    zeros = torch.zeros(count + 1, table.shape[1], dtype=table.dtype, device=table.device)
    spread = bags[:, None].expand(rows.shape)
    sizes = torch.zeros_like(zeros[:, 0], dtype=torch.long).scatter_add(
        0, bags, torch.ones_like(bags)
    )
    if mode == _MAX:
        # Among ties, the first row gets the whole gradient.
        best = (zeros - torch.inf).scatter_reduce(0, spread, rows.detach(), "amax")
        is_best, last = (rows == best.gather(0, spread)) | rows.isnan(), len(places) - 1
        firsts = torch.full_like(zeros, last, dtype=torch.long)
        firsts = firsts.scatter_reduce(
            0, spread, torch.where(is_best, places[:, None], last), "amin"
        )
        result = torch.where(sizes[:, None] > 0, rows.gather(0, firsts), 0)
    else:
        result = zeros.scatter_add(0, spread, rows)
        result = result / sizes.clamp(min=1)[:, None] if mode == _MEAN else result
    # Only the fused op's own backward reads the last three results.
    return result[:count], bags, sizes[:count], sizes[:count]
