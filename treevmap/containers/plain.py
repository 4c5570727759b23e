"""Python's own containers, and classes that nobody registered.

Objects are rebuilt field by field, so `__init__` and `__post_init__` never run again.
"""

import functools
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from types import (
    BuiltinFunctionType,
    MappingProxyType,
    MemberDescriptorType,
    SimpleNamespace,
)
from typing import Any

import optree
from torch.compiler import is_compiling, is_dynamo_compiling

from treevmap.compat.tracing import DYNAMO_LISTS_ATTRIBUTES, constant_while_tracing
from treevmap.containers.protocol import Children, Container

# ---------------------------------------------------------------- attributes
# Reading and setting an object's attributes, bypassing its own methods.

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
    # Drop cached properties: a value for the whole batch is wrong for an example, and vice versa.
    found = {k: v for k, v in getattr(obj, "__dict__", {}).items() if not _is_cache(cls, k)}
    for name in _slot_names(cls):
        try:
            # Only `object.__getattribute__` skips a `__getattr__`, but Dynamo cannot trace it.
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


# ---------------------------------------------------------------- built-in bases

_NO_INSTANCES, _HEAP_TYPE = 1 << 7, 1 << 9  # CPython's type flags
_RECORD_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__")


def _native_base(cls: type) -> Any:
    """The nearest base class that is written in C."""
    return next(
        base
        for base in cls.__mro__
        if type(vars(base).get("__new__")) is BuiltinFunctionType
        or base.__flags__ & (_HEAP_TYPE | _NO_INSTANCES) != _HEAP_TYPE
    )


def _unflatten_object(children: dict[str, Any], cls: type) -> Any:
    base = SimpleNamespace if issubclass(cls, SimpleNamespace) else object
    return set_attributes(cls() if cls is SimpleNamespace else base.__new__(cls), children)


OBJECT = Container(
    lambda obj: (attributes_of(obj), type(obj)),
    _unflatten_object,
    update=set_attributes,
    inferred=True,
)

# ---------------------------------------------------------------- items and attributes


class Attribute(str):
    """The key of an attribute of an object whose other children are items."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return type(other) is Attribute and str.__eq__(self, other)

    __hash__ = str.__hash__


def _store_of(obj: Any, attributes: dict[str, Any]) -> str | None:
    """The attribute in which a pure-Python mapping or sequence keeps its items."""
    for name, value in attributes.items():
        if isinstance(obj, Mapping):
            if type(value) in (dict, OrderedDict) and value.keys() == obj.keys():
                return name
        elif type(value) is list and [*map(id, value)] == [*map(id, obj)]:
            return name
    return None


def _items_of(store: Any) -> dict[Any, Any]:
    if isinstance(store, dict):
        return dict(
            OrderedDict.items(store) if isinstance(store, OrderedDict) else dict.items(store)
        )
    if isinstance(store, tuple) and hasattr(store, "_fields"):
        return dict(zip(store._fields, store, strict=True))
    return dict(enumerate(store))


def _flatten_collection(obj: Any) -> tuple[Children, Any]:
    cls = type(obj)
    is_own_dict = getattr(obj, "__dict__", None) is obj
    attributes = {} if is_own_dict else attributes_of(obj)
    if isinstance(obj, (dict, list, tuple, deque)):
        store_name, store = None, obj
    elif (store_name := _store_of(obj, attributes)) is not None:
        store = attributes.pop(store_name)
    else:
        return attributes, (cls,)
    children = _items_of(store)
    mirrored = tuple(k for k, v in attributes.items() if k in children and children[k] is v)
    children.update({Attribute(k): v for k, v in attributes.items() if k not in mirrored})
    setting: Any = None
    if isinstance(store, defaultdict):
        setting = store.default_factory
    elif isinstance(store, deque):
        setting = store.maxlen
    return children, (cls, type(store), store_name, setting, mirrored, is_own_dict)


def _new_store(cls: Any, items: dict[Any, Any], setting: Any) -> Any:
    if issubclass(cls, tuple):
        return tuple.__new__(cls, list(items.values()))
    store = _native_base(cls).__new__(cls)
    if isinstance(store, list):
        list.extend(store, items.values())
    elif isinstance(store, deque):
        deque.__init__(store, items.values(), setting)
    elif isinstance(store, defaultdict):
        defaultdict.__init__(store, setting, items)
    else:
        put: Any = OrderedDict.__setitem__ if isinstance(store, OrderedDict) else dict.__setitem__
        for key, value in items.items():
            put(store, key, value)
    return store


def _unflatten_collection(children: dict[Any, Any], meta: Any) -> Any:
    if len(meta) == 1:
        return _unflatten_object(children, meta[0])
    cls, store_cls, store_name, setting, mirrored, is_own_dict = meta
    items = {k: v for k, v in children.items() if type(k) is not Attribute}
    attributes = {str(k): v for k, v in children.items() if type(k) is Attribute}
    attributes.update({name: items[name] for name in mirrored})
    store = _new_store(store_cls, items, setting)
    if store_name is not None:
        return _unflatten_object({store_name: store, **attributes}, cls)
    if is_own_dict:
        object.__setattr__(store, "__dict__", store)
    return set_attributes(store, attributes)


def _update_collection(obj: Any, changed: dict[Any, Any]) -> None:
    """Apply `changed` without the class's own setters, which have already run on the example."""
    meta = _flatten_collection(obj)[1]
    if len(meta) == 1:
        set_attributes(obj, changed)
        return
    store = obj if meta[2] is None else attributes_of(obj)[meta[2]]
    for key, value in changed.items():
        if type(key) is Attribute:
            set_attributes(obj, {str(key): value})
        elif not isinstance(store, dict) and key == len(store):
            _native_base(type(store)).append(store, value)
        else:
            _native_base(type(store)).__setitem__(store, key, value)
    set_attributes(obj, {name: changed[name] for name in meta[4] if name in changed})


COLLECTION = Container(
    _flatten_collection,
    _unflatten_collection,
    update=_update_collection,
    inferred=True,
    is_copied=True,
)
KNOWN_COLLECTION = replace(COLLECTION, inferred=False)

# ---------------------------------------------------------------- exact types


def _update_list(items: list[Any], changed: dict[int, Any]) -> None:
    for position, value in changed.items():
        items[position : position + 1] = [value]


BUILTIN: dict[type, Container] = {
    dict: Container(lambda d: (d, None), lambda children, _: children, update=dict.update),
    list: Container(lambda items: (items, None), lambda children, _: children, update=_update_list),
    tuple: Container(lambda items: (items, None), lambda children, _: tuple(children)),
    OrderedDict: Container(
        lambda d: (dict(d), None),
        lambda children, _: OrderedDict(children),
        update=OrderedDict.update,
    ),
    defaultdict: Container(
        lambda d: (dict(d), d.default_factory),
        lambda children, factory: defaultdict(factory, children),
        update=dict.update,
        is_copied=True,
    ),
    deque: Container(
        lambda items: (list(items), items.maxlen), lambda children, maxlen: deque(children, maxlen)
    ),
    MappingProxyType: Container(
        lambda d: (dict(d), None), lambda children, _: MappingProxyType(children), inferred=True
    ),
}

STRUCT_SEQUENCE = Container(
    lambda obj: (dict(zip(type(obj).__match_args__, obj, strict=True)), type(obj)),
    lambda children, cls: cls(list(children.values())),
)

NAMED_TUPLE = Container(
    lambda obj: (dict(zip(obj._fields, obj, strict=True)), type(obj)),
    lambda children, cls: cls._make(list(children.values())),
)


def infer(cls: type) -> Container | None:
    """How to open a class that nobody registered, if its state is within Python's reach."""
    if optree.is_namedtuple_class(cls):
        return KNOWN_COLLECTION if cls.__dictoffset__ else NAMED_TUPLE
    if issubclass(cls, (dict, list, tuple, deque)):
        return COLLECTION
    if _native_base(cls) not in (object, SimpleNamespace):
        return None
    return COLLECTION if issubclass(cls, (Mapping, Sequence)) else OBJECT


def is_record(value: object) -> bool:
    """Whether an object exists to hold values, as a dataclass does and a logger does not."""
    cls = type(value)
    is_declared = any(hasattr(cls, mark) for mark in _RECORD_MARKS)
    return is_declared or isinstance(value, (Mapping, Sequence, SimpleNamespace))


def blank(cls: type) -> Any:
    return _native_base(cls).__new__(cls)


def take_over(obj: Any, built: Any) -> Any:
    """Give the `blank` object `obj` the items and attributes of `built`."""
    if isinstance(built, (dict, list)):
        native = _native_base(type(obj))
        (native.update if isinstance(built, dict) else native.extend)(obj, built)
    return set_attributes(obj, attributes_of(built))
