"""What happens in a call, for whoever listens. An event is only made `if listeners`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from treevmap.runtime.frame import current_frame
from treevmap.runtime.lines import user_line

EventKind = Literal["chunk", "run", "split", "loop", "dense gradient", "compiled", "not compiled"]


@dataclass(frozen=True, slots=True)
class Event:
    kind: EventKind
    line: str  # of the user's code
    examples: Sequence[int]  # their numbers in the whole batch of the outermost map concerned
    reason: str = ""


listeners: list[Callable[[Event], None]] = []


def emit(kind: EventKind, examples: Sequence[int], reason: str = "", line: str = "") -> None:
    event = Event(kind=kind, line=line or user_line(), examples=examples, reason=reason)
    for listener in tuple(listeners):
        listener(event)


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
