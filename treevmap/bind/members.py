"""Stacks that hold their members one by one: lazy tensordicts and ModuleLists.

The members merge into the spec of one example, whose leaves are `Members` sources. A run makes
some parts of that example ahead of the rest, as `Step`s. Their values follow the run's leaves in
reverse, so that step k is at index -1 - k whatever the number of leaves.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treevmap.chunks.sources import Members
from treevmap.compat.tensors import as_plain_tensor
from treevmap.containers.modules import MODULE
from treevmap.containers.protocol import Container, by_key
from treevmap.containers.registry import container_for
from treevmap.containers.standins import ABSENT
from treevmap.containers.subclasses import SUBCLASS
from treevmap.core.errors import Problem, shorten
from treevmap.core.spec import Leaf, TreeSpec
from treevmap.tree.equality import same
from treevmap.tree.flatten import flatten
from treevmap.tree.scan import holds_data, is_tensor
from treevmap.tree.spec import Constant, Node, step


class Step(TreeSpec):
    """Stands for the same place in all `members`. `example` is the spec that they merged into."""

    __slots__ = ("example", "index", "members")

    def __init__(self, index: int, members: Sequence[object], example: TreeSpec) -> None:
        self.index, self.members, self.example = index, members, example

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        return leaves[self.index]

    def children(self) -> Iterator[tuple[object, TreeSpec]]:
        yield ..., self.example

    def step(self, key: object) -> str:
        return ""

    def is_uneven(self) -> bool:
        """Whether the members differ in a way that `in`, `is` or isinstance would miss."""
        return False


class Stateful(Step):
    """An object whose example is watched, because assignments to it must reach the members."""

    __slots__ = ()
    example: Node


class Varying(Step):
    """Values that differ between members and cannot be stacked. The example gets a stand-in."""

    __slots__ = ()

    def is_entry(self) -> bool:
        return any(v is ABSENT or is_tensor(v) or _has_batch_shape(v) for v in self.members)

    def is_uneven(self) -> bool:
        return not (all(type(v) is str for v in self.members) or all(map(is_tensor, self.members)))


class Stack(Step):
    """A stack that is mapped along its members. `problem` says why they do not merge, if so."""

    __slots__ = ("container", "problem")
    container: Container
    problem: Problem | None

    def member(self, row: int) -> object:
        """A stateful member itself. Any other in new containers, so that new keys stay private."""
        if is_stateful(member := self.members[row]):
            return member
        tensors, spec = flatten(member)
        return spec.unflatten(tensors)


class Merger:
    """Merges the members of a call's stacks. `add_leaf` takes each source and its dim."""

    def __init__(self, add_leaf: Callable[[Members, int], Leaf]) -> None:
        self.add_leaf = add_leaf
        self.steps: list[Step] = []
        self.ties: dict[tuple[int, ...], TreeSpec] = {}  # tied tensors and modules stay tied
        self.is_stateful = False  # of the stack at hand

    def stack(self, container: Container, members: Sequence[object], merges: bool) -> Stack:
        example: TreeSpec = Constant(None)
        found, self.is_stateful = None, is_stateful(members[0])
        try:
            example = self._merge(members, may_differ=False) if merges else example
        except Problem as problem:
            found = Problem(problem.text, path=problem.path)
        self.steps.append(stack := Stack(-1 - len(self.steps), members, example))
        stack.container, stack.problem = container, found
        return stack

    def _merge(self, values: Sequence[object], may_differ: bool) -> TreeSpec:
        first, tie = values[0], tuple(map(id, values))
        if tie in self.ties:
            return self.ties[tie]
        container = _container_of(first)
        if is_tensor(first) and (plain := _without_differing_labels(values)) is not None:
            return self.ties.setdefault(tie, self._merge(plain, may_differ))
        if container is None and is_tensor(first):
            if any(is_tensor(value) and is_lazy(value) for value in values):
                raise Problem('is not initialized yet. Call each member once, or use mode="auto".')
            if not (odd := _first_difference([_is_like(first, value) for value in values])):
                return self.ties.setdefault(tie, self.add_leaf(Members(values), 0))  # type: ignore[arg-type]
        elif container is not None and _must_open(container, first):
            flats = [container.flatten(v) for v in values if _container_of(v) is container]
            odd = _first_difference([_container_of(value) is container for value in values])
            odd = odd or _first_difference([meta for _, meta in flats])
            odd = odd or _first_difference([len(c) if type(c) is not dict else 0 for c, _ in flats])
            if not odd:
                return self._merge_children(values, container, flats)
        elif not (odd := _first_difference(values)):
            if container is None or not self.is_stateful or all(v is first for v in values):
                return Constant(first)
            # Each member has a settings object of its own, which the function may change.
            return self._merge_children(values, container, [container.flatten(first)] * len(values))
        if not may_differ:
            raise _difference(first, values[odd], odd)
        self.steps.append(Varying(-1 - len(self.steps), values, Constant(None)))
        return self.steps[-1]

    def _merge_children(
        self, values: Sequence[object], container: Container, flats: list[tuple[Any, object]]
    ) -> TreeSpec:
        cls, (children, meta) = type(values[0]), flats[0]
        is_keyed = isinstance(children, dict)
        tables = [by_key(children) for children, _ in flats]
        keys = list({key: None for table in tables for key in table})
        # Only entries of a batch can wait, unread, for the rows to come apart again.
        may_differ = is_keyed and container.batch_shape is not None
        parts: list[TreeSpec] = []
        try:
            for key in keys:
                parts.append(self._merge([table.get(key, ABSENT) for table in tables], may_differ))
        except Problem as problem:
            raise problem.inside(step(cls, keys[len(parts)])) from None
        node = Node(container, cls, meta, keys if is_keyed else None, parts)
        if not self.is_stateful or issubclass(cls, Tensor):
            return node
        self.steps.append(Stateful(-1 - len(self.steps), values, node))
        return self.ties.setdefault(tuple(map(id, values)), self.steps[-1])


def is_stateful(member: object) -> bool:
    """Whether the function's assignments are meant to reach the member."""
    return getattr(container_for(type(member)), "update", None) is not None


def _difference(first: object, other: object, row: int) -> Problem:
    ours, theirs = _show(first), _show(other)
    theirs = "one with other hooks, metadata or captured values" if ours == theirs else theirs
    return Problem(
        f"differs between members: {ours} in member 0, but {theirs} in member {row}. Members run "
        'as one, so they must agree in structure and settings. Make them agree, or use mode="auto".'
    )


def _without_differing_labels(values: Sequence[Any]) -> list[Tensor] | None:
    """Tensors that differ in their class or attributes still stack, as they do in torch."""
    if {*map(type, values)} <= {Tensor, nn.Parameter} or not all(map(is_tensor, values)):
        return None
    labels = [SUBCLASS.flatten(v)[1] if _container_of(v) is SUBCLASS else None for v in values]
    return [*map(as_plain_tensor, values)] if _first_difference(labels) else None


def _container_of(value: object) -> Container | None:
    """Within a member, a ModuleList is a module like any other."""
    container = container_for(type(value))
    is_list = isinstance(value, nn.ModuleList) and container is container_for(nn.ModuleList)
    return MODULE if is_list else container


def _must_open(container: Container, value: object) -> bool:
    return not container.inferred or container is MODULE or holds_data(value)


def _has_batch_shape(value: object) -> bool:
    container = container_for(type(value))
    return container is not None and container.batch_shape is not None


def _is_like(first: Tensor, value: Any) -> bool:
    return (
        (type(value) is Tensor or (is_tensor(value) and container_for(type(value)) is None))
        and value.shape == first.shape
        and value.dtype == first.dtype
        and value.device == first.device
    )


def _first_difference(values: Sequence[object]) -> int:
    """The first row that differs from row 0, or 0 if there is none."""
    first = values[0]
    return next((row for row, v in enumerate(values) if not same(first, v, True)), 0)


def _show(value: object) -> str:
    if value is ABSENT:
        return "nothing"
    if is_tensor(value):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    return shorten(" ".join(repr(value).split()))
