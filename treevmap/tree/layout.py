"""A layout is a tree with its tensors taken out. It describes one example, so all chunks share it.

Each part of a layout is either an int, which is a position in the flat list of leaves, or a `Part`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import optree

from treevmap.containers.plain import Attribute
from treevmap.protocol import Container
from treevmap.standins import ABSENT, StandIn, value_in_row
from treevmap.tree.equality import same


class Filling:
    """What to build a layout from.

    With `size`, containers get the mapped dim. With `row`, stand-ins become that row's values.
    """

    __slots__ = ("leaves", "members", "row", "size")

    def __init__(self, leaves: list[Any], size: int | None = None, row: int | None = None):
        self.leaves = leaves
        self.size = size
        self.row = row
        self.members: dict[int, Any] = {}  # the examples built for members of a stack


class Part:
    __slots__ = ()

    def build(self, filling: Filling) -> Any:
        raise NotImplementedError

    def children(self) -> Iterator[tuple[Any, "Layout"]]:
        """The parts below this one, each with its key."""
        return iter(())

    def step(self, key: Any) -> str:
        return f"[{key!r}]"

    def matches(self, other: Any) -> bool:
        """Equality with a part of the same class, ignoring the children."""
        return True

    def describe(self) -> str:
        raise NotImplementedError


Layout = int | Part


def build(layout: Layout, filling: Filling) -> Any:
    return filling.leaves[layout] if type(layout) is int else layout.build(filling)  # type: ignore[union-attr]


def build_all(parts: Sequence[Any], filling: Filling) -> list[Any]:
    leaves = filling.leaves
    if type(parts) is range:
        return leaves[parts.start : parts.stop]
    built = []
    for part in parts:  # a comprehension would cost a frame at each level
        built.append(leaves[part] if type(part) is int else part.build(filling))
    return built


def step(cls: type, key: Any) -> str:
    is_attribute = type(key) is Attribute or (type(key) is str and not issubclass(cls, Mapping))
    if is_attribute and not key:  # a wrapper's only child
        return ""
    return f".{key}" if is_attribute else f"[{key!r}]"


def walk(layout: Layout, path: str = "") -> Iterator[tuple[str, Layout]]:
    """Every part with its path. Too slow for the usual route: it serves errors and repairs."""
    pending = [(path, layout)]
    while pending:
        path, layout = pending.pop()
        yield path, layout
        if isinstance(layout, Part):
            pending += [(path + layout.step(key), part) for key, part in layout.children()][::-1]


class Constant(Part):
    """A value that passes through as it is."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def build(self, filling: Filling) -> Any:
        return self.value

    def matches(self, other: Any) -> bool:
        return same(self.value, other.value)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and same(self.value, other.value)

    def describe(self) -> str:
        return repr(self.value)


class Shared(Constant):
    """A shared argument, of which each chunk gets its container's idea of a copy."""

    __slots__ = ("share",)

    def __init__(self, value: Any, share: Callable[[Any], Any]) -> None:
        self.value, self.share = value, share

    def build(self, filling: Filling) -> Any:
        return self.share(self.value)


class PerRow(Constant):
    """A value that differs between examples and cannot be stacked."""

    __slots__ = ()
    value: StandIn

    def build(self, filling: Filling) -> Any:
        return self.value if filling.row is None else value_in_row(self.value, filling.row)


class Node(Part):
    """One container. `dim` is where its batch shape gains the mapped dim."""

    __slots__ = ("cls", "container", "dim", "keys", "meta", "parts")

    def __init__(
        self,
        container: Container,
        cls: type,
        meta: Any,
        keys: list[Any] | None,
        parts: Sequence[Any],
        dim: int | None = None,
    ) -> None:
        self.container = container
        self.cls = cls
        self.meta = meta
        self.keys = keys
        self.parts = parts
        self.dim = dim

    def build(self, filling: Filling) -> Any:
        meta = self.meta
        children: Any = build_all(self.parts, filling)
        if self.keys is not None:
            children = dict(zip(self.keys, children))  # noqa: B905 - strict= doubles the cost
            if filling.row is not None:
                children = {key: child for key, child in children.items() if child is not ABSENT}
        if self.dim is not None and filling.size is not None:
            meta = self.container.insert_dim(meta, self.dim, filling.size)  # type: ignore[misc]
        return self.container.unflatten(children, meta)

    def children(self) -> Iterator[tuple[Any, Layout]]:
        keys = range(len(self.parts)) if self.keys is None else self.keys
        return zip(keys, self.parts, strict=True)

    def step(self, key: Any) -> str:
        return step(self.cls, key)

    def matches(self, other: Any) -> bool:
        return same(self.cls, other.cls) and self.dim == other.dim and same(self.meta, other.meta)

    def __eq__(self, other: Any) -> bool:
        return (
            type(other) is Node
            and self.keys == other.keys
            and self.matches(other)
            and self.parts == other.parts
        )

    def describe(self) -> str:
        return f"a {self.cls.__name__}" + ("" if self.meta is None else f" with {self.meta!r}")


class Nest(Part):
    """Nested tuples, lists and dicts, which optree handles in one pass."""

    __slots__ = ("parts", "spec")

    def __init__(self, spec: optree.PyTreeSpec, parts: Sequence[Any]) -> None:
        self.spec, self.parts = spec, parts

    def build(self, filling: Filling) -> Any:
        return self.spec.unflatten(build_all(self.parts, filling))

    def children(self) -> Iterator[tuple[Any, Layout]]:
        first = 0
        for key, spec in zip(self.spec.entries(), self.spec.children(), strict=True):
            parts = self.parts[first : first + spec.num_leaves]
            first += spec.num_leaves
            yield key, parts[0] if spec.is_leaf() else Nest(spec, parts)

    def matches(self, other: Any) -> bool:
        return self.spec.type is other.spec.type

    def __eq__(self, other: Any) -> bool:
        return type(other) is Nest and self.spec == other.spec and self.parts == other.parts

    def describe(self) -> str:
        return f"a {getattr(self.spec.type, '__name__', '')}"


class Rowwise(Part):
    """An output that is held example by example, such as a lazy stack or strings.

    Its leaf is a list of layouts without tensors: one for each row, or one for all of them.
    """

    __slots__ = ("dim", "index", "must_stack", "stack")

    def __init__(
        self, index: int, stack: Callable[[list[Any], int], Any], dim: int, must_stack: bool
    ) -> None:
        self.index = index
        self.stack = stack
        self.dim = dim
        self.must_stack = must_stack

    def build(self, filling: Filling) -> Any:
        rows = filling.leaves[self.index]
        if len(rows) == 1 and not self.must_stack:
            return rows[0].build(filling)
        return self.stack([row.build(Filling([])) for row in rows], self.dim)

    def __eq__(self, other: Any) -> bool:
        return type(other) is Rowwise and self.index == other.index and self.matches(other)

    def matches(self, other: Any) -> bool:
        return bool(self.dim == other.dim)

    def describe(self) -> str:
        return "an entry that is kept row by row"
