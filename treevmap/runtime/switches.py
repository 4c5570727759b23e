"""Two spare dispatch keys that come before vmap's. Their kernels cost nothing while they are off.

A key is switched on for one thread, by the first op that needs it, until the running level ends.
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
    set_key_included,
)
from treevmap.compat.replaceable import KEYS_OF_HIGHER_ORDER_OP
from treevmap.runtime.installs import RULES, Install

# The first is on in most calls. The second has the kernels that few calls need.
DTYPES, ON_DEMAND = SPARE_KEYS


@RULES.part
def _let_other_ops_pass() -> None:
    for key in SPARE_KEYS:
        RULES.library("_").fallback(torch.library.fallthrough_kernel, key)
    RULES.replace(KEYS_OF_HIGHER_ORDER_OP, _without_our_keys)


def _without_our_keys(original: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.cond` and its kin are dispatched in Python, which knows none of these keys."""
    first, *others = map(key_named, (*SPARE_KEYS, AT_RANDOM_OPS))
    ours = functools.reduce(DispatchKeySet.add, others, DispatchKeySet(first))
    return lambda *args, **kwargs: original(*args, **kwargs) - ours


def switch_on(key: str, switched: list[str]) -> None:
    """`switched` are the keys that a level switches off when it ends."""
    if not is_key_included(key_named(key)):
        switched.append(key)
        set_key_included(key, True)


def add_switched_kernel(row: Install, op: Op, key: str, handler: Callable[..., Any]) -> None:
    """`handler(op, *args)` runs with `key` off, so that it can call `op` itself."""
    keys = DispatchKeySet(key_named(key))

    def kernel(_: Any, *args: Any, **kwargs: Any) -> Any:
        with excluding_keys(keys), no_function_modes():
            return handler(op, *args, **kwargs)

    row.add_kernel(op, key, kernel)
