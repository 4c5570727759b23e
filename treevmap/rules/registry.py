"""How a rule is written and registered.

A rule gets the arguments of an op as one example sees them. If it returns NotImplemented, torch's
own kernel runs. Ops go by name, and one that this torch lacks is skipped.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_dispatch_modes, raw_access
from treevmap.compat.kernels import (
    ABOVE_TRANSFORMS,
    AT_EACH_VMAP,
    BATCHED,
    Op,
    Test,
    aten_op,
    has_batching_rule,
    innermost_vmap,
    override,
    past_this_level,
)
from treevmap.compat.tensors import has_values
from treevmap.compat.transforms import is_batched, level_of, physical, unwrap_at, wrap_at
from treevmap.compat.wording import forbids_draws, is_out_of_memory
from treevmap.core.errors import Refused
from treevmap.watch.storages import tensors_among

F = TypeVar("F", bound=Callable[..., Any])


class Batch:
    """The vmap level at hand, which has `size` rows."""

    __slots__ = ("level", "size")

    def __init__(self, level: int, size: int) -> None:
        self.level, self.size = level, size

    def maps(self, value: object) -> bool:
        return isinstance(value, Tensor) and level_of(value) == self.level

    def rows(self, tensor: Tensor) -> Tensor:
        """The tensors of all examples along dim 0. A shared one is expanded."""
        rows, dim = unwrap_at(tensor, self.level)
        if dim is None:
            return rows.expand(self.size, *rows.shape)
        return rows.movedim(dim, 0) if dim else rows

    def wrap(self, rows: Tensor, dim: int = 0) -> Tensor:
        return wrap_at(rows, dim % rows.dim(), self.level)

    def fold(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """The examples one after the other along their own `dim`."""
        dim %= tensor.dim()
        return self.rows(tensor).movedim(0, dim).flatten(dim, dim + 1)

    def unfold(self, folded: Tensor, dim: int = 0) -> Tensor:
        dim %= folded.dim()
        return self.wrap(folded.unflatten(dim, (self.size, folded.shape[dim] // self.size)), dim)


def is_any_batched(values: Iterable[object]) -> bool:
    return any(map(is_batched, tensors_among(values)))


def raise_as_one_example(op: Op, *args: Any) -> Any:
    """Let `op` refuse shapes that its batching rule would take. NotImplemented if it accepts."""
    op(*[_zeros_like(arg) if isinstance(arg, Tensor) else arg for arg in args])
    return NotImplemented


def raise_for_any_example(check: Callable[[Tensor], object], values: Tensor) -> None:
    """`check` gets the values of all examples, to raise as the op would. A trace has none."""
    if type(rows := physical(values)) is Tensor and has_values(rows) and rows.numel():
        with raw_access(), no_dispatch_modes():
            check(rows.detach())


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def rule(*names: str, replaces: bool = False, when: Test | None = None) -> Callable[[F], F]:
    """Registers `function(batch, op, *args)` for each vmap level that maps an argument.

    It steps aside where torch has a rule of its own, unless it `replaces` that. `when` is a quick
    test that spares a common op the rest.
    """

    def register(function: F) -> F:
        for op in filter(None, map(aten_op, names)):
            if not has_batching_rule(op.name()):
                override(op, BATCHED, functools.partial(_or_hidden_loop, function))
            elif replaces:
                override(op, BATCHED, functools.partial(_apply, function), when)
        return function

    return register


def early_rule(name: str) -> Callable[[F], F]:
    """A `rule` for an op that torch takes apart before any batching rule is reached."""

    def register(function: F) -> F:
        if (op := aten_op(name)) is not None:
            override(op, AT_EACH_VMAP, functools.partial(_apply, function, is_early=True))
        return function

    return register


def rewrite(*names: str, replaces: bool = False) -> Callable[[F], F]:
    """A `rule` that is written for one example, in other ops: `function(*args)`."""

    def register(function: F) -> F:
        rule(*names, replaces=replaces)(lambda _, __, *args, **kwargs: function(*args, **kwargs))
        return function

    return register


def before_transforms(*names: str) -> Callable[[F], F]:
    """Registers `function(op, *args)` to run before vmap, grad or jvp see the op."""

    def register(function: F) -> F:
        for op in filter(None, map(aten_op, names)):
            override(op, ABOVE_TRANSFORMS, lambda op, args, kwargs: function(op, *args, **kwargs))
        return function

    return register


def decomposition(*names: str) -> Callable[[F], F]:
    """A `rewrite` that `grad` and `jvp` differentiate, so the op's backward needs no rule."""

    def register(function: F) -> F:
        @before_transforms(*names)
        def if_batched(op: Op, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if is_any_batched(args) else NotImplemented

        return function

    return register


def _apply(
    function: Callable[..., Any], op: Op, args: Any, kwargs: Any, is_early: bool = False
) -> Any:
    found = innermost_vmap()
    if found is None or found[1] == 0:
        return NotImplemented
    batch = Batch(*found)
    for value in args:
        if batch.maps(value):
            break
    else:
        if not any(map(batch.maps, tensors_among((*args, *kwargs.values())))):
            return NotImplemented if is_early else past_this_level(op, args, kwargs)
    return function(batch, op, *args, **kwargs)


def _or_hidden_loop(function: Callable[..., Any], op: Op, args: Any, kwargs: Any) -> Any:
    """Where a rule fails, torch's loop gives the answer, or the error that one example gets."""
    try:
        return _apply(function, op, args, kwargs)
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        if isinstance(error, Refused) or is_out_of_memory(error) or forbids_draws(error):
            raise
        return NotImplemented
