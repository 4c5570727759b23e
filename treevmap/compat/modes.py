"""Dispatch keys that one thread can switch on, to see a few ops at no cost to the others."""

import contextlib
import functools
import operator
import warnings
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
from treevmap.compat.kernels import Op, aten_op
from treevmap.compat.threads import (
    drop_thread_value,
    has_thread_value,
    set_thread_value,
    thread_value,
)
from treevmap.compat.tracing import never_compiled

_libraries: list[torch.library.Library] = []


@functools.cache
def _key(name: str) -> Any:
    return torch._C._dispatch_key_parse(name)


def _register(op: Op, kernel: Callable[..., Any], key: str) -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it overrides a kernel
        library.impl(op, never_compiled(kernel), key, with_keyset=True, allow_override=True)


def _aten_names() -> list[str]:
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


# ---------------------------------------------------------------- random draws

# The key of torch's first vmap, which only random ops stop at.
_DRAWS, _OBSERVERS = "VmapMode", "treevmap.draws"
_RANDOM_WORDS = (
    *("rand", "normal", "uniform", "bernoulli", "dropout", "multinomial", "poisson", "binomial"),
    *("cauchy", "exponential", "geometric", "gamma", "dirichlet", "rrelu", "attention", "rnn"),
)
_handled: set[str] = set()  # ops whose kernel for that key is one of ours
DrawObserver = Callable[[torch.Generator | torch.device], None]


def _source_of_draws(op: Op, args: Any, kwargs: Any) -> torch.Generator | torch.device | None:
    """The op's generator, or the device whose default one it uses. None if it draws nothing."""
    arguments = op._schema.arguments
    given = {a.name: a.default_value for a in arguments if a.has_default_value()}
    given |= dict(zip([a.name for a in arguments], args, strict=False)) | kwargs
    if any(given.get(name, 1) == 0 for name in ("dropout_p", "dropout", "train", "training")):
        return None
    devices = (value.device for value in given.values() if isinstance(value, torch.Tensor))
    return given.get("generator") or given.get("device") or next(devices, torch.device("cpu"))


@functools.cache
def _watch_random_ops() -> None:
    def watch(op: Op, refuses: bool) -> None:
        found = torch.library.get_kernel(op, _key(_DRAWS)) if refuses else None
        below = DispatchKeySet(_key(_DRAWS))

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            observers = thread_value(_OBSERVERS) if has_thread_value(_OBSERVERS) else ()
            if found is not None and not observers:
                return found.call_boxed(keys, *args, **kwargs)
            with torch._C.DisableTorchFunction(), _ExcludeDispatchKeyGuard(below):
                if (source := _source_of_draws(op, args, kwargs)) is not None:
                    for observer in observers:
                        observer(source)
                return op(*args, **kwargs)

        _register(op, kernel, _DRAWS)

    for name in _aten_names():
        refuses = name not in _handled and _dispatch_has_kernel_for_dispatch_key(name, _DRAWS)
        if (refuses or any(word in name for word in _RANDOM_WORDS)) and (op := aten_op(name)):
            is_composite = _dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
            if refuses or (torch.Tag.nondeterministic_seeded in op.tags and not is_composite):
                watch(op, refuses)


def while_observing_draws(op: Op, handler: Callable[..., Any]) -> None:
    """`handler(op, *args)` then runs in place of `op`, which must be a composite."""
    below = DispatchKeySet(_key(_DRAWS))
    _handled.add(op.name())

    def kernel(keys: Any, *args: Any) -> Any:
        result = handler(op, *args) if has_thread_value(_OBSERVERS) else NotImplemented
        return op.redispatch(keys - below, *args) if result is NotImplemented else result

    _register(op, kernel, _DRAWS)


class observing_draws:
    """`observer` is told of each random op of this thread, before it runs."""

    def __init__(self, observer: DrawObserver) -> None:
        self.observer = observer

    def __enter__(self) -> None:
        _watch_random_ops()
        self.outer = thread_value(_OBSERVERS) if has_thread_value(_OBSERVERS) else ()
        set_thread_value(_OBSERVERS, (*self.outer, self.observer))
        self.guard = _IncludeDispatchKeyGuard(_key(_DRAWS))
        self.guard.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self.guard.__exit__(*exception)
        if self.outer:
            set_thread_value(_OBSERVERS, self.outer)
        else:
            drop_thread_value(_OBSERVERS)


def stop_observing_draws() -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_key(_DRAWS), False)
    drop_thread_value(_OBSERVERS)


# ---------------------------------------------------------------- autocast

_ABOVE_TRANSFORMS = "TESTING_ONLY_GenericMode"  # the only free key that comes before functorch's


def _autocast_keys() -> dict[str, str]:
    """By device type."""
    return {d: f"Autocast{torch._C._dispatch_key_for_device(d)}" for d in device_types()}


@functools.cache
def _lift_autocast() -> None:
    def lift(op: Op, casts: dict[str, Any]) -> None:
        ours = DispatchKeySet(_key(_ABOVE_TRANSFORMS))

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

        _register(op, kernel, _ABOVE_TRANSFORMS)

    _libraries.append(library := torch.library.Library("_", "IMPL"))
    library.fallback(torch.library.fallthrough_kernel, _ABOVE_TRANSFORMS)
    keys = _autocast_keys()
    for name in _aten_names():
        own = {
            d: key for d, key in keys.items() if _dispatch_has_kernel_for_dispatch_key(name, key)
        }
        if own and (op := aten_op(name)) is not None:
            lift(
                op, {device: torch.library.get_kernel(op, _key(key)) for device, key in own.items()}
            )


_CASTING = "treevmap.autocast"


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
    off = functools.reduce(operator.or_, [DispatchKeySet(_key(key)) for key in keys.values()])
    above = _IncludeDispatchKeyGuard(_key(_ABOVE_TRANSFORMS))
    with _casting(tuple(keys)), above, _ExcludeDispatchKeyGuard(off):
        return func(*args, **kwargs)
