"""Reads iterables once, a bounded number of examples at a time."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, Dataset

from treevmap.examples.reuse import ReuseGuard, Row
from treevmap.examples.signatures import Signatures

_BYTES = 64 << 20
_OF_STREAMS, _OF_LISTS = 1024, 16384  # examples


@dataclass(slots=True, eq=False)
class Window:
    start: int  # the number of its first example
    rows: list[Row] = field(default_factory=list)
    groups: dict[Hashable, list[int]] = field(default_factory=dict)  # positions, by signature
    signatures: Signatures = field(default_factory=Signatures)

    def add(self, row: Row) -> None:
        self.groups.setdefault(self.signatures.of(row), []).append(len(self.rows))
        self.rows.append(row)

    def row(self, number: int) -> Row:
        return self.rows[number - self.start]

    def clear(self) -> None:
        self.rows, self.groups, self.signatures = [], {}, Signatures()


def zipped(iterables: Sequence[Any]) -> Iterator[Row]:
    return zip(*map(_items, iterables), strict=True)


def _items(iterable: Any) -> Any:
    """Many a Dataset never raises IndexError, and relies on its length."""
    is_indexed = issubclass(type(iterable), Dataset) and not hasattr(iterable, "__iter__")
    if is_indexed and hasattr(iterable, "__len__"):
        return map(iterable.__getitem__, range(len(iterable)))
    return iterable


def length_of(iterables: Sequence[Any], batched: bool) -> int | None:
    """The number of examples, if it is known ahead."""
    first = iterables[0]
    if batched:
        is_whole = isinstance(first, DataLoader) and first.batch_size and not first.drop_last
        first = first.sampler if is_whole else None
    try:
        return len(first)
    except TypeError:
        return None


def windows(iterables: Sequence[Any], least: int) -> Iterator[Window]:
    """`least`: how many examples a window should be able to hold. Each is emptied after use."""
    are_lists = all(type(iterable) in (list, tuple) for iterable in iterables)
    most, window = max(least, _OF_LISTS if are_lists else _OF_STREAMS), Window(0)
    guard = None if are_lists else ReuseGuard()
    for row in zipped(iterables):
        for kept in (row,) if guard is None else guard.admit(row, window.start):
            window.add(kept)
        count = len(window.rows)
        if count >= most or (count >= least and window.signatures.bytes >= _BYTES):
            if guard is not None:
                guard.end_window(window.start)
            yield window
            window.clear()
            window.start += count
    for kept in () if guard is None else guard.end_window(window.start):
        window.add(kept)
    if window.rows:
        yield window
