"""Losses that torch would compute example by example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op
from treevmap.core.level import Level
from treevmap.rules.registry import decomposition, rewrite, rule, rule_on_demand

_NONE, MEAN, _SUM = range(3)


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == MEAN else losses.sum()


@rule("mse_loss", "smooth_l1_loss", "huber_loss", replaces=True)
def _broadcast_first(level: Level, op: Op, x: Tensor, target: Tensor, *settings: Any) -> Any:
    """torch's rule flattens both sides, which is wrong if they broadcast, as in a nested map."""
    if x.shape == target.shape:
        return NotImplemented
    return op(*torch.broadcast_tensors(x, target), *settings)


@rule_on_demand("squeeze.dim", when=lambda args, _: not args[0].dim())
def _squeeze_of_scalar(level: Level, op: Op, x: Tensor, dim: int) -> Any:
    """Allow `squeeze(-1)` of a 0-dim tensor, as TorchRL does to its losses. torch's rule raises."""
    return x.view(()) if dim == -1 else NotImplemented


@rewrite("soft_margin_loss")
def _soft_margin(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced((-x * target.expand(x.shape)).exp().log1p().to(x.dtype), reduction)


@rewrite("soft_margin_loss_backward")
def _soft_margin_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    slope = -target * grad * (-target * x).sigmoid()
    return slope / x.numel() if reduction == MEAN else slope


@decomposition("multi_margin_loss")
def _multi_margin(
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Any:
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    if x.dim() > 2 or target.dim() > 1 or len(labels) != len(scores) or p not in (1, 2):
        return NotImplemented
    gaps = (margin - scores.gather(1, labels) + scores).relu() ** p
    gaps = gaps if weight is None else gaps * weight.reshape(-1)[labels]
    is_other = labels != torch.arange(scores.shape[1], device=x.device)
    losses = torch.where(is_other, gaps, 0).mean(1)
    return reduced(losses.reshape(target.shape), reduction)


@rule("multilabel_margin_loss_forward")
def _multilabel(level: Level, op: Op, x: Tensor, target: Tensor, reduction: int) -> Any:
    if x.dim() > 2 or x.shape != target.shape:
        return NotImplemented
    losses, is_target = op(*[level.fold(torch.atleast_2d(t)) for t in (x, target)], _NONE)
    losses = level.unfold(losses).reshape(x.shape[:-1])
    return reduced(losses, reduction), level.unfold(is_target).reshape(target.shape)


@rule("multilabel_margin_loss_backward")
def _multilabel_backward(
    level: Level, op: Op, grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Any:
    count = len(torch.atleast_2d(x))
    grad = level.fold((grad / count if reduction == MEAN else grad).expand(count))
    scores, labels, flags = (level.fold(torch.atleast_2d(t)) for t in (x, target, is_target))
    slopes = op(grad.contiguous(), scores, labels, _NONE, flags.contiguous())
    return level.unfold(slopes).reshape(x.shape)


def _lengths(level: Level, lengths: Tensor | Sequence[int]) -> Any:
    return level.fold(lengths) if isinstance(lengths, Tensor) else [*lengths] * level.size


@rewrite(*[f"_use_{x}_ctc_loss{end}" for x in ("cudnn", "miopen") for end in ("", ".Tensor")])
def _uses_vendor_ctc(*args: Any) -> bool:
    """Keep `ctc_loss` from picking cuDNN or MIOpen on a GPU. Only torch's own kernel has a rule."""
    return False


@rule("_ctc_loss", "_ctc_loss.Tensor")
def _ctc(
    level: Level,
    op: Op,
    scores: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    *rest: Any,
) -> Any:
    lengths = _lengths(level, input_lengths), _lengths(level, target_lengths)
    return tuple(map(level.unfold, op(level.fold(scores, 1), level.fold(targets), *lengths, *rest)))


@rule("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def _ctc_backward(
    level: Level, op: Op, grad: Tensor, scores: Tensor, targets: Tensor, *rest: Any
) -> Any:
    lengths = [_lengths(level, lengths) for lengths in rest[:2]]
    saved = [level.fold(tensor).contiguous() for tensor in rest[2:4]]
    folded = level.fold(grad), level.fold(scores, 1), level.fold(targets)
    return level.unfold(op(*folded, *lengths, *saved, *rest[4:]), 1)
