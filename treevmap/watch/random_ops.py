"""Sees the random ops of one thread, through a dispatch key that costs other threads nothing."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import DispatchKeySet

from treevmap.compat.dispatch import no_function_modes, snapshots_allowed
from treevmap.compat.operators import (
    AT_EACH_VMAP,
    AT_RANDOM_OPS,
    Op,
    aten_names,
    aten_op,
    excluding_keys,
    has_kernel,
    including_key,
    key_named,
    named_arguments,
)
from treevmap.core.frame import current_frame, frame_with
from treevmap.core.installs import RANDOM_OPS, RULES, STREAMS
from treevmap.core.kernels import override

_RANDOM_WORDS = (
    *("rand", "normal", "uniform", "bernoulli", "dropout", "multinomial", "poisson", "binomial"),
    *("cauchy", "exponential", "geometric", "gamma", "dirichlet", "rrelu", "attention", "rnn"),
)
DrawObserver = Callable[[torch.Generator | torch.device], None]


def source_of_draws(op: Op, args: Any, kwargs: Any) -> torch.Generator | torch.device | None:
    """The op's generator, or the device whose default one it uses. None if it draws nothing."""
    given = named_arguments(op, args, kwargs)
    if any(given.get(name, 1) == 0 for name in ("dropout_p", "dropout", "train", "training")):
        return None
    devices = (value.device for value in given.values() if isinstance(value, torch.Tensor))
    return given.get("generator") or given.get("device") or next(devices, torch.device("cpu"))


def _observe(op: Op, is_known_to_torch: bool) -> None:
    found = torch.library.get_kernel(op, key_named(AT_RANDOM_OPS)) if is_known_to_torch else None
    below = DispatchKeySet(key_named(AT_RANDOM_OPS))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        observers, stream = (frame := current_frame()).draw_observers, frame.stream
        if found is not None and not observers:
            return found.call_boxed(keys, *args, **kwargs)
        with no_function_modes(), excluding_keys(below):
            if (source := source_of_draws(op, args, kwargs)) is not None:
                if stream and (drawn := stream.draw(op, args, kwargs)) is not NotImplemented:
                    return drawn
                for observer in observers:
                    observer(source)
            return op(*args, **kwargs)

    RANDOM_OPS.add_kernel(op, AT_RANDOM_OPS, kernel)


def _random_ops() -> Iterator[tuple[Op, bool]]:
    """All random ops, each with whether torch has a kernel for it under our key."""
    for name in aten_names():
        is_known = has_kernel(name, AT_RANDOM_OPS)
        if (is_known or any(word in name for word in _RANDOM_WORDS)) and (op := aten_op(name)):
            is_composite = has_kernel(name, "CompositeImplicitAutograd")
            if is_known or (torch.Tag.nondeterministic_seeded in op.tags and not is_composite):
                yield op, is_known


@RANDOM_OPS.part
def _add_kernels() -> None:
    for op, is_known in _random_ops():
        _observe(op, is_known)


def _from_stream(op: Op, args: Any, kwargs: Any) -> Any:
    """Draw from the stream at vmap's level, as `_observe` sees only unwrapped tensors."""
    if (stream := current_frame().stream) is None or source_of_draws(op, args, kwargs) is None:
        return NotImplemented
    ours = DispatchKeySet(key_named(AT_RANDOM_OPS)).add(key_named(AT_EACH_VMAP))
    with excluding_keys(ours), snapshots_allowed():
        return stream.draw(op, args, kwargs)


@STREAMS.part
def _add_rules() -> None:
    for op, _ in _random_ops():
        is_seen = has_kernel(op.name(), AT_EACH_VMAP) or "_like" in op.name()  # some have no rule
        # Attention has a rule of ours there, and a second Python kernel would call itself.
        if is_seen and (op, AT_EACH_VMAP) not in RULES.handlers:
            override(STREAMS, op, AT_EACH_VMAP, _from_stream)


def while_observing_draws(op: Op, handler: Callable[..., Any]) -> None:
    """While draws are observed, run `handler(op, *args)` in place of the composite `op`."""
    below = DispatchKeySet(key_named(AT_RANDOM_OPS))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_observed = current_frame().draw_observers
        result = handler(op, *args, **kwargs) if is_observed else NotImplemented
        return op.redispatch(keys - below, *args, **kwargs) if result is NotImplemented else result

    RANDOM_OPS.part(lambda: RANDOM_OPS.add_kernel(op, AT_RANDOM_OPS, kernel))


class observing_draws:
    """`observer` is told of each random op of this thread, before it runs."""

    def __init__(self, observer: DrawObserver) -> None:
        self.observer = observer

    def __enter__(self) -> None:
        RANDOM_OPS.install()
        self.change = frame_with(draw_observers=(*current_frame().draw_observers, self.observer))
        self.key = including_key(key_named(AT_RANDOM_OPS))
        self.change.__enter__()
        self.key.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self.key.__exit__(*exception)
        self.change.__exit__(*exception)
