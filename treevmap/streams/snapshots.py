"""Keeps copies of items that were read ahead, since a stream may reuse what it has yielded."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from treevmap.containers.attributes import attributes_of
from treevmap.containers.plain import OBJECT
from treevmap.containers.registry import ATOMS, container_for
from treevmap.core.errors import Problem
from treevmap.core.spec import TreeSpec
from treevmap.tree.dims import Dims
from treevmap.tree.equality import same_values
from treevmap.tree.flatten import Flattener
from treevmap.tree.search import is_array
from treevmap.tree.spec import Constant
from treevmap.watch.writes import WriteTracker, were_written


class _Fields(Constant):
    """An object without tensors, such as a cursor, and what its fields were."""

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
        """False if the item cannot be kept, so that it has to run before the stream goes on."""
        if type(row[column]) in ATOMS:
            return True
        try:
            tensors, spec = _read(row[column])
        except Problem:
            return False
        self.items.append((row, column, spec, [*map(self._value_of, tensors)]))
        return True

    def _value_of(self, tensor: Tensor) -> WriteTracker:
        """A stream can write in ways that torch does not count, so only values tell."""
        earlier = self.latest.get(id(tensor))
        if earlier is None or not same_values(tensor, earlier.values[0]):
            self.latest[id(tensor)] = tracker = WriteTracker([tensor])
            tracker.values = [tensor.clone()]  # with its history, as it may take the tensor's place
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
