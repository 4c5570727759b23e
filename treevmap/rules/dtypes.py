"""A tensor without dims does not decide an op's dtype, but with the mapped dim it would."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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


def _dtypes_differ(args: Sequence[Any], kwargs: Any) -> bool:
    return len({getattr(arg, "dtype", torch.bool) for arg in args} - {torch.bool}) > 1


@rule(*_COMPARISONS, *_OTHERS.split(), replaces=True, when=_dtypes_differ)
def _with_promoted_scalars(level: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    values = promoted(args)
    is_changed = any(ours is not theirs for ours, theirs in zip(values, args, strict=True))
    return op(*values, **kwargs) if is_changed else NotImplemented
