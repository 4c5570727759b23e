"""Whether two values that are not stacked may be treated as one."""

import functools
import weakref
from collections.abc import Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor

from treevmap.compat.dispatch import raw_access
from treevmap.compat.tensors import has_values, is_dense, storage_key
from treevmap.compat.transforms import is_wrapped, physical
from treevmap.containers.registry import ATOMS, container_for
from treevmap.containers.search import holds_data, is_array
from treevmap.containers.standins import StandIn

_MAX_DEPTH = 60  # ends cycles, which then count as a difference

_SEQUENCE_ITERATORS = {type(iter([0])), type(iter((0,))), type(iter(range(0)))}


def same_memory(a: Tensor, b: Tensor) -> bool:
    a, b = physical(a), physical(b)
    views = [(storage_key(t), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (a, b)]
    return views[0] == views[1]


def same_values(a: Tensor, b: Tensor) -> bool:
    if (a.dtype, a.device) != (b.dtype, b.device) or not (a.is_nested or a.shape == b.shape):
        return False
    if not has_values(a):
        return True
    if not (is_dense(a) and is_dense(b)):
        return a.layout == b.layout and same(_dense_parts(a), _dense_parts(b))
    if not (is_wrapped(a) or is_wrapped(b)) and a.equal(b):
        return True
    return not any_differs(a, b)


def _dense_parts(tensor: Tensor) -> Sequence[Tensor]:
    if tensor.is_nested:
        return tensor.unbind()
    entries = tensor.detach().to_sparse().coalesce()
    return entries.indices(), entries.values()


def any_differs(a: Tensor, b: Tensor) -> Tensor:
    """Whether any entry differs, as a tensor so that the host need not wait. NaN equals NaN."""
    differs = physical((a != b) & ((a == a) | (b == b)))
    with raw_access():
        return differs.any()


def _defines_equality(cls: Any) -> bool:
    return cls.__eq__ is not object.__eq__


def _parts_of(value: Any) -> Any:
    """What decides the equality of `value`, or None to ask `==`."""
    cls = type(value)
    if cls is FunctionType:
        return id(value.__code__), value.__defaults__, value.__kwdefaults__, value.__closure__
    if cls is CellType:
        return (value.cell_contents,)
    if cls is MethodType:
        return value.__func__, value.__self__
    if cls is functools.partial:
        return value.func, value.args, value.keywords
    if cls in _SEQUENCE_ITERATORS:  # a module may keep an iterator from its `__init__`
        return value.__reduce__()
    container = container_for(cls)
    if container is None:
        return None
    if container.inferred and _defines_equality(cls) and not holds_data(value):
        return None
    return container.flatten(value)


def same(a: Any, b: Any, interchangeable: bool = False, depth: int = 0) -> bool:
    """Deep equality, which matches dicts by key.

    By default, tensors are compared by value and classes by `repr`, since each chunk may make its
    own for its outputs. With `interchangeable`, one value must be usable in place of the other.
    """
    if a is b:
        return True
    cls, depth = type(a), depth + 1
    if depth > _MAX_DEPTH or issubclass(cls, StandIn):
        return False
    if issubclass(cls, Tensor) and issubclass(type(b), Tensor):
        return same_memory(a, b) if interchangeable else same_values(a, b)
    if cls is not type(b) and not same(cls, type(b), interchangeable, depth):
        return False
    if cls in ATOMS:
        return bool(a == b or (a != a and b != b))
    if issubclass(cls, type):
        return not interchangeable and repr(a) == repr(b)
    if issubclass(cls, (tuple, list)):
        return len(a) == len(b) and all(
            x is y or same(x, y, interchangeable, depth) for x, y in zip(a, b, strict=True)
        )
    if cls is dict:
        return a.keys() == b.keys() and all(same(a[k], b[k], interchangeable, depth) for k in a)
    if is_array(a):
        return same(a.tolist(), b.tolist())
    # A dead reference pointed to an object that its own run made, so it matches any other.
    if cls is weakref.ref:
        return a() is b() or a() is None or b() is None
    if cls is object:
        return False
    parts = _parts_of(a)
    if parts is not None:
        return same(parts, _parts_of(b), interchangeable, depth)
    try:
        return bool(a == b)
    except (TypeError, ValueError, RuntimeError):  # an elementwise comparison
        return False
