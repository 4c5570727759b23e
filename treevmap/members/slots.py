"""A slot is one place in all the members of a stack, such as the first layer of each.

A run builds the slots' values before the rest of the example. The values are appended to the run's
leaves in reverse order, so that slot k is at index -1 - k whatever the number of leaves.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treevmap.containers.flatten import flatten
from treevmap.containers.protocol import Container, register
from treevmap.containers.registry import container_for
from treevmap.containers.search import is_tensor
from treevmap.containers.spec import Constant, Node
from treevmap.containers.standins import ABSENT, class_of
from treevmap.core.errors import Problem
from treevmap.core.program import WRITE_TO_ALIAS, Source
from treevmap.core.rows import Rows
from treevmap.core.spec import TreeSpec

NOTHING = Constant(None)


class Slot(TreeSpec):
    """Stands for the same place in all `members`. `example` is the spec that they merged into.

    An `Ensemble` is stacked already, so it counts as one member whose tensors hold all rows. Its
    slots have `is_stacked` set, and are built from `example` even in a loop.
    """

    __slots__ = ("example", "index", "is_stacked", "members")
    index: int

    def __init__(self, members: Sequence[object], example: TreeSpec = NOTHING) -> None:
        self.members, self.example, self.is_stacked = members, example, False

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        return leaves[self.index]

    def children(self) -> Iterator[tuple[object, TreeSpec]]:
        yield ..., self.example

    def accessor(self, key: object) -> str:
        return ""

    def in_row(self, row: int) -> object:
        """The slot's value for example `row` of a loop. None for slots that a loop never reads."""
        return None

    def is_uneven(self) -> bool:
        """Whether the members differ in a way that `in`, `is` or isinstance would miss."""
        return False


class Common(Slot):
    """One tensor that all members hold. It is not stacked, and may not be written to."""

    __slots__ = ()

    def in_row(self, row: int) -> object:
        return self.members[0]


class Stateful(Slot):
    """An object whose example is watched, because assignments to it must reach the members."""

    __slots__ = ("assigned", "is_common")
    example: Node

    def __init__(self, members: Sequence[object], example: Node, is_common: bool) -> None:
        super().__init__(members, example)
        self.is_common = is_common
        # If `is_stacked`: the values that the function assigned, by key and then by row.
        self.assigned: dict[object, dict[int, object]] = {}

    def in_row(self, row: int) -> object:
        return self.members[0] if self.is_common else None


class Varying(Slot):
    """Values that differ between members and cannot be stacked. The example gets a stand-in."""

    __slots__ = ()

    def is_entry(self) -> bool:
        return any(v is ABSENT or is_tensor(v) or _has_batch_shape(v) for v in self.members)

    def is_uneven(self) -> bool:
        return class_of(self.members) is None and not all(map(is_tensor, self.members))


class Stack(Slot):
    """A stack that is mapped along its members. `problem` says why they do not merge, if so.

    Without a `container`, the members are examples that the caller listed.
    """

    __slots__ = ("container", "problem")

    def __init__(
        self,
        members: Sequence[object],
        example: TreeSpec,
        container: Container | None,
        problem: Problem | None,
    ) -> None:
        super().__init__(members, example)
        self.container, self.problem = container, problem

    def in_row(self, row: int) -> object:
        """The member itself, if assignments should reach it or the caller listed the examples.

        Otherwise a copy, so that keys the function adds do not end up in the member.
        """
        member = self.members[row]
        if self.container is None or is_stateful(member):
            return member
        tensors, spec = flatten(member)
        return spec.unflatten(tensors)

    def is_uneven(self) -> bool:
        return self.container is None and self.problem is not None


class Examples:
    """An argument that lists its examples."""

    def __init__(self, members: Sequence[object]) -> None:
        self.members = members


register(
    Examples,
    lambda examples: ((), (len(examples.members),)),
    lambda _, meta: None,
    batch_shape=lambda meta: meta,
    remove_dim=lambda meta, dim: meta,
    insert_dim=lambda meta, dim, size: meta,
)


def is_stateful(member: object) -> bool:
    """Whether the function's assignments are meant to reach the member."""
    container = container_for(type(member))
    return container is not None and container.update is not None and not container.is_copied


def _has_batch_shape(value: object) -> bool:
    container = container_for(type(value))
    return container is not None and container.batch_shape is not None


# ---------------------------------------------------------------- source

WRITE_TO_COMMON = (
    "is one tensor in several members, and the function writes to it. Give each member its own, "
    'or use mode="loop".'
)


class Members(Source):
    """The same tensor of every member of a stack. Only one chunk is stacked at a time."""

    __slots__ = ("members",)
    dim, gathers = 0, True

    def __init__(self, members: Sequence[Tensor]) -> None:
        self.members = members

    def tensors(self) -> Sequence[Tensor]:
        return self.members

    def must_copy(self, rows: Rows, size: int) -> bool:
        return True

    def copies(self, rows: Rows, size: int) -> Iterator[Tensor]:
        stop = rows.start + rows.count
        for start in range(rows.start, stop, size):
            yield torch.stack([*self.members[start : min(stop, start + size)]])

    def write_back(self, rows: Rows, value: Tensor) -> None:
        for position, row in zip(rows.positions(), value.unbind(), strict=True):
            self.members[position].copy_(row)

    def refuse_write_back(self, aliased: set[int]) -> str | None:
        ids = {*map(id, self.members)}
        if len(ids) < len(self.members):
            return WRITE_TO_COMMON
        return None if ids.isdisjoint(aliased) else WRITE_TO_ALIAS
