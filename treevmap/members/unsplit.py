"""Batched values that are later split into one object for each row."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from treevmap.compat.tensors import requires_grad
from treevmap.compat.transforms import is_batched
from treevmap.containers.dims import Dims
from treevmap.containers.flatten import Flattener, Plan
from treevmap.containers.protocol import Children, Container
from treevmap.containers.search import captured_by, is_array, tensors_in
from treevmap.containers.spec import Constant, CopiedForEachRun, Gappy, Node
from treevmap.containers.standins import StandIn, value_in_row
from treevmap.core.errors import Problem
from treevmap.core.output import PerRow, Stacked
from treevmap.core.rows import Rows
from treevmap.core.spec import TreeSpec
from treevmap.members.examples import MemberExamples
from treevmap.members.slots import Stateful


class UnsplitReader(Flattener):
    """Flattens a batched value. Tensors get dim 0, and the stand-ins of `members` get dim None."""

    def __init__(
        self, members: MemberExamples | None, has_rows: Callable[[Tensor], bool], portable: bool
    ) -> None:
        super().__init__(portable)
        self.members, self.has_rows = members, has_rows

    def pairs(self) -> Iterator[tuple[Any, int | None]]:
        return zip(self.leaves, self.dims, strict=True)

    def plan(
        self, value: object, container: Container, children: Children, meta: object, dim: Dims
    ) -> TreeSpec | Plan:
        if not children and isinstance(value, Tensor) and self.has_rows(value):
            return self.leaf(value, dim)
        return meta, dim, None

    def node(self, value: object, container: Container, dim: Dims) -> TreeSpec:
        start = len(self.dims)
        node = super().node(value, container, dim)
        if type(node) is Node and node.keys is not None and None in self.dims[start:]:
            return Gappy(container, node.cls, node.meta, node.keys, node.parts)
        return node

    def opaque(self, value: object, dim: Dims) -> TreeSpec:
        held = [] if self.portable else tensors_in([value, captured_by(value)])
        if any(is_batched(tensor) and self.has_rows(tensor) for tensor in held):
            raise Problem(
                f"is a {type(value).__name__} that holds a mapped tensor out of reach. Return the "
                "tensor itself, or in a list or dict."
            )
        is_mutable = not self.portable and (is_array(value) or isinstance(value, (set, bytearray)))
        return CopiedForEachRun(value, copy.copy) if is_mutable else Constant(value)

    def stand_in(self, value: StandIn, dim: Dims) -> TreeSpec:
        is_ours = self.members is not None and self.members.made(value)
        return self.leaf(value, None) if is_ours else Constant(value)


class Unsplit(PerRow):
    """One object for each row, built late so that a compiled graph need not count the rows."""

    __slots__ = ("leaves", "spec", "varies")

    def __init__(
        self,
        join: Callable[[list[object]], object],
        spec: TreeSpec,
        leaves: Sequence[Stacked | StandIn],
    ) -> None:
        self.join, self.spec, self.leaves, self.varies = join, spec, leaves, len(leaves) > 0

    def objects(self, rows: Rows, copies: bool = False) -> list[object]:
        positions = rows.positions()
        columns: list[Sequence[object]] = []
        for leaf in self.leaves:
            if type(leaf) is not Stacked:
                columns.append([value_in_row(leaf, row) for row in positions])  # type: ignore[arg-type]
            elif copies or requires_grad(leaf.tensor):  # autograd forbids writes to unbind's views
                columns.append([row.clone() for row in leaf.tensor.unbind()])
            else:
                columns.append(leaf.tensor.unbind())
        return [self.spec.unflatten([column[i] for column in columns]) for i in range(rows.count)]

    def tensors(self) -> Sequence[Tensor]:
        return [leaf.tensor for leaf in self.leaves if type(leaf) is Stacked]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Unsplit":
        given = iter(tensors)
        leaves = [Stacked(next(given), 0) if type(x) is Stacked else x for x in self.leaves]
        return Unsplit(self.join, self.spec, leaves)


class MemberAssignment:
    """`changed` holds the children that the function assigned to the example of `slot`."""

    def __init__(self, slot: Stateful, changed: Unsplit, removed: list[object], rows: Rows) -> None:
        self.slot, self.changed, self.removed, self.rows = slot, changed, removed, rows

    def __call__(self) -> None:
        update: Any = self.slot.example.container.update
        values: list[Any] = self.changed.objects(self.rows, copies=True)
        for row, changed in zip(self.rows.positions(), values, strict=True):
            if not self.slot.is_stacked:
                member: Any = self.slot.members[row]
                update(member, changed)
                for key in self.removed:
                    del member[key]
                continue
            for key, value in changed.items():  # they are stacked when all rows have run
                self.slot.assigned.setdefault(key, {})[row] = value
