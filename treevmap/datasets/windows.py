"""Reads iterables once, a window at a time, and tells which examples can run together."""

import copy
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset, TensorDataset

from treevmap.compat.tensors import is_dense
from treevmap.containers.dims import Dims
from treevmap.containers.equality import same_values
from treevmap.containers.flatten import DEPTH_LIMIT, Flattener
from treevmap.containers.parents import WEAK
from treevmap.containers.plain import OBJECT, attributes_of
from treevmap.containers.protocol import Container
from treevmap.containers.registry import ATOMS, container_for
from treevmap.containers.search import is_array
from treevmap.containers.spec import Constant
from treevmap.core.errors import Problem
from treevmap.core.spec import TreeSpec
from treevmap.watch.writes import WriteTracker, were_written

# ---------------------------------------------------------------- snapshots
# Keeps copies of items that were read ahead, since a stream may reuse what it has yielded.


class _Fields(Constant):
    """A tensor-free object, such as a cursor, with a snapshot of its attributes."""

    __slots__ = ("fields",)

    def __init__(self, value: object) -> None:
        self.value, self.fields = value, attributes_of(value)

    def __eq__(self, other: object) -> bool:
        if type(other) is not _Fields or self.value is not other.value:
            return False
        return [*map(id, self.fields.values())] == [*map(id, other.fields.values())]

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        is_intact = self == _Fields(self.value)
        return self.value if is_intact else OBJECT.unflatten(self.fields, type(self.value))


class _Reader(Flattener):
    opens_records = True

    def constant(self, value: object, dim: Dims) -> TreeSpec:
        if type(value) in ATOMS:
            return Constant(value)
        if isinstance(value, Iterator):
            raise Problem("cannot be kept, as it may read from the stream itself.")
        if is_array(value) or isinstance(value, (set, bytearray)):
            return Constant(copy.copy(value))
        return _Fields(value) if container_for(type(value)) is OBJECT else Constant(value)


def _read(item: object) -> tuple[list[Tensor], TreeSpec]:
    reader = _Reader()
    return reader.leaves, reader.tree(item, 0)


class Snapshots:
    """The items of one window, as they were when the stream yielded them."""

    def __init__(self) -> None:
        self.latest: dict[int, WriteTracker] = {}  # by the id of the tensor
        self.items: list[tuple[list[Any], int, TreeSpec, list[WriteTracker]]] = []

    def take(self, row: list[Any], column: int) -> bool:
        """Snapshot `row[column]`. If that fails, return False: it must run before the next read."""
        if type(row[column]) in ATOMS:
            return True
        try:
            tensors, spec = _read(row[column])
        except Problem:
            return False
        self.items.append((row, column, spec, [*map(self._value_of, tensors)]))
        return True

    def _value_of(self, tensor: Tensor) -> WriteTracker:
        """Track a tensor by value: a stream can write in ways that torch does not count."""
        earlier = self.latest.get(id(tensor))
        if earlier is None or not same_values(tensor, earlier.values[0]):
            self.latest[id(tensor)] = tracker = WriteTracker([tensor])
            # The clone keeps its autograd history, since it may replace the tensor in the item.
            tracker.values = [tensor.clone()]
        return self.latest[id(tensor)]

    def restore(self) -> None:
        """Put a copy in the place of each item that has changed since it was taken."""
        trackers = [*{id(one): one for *_, held in self.items for one in held}.values()]
        written = {*map(id, itertools.compress(trackers, were_written(trackers)))}
        for row, column, spec, trackers in self.items:
            tensors, now = _read(row[column])
            earlier = [(one.values if id(one) in written else one.tensors)[0] for one in trackers]
            if now != spec or [*map(id, tensors)] != [*map(id, earlier)]:
                row[column] = spec.unflatten(earlier)


# ---------------------------------------------------------------- signatures
# Tells which examples can run together: those of one structure, shapes, dtypes and values.


class Signatures:
    """Gives each example a hashable key. Examples with equal keys may still fail to merge.

    It must not outlive the examples, as it knows objects by their ids.
    """

    def __init__(self) -> None:
        self.bytes = 0  # of the tensors and arrays so far
        self.counted: dict[int, Tensor] = {}
        self.containers: dict[type, Container | None] = {}
        self.known: dict[int, tuple[object, Hashable]] = {}  # for objects that many examples hold
        self.codes: dict[Hashable, int] = {}

    def tensors(self) -> list[Tensor]:
        return [*self.counted.values()]

    def of(self, value: Any, depth: int = 0) -> Hashable:
        cls: Any = type(value)
        if cls is Tensor:
            return self._of_tensor(value)
        if cls in ATOMS:
            return value.hex() if cls is float else (cls, value)
        if depth > DEPTH_LIMIT // 2:
            return id(value)
        if cls is tuple or cls is list:
            return cls, *[self.of(item, depth + 1) for item in value]
        if cls is dict:
            return (
                cls,
                *value,
                *map(type, value),
                *[self.of(item, depth + 1) for item in value.values()],
            )
        if (known := self.known.get(id(value))) is None:
            self.known[id(value)] = value, id(value)  # a placeholder, so that a cycle ends here
            code = self.codes.setdefault(self._of_object(value, depth + 1), len(self.codes))
            known = self.known[id(value)] = value, code
        return known[1]

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        if not is_dense(tensor):
            return id(tensor)
        if id(tensor) not in self.counted:
            self.counted[id(tensor)] = tensor
            self.bytes += tensor.nbytes
        return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad

    def _of_object(self, value: Any, depth: int) -> Hashable:
        cls: Any = type(value)
        if cls not in self.containers:
            self.containers[cls] = container_for(cls)
        container = self.containers[cls]
        if cls in WEAK:  # do not follow a weak reference: it may lead back to its own example
            return id(cls)
        if container is not None and not (container.inferred and isinstance(value, nn.Module)):
            return cls, self.of(container.flatten(value), depth)
        if isinstance(value, Tensor):
            return id(value) if is_lazy(value) else (cls, self._of_tensor(value))
        if isinstance(value, Number):  # by repr, since 0.0 == -0.0
            return cls, repr(value)
        self.bytes += getattr(value, "nbytes", 0) if is_array(value) else 0
        try:
            return cls, hash(value)
        except TypeError:
            return id(value)


# ---------------------------------------------------------------- windows

_BYTES = 64 << 20
_OF_STREAMS, _OF_LISTS = 1024, 16384  # examples

Items = Sequence[object]  # one example: an item from each iterable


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
    """Iterate by length where there is one: many Datasets never raise IndexError."""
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
    """Whether `iterable` makes its items on demand, and so might overwrite one it has yielded."""
    is_built_in = type(iterable).__module__ in ("builtins", "collections")
    is_stored = isinstance(iterable, (Tensor, itertools.repeat)) or type(iterable) is TensorDataset
    return not (is_stored or (is_built_in and isinstance(iterable, Collection)))


def windows(iterables: Sequence[Any], least: int, reads_ahead: bool) -> Iterator[Window]:
    """Yield windows of examples. Each is emptied when the next one is asked for.

    A window has room for `least` examples or more. Without `reads_ahead`, it holds one example,
    unless all iterables are lists or tuples.
    """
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
