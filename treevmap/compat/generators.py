"""The default random generators of devices."""

import torch
from torch import Generator


def identity_of(generator: Generator) -> int:
    """The dispatcher may hand out several Python objects for one generator."""
    return generator._cdata  # type: ignore[attr-defined, no-any-return]


def default_generator(device: torch.device) -> Generator | None:
    if device.type in ("cpu", "meta"):
        return torch.default_generator if device.type == "cpu" else None
    module = torch.get_device_module(device)
    if hasattr(module, "_get_default_mps_generator"):
        return module._get_default_mps_generator()  # type: ignore[no-any-return]
    index = module.current_device() if device.index is None else device.index  # this starts it
    generators = getattr(module, "default_generators", ())
    return generators[index] if generators else None


def accelerator_generators() -> list[Generator]:
    """That of the current device, if an accelerator has been started."""
    device = torch.accelerator.current_accelerator()
    if device is None or not getattr(torch.get_device_module(device), "is_initialized", bool)():
        return []
    generator = default_generator(device)
    return [] if generator is None else [generator]


def is_default(generator: Generator) -> bool:
    default = default_generator(generator.device)
    return default is not None and identity_of(default) == identity_of(generator)
