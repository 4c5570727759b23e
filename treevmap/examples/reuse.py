"""A stream may fill the same buffer or dict for every example, which a loop would not mind."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from treevmap.compat.tensors import address_of, is_written_unseen, version
from treevmap.containers.plain import is_record
from treevmap.containers.registry import ATOMS, OPAQUE
from treevmap.core.errors import Problem
from treevmap.core.spec import TreeSpec
from treevmap.tree.dims import Dims
from treevmap.tree.equality import same_values
from treevmap.tree.flatten import Flattener
from treevmap.tree.scan import is_array, reachable
from treevmap.tree.spec import Constant

Row = Sequence[object]  # an example's item of each iterable


class _Reader(Flattener):
    def must_open(self, value: object, dim: Dims) -> bool:
        return not isinstance(value, nn.Module) and (
            is_record(value) or super().must_open(value, dim)
        )

    def opaque(self, value: object, dim: Dims) -> TreeSpec:
        return Constant(copy.copy(value) if is_array(value) else value)


def _read(row: Row) -> tuple[list[Tensor], TreeSpec]:
    reader = _Reader()
    return reader.leaves, reader.tree(row, 0, "example")


class _Snapshot:
    """An example as it came."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.tensors, self.spec = _read(row)
        self.values = [*map(Tensor.clone, self.tensors)]
        self.versions = [*map(version, self.tensors)]

    def copy(self) -> Any:
        return self.spec.unflatten(self.values)

    def has_changed(self) -> bool:
        tensors, spec = _read(self.row)
        if spec != self.spec or [*map(id, tensors)] != [*map(id, self.tensors)]:
            return True
        return any(
            (version(tensor) != count or is_written_unseen(tensor))
            and not same_values(tensor, value)
            for tensor, value, count in zip(tensors, self.values, self.versions, strict=True)
        )


def _places(row: Row) -> set[int]:
    """Where a stream could change the example."""
    held = [value for value in reachable(row) if type(value) not in ATOMS]
    held = [value for value in held if not isinstance(value, (tuple, *OPAQUE))]
    return {address_of(value) if isinstance(value, Tensor) else id(value) for value in held}


class ReuseGuard:
    """Watches the first example of each window. If the second changes it, all get copied."""

    def __init__(self) -> None:
        self.first: _Snapshot | None = None
        self.is_held_back = self.shares_places = self.copies = False

    def admit(self, row: Row, start: int) -> list[Row]:
        """The examples that may join the window now."""
        if self.copies:
            return [_Snapshot(row).copy()]
        if (first := self.first) is None:
            self.first, self.is_held_back = _Snapshot(row), True
            return []
        if not self.is_held_back:
            if self.shares_places:
                self._check(first, start)
            return [row]
        self.is_held_back, self.copies = False, first.has_changed()
        if self.copies:
            self.first = None
            return [first.copy(), _Snapshot(row).copy()]
        self.shares_places = not _places(first.row).isdisjoint(_places(row))
        return [first.row, row]

    def end_window(self, start: int) -> list[Row]:
        """Gives the example that was held back, if it is the only one."""
        first, self.first = self.first, None
        if first is not None and self.is_held_back:
            return [first.copy() if first.has_changed() else first.row]
        if first is not None:
            self._check(first, start)
        return []

    def _check(self, first: _Snapshot, number: int) -> None:
        if first.has_changed():
            raise Problem(
                f"example {number} changed while later ones were read, so its iterable reuses "
                "memory. map_over reads ahead: yield a copy of each example."
            )
