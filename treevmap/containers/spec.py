"""The kinds of `TreeSpec` that stand for values and containers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import optree

from treevmap.containers.equality import same
from treevmap.containers.plain import Attribute
from treevmap.containers.protocol import Container
from treevmap.containers.standins import ABSENT
from treevmap.containers.subclasses import SUBCLASS
from treevmap.core.spec import Leaf, TreeSpec

# The children of a container. A range stands for a run of leaves, and unflattens as one slice.
Parts = range | list[TreeSpec]


def unflatten_all(parts: Parts, leaves: Sequence[object], size: int | None) -> Sequence[object]:
    if isinstance(parts, range):
        return leaves[parts.start : parts.stop]
    built = []
    # A comprehension would add a Python frame for each level of nesting.
    for part in parts:
        built.append(part.unflatten(leaves, size))
    return built


def specs_of(parts: Parts) -> list[TreeSpec]:
    return [*map(Leaf, parts)] if isinstance(parts, range) else parts


def accessor(cls: type, key: object) -> str:
    is_attribute = type(key) is Attribute or (type(key) is str and not issubclass(cls, Mapping))
    if is_attribute and not key:  # a wrapper's only child
        return ""
    return f".{key}" if is_attribute else f"[{key!r}]"


class Constant(TreeSpec):
    """A value that passes through as it is."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        return self.value

    def matches(self, other: object) -> bool:
        return isinstance(other, Constant) and same(self.value, other.value)

    __eq__ = matches

    def describe(self) -> str:
        return repr(self.value)


class Passed(Constant):
    """A value that was given a dim, but holds no tensor to map, and so passes through."""

    __slots__ = ()


class CopiedForEachRun(Constant):
    """A value that each run gets as `share(value)`, usually a shallow copy."""

    __slots__ = ("share",)

    def __init__(self, value: object, share: Callable[[Any], object]) -> None:
        self.value, self.share = value, share

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        return self.share(self.value)


class Node(TreeSpec):
    """One container. `dim` is where its batch shape gains the mapped dim."""

    __slots__ = ("cls", "container", "dim", "keys", "meta", "parts")
    is_container = True

    def __init__(
        self,
        container: Container,
        cls: type,
        meta: object,
        keys: list[object] | None,
        parts: Parts,
        dim: int | None = None,
    ) -> None:
        self.container = container
        self.cls = cls
        self.meta = meta
        self.keys = keys
        self.parts = parts
        self.dim = dim

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        meta, parts = self.meta, self.parts
        if type(parts) is range:
            values = leaves[parts.start : parts.stop]
        else:
            values = unflatten_all(parts, leaves, size)
        if size is not None and self.dim is not None:
            meta = self.container.insert_dim(meta, self.dim, size)  # type: ignore[misc]
        # strict= would double the cost of zip.
        children = values if self.keys is None else dict(zip(self.keys, values))  # noqa: B905
        return self.container.unflatten(children, meta)

    def children(self) -> Iterator[tuple[object, TreeSpec]]:
        keys = range(len(self.parts)) if self.keys is None else self.keys
        return zip(keys, specs_of(self.parts), strict=True)

    def accessor(self, key: object) -> str:
        return accessor(self.cls, key)

    def matches(self, other: object) -> bool:
        if not isinstance(other, Node) or self.dim != other.dim:
            return False
        return same(self.cls, other.cls) and same(self.meta, other.meta)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Node) or self.keys != other.keys:
            return False
        return self.matches(other) and self.parts == other.parts

    def bare(self) -> TreeSpec:
        is_label = self.container is SUBCLASS and len(self.parts) == 1
        return specs_of(self.parts)[0] if is_label else self

    def describe(self) -> str:
        has_meta = self.meta is not None and self.meta is not self.cls
        return f"a {self.cls.__name__}" + (f" with {self.meta!r}" if has_meta else "")


class Gappy(Node):
    """A container with keys that some rows lack. Their leaves are then `ABSENT`."""

    __slots__ = ()

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        pairs = zip(self.keys or (), unflatten_all(self.parts, leaves, size), strict=True)
        return self.container.unflatten({k: v for k, v in pairs if v is not ABSENT}, self.meta)


class Nest(TreeSpec):
    """Nested tuples, lists and dicts, which optree handles in one pass."""

    __slots__ = ("parts", "shape")
    is_container = True

    def __init__(self, shape: optree.PyTreeSpec, parts: Parts) -> None:
        self.shape, self.parts = shape, parts

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        return self.shape.unflatten(unflatten_all(self.parts, leaves, size))

    def children(self) -> Iterator[tuple[object, TreeSpec]]:
        first = 0
        for key, shape in zip(self.shape.entries(), self.shape.children(), strict=True):
            parts = self.parts[first : first + shape.num_leaves]
            first += shape.num_leaves
            yield key, specs_of(parts)[0] if shape.is_leaf() else Nest(shape, parts)

    def matches(self, other: object) -> bool:
        return type(other) is Nest and self.shape.type is other.shape.type

    def __eq__(self, other: object) -> bool:
        return type(other) is Nest and self.shape == other.shape and self.parts == other.parts

    def describe(self) -> str:
        return f"a {getattr(self.shape.type, '__name__', '')}"
