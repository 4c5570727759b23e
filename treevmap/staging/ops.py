"""What staging has to know about single ops of torch."""

import functools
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
from treevmap.watch.storages import map_tensors, tensors_among

aten = torch.ops.aten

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
    values |= {"other": 1} if op.overloadpacket in _DIVISIONS else {}
    return {position: values[name] for position, name in enumerate(names) if name in values}


def made_harmless(op: Any, args: Any, replace: Callable[[Tensor, int], Tensor]) -> Any:
    """`args` with `replace(tensor, harmless_value)` for each index and each integer divisor.

    That lets `op` run for an example that does not really get there.
    """

    def change(value: int, tensor: Tensor) -> Tensor:
        is_integer = not (tensor.is_floating_point() or tensor.is_complex())
        return replace(tensor, value) if is_integer and tensor.dtype is not torch.bool else tensor

    if not (values := _harmless_values(op)):
        return args
    return [
        map_tensors(functools.partial(change, values[position]), arg) if position in values else arg
        for position, arg in enumerate(args)
    ]


@functools.cache
def is_ordinary(op: Any) -> bool:
    """Whether `op` makes one new tensor, and needs none of the care above."""
    is_special = type(op) is not Op or op.namespace != "aten" or is_random_op(op) or op in CHECKS
    return not is_special and makes_one_new_tensor(op) and not _harmless_values(op)
