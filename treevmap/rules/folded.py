"""Ops that treat their first dim as a batch, so the examples can be folded into that dim."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import written_by
from treevmap.compat.operators import Op
from treevmap.core.level import Level
from treevmap.rules.registry import decomposition, rule
from treevmap.watch.writes import count_write

_RESIZES = ["_upsample_lanczos2d_aa", *[f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)]]


def _folded(level: Level, op: Op, *args: Any) -> Any:
    results = op(*[level.fold(arg) if isinstance(arg, Tensor) else arg for arg in args])
    if isinstance(results, Tensor):
        return level.unfold(results)
    return tuple(map(level.unfold, results))


rule(*_RESIZES, "native_channel_shuffle")(_folded)


@rule(*[f"{name}_backward" for name in _RESIZES])
def _resize_backward(
    level: Level, op: Op, grad: Tensor, size: Any, shape: Sequence[int], *rest: Any
) -> Any:
    return _folded(level, op, grad, size, [level.size * shape[0], *shape[1:]], *rest)


@rule("affine_grid_generator")
def _affine_grid(level: Level, op: Op, theta: Tensor, shape: Sequence[int], aligns: bool) -> Any:
    return _folded(level, op, theta, [level.size * shape[0], *shape[1:]], aligns)


@rule("fractional_max_pool2d", "fractional_max_pool3d")
def _fractional_pool(level: Level, op: Op, x: Tensor, kernel: Any, size: Any, draws: Tensor) -> Any:
    if x.dim() == len(kernel) + 2:
        return _folded(level, op, x, kernel, size, draws[: len(x)])
    return tuple(result[0] for result in _folded(level, op, x[None], kernel, size, draws[:1]))


@rule("fractional_max_pool2d_backward", "fractional_max_pool3d_backward")
def _fractional_pool_backward(
    level: Level, op: Op, grad: Tensor, x: Tensor, kernel: Any, size: Any, indices: Tensor
) -> Any:
    folded = [level.fold(tensor).contiguous() for tensor in (grad, x, indices)]
    return level.unfold(op(*folded[:2], kernel, size, folded[2]))


@decomposition("max_unpool2d", "max_unpool3d")
def _max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *settings: Any) -> Any:
    if x.shape != indices.shape or x.dim() - len(size) not in (1, 2):
        return NotImplemented
    planes = x.shape[: -len(size)]
    zeros = torch.zeros(*planes, math.prod(size), dtype=x.dtype, device=x.device)
    filled = zeros.scatter(-1, indices.flatten(-len(size)), x.flatten(-len(size)))
    return filled.unflatten(-1, size)


@rule("renorm")
def _renorm(level: Level, op: Op, x: Tensor, p: Any, dim: int, largest: Any) -> Any:
    if x.dim() < 2:
        return NotImplemented
    return level.unfold(op(level.fold(x, dim), p, dim, largest), dim).contiguous()


@rule("native_batch_norm", replaces=True)
def _batch_norm(level: Level, op: Op, x: Tensor, *args: Any) -> Any:
    """Fold an ensemble's members into the channel dim.

    torch's rule applies the weight and the bias separately, which takes two more passes.
    """
    vectors = [vector for vector in args[:4] if vector is not None]
    if x.dim() < 2 or args[0] is None or not all(map(level.maps, vectors)):
        return NotImplemented
    if not all(v.shape == x.shape[1:2] and level.rows(v).is_contiguous() for v in vectors):
        return NotImplemented  # folding would copy the running statistics, losing updates
    folded = [vector if vector is None else level.rows(vector).view(-1) for vector in args[:4]]
    y, mean, scale = op(level.fold(x, 1), *folded, *args[4:])
    return level.unfold(y, 1), level.unfold(mean), level.unfold(scale)


@rule("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", replaces=True)
def _count_update(level: Level, op: Op, *args: Any, **kwargs: Any) -> Any:
    """Count the write to the running statistics, which torch's version counter misses.

    This rule is registered last, so it runs before `_batch_norm`.
    """
    for tensor in written_by(op, args, kwargs):
        if tensor is not None:
            count_write(tensor)
    return NotImplemented
