"""A stream may change what it has yielded, which a loop would not mind, but reading ahead does."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from treevmap.compat.tensors import address_of, version
from treevmap.containers.attributes import attributes_of
from treevmap.containers.plain import OBJECT, is_record
from treevmap.containers.registry import ATOMS, container_for
from treevmap.core.errors import Problem
from treevmap.core.spec import TreeSpec
from treevmap.tree.dims import Dims
from treevmap.tree.equality import same_values
from treevmap.tree.flatten import Flattener
from treevmap.tree.search import is_array
from treevmap.tree.spec import Constant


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
    def must_open(self, value: object, dim: Dims) -> bool:
        return is_record(value) or super().must_open(value, dim)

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


class _Value:
    """What a tensor held at some time."""

    __slots__ = ("copy", "is_current", "is_reused", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.copy, self.version = tensor, tensor.clone(), version(tensor)
        self.is_reused = False  # then it may be written to in ways that torch does not count
        self.is_current: bool | None = None

    def check(self) -> bool:
        if self.is_current is None:
            is_untouched = not self.is_reused and version(self.tensor) == self.version
            self.is_current = is_untouched or same_values(self.tensor, self.copy)
        return self.is_current


class Snapshots:
    """Of the items of one window."""

    def __init__(self) -> None:
        self.latest: dict[int, _Value] = {}  # by address
        self.items: list[tuple[list[Any], int, TreeSpec, list[_Value]]] = []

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

    def _value_of(self, tensor: Tensor) -> _Value:
        earlier = self.latest.get(address := address_of(tensor))
        if earlier is not None:
            earlier.is_reused = True
            if earlier.tensor is tensor and same_values(tensor, earlier.copy):
                return earlier
        self.latest[address] = value = _Value(tensor)
        return value

    def restore(self) -> None:
        """Put a copy in the place of each item that has changed since it was taken."""
        for row, column, spec, values in self.items:
            tensors, now = _read(row[column])
            if now != spec or any(
                tensor is not value.tensor or not value.check()
                for tensor, value in zip(tensors, values, strict=True)
            ):
                row[column] = spec.unflatten([v.tensor if v.check() else v.copy for v in values])
