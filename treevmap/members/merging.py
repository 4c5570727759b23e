"""Merges the members of a stack into the spec of one example, whose leaves are `Members` sources.

Stacks are lazy tensordicts, ModuleLists, ensembles that were stacked ahead, and lists of examples.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from types import NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.parameter import is_lazy

from treevmap.compat.containers import attribute_columns
from treevmap.compat.tensors import as_plain_tensor
from treevmap.containers.ensembles import Ensemble, common_parts
from treevmap.containers.equality import same
from treevmap.containers.modules import MODULE, SCRIPT
from treevmap.containers.parents import WEAK, BackReference, Blank, Parent, refers_to
from treevmap.containers.protocol import Children, Container, by_key
from treevmap.containers.registry import ATOMS, PLAIN_TENSORS, container_for
from treevmap.containers.search import holds_data, is_tensor
from treevmap.containers.spec import Constant, Node, accessor
from treevmap.containers.standins import ABSENT
from treevmap.containers.subclasses import SUBCLASS
from treevmap.core.errors import Problem, shorten
from treevmap.core.spec import Leaf, TreeSpec
from treevmap.members.examples import MemberExamples
from treevmap.members.slots import (
    NOTHING,
    Common,
    Members,
    Slot,
    Stack,
    Stateful,
    Varying,
    is_stateful,
)

S = TypeVar("S", bound=Slot)
OR_AUTO = ', or use mode="auto"'  # `stack` has no mode, so it cuts this from errors
_kind_of = operator.attrgetter("shape", "dtype", "device")


class Merger:
    """Merges the members of a call's stacks. `add_leaf` takes each source and its dim.

    With `keeps_common`, a tensor that all members hold is not stacked.
    """

    def __init__(self, add_leaf: Callable[[object, int], Leaf], keeps_common: bool) -> None:
        self.add_leaf, self.keeps_common = add_leaf, keeps_common
        self.slots: list[Slot] = []
        self.ties: dict[tuple[int, ...], TreeSpec] = {}  # tied tensors and modules stay tied
        self.ancestors: list[Sequence[object]] = []  # the members' objects that are being opened
        self.blanks: dict[int, Blank] = {}  # by the depth of the ancestor
        # These describe the stack that is being merged:
        self.is_stateful = self.is_listed = False
        self.common: Collection[int] | None = None  # for an ensemble, the ids of its common parts

    def stack(self, container: Container | None, members: Sequence[object], merges: bool) -> Stack:
        self.is_stateful = container is None or is_stateful(members[0])
        example: TreeSpec = NOTHING
        found, self.is_listed = None, container is None
        self.ancestors, self.blanks = [], {}
        is_column = self.is_listed and isinstance(members[0], (str, bytes, NoneType))
        try:
            example = self._merge(members, may_differ=is_column) if merges else example
        except Problem as problem:
            found = Problem(problem.text, path=problem.path)
        return self.add(Stack(members, example, container, found))

    def ensemble(self, container: Container, ensemble: Ensemble) -> Stack:
        self.common = {*map(id, common_parts(ensemble, _container_of))}
        stack = self.stack(container, [ensemble.viewed], merges=True)
        self.common = None
        return stack

    def add(self, new: S, is_common: bool = False) -> S:
        new.index, new.is_stacked = -1 - len(self.slots), self.common is not None and not is_common
        self.slots.append(new)
        return new

    def _is_common(self, values: Sequence[object]) -> bool:
        if self.common is None:
            return len(values) > 1 and len({*map(id, values)}) == 1
        return any(id(objects[0]) in self.common for objects in (*self.ancestors, values))

    def _merge(self, values: Sequence[Any], may_differ: bool) -> TreeSpec:
        first, classes = values[0], {*map(type, values)}
        if len(classes) == 1 and type(first) in ATOMS and values.count(first) == len(values):
            return Constant(first)
        if (tie := tuple(map(id, values))) in self.ties:
            return self.ties[tie]
        if classes <= PLAIN_TENSORS and len({*map(_kind_of, values)}) == 1:
            return self.ties.setdefault(tie, self._tensors(values))
        container = _container_of(first)
        if is_tensor(first) and (plain := _without_differing_labels(values)) is not None:
            return self.ties.setdefault(tie, self._merge(plain, may_differ))
        if container is None and is_tensor(first):
            if any(is_tensor(value) and is_lazy(value) for value in values):
                raise Problem(f"is not initialized yet. Call each member once{OR_AUTO}.")
            if not (odd := _first_difference([_is_like(first, value) for value in values])):
                return self.ties.setdefault(tie, self._tensors(values))
        elif container is SCRIPT and self._is_common(values):
            return Constant(first)
        elif container is not None and _must_open(container, first):
            is_quick = container is MODULE and len(classes) == 1 and not is_compiling()
            if is_quick and (columns := attribute_columns(values)) is not None:
                children, meta = container.flatten(first)
                return self._node(values, container, meta, {k: columns[k] for k in children}, True)
            are_alike = [len(classes) == 1 or _container_of(v) is container for v in values]
            if not (odd := _first_difference(are_alike)):
                flats = [*map(container.flatten, values)]
                lengths = [0 if type(children) is dict else len(children) for children, _ in flats]
                odd = _first_difference([meta for _, meta in flats]) or _first_difference(lengths)
                if not odd:
                    return self._node(values, container, flats[0][1], *_columns(flats))
        elif type(first) in WEAK and (link := self._link(values)) is not None:
            return link
        elif not (odd := _first_difference(values)):
            if container is None or not self.is_stateful or self._is_common(values):
                return Constant(first)
            # Each member has a settings object of its own, which the function may change.
            flat = container.flatten(first)
            return self._node(values, container, flat[1], *_columns([flat] * len(values)))
        if not may_differ:
            raise _difference(first, values[odd], odd)
        return self.add(Varying(values))

    def _tensors(self, values: Sequence[Tensor]) -> TreeSpec:
        is_stacked = self.common is not None
        may_be_common = is_stacked or (
            self.keeps_common and self.is_stateful and values[0] is values[-1]
        )
        if may_be_common and self._is_common(values):
            return self.add(Common(values), is_common=True)
        if not (is_stacked or values[0].layout in (torch.strided, torch.sparse_coo)):
            raise Problem(
                f"is {values[0].layout}, which cannot be stacked. Make it dense{OR_AUTO}."
            )
        return self.add_leaf(values[0] if is_stacked else Members(values), 0)

    def _link(self, refs: Sequence[object]) -> BackReference | None:
        for depth, parents in enumerate(self.ancestors if self.is_stateful else ()):
            if all(map(refers_to, refs, parents)):
                blank = self.blanks.setdefault(depth, Blank(type(parents[0]), depth))
                return BackReference(blank, refs[0])
        return None

    def _node(
        self,
        values: Sequence[object],
        container: Container,
        meta: object,
        columns: dict[Any, Sequence[object]],
        is_keyed: bool,
    ) -> TreeSpec:
        cls, keys = type(values[0]), [*columns]
        # Only a keyed batch container may hold values that cannot be stacked, as stand-ins.
        may_differ = is_keyed and container.batch_shape is not None and not self.is_listed
        parts: list[TreeSpec] = []
        self.ancestors.append(values)
        try:
            for column in columns.values():
                parts.append(self._merge(column, may_differ))
        except Problem as problem:
            raise problem.inside(accessor(cls, keys[len(parts)])) from None
        self.ancestors.pop()
        node = Node(container, cls, meta, keys if is_keyed else None, parts)
        if (blank := self.blanks.pop(len(self.ancestors), None)) is not None:
            node = Parent(node, blank)
        if not self.is_stateful or issubclass(cls, Tensor):
            return node
        is_common = self._is_common(values)
        stateful = self.add(Stateful(values, node, is_common), is_common)
        return self.ties.setdefault(tuple(map(id, values)), stateful)


def _columns(flats: list[tuple[Children, Any]]) -> tuple[dict[Any, Sequence[object]], bool]:
    """The children of all members by key, and whether they have keys rather than positions."""
    tables, is_keyed = [by_key(children) for children, _ in flats], isinstance(flats[0][0], dict)
    if (keys := [*map(list, tables)]).count(keys[0]) == len(keys):
        columns = zip(*[table.values() for table in tables], strict=True)
        return dict(zip(keys[0], columns, strict=True)), is_keyed
    every_key = {key: None for table in tables for key in table}
    return {key: [table.get(key, ABSENT) for table in tables] for key in every_key}, is_keyed


def _difference(first: object, other: object, row: int) -> Problem:
    ours, theirs = _show(first), _show(other)
    theirs = "one with other hooks, metadata or captured values" if ours == theirs else theirs
    return Problem(
        f"differs between members: {ours} in member 0, but {theirs} in member {row}. Members run "
        f"as one, so they must agree in structure and settings. Make them agree{OR_AUTO}."
    )


def _without_differing_labels(values: Sequence[Any]) -> list[Tensor] | None:
    """Drop the class and attributes of tensors that differ in them, as `torch.stack` does."""
    if {*map(type, values)} <= PLAIN_TENSORS or not all(map(is_tensor, values)):
        return None
    labels = [SUBCLASS.flatten(v)[1] if _container_of(v) is SUBCLASS else None for v in values]
    return [*map(as_plain_tensor, values)] if _first_difference(labels) else None


def _container_of(value: object) -> Container | None:
    """Within a member, a ModuleList is a module like any other."""
    container = container_for(type(value))
    is_list = isinstance(value, nn.ModuleList) and container is container_for(nn.ModuleList)
    return MODULE if is_list else container


def _must_open(container: Container, value: object) -> bool:
    return not container.inferred or container in (MODULE, SCRIPT) or holds_data(value)


def _is_like(first: Tensor, value: Any) -> bool:
    is_leaf = is_tensor(value) and container_for(type(value)) is None
    return is_leaf and _kind_of(value) == _kind_of(first)


def _first_difference(values: Sequence[object]) -> int:
    """The first row that differs from row 0, or 0 if there is none."""
    first = values[0]
    for row, value in enumerate(values):
        if value is not first and not same(first, value, True):
            return row
    return 0


def _show(value: object) -> str:
    if value is ABSENT:
        return "nothing"
    if is_tensor(value):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    return shorten(" ".join(repr(value).split()))


# ---------------------------------------------------------------- stacks behind outputs
# Tells which outputs come from a stack, since metadata does not travel through user code.


def stack_behind(members: MemberExamples, value: object, container: Container) -> Stack | None:
    """The input stack that the output `value` should be stacked like, so a lazy stack stays lazy.

    That is the stack whose example is `value` itself. Failing that, it is a stack of the same class
    that shares a key, or its whole set of keys, with `value`. What a dense input shares too is
    ignored.
    """
    stacks = [
        s for s in members.arguments.stacks if s.container and type(s.members[0]) is type(value)
    ]
    if not stacks:
        return None
    if container.stack is not None and container.stack_dim is None:  # non-tensor data has no keys
        held = container.flatten(value)[0]
        return next((s for s in stacks if same(container.flatten(s.members[0])[0], held)), None)
    for stack in stacks:
        if members.leaves[stack.index] is value:
            return stack
    marks = _marks(value, container)
    for _, _, other in members.arguments.batched:
        if type(other) is type(value) and not _is_stack(other, container):
            marks = marks - _marks(other, container)
    return next((stack for stack in stacks if marks & _marks(stack.members[0], container)), None)


def _is_stack(value: object, container: Container) -> bool:
    hook = container.stack_dim
    return hook is not None and hook(container.flatten(value)[1]) is not None


def _marks(value: object, container: Container) -> set[Any]:
    keys = [*by_key(container.flatten(value)[0])]
    return {*keys, ("all", *sorted(map(str, keys)))}
