"""A drop-in `torch.vmap` for any container and any chunk size."""

from treevmap.api import vmap
from treevmap.errors import (
    LoopFallbackWarning,
    MemoryBudgetWarning,
    OutputMismatchError,
    PerExampleValueError,
)
from treevmap.kernels import kernel
from treevmap.patching import patch
from treevmap.protocol import register
from treevmap.tree.stacking import stack, unstack

__all__ = [
    "LoopFallbackWarning",
    "MemoryBudgetWarning",
    "OutputMismatchError",
    "PerExampleValueError",
    "kernel",
    "patch",
    "register",
    "stack",
    "unstack",
    "vmap",
]
