"""The structure of a tree, without its leaves. `tree.spec` has the kinds of container."""

from collections.abc import Iterator, Sequence

from treevmap.core.errors import mismatch


class TreeSpec:
    """Describes one example, so that all chunks share it."""

    __slots__ = ()

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        """The tree around `leaves`. With `size`, batch shapes gain the mapped dim."""
        raise NotImplementedError

    def children(self) -> Iterator[tuple[object, "TreeSpec"]]:
        """The specs right below this one, each with its key."""
        return iter(())

    def accessor(self, key: object) -> str:
        """How a path goes on from here to the child at `key`."""
        return f"[{key!r}]"

    def matches(self, other: "TreeSpec") -> bool:
        """Equality, ignoring the children and the positions of leaves."""
        return type(other) is type(self)

    def bare(self) -> "TreeSpec":
        """This spec without a tensor's subclass, which may differ by example, as in `stack`."""
        return self

    def describe(self) -> str:
        raise NotImplementedError

    def walk(self, path: str = "") -> Iterator[tuple[str, "TreeSpec"]]:
        """Every spec within, with its path. It is slow, and serves errors and repairs."""
        pending: list[tuple[str, TreeSpec]] = [(path, self)]
        while pending:
            path, spec = pending.pop()
            yield path, spec
            pending += [(path + spec.accessor(key), child) for key, child in spec.children()][::-1]

    def path_of(self, index: int, root: str = "") -> str:
        leaf = Leaf(index)
        return next(path for path, spec in self.walk(root) if leaf == spec)

    def positions_in(self, other: "TreeSpec", root: str) -> dict[int, int]:
        """Where `other` has each of our leaves. The two must agree by key, in any order."""
        positions: dict[int, int] = {}
        pending: list[tuple[str, TreeSpec | None, TreeSpec | None]] = [(root, self, other)]
        while pending:
            path, ours, theirs = pending.pop()
            if ours is not None and theirs is not None and not ours.matches(theirs):
                ours, theirs = ours.bare(), theirs.bare()
            if ours is None or theirs is None or not ours.matches(theirs):
                raise mismatch(describe(ours), describe(theirs), path)
            if isinstance(ours, Leaf) and isinstance(theirs, Leaf):
                positions[ours.index] = theirs.index
            a, b = dict(ours.children()), dict(theirs.children())
            pending += [(path + ours.accessor(key), a.get(key), b.get(key)) for key in a | b][::-1]
        return positions


class Leaf(TreeSpec):
    """A position in the flat list of leaves."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        return leaves[self.index]

    def __eq__(self, other: object) -> bool:
        return type(other) is Leaf and self.index == other.index

    def describe(self) -> str:
        return "a tensor"


FIRST_LEAF = Leaf(0)


def describe(spec: TreeSpec | None) -> str:
    return "nothing" if spec is None else spec.describe()
