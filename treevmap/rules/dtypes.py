"""A tensor without dims does not decide an op's dtype, but with the mapped dim it would."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.transforms import is_batched
from treevmap.rules.registry import rule

_COMPARISONS = [f"{name}.Tensor" for name in ("eq", "ne", "lt", "le", "gt", "ge")]
_OTHERS = "where.self clamp.Tensor clamp_min.Tensor clamp_max.Tensor addcmul addcdiv lerp.Tensor"


def promoted(values: Sequence[Any]) -> list[Any]:
    """`values`, with the 0-dim tensors cast to the dtype that one example computes in."""
    tensors = [v for v in values if isinstance(v, Tensor) and v.dtype is not torch.bool]
    full = [tensor.dtype for tensor in tensors if tensor.dim()]
    if not full or len(full) == len(tensors):
        return list(values)
    like = torch.empty(1, dtype=functools.reduce(torch.promote_types, full), device="meta")
    scalars = [tensor for tensor in tensors if not tensor.dim()]
    widest = functools.reduce(torch.promote_types, [scalar.dtype for scalar in scalars])
    dtype = torch.result_type(like, torch.empty((), dtype=widest, device="meta"))
    return [value.to(dtype) if any(value is s for s in scalars) else value for value in values]


@rule(*_COMPARISONS, *_OTHERS.split(), replaces=True)
def _with_promoted_scalars(batch: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
    if len(dtypes - {torch.bool}) < 2:
        return NotImplemented
    values = promoted(args)
    is_changed = any(ours is not theirs for ours, theirs in zip(values, args, strict=True))
    return op(*values, **kwargs) if is_changed else NotImplemented


# These are too common to slow down in strict mode, so only mode="auto" calls their rule.
_NAMES = "mul multiply div divide true_divide floor_divide"
_OPERATORS = "__mul__ __truediv__ __floordiv__ __imul__ __itruediv__ __idiv__ __ifloordiv__"
SCALING = [
    *[getattr(torch, name) for name in _NAMES.split()],
    *[getattr(Tensor, name + end) for name in _NAMES.split() for end in ("", "_")],
    *[getattr(Tensor, name) for name in _OPERATORS.split()],
]


def scale_in_full_precision(func: Any, tensor: Any, scale: Any = None, **kwargs: Any) -> Any:
    """torch multiplies half precision by a scalar in float32. vmap would round the scalar first."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.float16, torch.bfloat16):
        return NotImplemented
    if not isinstance(scale, Tensor) or scale.dim() or not tensor.dim() or "out" in kwargs:
        return NotImplemented
    if scale.dtype is tensor.dtype or scale.is_complex() or not is_batched(scale):
        return NotImplemented
    result = func(wide := tensor.float(), scale.float(), **kwargs)
    return tensor.copy_(result) if result is wide else result.to(tensor.dtype)
