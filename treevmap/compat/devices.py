"""What differs between devices, and torch does not tell alike for all."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

from treevmap.compat.tracing import constant_while_tracing


@constant_while_tracing
def device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu",) if accelerator is None else ("cpu", accelerator.type)


def autocast_test(types: tuple[str, ...]) -> Callable[[], bool]:
    """torch's own test is the fastest, but leaves out some devices, such as MPS."""
    if types == ("cpu",):
        return _is_any_autocast_enabled
    return lambda: _is_any_autocast_enabled() or torch.is_autocast_enabled(types[-1])


autocast_is_on = autocast_test(device_types())


@functools.cache
def _has_double(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


@constant_while_tracing
def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type == "cpu" or _has_double(device) else torch.float32


def back_on(default: torch.device) -> AbstractContextManager[object]:
    """Brings back a default device. torch sets it aside in backward, and in a mapped Function."""
    return nullcontext() if default.type == torch.get_default_device().type == "cpu" else default


def multiplies_in_full_precision(device: torch.device) -> bool:
    """False if torch may round the float32 inputs of a matrix product to TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")
