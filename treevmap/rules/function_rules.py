"""Rules for torch's Python functions, which only mode="auto" applies, as it sees every call."""

from typing import Any

import torch
from torch import Tensor

from treevmap.compat.transforms import is_batched

RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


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
