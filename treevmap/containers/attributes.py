"""Reading and setting an object's attributes, past its own methods."""

import functools
import weakref
from dataclasses import fields, is_dataclass
from types import (
    MemberDescriptorType,
)
from typing import Any

from torch.compiler import is_compiling, is_dynamo_compiling

from treevmap.compat.tracing import DYNAMO_LISTS_ATTRIBUTES, constant_while_tracing

_SLOT_NAMES: weakref.WeakKeyDictionary[type, tuple[str, ...]] = weakref.WeakKeyDictionary()


@constant_while_tracing
def _slot_names(cls: type) -> tuple[str, ...]:
    if (names := _SLOT_NAMES.get(cls)) is None:
        names = _SLOT_NAMES[cls] = tuple(
            name
            for base in cls.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is MemberDescriptorType
        )
    return names


@constant_while_tracing
def _is_cache(cls: type, name: str) -> bool:
    return type(getattr(cls, name, None)) is functools.cached_property


@constant_while_tracing
def _field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(cls)) if is_dataclass(cls) else ()


def attributes_of(obj: Any) -> dict[str, Any]:
    cls = type(obj)
    if is_dynamo_compiling() and not DYNAMO_LISTS_ATTRIBUTES and _field_names(cls):
        return {name: getattr(obj, name) for name in _field_names(cls)}
    # A cached property describes the whole batch, or one example: never both.
    found = {k: v for k, v in getattr(obj, "__dict__", {}).items() if not _is_cache(cls, k)}
    for name in _slot_names(cls):
        try:
            # Dynamo cannot trace the first form, which alone skips a __getattr__.
            found[name] = (
                getattr(obj, name) if is_compiling() else object.__getattribute__(obj, name)
            )
        except AttributeError:
            continue
    return found


@constant_while_tracing
def _is_property(cls: type, name: str) -> bool:
    member = getattr(cls, name, None)
    return hasattr(type(member), "__set__") and type(member) is not MemberDescriptorType


def set_attributes(obj: Any, attributes: dict[str, Any]) -> Any:
    cls = type(obj)
    for name, value in attributes.items():
        if _is_property(cls, name):
            obj.__dict__[name] = value
        else:
            object.__setattr__(obj, name, value)
    return obj
