"""The structure of a tree, without its leaves. `containers.spec` has the kinds of container."""

from collections.abc import Iterator, Sequence

from treevmap.core.errors import mismatch


class TreeSpec:
    """The structure of one example. It has no batch size, so all chunks can share it."""

    __slots__ = ()
    is_container = False

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        """Build the tree from `leaves`. With `size`, batch shapes in it gain the mapped dim."""
        raise NotImplementedError

    def children(self) -> Iterator[tuple[object, "TreeSpec"]]:
        """The specs right below this one, each with its key."""
        return iter(())

    def accessor(self, key: object) -> str:
        """The text that is added to a path to reach the child at `key`."""
        return f"[{key!r}]"

    def matches(self, other: "TreeSpec") -> bool:
        """Equality, ignoring the children and the positions of leaves."""
        return type(other) is type(self)

    def bare(self) -> "TreeSpec":
        """This spec without its tensor subclass. As in `torch.stack`, examples may differ in it."""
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

    def match(self, other: "TreeSpec", root: str) -> Iterator["Pair"]:
        """Walk both specs from the top, and pair their children by key, in any order.

        None stands for a key that one side lacks. The kinds of container may differ. A container
        that meets a leaf or a constant is not opened.
        """
        pending: list[Pair] = [(root, self, other)]
        while pending:
            path, ours, theirs = pending.pop()
            if ours is not None and theirs is not None and not ours.matches(theirs):
                ours, theirs = ours.bare(), theirs.bare()
            yield path, ours, theirs
            if are_containers(ours, theirs):
                a, b = (dict(spec.children() if spec else ()) for spec in (ours, theirs))
                accessor = (ours or theirs or self).accessor
                pending += [(path + accessor(key), a.get(key), b.get(key)) for key in a | b][::-1]

    def positions_in(self, other: "TreeSpec", root: str) -> list[int]:
        """The index in `other` of each of our leaves. Raises if more than the key order differs."""
        positions: dict[int, int] = {}
        for path, ours, theirs in self.match(other, root):
            if ours is None or theirs is None or not ours.matches(theirs):
                raise mismatch(describe(ours), describe(theirs), path)
            if isinstance(ours, Leaf) and isinstance(theirs, Leaf):
                positions[ours.index] = theirs.index
        return [positions[index] for index in range(len(positions))]


Pair = tuple[str, TreeSpec | None, TreeSpec | None]  # a path, and what two specs have there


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


def are_containers(ours: TreeSpec | None, theirs: TreeSpec | None) -> bool:
    """Whether `match` goes on into this pair. A missing side counts as an empty container."""
    return (ours is None or ours.is_container) and (theirs is None or theirs.is_container)


def describe(spec: TreeSpec | None) -> str:
    return "nothing" if spec is None else spec.describe()
