"""Matches a prefix tree of dims to the children of one container."""

from collections.abc import Mapping
from typing import Any

from treevmap.containers.plain import Attribute
from treevmap.containers.protocol import Children, by_key, in_order
from treevmap.containers.registry import container_for
from treevmap.containers.search import holds_data
from treevmap.core.errors import Problem, listing
from treevmap.core.output import TopK

Dims = Any  # a prefix tree, in the user's own containers
# A leaf of a dims tree is an int, None, or in an output a reduction.
REDUCING = frozenset({str, TopK})
LEAF_DIMS = REDUCING | {int, type(None)}


class OutDims:
    """A pair of `out_dims` and `reduce` trees, matched together until both reach a leaf."""

    def __init__(self, dims: Any, reduce: Any) -> None:
        self.dims, self.reduce = dims, reduce


def with_reduce(dims: Any, reduce: Any) -> Any:
    if reduce is None or dims is None:
        return dims
    if type(dims) is int and type(reduce) in REDUCING:
        return reduce
    return OutDims(dims, reduce)


def without_lone_tuple(dims: Dims, value: object) -> Dims:
    """Turn `(0,)` into `0` if there is only one output, since torch.vmap allows that spelling."""
    if type(dims) is OutDims:
        inner = without_lone_tuple(dims.dims, value)
        return dims if inner is dims.dims else with_reduce(inner, dims.reduce)
    is_lone = type(dims) is tuple and len(dims) == 1 and not isinstance(value, (tuple, list))
    return dims[0] if is_lone else dims


def open_dims(dims: Any) -> Children | None:
    """The entries of a dims tree, which may be written as an instance of the user's own class."""
    container = container_for(type(dims))
    return None if container is None else container.flatten(dims)[0]


def leaves_of(dims: Any) -> list[Any]:
    if type(dims) in LEAF_DIMS:
        return [dims]
    entries = open_dims(dims)
    if entries is None:
        return [dims]
    return [leaf for value in in_order(entries) for leaf in leaves_of(value)]


def _needs_no_dim(key: Any, child: Any) -> bool:
    """Bookkeeping attributes, such as pydantic's, need not be named."""
    hidden = type(key) is Attribute or (type(key) is str and key.startswith("__"))
    return hidden and not holds_data(child)


def _match_keys(entries: dict[Any, Any], children: dict[Any, Any], option: str) -> list[Any]:
    names = {(str(key) if type(key) is Attribute else key): key for key in children}
    needed = [name for name, key in names.items() if not _needs_no_dim(key, children[key])]
    entries = {(str(key) if type(key) is Attribute else key): dim for key, dim in entries.items()}
    unknown = [repr(key) for key in entries if key is not ... and key not in names]
    missing = [] if ... in entries else [repr(key) for key in needed if key not in entries]
    if unknown or missing:
        real = f"Its keys are: {listing([repr(key) for key in needed], 40)}."
        if unknown:
            raise Problem(f"has no key {listing(unknown)}, which {option} names. {real}")
        raise Problem(
            f"has the key {listing(missing)}, which {option} leaves out. {real} "
            "Name each one, or add a default such as {...: 0}."
        )
    default = entries.get(...)
    return [entries.get(str(key) if type(key) is Attribute else key, default) for key in children]


def match(dims: Any, value: Any, children: Children, option: str) -> list[Any]:
    """One dims tree for each child of `value`."""
    if type(dims) in LEAF_DIMS:
        return [dims] * len(children)
    if type(dims) is OutDims:
        outer = match(dims.dims, value, children, option)
        reductions = match(dims.reduce, value, children, "reduce")
        return [with_reduce(dim, reduce) for dim, reduce in zip(outer, reductions, strict=True)]
    cls, entries = type(value), open_dims(dims)
    keyed = by_key(children)
    if isinstance(entries, dict):
        return _match_keys(entries, keyed, option)
    by_position = cls is type(dims) or not (
        isinstance(value, Mapping) or (cls in (tuple, list) and type(dims) in (tuple, list))
    )
    if entries is None or not by_position or (keyed is children and not hasattr(cls, "__len__")):
        hint = "a dict of dims by key" if keyed is children else f"a {cls.__name__} of dims"
        raise Problem(
            f"is a {cls.__name__}, but {option} gives it {dims!r}. Give it one dim, or {hint}."
        )
    positions = [key for key in keyed if type(key) is not Attribute]
    if len(entries) != len(positions):
        raise Problem(
            f"has {len(positions)} items, but {option} gives it {len(entries)}: {dims!r}. "
            "Give one for each item, or a single one for all."
        )
    return _match_keys(dict(zip(positions, entries, strict=True)), keyed, option)
