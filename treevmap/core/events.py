"""Events that tell `explain` and tests what a call did. Check `listeners` before emitting one."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from treevmap.core.frame import current_frame, in_new_frame
from treevmap.core.lines import user_line

EventKind = Literal[
    "call",
    "chunk",
    "run",
    "compiled",
    "not compiled",
    "split",
    "loop",
    "hidden loop",
    "dense gradient",
]


@dataclass(slots=True, eq=False)
class Cause:
    place: Final[str]  # the user's "file:line". If empty, `emit` fills in the running line
    reason: Final[str]
    remedy: Final[str] = ""


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    func: object
    title: str
    # The thread of the outermost call, which differs from the current one in a GPU's backward pass.
    thread: int
    is_inner: bool


@dataclass(frozen=True, slots=True)
class Event:
    kind: EventKind
    call: Call | None
    examples: Sequence[int]  # their numbers in the whole batch of the outermost map concerned
    cause: Cause
    seconds: float | None


listeners: list[Callable[[Event], None]] = []
_NO_CAUSE = Cause("", "")


def emit(
    kind: EventKind, examples: Sequence[int], cause: Cause = _NO_CAUSE, seconds: float | None = None
) -> None:
    cause = Cause(cause.place or user_line(), cause.reason, cause.remedy)
    event = Event(kind, call=current_frame().call, examples=examples, cause=cause, seconds=seconds)
    for listener in tuple(listeners):
        listener(event)


@contextlib.contextmanager
def timed(
    kind: EventKind, cause: Cause = _NO_CAUSE, examples: Sequence[int] | None = None
) -> Iterator[None]:
    """Emit an event with the block's duration. `examples` defaults to those that are running."""
    start = time.perf_counter()
    yield
    if listeners:
        seconds = time.perf_counter() - start
        emit(kind, running_examples() if examples is None else examples, cause, seconds)


def as_one_call(func: object, title: str, work: Callable[[], object]) -> object:
    """Run `work()` so that its events belong to one call of `func`. The last gives the duration."""
    outer, start = current_frame().call, time.perf_counter()

    def told() -> object:
        thread = outer.thread if outer else threading.get_ident()
        current_frame().call = Call(func, title, thread, is_inner=outer is not None)
        try:
            return work()
        finally:
            emit("call", (), seconds=time.perf_counter() - start)

    return in_new_frame(False, told)


def running_examples() -> Sequence[int]:
    level = current_frame().level
    return () if level is None else level.examples()[0]


@contextlib.contextmanager
def listening(listener: Callable[[Event], None]) -> Iterator[None]:
    """`listener` gets the events of all threads."""
    try:
        listeners.append(listener)
        yield
    finally:
        listeners.remove(listener)
