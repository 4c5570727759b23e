"""The one traversal that turns a tree into its tensors and a `TreeSpec`."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

import optree
from torch import Tensor, nn
from torch.compiler import is_compiling

from treevmap.containers.dims import LEAF_DIMS, REDUCING, Dims, OutDims, match
from treevmap.containers.parents import WEAK, BackReference, Blank, Parent, refers_to
from treevmap.containers.plain import is_record
from treevmap.containers.protocol import Children, Container, by_key
from treevmap.containers.registry import ATOMS, PLAIN_TENSORS, container_for
from treevmap.containers.search import holds_data, reachable, way_to_data
from treevmap.containers.spec import Constant, Nest, Node, accessor
from treevmap.containers.standins import StandIn
from treevmap.core.errors import Problem
from treevmap.core.spec import FIRST_LEAF, Leaf, TreeSpec

# At a few Python frames for each level, this depth fits the default recursion limit.
DEPTH_LIMIT = 200
_MAX_DEPTH = DEPTH_LIMIT + 4  # leaves room for the tuple or dict that a function wraps it in
_SHALLOW = 4
_NESTABLE = frozenset({tuple, list, dict})
# A container's metadata, the dims of its children (one for all, or a list), and its own dim.
Plan = tuple[object, Dims, int | None]


def flatten(
    tree: object,
    root: str = "",
    is_leaf: Callable[[object], bool] | None = None,
    opens_records: bool = False,
) -> tuple[list[Any], TreeSpec]:
    """Split `tree` into leaves and a spec. `spec.unflatten(leaves)` gives a copy with those leaves.

    The leaves are the tensors, and whatever else `is_leaf` accepts outside a module or a
    tensordict. With `opens_records`, a dataclass is opened even if it holds no tensor.
    """
    flattener = Flattener(is_compiling())
    flattener.is_leaf, flattener.opens_records = is_leaf, opens_records
    return flattener.leaves, flattener.tree(tree, 0, root)


class Flattener:
    """Opens every container that holds data, and notes a dim for each leaf.

    Subclasses say what dims mean. With `portable`, the spec holds no optree spec, since those
    cannot be passed into or out of a compiled graph.
    """

    # A `Blank` for each ancestor that a descendant refers to weakly, by the ancestor's depth.
    blanks: dict[int, Blank] | None = None
    option = "dims"  # what errors call the dims
    is_leaf: Callable[[object], bool] | None = None
    opens_records = False
    holders: Collection[int] = ()  # the ids of objects that are known to hold data

    def __init__(self, portable: bool = False) -> None:
        self.leaves: list[Any] = []
        self.dims: list[Any] = []
        self.ancestors: list[object] = []  # the containers that are being opened
        self.portable = portable

    def tree(self, value: object, dim: Dims, root: str = "") -> TreeSpec:
        try:
            return self.part(value, dim)
        except RecursionError:
            raise _too_deep(value).inside(root) from None
        except Problem as problem:
            raise problem.inside(root) from None

    def leaf(self, value: object, dim: Dims) -> Leaf:
        index = len(self.dims)
        self.leaves.append(value)
        self.dims.append(dim)
        return Leaf(index) if index else FIRST_LEAF

    def part(self, value: object, dim: Dims) -> TreeSpec:
        cls = type(value)
        is_uniform = type(dim) in LEAF_DIMS
        if cls in PLAIN_TENSORS and is_uniform and dim is not None:
            return self.leaf(value, dim)
        if (
            self.is_leaf is not None
            and self.is_leaf(value)
            and not any(map(_has_settings, self.ancestors))
        ):
            return self.leaf(value, dim)
        if cls in _NESTABLE and is_uniform and not self.portable:
            return self.nest(value, dim)
        if dim is None:
            return self.unmapped(value)
        if (container := container_for(cls)) is not None:
            if container.inferred and is_uniform and not self.must_open(value, dim):
                return self.constant(value, dim)
            return self.node(value, container, dim)
        if not is_uniform:
            dims = (dim.dims, dim.reduce) if type(dim) is OutDims else (dim,)
            given = next(d for d in dims if type(d) not in LEAF_DIMS)
            option = self.option if given is dims[0] else "reduce"
            raise Problem(
                f"is a single {cls.__name__}, but {option} gives it the tree {given!r}. "
                "Give it one value."
            )
        if issubclass(cls, StandIn):
            return self.stand_in(value, dim)  # type: ignore[arg-type]
        if issubclass(cls, Tensor):
            return self.leaf(value, dim)
        if cls in WEAK and (depth := self._parent_of(value)) is not None:
            self.blanks = self.blanks or {}
            blank = self.blanks.setdefault(depth, Blank(type(self.ancestors[depth]), depth))
            return BackReference(blank, value)
        return self.constant(value, dim) if cls in ATOMS else self.opaque(value, dim)

    def _parent_of(self, value: object) -> int | None:
        return next((d for d, held in enumerate(self.ancestors) if refers_to(value, held)), None)

    def all_leaves(self, values: Collection[object], dim: Dims) -> range | None:
        """Take children in one step, if all are plain tensors with one dim."""
        if (
            (type(dim) is not int and type(dim) not in REDUCING)
            or not PLAIN_TENSORS.issuperset(map(type, values))
            or not values
        ):
            return None
        start = len(self.dims)
        self.leaves += values
        self.dims += [dim] * len(values)
        return range(start, len(self.dims))

    def nest(self, value: Any, dim: Dims) -> TreeSpec:
        is_leaf = self.is_leaf
        ends = _ends_nest if is_leaf is None else lambda item: _ends_nest(item) or is_leaf(item)
        items, shape = optree.tree_flatten(value, ends, none_is_leaf=True)
        if (leaves := self.all_leaves(items, dim)) is not None:
            return Nest(shape, leaves)
        parts: list[TreeSpec] = []
        try:
            for item in items:
                parts.append(self.part(item, dim))
        except Problem as problem:
            raise problem.inside("".join(f"[{k!r}]" for k in shape.paths()[len(parts)])) from None
        return Nest(shape, parts)

    def node(self, value: object, container: Container, dim: Dims) -> TreeSpec:
        flat = container.flatten(value)
        if type(flat) is not tuple or len(flat) != 2 or type(flat[0]) not in _NESTABLE:
            raise Problem(
                f"is a {type(value).__name__}, whose registered flatten must return "
                "(children, meta), with the children in a plain dict, list or tuple.",
                TypeError,
            )
        children = flat[0]
        plan = self.plan(value, container, children, flat[1], dim)
        if not isinstance(plan, tuple):
            return plan
        meta, dims, batch_dim = plan
        keys, values = (
            ([*children], children.values()) if isinstance(children, dict) else (None, children)
        )
        if (leaves := self.all_leaves(values, dims)) is not None:
            return Node(container, type(value), meta, keys, leaves, batch_dim)
        if len(self.ancestors) >= _MAX_DEPTH:
            raise RecursionError
        self.ancestors.append(value)
        parts: list[TreeSpec] = []
        try:
            for child in values:
                parts.append(self.part(child, dims[len(parts)] if type(dims) is list else dims))
        except Problem as problem:
            key = len(parts) if keys is None else keys[len(parts)]
            raise problem.inside(accessor(type(value), key)) from None
        self.ancestors.pop()
        node = Node(container, type(value), meta, keys, parts, batch_dim)
        blank = self.blanks.pop(len(self.ancestors), None) if self.blanks else None
        return node if blank is None else Parent(node, blank)

    # ------------------------------------------------------------ for subclasses

    def must_open(self, value: object, dim: Dims) -> bool:
        """Whether to take apart an object of a class that nobody registered."""
        if id(value) in self.holders or (self.opens_records and is_record(value)):
            return True
        if holds_data(value):
            # In a deep tree, remember the path to the data. Searching again from each level would
            # take quadratic time.
            self.holders = way_to_data(value) if len(self.ancestors) > _SHALLOW else ()
            return True
        is_held_weakly = not self.portable and any(map(weakref.getweakrefcount, self.ancestors))
        return is_held_weakly and any(self._parent_of(v) is not None for v in reachable(value))

    def plan(
        self, value: object, container: Container, children: Children, meta: object, dim: Dims
    ) -> TreeSpec | Plan:
        """The `Plan` for flattening a container's children, or a finished spec to use instead."""
        is_uniform = type(dim) in LEAF_DIMS
        return meta, dim if is_uniform else match(dim, value, children, self.option), None

    def constant(self, value: object, dim: Dims) -> TreeSpec:
        return Constant(value)

    def opaque(self, value: object, dim: Dims) -> TreeSpec:
        """For an object that cannot be taken apart."""
        return self.constant(value, dim)

    def unmapped(self, value: object) -> TreeSpec:
        return Constant(value)

    def stand_in(self, value: StandIn, dim: Dims) -> TreeSpec:
        return Constant(value)


def _ends_nest(value: object) -> bool:
    return type(value) not in _NESTABLE


def _has_settings(value: object) -> bool:
    container = container_for(type(value))
    return isinstance(value, nn.Module) or (container is not None and bool(container.batch_shape))


def _children_of(value: object, holders: Collection[int]) -> list[tuple[object, object]]:
    container = container_for(type(value))
    if container is None or (
        container.inferred and id(value) not in holders and not holds_data(value)
    ):
        return []
    return list(by_key(container.flatten(value)[0]).items())


def _too_deep(root: object) -> Problem:
    """Tell a cycle from mere depth, without recursion."""
    holders = way_to_data(root)
    trail = [("", root, iter(_children_of(root, holders)))]
    while trail and len(trail) <= _MAX_DEPTH:
        path, value, children = trail[-1]
        for key, child in children:
            here = path + accessor(type(value), key)
            if any(child is ancestor for _, ancestor, _ in trail):
                return Problem(
                    "refers back to a container that holds it. Break the cycle, or "
                    "treevmap.register the class and keep that field in its metadata.",
                    path=here,
                )
            trail.append((here, child, iter(_children_of(child, holders))))
            break
        else:
            trail.pop()
    return Problem(
        f"is nested too deeply: the limit is {DEPTH_LIMIT} levels. Flatten the structure.",
        path=trail[-1][0] if trail else "",
    )
