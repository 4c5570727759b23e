"""The frame: all that kernels and watchers need to know of the call that they run in.

It lives in torch's thread state, so a device's backward thread sees it too.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from treevmap.compat.ambient import ambient_state, restore_ambient_state
from treevmap.compat.operators import AT_RANDOM_OPS, SPARE_KEYS, set_key_included
from treevmap.compat.threads import (
    drop_thread_value,
    has_thread_value,
    set_thread_value,
    thread_value,
)
from treevmap.runtime.installs import release_all
from treevmap.runtime.lines import is_raised_by_user

T = TypeVar("T")
_KEY = "treevmap.frame"


class Frame:
    """A new frame starts with the values of the one around it."""

    is_call = False  # False around a `cond` or a `kernel` that plain torch.vmap runs
    handled: BaseException | None = None  # what the caller was handling when the call began
    call: Any = None  # the `Call` that events belong to, while anyone listens
    level: Any = None  # the innermost `Level` that treevmap has opened
    draw_observers: tuple[Callable[[Any], None], ...] = ()  # told of each random op
    stream: Any = None  # the `Stream` that random ops draw from, in place of torch's generators
    uneven_draws: list[Any] | None = None  # see `forbid_later_draws`
    has_default_dtypes = False  # whether the call is known to meet no others
    auto_runs: tuple[Any, ...] = ()  # the `Context` of each run of auto mode
    tracers: tuple[Any, ...] = ()  # the `Tracer` of each strict run that has one
    inputs: Sequence[Tensor] = ()  # of the run, whose precision a Python float takes
    is_in_loop = False  # whether a `while_loop` or a `scan` is running
    has_large_ints = False  # whether a Python int in control flow has come near overflowing
    inferred_types: dict[Any, Any] | None = None  # of branches and steps that no example took
    recorder: Any = None  # the `Recorder` that takes down the run, to compile it
    on_flow: Callable[[bool], None] | None = None  # told of control flow, and if Dynamo traces it
    on_large_gradient: Callable[[bool], None] | None = None  # the same, for weights to factor
    derivative: Any = None  # the innermost `Derivative` that treevmap is taking
    local: Any = None  # the `Locals` that stand for DTensors while a shard is mapped
    is_factoring = False  # whether products may be kept as factors
    is_fixed_size = False  # whether what is allocated now does not grow with the chunk
    is_made_up = False  # whether the example only stands in for an empty batch
    mapped_rnns: list[Any] | None = None  # the RNNs that have cached mapped weights


_OUTSIDE = Frame()


def current_frame() -> Frame:
    return thread_value(_KEY) if has_thread_value(_KEY) else _OUTSIDE


def is_in_call() -> bool:
    return current_frame().is_call


def refuse_recording(reason: str) -> None:
    """For code that gets at the values of tensors without an op, which a record would miss."""
    if (recorder := current_frame().recorder) is not None:
        recorder.refuse(reason)


def in_new_frame(is_call: bool, work: Callable[..., T], *args: Any) -> T:
    """`work(*args)`. However that ends, torch's state is then as it was before."""
    found, frame, outer = ambient_state(), Frame(), current_frame()
    if outer is not _OUTSIDE:
        vars(frame).update(vars(outer))
        frame.is_in_loop &= not is_call
    frame.is_call, frame.handled = is_call or outer.is_call, sys.exception()
    try:
        set_thread_value(_KEY, frame)
        result = work(*args)
        drop_thread_value(_KEY) if outer is _OUTSIDE else set_thread_value(_KEY, outer)
        return result
    except BaseException as error:
        interrupt = interrupt_behind(error)
        if interrupt is not None:  # it may have come between a change and its undoing
            restore_ambient_state(found, interrupt, error)
            set_key_included(AT_RANDOM_OPS, bool(outer.draw_observers))
            for key in SPARE_KEYS if outer.level is None else ():
                set_key_included(key, False)
            for tracer in reversed(frame.tracers[len(outer.tracers) :]):
                tracer.stop()
        release_all(frame)
        drop_thread_value(_KEY) if outer is _OUTSIDE else set_thread_value(_KEY, outer)
        if interrupt is None or interrupt is error:
            raise
        raise interrupt from None


def begin_frame(**values: object) -> Callable[[], None]:
    """A frame for code that has no block to put it around. The result ends it."""
    frame, outer = Frame(), current_frame()
    vars(frame).update(vars(outer), **values)
    set_thread_value(_KEY, frame)
    return lambda: drop_thread_value(_KEY) if outer is _OUTSIDE else set_thread_value(_KEY, outer)


def interrupt_behind(error: BaseException | None) -> BaseException | None:
    """The Ctrl-C that `error` is, or that made one of torch's cleanups fail with `error`."""
    while error is not None and error is not current_frame().handled:
        if isinstance(error, KeyboardInterrupt):
            return error
        error = None if is_raised_by_user(error) else error.__context__
    return None


class frame_with:
    """Changes fields of the current frame for the length of a `with` block."""

    def __init__(self, **values: object) -> None:
        self.values = values

    def __enter__(self) -> None:
        self.frame = current_frame()
        assert self.frame is not _OUTSIDE
        self.before = {name: getattr(self.frame, name) for name in self.values}
        vars(self.frame).update(self.values)

    def __exit__(self, *exception: object) -> None:
        vars(self.frame).update(self.before)
