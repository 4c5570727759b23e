"""Classes that are registered with torch's pytree or with optree."""

from typing import Any

import optree

from treevmap.compat.containers import PYTREE_NODES
from treevmap.containers.protocol import Children, Container, in_order


def _by_name(names: list[Any], values: list[Any]) -> Children:
    """Key `values` by their names if each has its own, so that dims can be given by key."""
    if all(type(name) is str for name in names) and len(set(names)) == len(values) > 0:
        return dict(zip(names, values, strict=True))
    return values


def _flatten_torch(obj: Any) -> tuple[Children, Any]:
    node = PYTREE_NODES[type(obj)]
    values, context = node.flatten_fn(obj)
    keyed = node.flatten_with_keys_fn(obj)[0] if node.flatten_with_keys_fn else []
    names = [getattr(key, "name", None) or getattr(key, "key", None) for key, _ in keyed]
    return _by_name(names, list(values)), (type(obj), context)


def _unflatten_torch(children: Any, meta: Any) -> Any:
    cls, context = meta
    return PYTREE_NODES[cls].unflatten_fn(in_order(children), context)


def _optree_entry(cls: type) -> Any:
    # The "torch" namespace includes the global one.
    return optree.register_pytree_node.get(cls, namespace="torch")


def _flatten_optree(obj: Any) -> tuple[Children, Any]:
    values, context, *entries = _optree_entry(type(obj)).flatten_func(obj)
    names = list(entries[0] or ()) if entries else []
    return _by_name(names, list(values)), (type(obj), context)


def _unflatten_optree(children: Any, meta: Any) -> Any:
    cls, context = meta
    return _optree_entry(cls).unflatten_func(context, in_order(children))


_TORCH = Container(_flatten_torch, _unflatten_torch)
_OPTREE = Container(_flatten_optree, _unflatten_optree)


def pytree_container(cls: type) -> Container | None:
    if cls in PYTREE_NODES:
        return _TORCH
    entry = _optree_entry(cls)
    return _OPTREE if entry is not None and entry.kind == optree.PyTreeKind.CUSTOM else None
