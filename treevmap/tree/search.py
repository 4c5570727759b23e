"""Finds the data that an object refers to, whether or not it can be taken apart."""

import array
import functools
import gc
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

from torch import Tensor
from torch.compiler import is_compiling

from treevmap.containers.protocol import in_order, registered
from treevmap.containers.registry import ATOMS, OPAQUE, container_for
from treevmap.containers.standins import StandIn

_MOST_NEARBY = 32  # keeps the search cheap beside a large model
_DEAD_ENDS = (*OPAQUE, Tensor, types.FrameType, types.CodeType)


def is_array(value: Any) -> bool:
    """An array of another library, such as NumPy or JAX."""
    cls = type(value)
    return cls is array.array or (hasattr(cls, "__dlpack__") and not issubclass(cls, Tensor))


def captured_by(value: Any) -> list[Any]:
    """What a function, a bound method or a partial carries with it."""
    if type(value) is types.MethodType:
        return [value.__self__]
    if type(value) is weakref.WeakMethod:
        return captured_by(value())
    if type(value) is functools.partial:
        return [*captured_by(value.func), *value.args, *value.keywords.values()]
    if type(value) is types.FunctionType and not is_compiling():
        return [*gc.get_referents(*value.__closure__ or ()), *(value.__defaults__ or ())]
    return []


def reachable(value: Any, parents: dict[int, int] | None = None) -> Iterator[Any]:
    """`value` and all that it holds, each once. `parents` gets the id of what holds each, by id."""
    seen, pending = set(), [value]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        cls = type(value)
        # The arrays inside NumPy's own objects, such as generators, are not the user's data.
        if not (cls in ATOMS or issubclass(cls, _DEAD_ENDS) or cls.__module__.startswith("numpy")):
            pending += (held := gc.get_referents(value))
            if parents is not None:
                parents.update({id(item): id(value) for item in held if id(item) not in seen})


def _opened(value: Any) -> list[Any]:
    """A traceable `reachable`, which sees only what containers show."""
    container = container_for(type(value))
    children = [] if container is None else in_order(container.flatten(value)[0])
    return [value, *[item for child in children for item in _opened(child)]]


def is_tensor(value: object) -> TypeGuard[Tensor]:
    cls = type(value)
    return issubclass(cls, Tensor) and not issubclass(cls, StandIn)


def everything_in(value: Any) -> Iterable[Any]:
    return _opened(value) if is_compiling() else reachable(value)


def tensors_in(value: Any) -> list[Tensor]:
    return [item for item in everything_in(value) if is_tensor(item)]


def _is_data(value: Any) -> bool:
    cls = type(value)
    if cls in ATOMS or cls is dict:
        return False
    if issubclass(cls, (Tensor, StandIn)) or is_array(value):
        return True
    container = registered(cls)
    return container is not None and container.batch_shape is not None


def holds_data(value: Any) -> bool:
    """Whether mapping `value` would have anything to map."""
    if is_compiling():
        return len(tensors_in(value)) > 0
    return any(map(_is_data, reachable(value)))


def way_to_data(value: Any) -> set[int]:
    """The ids of the objects between `value` and some data that it holds."""
    parents: dict[int, int] = {}
    found = None if is_compiling() else next(filter(_is_data, reachable(value, parents)), None)
    way, key = set(), id(found)
    while found is not None and key in parents:
        way.add(key := parents[key])
    return way


def nearby(values: list[Any], depth: int = 3) -> list[Any]:
    """`values`, and what they hold within a few steps: in closures, globals and attributes."""
    found = list(values)
    for _ in range(depth):
        values = [held for value in values[:_MOST_NEARBY] for held in _held_by(value)]
        found += values
    return found


def _held_by(value: Any) -> list[Any]:
    cls = type(value)
    if cls is types.FunctionType:
        names = [name for name in value.__code__.co_names if name in value.__globals__]
        return [*captured_by(value), *[value.__globals__[name] for name in names]]
    if cls in (types.MethodType, functools.partial):
        return [getattr(value, "__func__", None) or value.func, *captured_by(value)]
    if cls in ATOMS or issubclass(cls, _DEAD_ENDS):
        return []
    held = value if cls is dict else getattr(value, "__dict__", {})
    return [item for item in itertools.islice(held.values(), _MOST_NEARBY) if item is not None]
