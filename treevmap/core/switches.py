"""Two spare dispatch keys that come before vmap's.

A key's kernels cost nothing while it is off. A level switches it on for one thread, either on entry
or at the first op that needs it, and off again on exit.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKeySet

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.operators import (
    AT_RANDOM_OPS,
    SPARE_KEYS,
    Op,
    excluding_keys,
    is_key_included,
    key_named,
    places_without_numbers,
    set_key_included,
)
from treevmap.compat.replaceable import BACKWARD_OF_FUNCTION, KEYS_OF_HIGHER_ORDER_OP, RUN_BACKWARD
from treevmap.core.frame import current_frame
from treevmap.core.installs import RULES, Install

# The first is on in most calls. The second has the kernels that few calls need.
DTYPES, ON_DEMAND = SPARE_KEYS


@RULES.part
def _let_other_ops_pass() -> None:
    for key in SPARE_KEYS:
        RULES.library("_").fallback(torch.library.fallthrough_kernel, key)
    RULES.replace(KEYS_OF_HIGHER_ORDER_OP, _without_our_keys)


def _without_our_keys(original: Callable[..., Any]) -> Callable[..., Any]:
    """Hide our keys from ops like `torch.cond`, whose dispatcher in Python does not know them."""
    first, *others = map(key_named, (*SPARE_KEYS, AT_RANDOM_OPS))
    ours = functools.reduce(DispatchKeySet.add, others, DispatchKeySet(first))
    return lambda *args, **kwargs: original(*args, **kwargs) - ours


@RULES.part
def _spare_torchs_derivatives() -> None:
    """Switch the dtype rules off in torch's backward formulas.

    Under `grad`, those pass Python numbers in a form that no Python kernel can receive. They need
    no such rule, as the forward pass has made the casts.
    """
    RULES.replace(RUN_BACKWARD, functools.partial(_with_dtype_rules, False))
    RULES.replace(BACKWARD_OF_FUNCTION, with_dtype_rules)


def _with_dtype_rules(are_on: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if current_frame().level is None or is_key_included(key_named(DTYPES)) == are_on:
            return function(*args, **kwargs)
        try:
            set_key_included(DTYPES, are_on)
            return function(*args, **kwargs)
        finally:
            set_key_included(DTYPES, not are_on)

    return call


def with_dtype_rules(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap user code that runs in a backward pass, so that the dtype rules are on again for it."""
    return _with_dtype_rules(True, function)


def switch_on(key: str, switched: list[str]) -> None:
    """Switch `key` on if it is off, and list it in `switched` for the level to switch off later."""
    if not is_key_included(key_named(key)):
        switched.append(key)
        set_key_included(key, True)


def switched_off() -> Any:
    return excluding_keys(DispatchKeySet(key_named(DTYPES)).add(key_named(ON_DEMAND)))


def add_switched_kernel(install: Install, op: Op, key: str, handler: Callable[..., Any]) -> None:
    """`handler(op, *args)` runs with `key` off, so that it can call `op` itself."""
    keys, places = DispatchKeySet(key_named(key)), places_without_numbers(op)

    def kernel(_: Any, *args: Any, **kwargs: Any) -> Any:
        with excluding_keys(keys), no_function_modes():
            for place in places:  # torch's own code has passed a number in place of a tensor
                if not isinstance(args[place], torch.Tensor):
                    return op.overloadpacket(*args, **kwargs)
            return handler(op, *args, **kwargs)

    install.add_kernel(op, key, kernel)
