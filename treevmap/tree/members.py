"""Stacks that hold their members one by one: lazy tensordicts and ModuleLists.

The members merge into the layout of one example. Each of its leaves is a `Column`, which is
stacked only chunk by chunk.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from treevmap.containers.modules import MODULE
from treevmap.errors import Problem, shorten
from treevmap.protocol import Container, by_key
from treevmap.standins import ABSENT, StandIn, TensorStandIn
from treevmap.tree.equality import same
from treevmap.tree.layout import Constant, Filling, Layout, Node, Part, PerRow, build, step
from treevmap.tree.lookup import container_for
from treevmap.tree.scan import holds_data, is_tensor
from treevmap.tree.walker import Walker


class Column:
    """The same tensor of every member."""

    __slots__ = ("shape", "tensors")

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.shape = (len(tensors), *tensors[0].shape)


class MemberNode(Node):
    """A node whose example is watched, because assignments to it must reach the members."""

    __slots__ = ("members", "number")
    number: int
    members: Sequence[Any]

    def build(self, filling: Filling) -> Any:
        if self.number not in filling.members:  # a module that is used twice is built once
            example = super().build(filling)
            filling.members[self.number] = (self, example, *self.contents(example))
        return filling.members[self.number][1]

    def contents(self, example: Any) -> tuple[dict[Any, Any], Any]:
        children, meta = self.container.flatten(example)
        return dict(by_key(children)), meta


class Stack(Part):
    """A stack that is mapped along its members."""

    def __init__(self, container: Container, members: Sequence[Any]) -> None:
        self.container, self.members = container, members
        self.path = ""  # set by whoever knows where the stack is
        self.paths: dict[int, str] = {}
        self.problem: Problem | None = None
        # Members differ in a way that `in`, `is` or isinstance would not show.
        self.is_uneven = False
        self.was_read = False  # a stand-in was used
        # Whether the function's assignments are meant to reach the members.
        self.is_stateful = getattr(container_for(type(members[0])), "update", None) is not None
        self.last_example = 0  # its id
        self.example: Layout = Constant(None)

    def merge(self, walker: Walker, ties: dict[tuple[int, ...], Layout]) -> None:
        """Add the columns to the walker's leaves. A loop needs none, and may never ask."""
        self.walker, self.ties = walker, ties
        try:
            self.example = self._merge(self.members, "", may_differ=False)
        except Problem as problem:
            self.problem = problem
        del self.walker, self.ties

    def build(self, filling: Filling) -> Any:
        if filling.row is not None:
            example = self._member(filling.row)
        elif self.problem is not None:
            raise Problem(self.problem.text, path=self.path + self.problem.path)
        else:
            example = build(self.example, filling)
        if not is_compiling():
            self.last_example = id(example)
        return example

    def children(self) -> Iterator[tuple[Any, Layout]]:
        yield ..., self.example

    def step(self, key: Any) -> str:
        return ""

    def path_of(self, values: Sequence[Any]) -> str:
        return self.path + self.paths[id(values)]

    def _member(self, row: int) -> Any:
        member = self.members[row]
        if self.is_stateful:
            return member
        walker = Walker()  # new containers around the same tensors, so new keys stay private
        return build(walker.root(member, 0), Filling(walker.leaves))

    def _merge(self, values: Sequence[Any], path: str, may_differ: bool) -> Layout:
        first, tie = values[0], tuple(map(id, values))
        if tie in self.ties:  # tied tensors and modules stay tied
            return self.ties[tie]
        container = _container_of(first)
        if container is None and is_tensor(first):
            if all(_is_like(first, value) for value in values):
                return self.ties.setdefault(tie, self.walker.leaf(Column(values), 0))
            odd = next(row for row, value in enumerate(values) if not _is_like(first, value))
        elif container is not None and _must_open(container, first):
            flats = [container.flatten(v) for v in values if _container_of(v) is container]
            odd = _first_difference([_container_of(value) is container for value in values])
            odd = odd or _first_difference([meta for _, meta in flats])
            odd = odd or _first_difference([len(c) if type(c) is not dict else 0 for c, _ in flats])
            if not odd:
                return self._merge_children(values, container, flats, path)
        elif not (odd := _first_difference(values)):
            if container is None or not self.is_stateful or all(v is first for v in values):
                return Constant(first)
            # Each member has a settings object of its own, which the function may change.
            flats = [container.flatten(first)] * len(values)
            return self._merge_children(values, container, flats, path)
        if not may_differ:
            ours, theirs = _show(first), _show(values[odd])
            theirs = (
                "one with other hooks, metadata or captured values" if ours == theirs else theirs
            )
            raise Problem(
                f"differs between members: {ours} in member 0, but {theirs} "
                f"in member {odd}. Members run as one, so they must agree in structure and "
                'settings. Make them agree, or use mode="auto".',
                path=path,
            )
        self.paths[id(values)] = path
        is_plain = all(type(v) is str for v in values) or all(map(is_tensor, values))
        self.is_uneven = self.is_uneven or not is_plain
        is_entry = any(v is ABSENT or is_tensor(v) or _has_batch_shape(v) for v in values)
        return PerRow((TensorStandIn if is_entry else StandIn)(values, self))

    def _merge_children(
        self, values: Sequence[Any], container: Container, flats: list[Any], path: str
    ) -> Node:
        cls, meta = type(values[0]), flats[0][1]
        is_keyed = isinstance(flats[0][0], dict)
        tables = [by_key(children) for children, _ in flats]
        keys = list({key: None for table in tables for key in table})
        # Only entries of a batch can wait, unread, for the rows to come apart again.
        may_differ = is_keyed and container.batch_shape is not None
        parts = [
            self._merge([t.get(key, ABSENT) for t in tables], path + step(cls, key), may_differ)
            for key in keys
        ]
        node_class = MemberNode if self.is_stateful else Node
        node = node_class(container, cls, meta, keys if is_keyed else None, parts)
        if isinstance(node, MemberNode):
            node.members, node.number = values, len(self.ties)
            self.ties[tuple(map(id, values))] = node
        return node


def _container_of(value: Any) -> Container | None:
    """Within a member, a ModuleList is a module like any other."""
    container = container_for(type(value))
    is_list = isinstance(value, nn.ModuleList) and container is container_for(nn.ModuleList)
    return MODULE if is_list else container


def _must_open(container: Container, value: Any) -> bool:
    return not container.inferred or container is MODULE or holds_data(value)


def _has_batch_shape(value: Any) -> bool:
    container = container_for(type(value))
    return container is not None and container.batch_shape is not None


def _is_like(first: Tensor, value: Any) -> bool:
    return (
        (type(value) is Tensor or (is_tensor(value) and container_for(type(value)) is None))
        and value.shape == first.shape
        and value.dtype == first.dtype
        and value.device == first.device
    )


def _first_difference(values: Sequence[Any]) -> int:
    """The first row that differs from row 0, or 0 if there is none."""
    first = values[0]
    return next((row for row, v in enumerate(values) if not same(first, v, True)), 0)


def _show(value: Any) -> str:
    if value is ABSENT:
        return "nothing"
    if is_tensor(value):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    return shorten(" ".join(repr(value).split()))
