"""Attention: the examples join the kernel's own batch dim."""

import math
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treevmap.compat.devices import autocast_is_on
from treevmap.compat.dispatch import no_autocast
from treevmap.compat.operators import Op, aten_op, decomposed
from treevmap.compat.tensors import requires_grad
from treevmap.compat.transforms import innermost_vmap
from treevmap.core.level import Level
from treevmap.rules.derivatives import modes_around
from treevmap.rules.registry import (
    before_transforms,
    decomposition,
    early_rule,
    is_any_batched,
    rule,
)

_IN_PLAIN_OPS: Any = aten_op("_scaled_dot_product_attention_math")
_CPU_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"
_LARGEST_BATCH = 65_535  # the most that CUDA's fused kernels can launch


def _folded_mask(level: Level, mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None:
        return None
    mask = mask[(None,) * (query.dim() - mask.dim())]
    if len(mask) == 1 and not level.maps(mask):
        return mask
    return level.fold(mask.expand(len(query), *mask.shape[1:]))


@early_rule("scaled_dot_product_attention")
def _attention(
    level: Level,
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Fold the examples into the batch dim first, so torch picks its kernel as for any batch."""
    tensors, ndim = (query, key, value), query.dim()
    are_alike = all(t.dim() == ndim and t.shape[:-3] == query.shape[:-3] for t in tensors)
    if dropout or not are_alike or ndim != 4 or (mask is not None and mask.dim() > ndim):
        return NotImplemented
    if not (level.maps(key) or level.maps(value) or is_causal) and mask is None:
        # Shared keys are not copied: the examples become more queries.
        return level.unfold(op(level.fold(query, -2), key, value, **options), -2).contiguous()
    folded = *map(level.fold, tensors), _folded_mask(level, mask, query)
    if query.is_cpu or level.size * len(query) <= _LARGEST_BATCH:
        return level.unfold(op(*folded, 0.0, is_causal, **options))
    parts = [repeat(t) if t is None or len(t) == 1 else t.split(_LARGEST_BATCH) for t in folded]
    results = [op(*part, 0.0, is_causal, **options) for part in zip(*parts, strict=False)]
    return level.unfold(torch.cat(results))


@before_transforms("scaled_dot_product_attention")
def _unfused(
    op: Op, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *args: Any, **options: Any
) -> Any:
    """Run attention in plain ops where a fused kernel would fail or loop.

    The fused kernels have no forward mode and no second derivative. Also, `grad` picks one before
    vmap sees the op, and on an accelerator that kernel's backward has no batching rule.
    """
    tensors = [query, key, value, mask]
    would_loop = not query.is_cpu and innermost_vmap() is None and is_any_batched(tensors)
    if not would_loop and modes_around(tensors) in ("", "r"):
        return NotImplemented
    if autocast_is_on() and torch.is_autocast_enabled(device := query.device.type):
        query, key, value, mask = (_cast(t, torch.get_autocast_dtype(device)) for t in tensors)
    if not query.dtype == key.dtype == value.dtype:
        return NotImplemented
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
    # Autocast would downcast the scores, which the op keeps in float32.
    with no_autocast():
        return decomposed(_IN_PLAIN_OPS, query, key, value, mask, *args, **options)[0]


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    """Cast to `dtype` as autocast does, which leaves float64 alone."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    return tensor.to(dtype)


@rule(_CPU_KERNEL, f"{_CPU_KERNEL}_backward")
def _cpu_kernel(level: Level, op: Op, *args: Any, **options: Any) -> Any:
    """Reached under `grad`, which picks the CPU's fused kernel before vmap sees the op."""
    options["attn_mask"] = _folded_mask(level, options.get("attn_mask"), args[0])
    folded = [_last_dim_dense(level.fold(arg)) if isinstance(arg, Tensor) else arg for arg in args]
    return tuple(map(level.unfold, op(*folded, **options)))


def _last_dim_dense(tensor: Tensor) -> Tensor:
    """The CPU's fused kernel assumes a stride of 1 in the last dim, without checking."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@decomposition("_native_multi_head_attention")
def _multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fast path of MultiheadAttention. It has no backward, which a mapped input may need."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (
        functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts
    )
    # Whether a loop would take the fast path too. If so, treat masks as that path does.
    loop_is_fast = not (torch.is_grad_enabled() and requires_grad(q))
    if mask is not None:
        is_additive = mask.is_floating_point() and not loop_is_fast
        mask = mask if is_additive else torch.where(mask.bool(), -math.inf, 0.0).to(q.dtype)
        # `mask_type` 1 is a key padding mask.
        mask = mask[:, None, None] if mask_type == 1 and mask.dim() == 2 else mask
    weights = None
    if needs_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if mask is None else scores + mask).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if averages_weights else weights
    else:
        mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        if mask is not None and loop_is_fast:  # the fused op gives NaN if all keys are masked
            mixed = mixed.masked_fill(mask.isneginf().all(-1, keepdim=True), math.nan)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@decomposition("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fast path of TransformerEncoderLayer."""
    projections, (uses_gelu, is_norm_first, eps), norms = rest[:4], rest[4:7], rest[7:11]
    layers, (mask, mask_type) = rest[11:15], (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        settings: Any = (*projections, mask, False, False, mask_type)
        return _multi_head(x, x, x, width, heads, *settings)[0]

    def feed(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *layers[:2])
        return functional.linear(
            functional.gelu(hidden) if uses_gelu else hidden.relu(), *layers[2:]
        )

    for block, (weight, bias) in ((attend, norms[:2]), (feed, norms[2:])):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
