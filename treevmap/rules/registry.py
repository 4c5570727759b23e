"""How a rule is written and registered.

A rule gets the arguments of an op as one example sees them. If it returns NotImplemented, torch's
own kernel runs. Ops go by ATen name, such as "add.Tensor". One that this torch lacks is skipped.

Use `rewrite` if other torch ops can do the job for one example, `decomposition` if the op's
backward lacks a rule too, and `rule` if you need the rows of all examples, which `Level` gives.
The other decorators are for the special cases that their docstrings name.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.compat.devices import autocast_is_on
from treevmap.compat.dispatch import no_autocast, no_dispatch_modes, raw_access
from treevmap.compat.operators import (
    ABOVE_TRANSFORMS,
    AT_EACH_VMAP,
    BATCHED,
    Op,
    aten_op,
    has_batching_rule,
    is_composite,
    past_this_level,
)
from treevmap.compat.tensors import has_values
from treevmap.compat.transforms import (
    forward_ad_is_on,
    innermost_vmap,
    is_batched,
    is_in_batching_rule,
    load_decompositions,
    physical,
)
from treevmap.compat.wording import forbids_draws, is_out_of_memory
from treevmap.core.errors import Refused
from treevmap.core.frame import current_frame
from treevmap.core.installs import AUTOCAST, FACTORS, RULES, TRACED_RULES, Install, Test
from treevmap.core.kernels import override
from treevmap.core.level import Level
from treevmap.core.switches import ON_DEMAND
from treevmap.watch.storages import tensors_among
from treevmap.watch.traits import Trait

F = TypeVar("F", bound=Callable[..., Any])
# This step adds more of torch's own rules, so it must come before ours.
RULES.part(load_decompositions)


def is_any_batched(values: Iterable[object]) -> bool:
    return any(map(is_batched, tensors_among(values)))


def raise_as_one_example(op: Op, *args: Any) -> Any:
    """Run `op` on zeros of one example's shapes, to raise where its batching rule would not.

    Returns NotImplemented if `op` accepts the shapes.
    """
    op(*[_zeros_like(arg) if isinstance(arg, Tensor) else arg for arg in args])
    return NotImplemented


def raise_for_any_example(check: Callable[[Tensor], object], values: Tensor) -> None:
    """Call `check` on the values of all examples, so that it can raise as the op would.

    Does nothing in a trace, which has no values.
    """
    if type(rows := physical(values)) is Tensor and has_values(rows) and rows.numel():
        with raw_access(), no_dispatch_modes():
            check(rows.detach())


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _for_each(names: Iterable[str], add: Callable[[Op], None], install: Install = RULES) -> None:
    install.part(lambda: [*map(add, filter(None, map(aten_op, names)))])


def add_rule(
    op: Op, function: Callable[..., Any], replaces: bool = False, when: Test | None = None
) -> None:
    """Register `function` as the batching rule of `op` now. `rule` calls this at install time."""
    if not has_batching_rule(op.name()):
        override(RULES, op, BATCHED, functools.partial(_or_hidden_loop, function))
    elif replaces:
        override(RULES, op, BATCHED, functools.partial(_apply, function), when)


def rule(*names: str, replaces: bool = False, when: Test | None = None) -> Callable[[F], F]:
    """Registers `function(level, op, *args)` for each vmap level that maps an argument.

    It is skipped if torch has a rule for the op, unless `replaces` is set. `when(args, kwargs)` is
    a quick test that runs first, to keep a common op cheap when the rule does not apply.
    """

    def register(function: F) -> F:
        _for_each(names, lambda op: add_rule(op, function, replaces, when))
        return function

    return register


def rule_on_demand(*names: str, when: Test) -> Callable[[F], F]:
    """A `rule` for a very common op. Its kernel stays off for functions that have not needed it.

    So torch's own rule must either give the same result or raise.
    """

    def register(function: F) -> F:
        def handler(op: Op, args: Any, kwargs: Any) -> Any:
            if is_in_batching_rule():
                return NotImplemented
            for tracer in current_frame().tracers:
                tracer.traits.found |= Trait.ON_DEMAND
            return _apply(function, op, args, kwargs, is_early=True)

        def always_on(install: Install, op: Op) -> None:
            override(install, op, BATCHED, functools.partial(_apply, function), when)

        _for_each(names, lambda op: override(RULES, op, ON_DEMAND, handler, when))
        # A trace cannot switch that key on, and autocast's kernels replace others under it.
        for install in (TRACED_RULES, AUTOCAST):
            _for_each(names, functools.partial(always_on, install), install)
        return function

    return register


def factoring_rule(*names: str, when: Test = lambda *_: True) -> Callable[[F], F]:
    """A `rule` that acts only in a call that may keep gradients as factors."""

    def applies(args: Any, kwargs: Any) -> bool:
        return current_frame().is_factoring and when(args, kwargs)

    def register(function: F) -> F:
        handler = functools.partial(_apply, function)
        _for_each(names, lambda op: override(FACTORS, op, BATCHED, handler, applies), FACTORS)
        return function

    return register


def early_rule(name: str) -> Callable[[F], F]:
    """A `rule` for an op that torch decomposes before any batching rule is reached."""

    def register(function: F) -> F:
        handler = functools.partial(_apply, function, is_early=True)
        _for_each([name], lambda op: override(RULES, op, AT_EACH_VMAP, handler))
        return function

    return register


def rewrite(*names: str, replaces: bool = False) -> Callable[[F], F]:
    """A `rule` that is written for one example, in other ops: `function(*args)`."""

    def register(function: F) -> F:
        rule(*names, replaces=replaces)(lambda _, __, *args, **kwargs: function(*args, **kwargs))
        return function

    return register


def before_transforms(*names: str, install: Install = RULES) -> Callable[[F], F]:
    """Registers `function(op, *args)` to run before vmap, grad or jvp see the op."""

    def register(function: F) -> F:
        def handler(op: Op, args: Any, kwargs: Any) -> Any:
            return function(op, *args, **kwargs)

        _for_each(names, lambda op: override(install, op, ABOVE_TRANSFORMS, handler), install)
        return function

    return register


def decomposition(*names: str) -> Callable[[F], F]:
    """A `rewrite` that `grad` and `jvp` differentiate, so the op's backward needs no rule."""

    def register(function: F) -> F:
        @before_transforms(*names)
        def if_batched(op: Op, *args: Any, **kwargs: Any) -> Any:
            # Most of these ops have no forward-mode derivative, so jvp needs the decomposition too.
            is_needed = is_any_batched(args) or forward_ad_is_on()
            return function(*args, **kwargs) if is_needed else NotImplemented

        return function

    return register


def _apply(
    function: Callable[..., Any], op: Op, args: Any, kwargs: Any, is_early: bool = False
) -> Any:
    found = innermost_vmap()
    if found is None or found[1] == 0:
        return NotImplemented
    level = Level(found[1], number=found[0])
    for value in args:
        if level.maps(value):
            break
    else:
        if not any(map(level.maps, tensors_among((*args, *kwargs.values())))):
            return NotImplemented if is_early else past_this_level(op, args, kwargs)
    # Autocast would cast the ops that the rule calls.
    if autocast_is_on() and not is_composite(op):
        with no_autocast():
            return function(level, op, *args, **kwargs)
    return function(level, op, *args, **kwargs)


def _or_hidden_loop(function: Callable[..., Any], op: Op, args: Any, kwargs: Any) -> Any:
    """Apply a rule. If it fails, leave the op to torch's fallback loop over the examples.

    That loop gives the result, or the error that one example would get.
    """
    try:
        return _apply(function, op, args, kwargs)
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        if isinstance(error, Refused) or is_out_of_memory(error) or forbids_draws(error):
            raise
        return NotImplemented
