"""The one traversal that turns a tree into a layout and a flat list of tensors."""

from collections.abc import Collection
from typing import Any

import optree
from torch import Tensor, nn
from torch.compiler import is_compiling

from treevmap.errors import Problem
from treevmap.protocol import Children, Container, by_key, in_order
from treevmap.standins import StandIn
from treevmap.tree.dims import LEAF_DIMS, OutDims, match
from treevmap.tree.layout import Constant, Layout, Nest, Node, Part, step
from treevmap.tree.lookup import ATOMS, container_for
from treevmap.tree.scan import holds_data, is_array

DEPTH_LIMIT = 200  # a few Python frames a level must fit the default recursion limit
MAX_DEPTH = DEPTH_LIMIT + 4  # leaves room for the tuple or dict that a function wraps it in
_NESTABLE = frozenset({tuple, list, dict})
_ONLY_TENSORS = {Tensor}
# A container's metadata, the dims of its children (one for all, or a list), and its own dim.
Plan = tuple[Any, Any, int | None]


def _ends_nest(value: Any) -> bool:
    return type(value) not in _NESTABLE


def _children_of(value: Any) -> list[tuple[Any, Any]]:
    container = container_for(type(value))
    if container is None or (container.inferred and not holds_data(value)):
        return []
    return list(by_key(container.flatten(value)[0]).items())


def too_deep(root: Any) -> Problem:
    """Tell a cycle from mere depth, without recursion."""
    trail = [("", root, iter(_children_of(root)))]
    while trail and len(trail) <= MAX_DEPTH:
        path, value, children = trail[-1]
        for key, child in children:
            here = path + step(type(value), key)
            if any(child is ancestor for _, ancestor, _ in trail):
                return Problem(
                    "refers back to a container that holds it. Break the cycle, or "
                    "treevmap.register the class and keep that field in its metadata.",
                    path=here,
                )
            trail.append((here, child, iter(_children_of(child))))
            break
        else:
            trail.pop()
    return Problem(
        f"is nested too deeply: the limit is {DEPTH_LIMIT} levels. Flatten the structure.",
        path=trail[-1][0] if trail else "",
    )


class Walker:
    """Opens every container that holds data. Subclasses say what dims mean."""

    __slots__ = ("depth", "dims", "leaves", "portable")
    option = "dims"
    remedy = "Give it None to pass it on whole."

    def __init__(self, portable: bool = False) -> None:
        self.leaves: list[Any] = []
        self.dims: list[Any] = []
        self.depth = 0
        # An optree spec cannot cross the edge of a compiled graph.
        self.portable = portable

    def root(self, value: Any, dim: Any) -> Layout:
        if type(value) is Tensor and type(dim) is int:
            return self.leaf(value, dim)
        try:
            return self.part(value, dim)
        except RecursionError:
            raise too_deep(value) from None

    def leaf(self, value: Any, dim: Any) -> int:
        self.leaves.append(value)
        self.dims.append(dim)
        return len(self.dims) - 1

    def part(self, value: Any, dim: Any) -> Layout:
        cls = type(value)
        uniform = type(dim) in LEAF_DIMS
        if cls is Tensor and uniform and dim is not None:
            return self.leaf(value, dim)
        if cls in _NESTABLE and uniform and not (self.portable or is_compiling()):
            return self.nest(value, dim)
        if dim is None:
            return self.unmapped(value)
        container = container_for(cls)
        if container is not None and issubclass(cls, Tensor) and self.has_rows(value):
            container = None
        if container is not None:
            if container.inferred and uniform and not holds_data(value):
                return Constant(value)
            return self.node(value, container, dim)
        if not uniform:
            dims = (dim.dims, dim.reduce) if type(dim) is OutDims else (dim,)
            given = next(d for d in dims if type(d) not in LEAF_DIMS)
            option = self.option if given is dims[0] else "reduce"
            raise Problem(
                f"is a single {cls.__name__}, but {option} gives it the tree {given!r}. "
                "Give it one value."
            )
        if issubclass(cls, StandIn):
            return self.stand_in(value)
        if issubclass(cls, Tensor):
            return self.leaf(value, dim)
        return Constant(value) if cls in ATOMS else self.opaque(value)

    def all_leaves(self, values: Collection[Any], dim: Any) -> range | None:
        """Take children in one step, if all are plain tensors with one dim."""
        if type(dim) is not int or {*map(type, values)} != _ONLY_TENSORS:
            return None
        start = len(self.dims)
        self.leaves += values
        self.dims += [dim] * len(values)
        return range(start, len(self.dims))

    def nest(self, value: Any, dim: Any) -> Layout:
        items, spec = optree.tree_flatten(value, _ends_nest, none_is_leaf=True)
        if (leaves := self.all_leaves(items, dim)) is not None:
            return Nest(spec, leaves)
        parts: list[Layout] = []
        try:
            for item in items:
                parts.append(self.part(item, dim))
        except Problem as problem:
            raise problem.inside("".join(f"[{k!r}]" for k in spec.paths()[len(parts)])) from None
        return Nest(spec, parts)

    def node(self, value: Any, container: Container, dim: Any) -> Layout:
        flat = container.flatten(value)
        if type(flat) is not tuple or len(flat) != 2 or type(flat[0]) not in _NESTABLE:
            raise Problem(
                f"is a {type(value).__name__}, whose registered flatten must return "
                "(children, meta), with the children in a plain dict, list or tuple.",
                TypeError,
            )
        children: Any = flat[0]
        plan = self.plan(value, container, children, flat[1], dim)
        if type(plan) is not tuple:
            return plan  # type: ignore[return-value]
        meta, child_dims, own_dim = plan
        keys, values = (
            ([*children], children.values()) if type(children) is dict else (None, children)
        )
        if (leaves := self.all_leaves(values, child_dims)) is not None:
            return Node(container, type(value), meta, keys, leaves, own_dim)
        if self.depth >= MAX_DEPTH:
            raise RecursionError
        self.depth += 1
        parts: list[Layout] = []
        try:
            for child in values:
                child_dim = child_dims[len(parts)] if type(child_dims) is list else child_dims
                parts.append(self.part(child, child_dim))
        except Problem as problem:
            key = len(parts) if keys is None else keys[len(parts)]
            raise problem.inside(step(type(value), key)) from None
        self.depth -= 1
        return Node(container, type(value), meta, keys, parts, own_dim)

    # ------------------------------------------------------------ for subclasses

    def plan(
        self, value: Any, container: Container, children: Children, meta: Any, dim: Any
    ) -> Part | Plan:
        """How to go on with a container, or the finished part."""
        is_uniform = type(dim) in LEAF_DIMS
        return meta, dim if is_uniform else match(dim, value, children, self.option), None

    def unmapped(self, value: Any) -> Layout:
        return Constant(value)

    def has_rows(self, tensor: Tensor) -> bool:
        """Whether a tensor subclass that is registered as a container is plain data after all."""
        return False

    def stand_in(self, value: StandIn) -> Layout:
        return Constant(value)

    def opaque(self, value: Any) -> Layout:
        return Constant(value)


class MappingWalker(Walker):
    """What inputs and outputs have in common: no data may slip past the map."""

    __slots__ = ()
    adds_dim = False

    def opaque(self, value: Any) -> Layout:
        if is_array(value):
            kind = "a NumPy" if type(value).__module__.startswith("numpy") else "another library's"
            raise Problem(f"is {kind} array. Convert it with torch.as_tensor. {self.remedy}")
        if holds_data(value):
            raise Problem(
                f"is a {type(value).__name__} whose tensors cannot be reached. Use a list or "
                f"dict, or teach treevmap the class with treevmap.register. {self.remedy}"
            )
        return Constant(value)

    def refuse_lone_module(self, value: Any) -> None:
        if isinstance(value, nn.Module):
            raise Problem(
                f"is a single {type(value).__name__} module, which has no batch dim. "
                f"A batch of modules is an nn.ModuleList. {self.remedy}"
            )

    def match_within(
        self, value: Any, container: Container, children: Children, meta: Any, dim: Any, ndim: int
    ) -> Plan:
        """Dims for a container with a batch shape. Negative dims count back from `ndim`."""
        stack_dim = None if container.stack_dim is None else container.stack_dim(meta)
        if type(dim) is int:
            dim = dim if 0 <= dim < ndim else self.wrap_dim(dim, ndim, value)
            # Members lack the dim that they are stacked on.
            skips = stack_dim is not None and dim > stack_dim
            return meta, dim - 1 if skips else dim, dim
        if type(dim) in LEAF_DIMS:
            return meta, dim, None
        if stack_dim is not None:
            raise Problem(
                f"is a {type(value).__name__}, which holds its members one by one, so "
                f"{self.option} cannot address their keys. Give it one dim, or make it dense."
            )
        dims = [
            self.wrap_dim(d, ndim, value) if type(d) is int else d
            for d in match(dim, value, children, self.option)
        ]
        used = [d for d, child in zip(dims, in_order(children), strict=True) if child is not None]
        if used and all(type(d) is int and d == used[0] for d in used):
            return meta, dims, used[0]
        # The entries disagree, so they share only the batch dims before the first mapped one.
        assert container.batch_shape is not None and container.remove_dim is not None
        count = len(container.batch_shape(meta))
        kept = [d if type(d) is int else count if type(d) in LEAF_DIMS else 0 for d in used]
        for position in reversed(range(min([count, *kept]), count)):
            meta = container.remove_dim(meta, position)
        return meta, dims, None

    def wrap_dim(self, dim: int, ndim: int, value: Any) -> int:
        is_output = self.adds_dim
        if dim < -ndim or (is_output and dim >= ndim):
            raise Problem(
                f"is a {type(value).__name__} with {ndim} batch dims"
                f"{', counting the new one' if is_output else ''}, so dim {dim} is out of range. "
                f"In {self.option}, dims count within its batch shape.",
                IndexError if is_output else ValueError,
            )
        return dim + ndim if dim < 0 else dim
