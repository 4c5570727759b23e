"""Remembers a setback, such as running out of memory, for more calls each time that it recurs."""

from collections.abc import Hashable
from typing import Any, NamedTuple

_LONGEST = 64  # calls
_MOST_KEYS = 64


def remember(table: dict[Any, Any], key: Hashable, value: object) -> None:
    """Add to a table of bounded size."""
    if key not in table and len(table) >= _MOST_KEYS:
        table.clear()  # atomic, so threads need no lock, which Ctrl-C could leave held
    table[key] = value


class Setback(NamedTuple):
    value: int
    calls_left: int
    calls: int


class Backoff:
    """Setbacks by key. One lasts `shortest` calls, and doubles if it recurs after expiring."""

    def __init__(self, shortest: int) -> None:
        self.shortest = shortest
        self.setbacks: dict[Hashable, Setback] = {}

    def begin_call(self, key: Hashable) -> int | None:
        """The value of the setback that is in force for this call, if any."""
        setback = self.setbacks.get(key)
        if setback is None or not setback.calls_left:
            return None
        self.setbacks[key] = setback._replace(calls_left=setback.calls_left - 1)
        return setback.value

    def note(self, key: Hashable, value: int = 0) -> None:
        old = self.setbacks.get(key)
        calls = self.shortest if old is None else old.calls * (1 if old.calls_left else 2)
        calls = min(_LONGEST, calls)
        remember(self.setbacks, key, Setback(value, calls_left=calls, calls=calls))
