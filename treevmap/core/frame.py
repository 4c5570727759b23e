"""The frame: all that kernels and watchers need to know of the call that they run in.

It lives in torch's thread state, so a device's backward thread sees it too.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from treevmap.compat.operators import AT_RANDOM_OPS, SPARE_KEYS, set_key_included
from treevmap.compat.thread_state import (
    ambient_state,
    drop_thread_value,
    has_thread_value,
    restore_ambient_state,
    set_thread_value,
    thread_value,
)
from treevmap.core.installs import release_all
from treevmap.core.lines import is_raised_by_user

if TYPE_CHECKING:
    from treevmap.auto.context import Context
    from treevmap.compile.recorder import Recorder
    from treevmap.core.events import Call
    from treevmap.core.level import Level
    from treevmap.flow.promotion import TreeType
    from treevmap.ranks.local import Locals
    from treevmap.seeds.stream import Stream
    from treevmap.transforms.reverse import Derivative
    from treevmap.watch.draws import RngSnapshot
    from treevmap.watch.random_ops import DrawObserver
    from treevmap.watch.tracer import Tracer

T = TypeVar("T")
_KEY = "treevmap.frame"


class Frame:
    """A new frame starts with the values of the one around it. Each feature has its own fields."""

    is_call = False  # False around a `cond` or a `kernel` that plain torch.vmap runs
    handled: BaseException | None = None  # the exception that the caller was handling at entry
    level: "Level | None" = None  # the innermost vmap level that treevmap has opened
    inputs: Sequence[Tensor] = ()  # the tensors of the chunk that is running
    is_made_up = False  # whether the example is a dummy, as for an empty batch

    # Modes
    tracers: "tuple[Tracer, ...]" = ()  # of the running strict runs
    has_default_dtypes = False  # whether the call is known to meet only default dtypes
    is_undemanding = False  # whether the kernels under `ON_DEMAND` can stay off
    auto_runs: "tuple[Context, ...]" = ()
    mapped_rnns: "list[nn.RNNBase] | None" = None  # RNNs whose weight cache holds mapped tensors

    # Random numbers
    stream: "Stream | None" = None  # random ops draw from it, in place of torch's generators
    draw_observers: "tuple[DrawObserver, ...]" = ()
    uneven_draws: "list[RngSnapshot] | None" = None  # see `forbid_later_draws`

    # Control flow
    is_in_loop = False  # whether a `while_loop` or a `scan` is running
    has_large_ints = False  # whether a Python int has come near overflowing
    # The result types of branches that no example took, found by dry runs.
    inferred_types: "dict[Hashable, TreeType | None] | None" = None

    # compile=
    recorder: "Recorder | None" = None
    checks_state = False  # whether to look for changes to Python objects while recording

    # Gradients
    derivative: "Derivative | None" = None  # the innermost that treevmap is taking
    is_factoring = False  # whether products may be kept as factors
    chunk_size = 0  # the size of a full chunk, while `is_factoring`

    call: "Call | None" = None  # for `explain`: what events belong to
    local: "Locals | None" = None  # for sharded calls: the local tensor of each DTensor
    is_fixed_size = False  # for memory budgets: whether new memory is the same for any chunk size


_OUTSIDE = Frame()


def current_frame() -> Frame:
    return thread_value(_KEY) if has_thread_value(_KEY) else _OUTSIDE


def is_in_call() -> bool:
    return current_frame().is_call


def refuse_recording(reason: str) -> None:
    """Stop `compile=` from recording, for code with an effect that a record of ops would miss."""
    if (recorder := current_frame().recorder) is not None:
        recorder.refuse(reason)


def in_new_frame(is_call: bool, work: Callable[..., T], *args: Any) -> T:
    """Call `work(*args)` in a new frame. However it ends, torch's state is restored after it."""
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
        if interrupt is not None:  # Ctrl-C may have come between a change and its undoing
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
    """Open a frame where no `with` block fits. Call the result to close it."""
    frame, outer = Frame(), current_frame()
    vars(frame).update(vars(outer), **values)
    set_thread_value(_KEY, frame)
    return lambda: drop_thread_value(_KEY) if outer is _OUTSIDE else set_thread_value(_KEY, outer)


def interrupt_behind(error: BaseException | None) -> BaseException | None:
    """The KeyboardInterrupt that is `error`, or that made a cleanup in torch raise `error`."""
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
