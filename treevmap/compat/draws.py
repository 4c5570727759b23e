"""Sees the random ops of one thread, through a dispatch key that costs the others nothing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    DispatchKeySet,
    _dispatch_has_kernel_for_dispatch_key,
    _ExcludeDispatchKeyGuard,
    _IncludeDispatchKeyGuard,
)

from treevmap.compat.kernels import Op, aten_names, aten_op, key_named, register_kernel
from treevmap.compat.threads import (
    drop_thread_value,
    has_thread_value,
    set_thread_value,
    thread_value,
)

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
        found = torch.library.get_kernel(op, key_named(_DRAWS)) if refuses else None
        below = DispatchKeySet(key_named(_DRAWS))

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            observers = thread_value(_OBSERVERS) if has_thread_value(_OBSERVERS) else ()
            if found is not None and not observers:
                return found.call_boxed(keys, *args, **kwargs)
            with torch._C.DisableTorchFunction(), _ExcludeDispatchKeyGuard(below):
                if (source := _source_of_draws(op, args, kwargs)) is not None:
                    for observer in observers:
                        observer(source)
                return op(*args, **kwargs)

        register_kernel(op, kernel, _DRAWS)

    for name in aten_names():
        refuses = name not in _handled and _dispatch_has_kernel_for_dispatch_key(name, _DRAWS)
        if (refuses or any(word in name for word in _RANDOM_WORDS)) and (op := aten_op(name)):
            is_composite = _dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
            if refuses or (torch.Tag.nondeterministic_seeded in op.tags and not is_composite):
                watch(op, refuses)


def while_observing_draws(op: Op, handler: Callable[..., Any]) -> None:
    """`handler(op, *args)` then runs in place of `op`, which must be a composite."""
    below = DispatchKeySet(key_named(_DRAWS))
    _handled.add(op.name())

    def kernel(keys: Any, *args: Any) -> Any:
        result = handler(op, *args) if has_thread_value(_OBSERVERS) else NotImplemented
        return op.redispatch(keys - below, *args) if result is NotImplemented else result

    register_kernel(op, kernel, _DRAWS)


class observing_draws:
    """`observer` is told of each random op of this thread, before it runs."""

    def __init__(self, observer: DrawObserver) -> None:
        self.observer = observer

    def __enter__(self) -> None:
        _watch_random_ops()
        self.outer = thread_value(_OBSERVERS) if has_thread_value(_OBSERVERS) else ()
        set_thread_value(_OBSERVERS, (*self.outer, self.observer))
        self.guard = _IncludeDispatchKeyGuard(key_named(_DRAWS))
        self.guard.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self.guard.__exit__(*exception)
        if self.outer:
            set_thread_value(_OBSERVERS, self.outer)
        else:
            drop_thread_value(_OBSERVERS)


def stop_observing_draws() -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(key_named(_DRAWS), False)
    drop_thread_value(_OBSERVERS)
