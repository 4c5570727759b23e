"""Lets autocast see an op before vmap does, through a dispatch key that one thread switches on."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKeySet

from treevmap.compat.devices import device_types
from treevmap.compat.operators import (
    BATCHED,
    Op,
    aten_names,
    aten_op,
    autocast_key,
    excluding_keys,
    has_kernel,
    including_key,
    is_key_excluded,
    key_named,
)
from treevmap.runtime.frame import current_frame, frame_with
from treevmap.runtime.installs import AUTOCAST

_BEFORE_VMAP = "TESTING_ONLY_GenericMode"  # the only free key that comes before functorch's


def _autocast_keys() -> dict[str, str]:
    """The name of autocast's dispatch key for each device type."""
    return {d: autocast_key(d) for d in device_types()}


def _cast_first(op: Op, casts: dict[str, Any]) -> None:
    """`casts` are autocast's kernels for `op`, by device type."""
    ours = DispatchKeySet(key_named(_BEFORE_VMAP))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        first = next((a for a in (*args, *_listed(args)) if isinstance(a, torch.Tensor)), None)
        device = None if first is None else first.device.type
        # torch excludes this key while one of its batching rules runs. A rule's ops are not cast.
        if is_key_excluded(key_named(BATCHED)):
            with frame_with(autocast_devices=()):
                return op.redispatch(keys - ours, *args, **kwargs)
        if device not in casts or device not in current_frame().autocast_devices:
            return op.redispatch(keys - ours, *args, **kwargs)
        with excluding_keys(ours):
            return casts[device].call_boxed(keys, *args, **kwargs)

    AUTOCAST.add_kernel(op, _BEFORE_VMAP, kernel)


@AUTOCAST.part
def _add_kernels() -> None:
    AUTOCAST.library("_").fallback(torch.library.fallthrough_kernel, _BEFORE_VMAP)
    all_keys = _autocast_keys()
    for name in aten_names():
        keys = {device: key_named(key) for device, key in all_keys.items() if has_kernel(name, key)}
        if keys and (op := aten_op(name)) is not None:
            _cast_first(op, {d: torch.library.get_kernel(op, key) for d, key in keys.items()})


def _listed(args: Any) -> list[Any]:
    return [item for arg in args if isinstance(arg, (list, tuple)) for item in arg]


def with_autocast_first(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func` so that autocast sees the ops of one example, and not those that vmap makes."""
    AUTOCAST.install()
    keys = {d: key for d, key in _autocast_keys().items() if torch.is_autocast_enabled(d)}
    off = functools.reduce(operator.or_, [DispatchKeySet(key_named(key)) for key in keys.values()])
    above = including_key(key_named(_BEFORE_VMAP))
    with frame_with(autocast_devices=tuple(keys)), above, excluding_keys(off):
        return func(*args, **kwargs)
