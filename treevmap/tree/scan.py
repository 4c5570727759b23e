"""Finds the data that an object refers to, whether or not it can be taken apart."""

import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from treevmap.protocol import registered
from treevmap.standins import StandIn
from treevmap.tree.lookup import ATOMS, OPAQUE, container_for

_DEAD_ENDS = (*OPAQUE, Tensor, types.FrameType, types.CodeType)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray)


def reachable(value: Any) -> Iterator[Any]:
    """`value` and all that it holds, each once, so cycles are safe."""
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
            pending += gc.get_referents(value)


def _opened(value: Any) -> list[Any]:
    """A traceable `reachable`, which sees only what containers show."""
    container = container_for(type(value))
    children = () if container is None else container.flatten(value)[0]
    children = list(children.values()) if isinstance(children, dict) else children
    return [value, *[item for child in children for item in _opened(child)]]


def is_tensor(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, Tensor) and not issubclass(cls, StandIn)


def tensors_in(value: Any) -> list[Tensor]:
    return [item for item in (_opened if is_compiling() else reachable)(value) if is_tensor(item)]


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
        return bool(tensors_in(value))
    return any(map(_is_data, reachable(value)))
