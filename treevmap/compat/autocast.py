"""Lets autocast see an op before vmap does, through a dispatch key that one thread switches on."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _dispatch_has_kernel_for_dispatch_key,
    _dispatch_tls_is_dispatch_key_excluded,
    _ExcludeDispatchKeyGuard,
    _IncludeDispatchKeyGuard,
)

from treevmap.compat.devices import device_types
from treevmap.compat.kernels import Op, aten_names, aten_op, key_named, register_kernel
from treevmap.compat.threads import (
    drop_thread_value,
    has_thread_value,
    set_thread_value,
    thread_value,
)

_CASTING = "treevmap.autocast"
_fallbacks = torch.library.Library("_", "IMPL")
_ABOVE_TRANSFORMS = "TESTING_ONLY_GenericMode"  # the only free key that comes before functorch's


def _autocast_keys() -> dict[str, str]:
    """By device type."""
    return {d: f"Autocast{torch._C._dispatch_key_for_device(d)}" for d in device_types()}


@functools.cache
def _lift_autocast() -> None:
    def lift(op: Op, casts: dict[str, Any]) -> None:
        ours = DispatchKeySet(key_named(_ABOVE_TRANSFORMS))

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            first = next((a for a in (*args, *_listed(args)) if isinstance(a, torch.Tensor)), None)
            device = None if first is None else first.device.type
            # A batching rule that calls this op for another has that key switched off.
            is_in_rule = _dispatch_tls_is_dispatch_key_excluded(DispatchKey.FuncTorchBatched)
            if is_in_rule:
                with _casting(()):
                    return op.redispatch(keys - ours, *args, **kwargs)
            if device not in casts or device not in thread_value(_CASTING):
                return op.redispatch(keys - ours, *args, **kwargs)
            with _ExcludeDispatchKeyGuard(ours):
                return casts[device].call_boxed(keys, *args, **kwargs)

        register_kernel(op, kernel, _ABOVE_TRANSFORMS)

    _fallbacks.fallback(torch.library.fallthrough_kernel, _ABOVE_TRANSFORMS)
    keys = _autocast_keys()
    for name in aten_names():
        own = {
            d: key for d, key in keys.items() if _dispatch_has_kernel_for_dispatch_key(name, key)
        }
        if own and (op := aten_op(name)) is not None:
            lift(
                op,
                {
                    device: torch.library.get_kernel(op, key_named(key))
                    for device, key in own.items()
                },
            )


@contextlib.contextmanager
def _casting(devices: tuple[str, ...]) -> Iterator[None]:
    outer = thread_value(_CASTING) if has_thread_value(_CASTING) else None
    set_thread_value(_CASTING, devices)
    try:
        yield
    finally:
        drop_thread_value(_CASTING) if outer is None else set_thread_value(_CASTING, outer)


def _listed(args: Any) -> list[Any]:
    return [item for arg in args if isinstance(arg, (list, tuple)) for item in arg]


def with_autocast_first(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func` so that autocast sees the ops of one example, and not those that vmap makes."""
    _lift_autocast()
    keys = {d: key for d, key in _autocast_keys().items() if torch.is_autocast_enabled(d)}
    off = functools.reduce(operator.or_, [DispatchKeySet(key_named(key)) for key in keys.values()])
    above = _IncludeDispatchKeyGuard(key_named(_ABOVE_TRANSFORMS))
    with _casting(tuple(keys)), above, _ExcludeDispatchKeyGuard(off):
        return func(*args, **kwargs)
