"""Finds the data that an object refers to, whether or not it can be taken apart."""

import array
import functools
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

from torch import Tensor
from torch.compiler import is_compiling

from treevmap.containers.protocol import in_order, registered
from treevmap.containers.registry import ATOMS, OPAQUE, container_for
from treevmap.containers.standins import StandIn
from treevmap.core.lines import is_framework_file

_MOST_NEARBY = 32  # keeps the search cheap beside a large model
_DEAD_ENDS = (*OPAQUE, Tensor, types.FrameType, types.CodeType)
_CALLEES = (types.FunctionType, types.MethodType, functools.partial)
_WITH_ITEMS = (tuple, list, dict, set, frozenset, functools.partial)


def is_array(value: Any) -> bool:
    """An array of another library, such as NumPy or JAX, but not one of NumPy's scalars."""
    cls = type(value)
    if not hasattr(cls, "__dlpack__") or issubclass(cls, Tensor):
        return cls is array.array
    return not issubclass(cls, getattr(sys.modules.get("numpy"), "generic", ()))


def captured_by(value: Any) -> list[Any]:
    """What a function, a bound method or a partial carries with it."""
    if type(value) is types.MethodType:
        return [value.__self__]
    if type(value) is weakref.WeakMethod:
        return captured_by(value())
    if type(value) is functools.partial:
        return [*captured_by(value.func), *value.args, *value.keywords.values()]
    if type(value) is types.FunctionType and not is_compiling():
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return [*gc.get_referents(*value.__closure__ or ()), *defaults]
    return []


def globals_of(function: types.FunctionType) -> list[Any]:
    """The globals that `function` names. Empty if it belongs to Python, torch or treevmap."""
    code, scope = function.__code__, function.__globals__
    return [scope[name] for name in _names_in(code, code.co_filename) if name in scope]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType, filename: str) -> tuple[str, ...]:
    """Code objects from different files can be equal, so `filename` is part of the key."""
    if is_framework_file(filename):
        return ()
    inner = [_names_in(c, filename) for c in code.co_consts if type(c) is types.CodeType]
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def held_by(value: Any, names: Iterable[str] | None = None) -> Iterable[Any]:
    """What code can reach from `value` in one step.

    That is its items, its attributes, and a function's variables and globals, but not its class,
    its slots, or state that is kept in C. With `names`, it is only what code with those names
    reaches without a call: items, and the attributes that it names.
    """
    cls = type(value)
    if cls is types.FunctionType and names is None:
        return [*captured_by(value), *globals_of(value)]
    if cls is types.MethodType:
        return value.__func__, value.__self__
    # A TypeVar of Python 3.13 has room for attributes, but no `__dict__`.
    attributes = getattr(value, "__dict__", {}) if cls.__dictoffset__ else {}
    held = (
        attributes.values() if names is None else [attributes[n] for n in names if n in attributes]
    )
    if not issubclass(cls, _WITH_ITEMS):
        return held
    if issubclass(cls, functools.partial):
        return value.func, *value.args, *value.keywords.values(), *held
    if issubclass(cls, dict):
        return itertools.chain(dict.values(value), dict.keys(value), held)
    base: Any = next(base for base in _WITH_ITEMS if issubclass(cls, base))
    return itertools.chain(base.__iter__(value), held)


def reachable(value: Any, parents: dict[int, int] | None = None) -> Iterator[Any]:
    """Yield `value` and all that it holds, each once. `parents` maps each id to its holder's id."""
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
    """`values`, and what they hold within a few steps: in variables, items and attributes."""
    found = list(values)
    for _ in range(depth):
        holders = [value for value in values if not _is_dead_end(type(value))][:_MOST_NEARBY]
        # The items of a long list must not crowd out the attributes of an object.
        holders.sort(key=lambda holder: issubclass(type(holder), (tuple, list, set, frozenset)))
        steps = [itertools.islice(held_by(holder), _MOST_NEARBY) for holder in holders]
        values = [held for step in steps for held in step if type(held) not in ATOMS]
        found += values
    return found


def _is_dead_end(cls: type) -> bool:
    return cls in ATOMS or (issubclass(cls, _DEAD_ENDS) and cls not in _CALLEES)
