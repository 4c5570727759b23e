"""A drop-in `torch.vmap` for any container and any chunk size."""

from treevmap.api import map_over, topk, vmap
from treevmap.containers.protocol import register
from treevmap.core.errors import (
    LoopDifferenceWarning,
    LoopFallbackWarning,
    MemoryBudgetWarning,
    OutputMismatchError,
    PerExampleValueError,
)
from treevmap.flow.branches import cond, switch
from treevmap.flow.scan import scan
from treevmap.flow.while_loop import while_loop
from treevmap.report import explain
from treevmap.transforms.gradients import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp
from treevmap.transforms.kernel import kernel
from treevmap.transforms.patching import patch
from treevmap.transforms.stacking import stack, unstack

__all__ = [
    "LoopDifferenceWarning",
    "LoopFallbackWarning",
    "MemoryBudgetWarning",
    "OutputMismatchError",
    "PerExampleValueError",
    "cond",
    "explain",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "kernel",
    "map_over",
    "patch",
    "register",
    "scan",
    "stack",
    "switch",
    "topk",
    "unstack",
    "vjp",
    "vmap",
    "while_loop",
]
