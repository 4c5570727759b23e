"""Rules for torch's Python functions, for auto mode and `compile=`, which see every call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.transforms import is_batched
from treevmap.watch.storages import tensors_among

Maps = Callable[[Any], bool]  # whether a value is a tensor that differs between examples
RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


# These are handled as functions, by `in_format`. No kernel sees `is_contiguous` or `contiguous`,
# and the others are too common to slow down with a kernel.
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


def from_scalars(maps: Maps, func: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Build a tensor from mapped scalars, as in `torch.tensor([c, -s])`.

    As outside vmap, the result is detached.
    """
    if func is torch.tensor and maps(data) and set(kwargs) <= {"dtype", "device"}:
        return data.detach().to(**kwargs, copy=True)
    if not isinstance(data, (list, tuple)) or not any(map(maps, tensors_among(data))):
        return NotImplemented

    def convert(value: Any, leaf: Callable[[Any], Any], join: Callable[[Any], Any]) -> Any:
        is_nested = isinstance(value, (list, tuple))
        return join([convert(item, leaf, join) for item in value]) if is_nested else leaf(value)

    def blank(value: Any) -> Any:
        is_tensor = isinstance(value, Tensor)
        return (
            torch.zeros(value.shape, dtype=value.dtype, device=value.device) if is_tensor else value
        )

    if kwargs.get("requires_grad"):
        raise RuntimeError("it makes a tensor that requires grad from an example's values")
    model = func(convert(data, blank, list), *args, **kwargs)  # torch infers dtype and device

    def scalar(value: Any) -> Tensor:
        return torch.as_tensor(value, dtype=model.dtype, device=model.device).detach().reshape(())

    return convert(data, scalar, torch.stack)


def filled_with(maps: Maps, func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 or not maps(value := args[-1]) or value.dim():
        return NotImplemented
    model = func(*args[:-1], torch.zeros((), dtype=value.dtype), **kwargs)
    return torch.where(torch.ones_like(model, dtype=torch.bool), value.detach().to(model), model)
