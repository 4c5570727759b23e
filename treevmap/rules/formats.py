"""Memory formats, which torch can neither read from a mapped tensor nor give to one."""

from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op
from treevmap.rules.function_rules import RANKS, channels_last
from treevmap.rules.registry import rule
from treevmap.runtime.level import Level


@rule("_to_copy", replaces=True, when=lambda args, kwargs: "memory_format" in kwargs)
def _converted(level: Level, op: Op, tensor: Tensor, **options: Any) -> Any:
    if RANKS.get(options.get("memory_format", torch.preserve_format)) != tensor.dim():
        return NotImplemented
    return channels_last(op(tensor, **(options | {"memory_format": torch.preserve_format})))


@rule("squeeze_", replaces=True)
def _squeeze_in_place(level: Level, op: Op, tensor: Tensor) -> Any:
    """torch's rule also drops the dim of the examples, in a chunk of one."""
    return tensor.squeeze_([*range(tensor.dim())])
