"""Rules for torch's Python functions, which only mode="auto" applies, as it sees every call."""

from typing import Any

import torch
from torch import Tensor

from treevmap.compat.transforms import is_batched

RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


# These are too common to slow down in strict mode.
_NAMES = "mul multiply div divide true_divide floor_divide"
_OPERATORS = "__mul__ __truediv__ __floordiv__ __imul__ __itruediv__ __idiv__ __ifloordiv__"
HALVES = (torch.float16, torch.bfloat16)
SCALING = [
    *[getattr(torch, name) for name in _NAMES.split()],
    *[getattr(Tensor, name + end) for name in _NAMES.split() for end in ("", "_")],
    *[getattr(Tensor, name) for name in _OPERATORS.split()],
]


def scale_in_full_precision(func: Any, tensor: Any, scale: Any = None, **kwargs: Any) -> Any:
    """torch multiplies half precision by a scalar in float32. vmap would round the scalar first."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in HALVES:
        return NotImplemented
    if not isinstance(scale, Tensor) or scale.dim() or not tensor.dim() or "out" in kwargs:
        return NotImplemented
    if scale.dtype is tensor.dtype or scale.is_complex() or not is_batched(scale):
        return NotImplemented
    result = func(wide := tensor.float(), scale.float(), **kwargs)
    return tensor.copy_(result) if result is wide else result.to(tensor.dtype)


# No kernel sees the first two, and the others are too common to slow down.
FORMATTING = [
    *(Tensor.is_contiguous, Tensor.contiguous, Tensor.clone, torch.clone),
    *(torch.empty_like, torch.zeros_like, torch.ones_like),
]


def in_format(func: Any, tensor: Tensor, *args: Any, **options: Any) -> Any:
    rank = RANKS.get(options.pop("memory_format", torch.preserve_format))
    if rank is None or not is_batched(tensor):
        return NotImplemented
    if func is Tensor.is_contiguous:
        return tensor.dim() == rank and tensor.movedim(1, -1).is_contiguous()
    if tensor.dim() != rank:
        return NotImplemented
    return channels_last(tensor if func is Tensor.contiguous else func(tensor, *args, **options))
