"""Weak references to a container from within it, which must follow it when it is rebuilt."""

import weakref
from collections.abc import Sequence
from typing import Any, cast

from treevmap.containers.plain import blank, take_over
from treevmap.core.spec import TreeSpec
from treevmap.tree.spec import Node

WEAK = frozenset({weakref.ref, *weakref.ProxyTypes})


def refers_to(value: Any, parent: object) -> bool:
    return type(value) in WEAK and any(value is ref for ref in weakref.getweakrefs(parent))


class _WithParents(list[object]):
    """The leaves, and by depth the `Parent`s that are being rebuilt."""

    parents: dict[int, object]


class BackReference(TreeSpec):
    """Refers to the `Parent` at `depth`."""

    __slots__ = ("depth", "is_proxy")

    def __init__(self, depth: int, is_proxy: bool) -> None:
        self.depth, self.is_proxy = depth, is_proxy

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        parent = cast(_WithParents, leaves).parents[self.depth]
        return weakref.proxy(parent) if self.is_proxy else weakref.ref(parent)

    def matches(self, other: object) -> bool:
        return type(other) is BackReference and self.depth == other.depth

    __eq__ = matches

    def describe(self) -> str:
        return "a weak reference to a container around it"


class Parent(Node):
    """A container that has to exist before its children do."""

    __slots__ = ("depth",)

    def __init__(self, node: Node, depth: int) -> None:
        super().__init__(node.container, node.cls, node.meta, node.keys, node.parts, node.dim)
        self.depth = depth

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        parent = blank(self.cls)
        within = _WithParents(leaves)
        within.parents = getattr(leaves, "parents", {}) | {self.depth: parent}
        return take_over(parent, super().unflatten(within, size))
