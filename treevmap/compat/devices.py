"""Device properties and default generators, for which torch has no uniform API."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Generator, Tensor
from torch._C import _is_any_autocast_enabled

from treevmap.compat.tracing import constant_while_tracing


@constant_while_tracing
def device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu",) if accelerator is None else ("cpu", accelerator.type)


def autocast_test(types: tuple[str, ...]) -> Callable[[], bool]:
    """A test for whether autocast is on. torch's own is the fastest, but misses MPS and others."""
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
    """Restore the default device, which torch drops in backward and in a mapped Function."""
    return nullcontext() if default.type == torch.get_default_device().type == "cpu" else default


def multiplies_in_full_precision(device: torch.device) -> bool:
    """False if torch may round the float32 inputs of a matrix product to TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


# ---------------------------------------------------------------- generators


class _BehindModule:
    """Acts as the default generator of a backend that offers only `get_` and `set_rng_state`."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.module, self._cdata = device, torch.get_device_module(device), id(self)

    def get_state(self) -> Tensor:
        return cast(Tensor, self.module.get_rng_state(self.device))

    def set_state(self, state: Tensor) -> None:
        self.module.set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        self.set_state(Generator(self.device).manual_seed(seed).get_state())


_behind_module: Any = functools.cache(_BehindModule)


# Bound at import, so that it bypasses our patch of `Generator`. Each run that draws calls it.
cpu_state = torch.default_generator.get_state


def identity_of(generator: Generator) -> int:
    """A stable id for `generator`. The dispatcher may make several Python objects for one."""
    return generator._cdata  # type: ignore[attr-defined, no-any-return]


def default_generator(device: torch.device) -> Generator | None:
    """The default generator of `device`, if it has one. Asking starts the device's backend."""
    if device.type in ("cpu", "meta"):
        return torch.default_generator if device.type == "cpu" else None
    module = torch.get_device_module(device)
    getattr(module, "_lazy_init", bool)()
    if hasattr(module, "_get_default_mps_generator"):
        return cast(Generator, module._get_default_mps_generator())
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    if generators := getattr(module, "default_generators", ()):
        return cast(Generator, generators[index])
    has_state = hasattr(module, "get_rng_state")
    return _behind_module(torch.device(device.type, index)) if has_state else None


def started_accelerator() -> torch.device | None:
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(device)
    return device if getattr(module, "is_initialized", module.is_available)() else None


def accelerator_generators(device: torch.device | None = None) -> list[Generator]:
    """The default generator of `device`, or else of the current accelerator if it has started."""
    device = device or started_accelerator()
    generator = None if device is None else default_generator(device)
    return [] if generator is None else [generator]


def is_default(generator: Generator) -> bool:
    default = default_generator(generator.device)
    return default is not None and identity_of(default) == identity_of(generator)
