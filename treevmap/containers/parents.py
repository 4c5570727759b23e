"""Weak references from inside a container to itself, which must point to its rebuilt copy."""

import weakref
from collections.abc import Sequence
from typing import Any

from treevmap.containers.plain import blank, take_over
from treevmap.containers.spec import Node
from treevmap.core.spec import TreeSpec

WEAK = frozenset({weakref.ref, *weakref.ProxyTypes})


def refers_to(value: Any, parent: object) -> bool:
    return type(value) in WEAK and any(value is ref for ref in weakref.getweakrefs(parent))


class Blank:
    """Holds the empty object that a `Parent` will fill, so that its children can refer to it."""

    def __init__(self, cls: type, depth: int) -> None:
        self.cls, self.depth = cls, depth
        self.made: object = None  # only while the tree is being rebuilt

    def get(self) -> object:
        if self.made is None:
            self.made = blank(self.cls)
        return self.made

    def filled(self, built: object) -> object:
        parent, self.made = self.get(), None
        return take_over(parent, built)


class BackReference(TreeSpec):
    """A weak reference or proxy, like `original`, to the `Parent` that has this `blank`."""

    __slots__ = ("blank", "is_proxy")

    def __init__(self, blank: Blank, original: object) -> None:
        self.blank, self.is_proxy = blank, type(original) is not weakref.ref

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        parent = self.blank.get()
        return weakref.proxy(parent) if self.is_proxy else weakref.ref(parent)

    def matches(self, other: object) -> bool:
        return type(other) is BackReference and self.blank.depth == other.blank.depth

    __eq__ = matches

    def describe(self) -> str:
        return "a weak reference to a container around it"


class Parent(Node):
    """A container that has to exist before its children do."""

    __slots__ = ("blank",)

    def __init__(self, node: Node, blank: Blank) -> None:
        super().__init__(node.container, node.cls, node.meta, node.keys, node.parts, node.dim)
        self.blank = blank

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        return self.blank.filled(super().unflatten(leaves, size))
