"""Memory formats, which torch can neither read from a mapped tensor nor give to one."""

from typing import Any

import torch
from torch import Tensor

from treevmap.compat.kernels import Op
from treevmap.compat.transforms import is_batched
from treevmap.rules.registry import Batch, rule

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


@rule("_to_copy", replaces=True)
def _converted(batch: Batch, op: Op, tensor: Tensor, **options: Any) -> Any:
    if _RANKS.get(options.get("memory_format", torch.preserve_format)) != tensor.dim():
        return NotImplemented
    return _channels_last(op(tensor, **(options | {"memory_format": torch.preserve_format})))


# No kernel sees the first two, and the others are too common to slow down. So only mode="auto",
# which sees every call, applies this rule.
FORMATTING = [
    *(Tensor.is_contiguous, Tensor.contiguous, Tensor.clone, torch.clone),
    *(torch.empty_like, torch.zeros_like, torch.ones_like),
]


def in_format(func: Any, tensor: Tensor, *args: Any, **options: Any) -> Any:
    rank = _RANKS.get(options.pop("memory_format", torch.preserve_format))
    if rank is None or not is_batched(tensor):
        return NotImplemented
    if func is Tensor.is_contiguous:
        return tensor.dim() == rank and tensor.movedim(1, -1).is_contiguous()
    if tensor.dim() != rank:
        return NotImplemented
    return _channels_last(tensor if func is Tensor.contiguous else func(tensor, *args, **options))
