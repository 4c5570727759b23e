"""Refuses the forward passes that FSDP would get wrong, before FSDP has changed its state.

When a module's forward pass starts, FSDP puts its own parameters into it, and all ranks have to
take part. A pass that fails after this leaves the module unfit for later calls.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from treevmap.compat.dispatch import dispatch_modes, function_modes, no_function_modes
from treevmap.compat.dtensors import (
    FSDP_TRAINS_UNDER_VMAP,
    cancel_fsdp_forward,
    is_dtensor,
    is_fsdp_root,
    start_of_fsdp,
)
from treevmap.compat.transforms import current_level, physical
from treevmap.containers.search import tensors_in
from treevmap.core.errors import Refused
from treevmap.core.frame import current_frame
from treevmap.core.installs import FSDP
from treevmap.watch.interception import Listener

_SHARDED_BATCH = (
    "cannot take a batch of DTensors. Map over batch.to_local(), with the same number of chunks "
    "on each rank, or use a model with replicated parameters"
)
_OTHER_PARAMETERS = (
    "would ignore the parameters that a derivative or an ensemble gives it. Use a model with "
    "plain or replicated parameters, or call backward() on the loss"
)
_WATCHED = (
    "cannot run with checkpoint=True, in a branch of control flow, on an empty batch, or "
    "vectorized in auto mode. Use a model with plain or replicated parameters there"
)
_BACKWARD = 'cannot run its backward pass inside a vectorized map. Use mode="loop"'


def guard_fsdp() -> None:
    if not FSDP.is_installed and "torch.distributed.fsdp" in sys.modules:
        FSDP.install()


def _fault(state: Any, module: nn.Module, arguments: object) -> str | None:
    frame = current_frame()
    if not (frame.is_call or frame.derivative):
        return None
    with no_function_modes():
        if not all(isinstance(tensor, nn.Parameter) for tensor in module.parameters()):
            return _OTHER_PARAMETERS
        # Check only the root's inputs: with tensor parallelism, inner modules rightly get DTensors.
        inputs = tensors_in(arguments) if is_fsdp_root(state) else []
        is_sharded = frame.local is not None or any(is_dtensor(physical(t)) for t in inputs)
    if is_sharded:
        return _SHARDED_BATCH
    # FSDP gathers its parameters with writes, which our watchers would undo, repeat or refuse.
    is_watched = any(isinstance(mode, Listener) for mode in (*dispatch_modes(), *function_modes()))
    if is_watched or frame.recorder is not None:
        return _WATCHED
    cannot_train = torch.is_grad_enabled() and not FSDP_TRAINS_UNDER_VMAP
    return _BACKWARD if (frame.derivative or cannot_train) and current_level() is not None else None


def _checking(original: Callable[..., Any]) -> Callable[..., Any]:
    def start(state: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (fault := _fault(state, module, (args, kwargs))):
            cancel_fsdp_forward(state)
            # After a plain error, auto mode goes on with a loop, and compile= with eager code.
            kind = RuntimeError if fault is _WATCHED else Refused
            raise kind(f"treevmap: {type(module).__name__} is sharded by FSDP, which {fault}.")
        return original(state, module, args, kwargs)

    return start


@FSDP.part
def _replace_start() -> None:
    FSDP.replace(start_of_fsdp(), _checking)
