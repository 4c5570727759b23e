"""Reads iterables once, a bounded number of examples at a time."""

import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from treevmap.streams.signatures import Signatures
from treevmap.streams.snapshots import Snapshots

_BYTES = 64 << 20
_OF_STREAMS, _OF_LISTS = 1024, 16384  # examples

Items = Sequence[object]  # an example's item of each iterable


@dataclass(slots=True, eq=False)
class Window:
    start: int  # the number of its first example
    rows: list[Items] = field(default_factory=list)
    groups: dict[Hashable, list[int]] = field(default_factory=dict)  # positions, by signature
    signatures: Signatures = field(default_factory=Signatures)

    def add(self, row: Items) -> None:
        self.groups.setdefault(self.signatures.of(row), []).append(len(self.rows))
        self.rows.append(row)

    def row(self, number: int) -> Items:
        return self.rows[number - self.start]

    def clear(self) -> None:
        self.rows, self.groups, self.signatures = [], {}, Signatures()


def zipped(iterables: Sequence[Any]) -> Iterator[Items]:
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


def _is_stream(iterable: object) -> bool:
    """Whether it makes each item when asked, and so might refill the last one."""
    is_built_in = type(iterable).__module__ in ("builtins", "collections")
    is_stored = isinstance(iterable, (Tensor, itertools.repeat)) or type(iterable) is TensorDataset
    return not (is_stored or (is_built_in and isinstance(iterable, Collection)))


def windows(iterables: Sequence[Any], least: int, reads_ahead: bool) -> Iterator[Window]:
    """Yields windows with room for `least` examples or more. Each is emptied after its use."""
    are_lists = all(type(iterable) in (list, tuple) for iterable in iterables)
    most = max(least, _OF_LISTS if are_lists else _OF_STREAMS) if reads_ahead or are_lists else 1
    streams = [column for column, source in enumerate(iterables) if most > 1 and _is_stream(source)]
    rows, window = zipped(iterables), Window(0)
    while True:
        snapshots = Snapshots()
        for row in map(list, itertools.islice(rows, most)):
            window.add(row)
            if streams and not all(snapshots.take(row, column) for column in streams):
                break
            if window.signatures.bytes >= _BYTES and len(window.rows) >= least:
                break
        if not window.rows:
            return
        snapshots.restore()
        del snapshots, row
        yield window
        window.start += len(window.rows)
        window.clear()
