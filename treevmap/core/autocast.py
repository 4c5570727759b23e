"""Makes autocast see each op as a loop would call it, before vmap rewrites it for the batch."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat.devices import device_types
from treevmap.compat.dispatch import no_autocast
from treevmap.compat.operators import (
    Op,
    aten_names,
    aten_op,
    autocast_key,
    has_kernel,
    is_composite,
    key_named,
)
from treevmap.compat.transforms import is_in_batching_rule
from treevmap.core.frame import current_frame
from treevmap.core.installs import AUTOCAST, RULES
from treevmap.core.switches import DTYPES, ON_DEMAND, add_switched_kernel, switch_on

_SPLIT_BY_VMAP = {f"aten::{name}" for name in ("dot", "vdot", "mv", "addmv")}


def cast_before_vmap(switched: list[str]) -> None:
    AUTOCAST.install()
    switch_on(ON_DEMAND, switched)
    switch_on(DTYPES, switched)


def _cast(casts: dict[str, Any], op: Op, *args: Any, **kwargs: Any) -> Any:
    """Apply autocast to `op`. `casts` holds autocast's own kernels for it, by device type."""
    if is_in_batching_rule():
        with no_autocast():
            return op(*args, **kwargs)
    listed = [item for arg in args if isinstance(arg, (list, tuple)) for item in arg]
    devices = (value.device.type for value in (*args, *listed) if isinstance(value, Tensor))
    device = next((d for d in devices if d in casts and torch.is_autocast_enabled(d)), None)
    if device is None:
        # In a loop, autocast acts on the parts of a composite op, so it stays on for those ops. It
        # must not act on the ops that vmap makes of any other op, such as `dot`.
        with contextlib.nullcontext() if is_composite(op) else no_autocast():
            return op(*args, **kwargs)
    return casts[device].call_boxed(torch.DispatchKeySet(_key_of(device)), *args, **kwargs)


def _key_of(device: str) -> Any:
    return key_named(autocast_key(device))


@AUTOCAST.part
def _add_kernels() -> None:
    keys = {device: autocast_key(device) for device in device_types()}
    for name in aten_names():
        devices = [device for device, key in keys.items() if has_kernel(name, key)]
        if (devices or name in _SPLIT_BY_VMAP) and (op := aten_op(name)) is not None:
            casts = {device: torch.library.get_kernel(op, _key_of(device)) for device in devices}
            add_switched_kernel(AUTOCAST, op, ON_DEMAND, functools.partial(_cast, casts))


@RULES.part
def _see_autocast_begin() -> None:
    def entering(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def __enter__(autocast: Any) -> Any:
            if not is_compiling() and (level := current_frame().level) is not None:
                cast_before_vmap(level.switched)
            return original(autocast)

        return __enter__

    RULES.replace((torch.autocast, "__enter__"), entering)
