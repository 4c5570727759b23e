"""Two spare dispatch keys that come before vmap's. Their kernels cost nothing while they are off.

A key is switched on for one thread, by the first op that needs it, until the running level ends.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKeySet

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.operators import (
    SPARE_KEYS,
    Op,
    excluding_keys,
    is_key_included,
    key_named,
    set_key_included,
)
from treevmap.runtime.installs import RULES, Install

# The first is on in most calls. The second has the kernels that few calls need.
DTYPES, ON_DEMAND = SPARE_KEYS


@RULES.part
def _let_other_ops_pass() -> None:
    for key in SPARE_KEYS:
        RULES.library("_").fallback(torch.library.fallthrough_kernel, key)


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
