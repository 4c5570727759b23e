"""What staging has to know about single ops of torch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import (
    CHECKS,
    Op,
    argument_names,
    makes_one_new_tensor,
    named_arguments,
)
from treevmap.staging.blocks import Draw
from treevmap.watch.storages import tensors_among

aten = torch.ops.aten

Test = Callable[[Tensor], Tensor]
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FILLS = {aten.normal_, aten.uniform_, aten.exponential_, aten.cauchy_, aten.log_normal_}
_FILLS |= {aten.bernoulli_, aten.geometric_, aten.random_}
_FACTORIES = {aten.rand: Tensor.uniform_, aten.rand_like: Tensor.uniform_}
_FACTORIES |= {aten.randn: Tensor.normal_, aten.randn_like: Tensor.normal_}  # type: ignore[dict-item]
_DIVISIONS = {aten.div, aten.div_, aten.floor_divide, aten.floor_divide_, aten.remainder}
_DIVISIONS |= {aten.remainder_, aten.fmod, aten.fmod_}


@functools.cache
def is_random_op(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def draws_numbers(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return is_random_op(op) and named_arguments(op, args, kwargs).get("dropout_p") != 0


def has_sparse_gradient(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op not in (aten.embedding.default, aten.gather.default):
        return False
    named = named_arguments(op, args, kwargs)
    return args[0].requires_grad and bool(named.get("sparse") or named.get("sparse_grad"))


def as_draw(op: Any, args: Any) -> Draw | None:
    """The random op as a `Draw`, unless its numbers depend on a tensor."""
    packet = op.overloadpacket
    if packet in _FILLS and not tensors_among(args[1:]):
        return Draw(op, tuple(args[1:]))
    if packet is aten.randint:
        return Draw(Tensor.random_, (0, *args[:-1])[-2:])
    return Draw(_FACTORIES[packet], ()) if packet in _FACTORIES else None


@functools.cache
def _harmless_values(op: Any) -> dict[int, int]:
    if not hasattr(op, "overloadpacket"):
        return {}
    names = argument_names(op)
    values = {"index": 0, "indices": 0, "target": 0}
    is_true_division = op in (aten.div.Tensor, aten.div_.Tensor)
    values |= {"other": 1} if op.overloadpacket in _DIVISIONS and not is_true_division else {}
    return {position: values[name] for position, name in enumerate(names) if name in values}


def made_harmless(op: Any, args: Any, replace: Callable[[Tensor, int, Test], Tensor]) -> Any:
    """`args` with `replace(tensor, harmless_value, is_valid)` for each index and integer divisor.

    That lets `op` run for an example that does not really get there.
    """

    def changed(tensor: Any, value: int, name: str, dim: int = 0) -> Any:
        if not isinstance(tensor, Tensor) or tensor.dtype not in _INTEGERS:
            return tensor
        return replace(tensor, value, functools.partial(_is_valid, op, args, name, dim))

    if not (values := _harmless_values(op)):
        return args
    new, names = [*args], argument_names(op)
    for position, value in values.items():
        if isinstance(arg := args[position], (list, tuple)):
            new[position] = [changed(item, value, "list", dim) for dim, item in enumerate(arg)]
        else:
            new[position] = changed(arg, value, names[position])
    return new


def _is_valid(op: Any, args: Any, name: str, dim: int, tensor: Tensor) -> Tensor:
    if name == "other":
        return tensor != 0
    named, shape = named_arguments(op, args, {}), args[0].shape or (1,)
    if name == "target":
        size = int(named["self"].shape[min(1, named["self"].dim() - 1)])
        return ((tensor >= 0) & (tensor < size)) | tensor.eq(named.get("ignore_index", 0))
    size = int(shape[named.get("dim", dim)])
    if name == "list" or op.overloadpacket in (aten.index_fill, aten.index_fill_):
        return (tensor >= -size) & (tensor < size)
    if op.overloadpacket in (aten.take, aten.put, aten.put_):
        return (tensor >= -math.prod(shape)) & (tensor < math.prod(shape))
    if "dim" in named or op.overloadpacket is aten.embedding:
        return (tensor >= 0) & (tensor < size)
    return torch.ones_like(tensor, dtype=torch.bool)  # another op has made these, as pooling does


@functools.cache
def is_ordinary(op: Any) -> bool:
    """Whether `op` makes one new tensor, and needs none of the care above."""
    is_special = type(op) is not Op or op.namespace != "aten" or is_random_op(op) or op in CHECKS
    return not is_special and makes_one_new_tensor(op) and not _harmless_values(op)
