"""Ops whose formulas in torch serve one backward pass, and are wrong or raise beyond that.

In forward mode, and for higher derivatives, they run as plain ops, which are right to any order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op, decomposed
from treevmap.compat.transforms import (
    derivative_levels,
    forward_ad_is_on,
    is_recording,
    not_recording,
)
from treevmap.rules.registry import F, before_transforms, rewrite
from treevmap.runtime.frame import current_frame


def is_beyond_one_backward() -> bool:
    """Whether forward mode is on, or the running code is differentiated twice."""
    if forward_ad_is_on():
        return is_recording()
    order, derivative = derivative_levels(), current_frame().derivative
    while derivative is not None:
        order += not derivative.level  # plain autograd has no level
        derivative = derivative.outer
    return order > 1 and is_recording()


def in_plain_ops(*names: str) -> Callable[[F], F]:
    """Registers `function(*args)`, which gives the op's first result.

    The op itself still runs, unseen by autograd. It checks the arguments, updates any running
    statistics, and gives the dtype and the other results.
    """

    def register(function: F) -> F:
        @before_transforms(*names)
        def if_needed(op: Op, *args: Any, **kwargs: Any) -> Any:
            if not is_beyond_one_backward():
                return NotImplemented
            with not_recording():
                results = op(*args, **kwargs)
            first = function(*args, **kwargs)
            if first is NotImplemented:
                return first
            if isinstance(results, Tensor):
                return first.to(results.dtype)
            return first.to(results[0].dtype), *results[1:]

        return function

    return register


@before_transforms("instance_norm")
def _taken_apart(op: Op, *args: Any, **kwargs: Any) -> Any:
    """If torch takes it apart, the rule for `batch_norm` is not reached."""
    return decomposed(op, *args, **kwargs) if is_beyond_one_backward() else NotImplemented


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centered = _wide(x) - _wide(x).mean(dims, keepdim=True)
    return centered * (centered.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@in_plain_ops("layer_norm", "native_layer_norm")
def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    return _affine(_standardized(x, [*range(-len(shape), 0)], eps), weight, bias)


@in_plain_ops("batch_norm", "native_batch_norm", "_native_batch_norm_legit")
def _batch_norm(x: Tensor, *args: Any) -> Tensor:
    shape, (is_training, _, eps) = (-1, *[1] * (x.dim() - 2)), args[4:7]
    weight, bias, mean, variance = (v if v is None else v.reshape(shape) for v in args[:4])
    if is_training:
        return _affine(_standardized(x, [0, *range(2, x.dim())], eps), weight, bias)
    return _affine((_wide(x) - mean) * (_wide(variance) + eps).rsqrt(), weight, bias)


@in_plain_ops("_weight_norm")
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(_wide(v), 2, dim))


# Backward picks the next two kernels only if it is not recorded. torch has no rules for them.


@rewrite("_weight_norm_interface_backward")
def _weight_norm_backward(
    grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = v / norms
    along = (grad * unit).movedim(dim, 0).reshape(v.shape[dim], -1).sum(1).reshape(g.shape)
    return (g / norms * (grad - unit * along)).to(v.dtype), along.to(g.dtype)


@rewrite("_fused_rms_norm_backward")
def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], scale: Tensor, weight: Any, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    dims = [*range(-len(shape), 0)]
    scale = scale.reshape((*x.shape[: dims[0]], *[1] * len(dims)))
    unit, by_x, by_weight = x * scale, None, None
    if wanted[0]:
        pulled = _affine(_wide(grad), weight, None)
        by_x = (scale * (pulled - unit * (pulled * unit).mean(dims, keepdim=True))).to(x.dtype)
    if wanted[1] and weight is not None:
        by_weight = (grad * unit).sum_to_size(shape).to(weight.dtype)
    return by_x, by_weight
