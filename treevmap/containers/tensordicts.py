"""The tensordict plugin. Private tensordict names stay in this file."""

import abc
import weakref
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorDataBase,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TensorDictBase,
    TypedTensorDict,
    UnbatchedTensor,
    lazy_stack,
)
from tensordict.nn import TensorDictParams
from tensordict.utils import _BatchedUninitializedBuffer, _BatchedUninitializedParameter
from torch.compiler import is_compiling

from treevmap.compat.transforms import current_level
from treevmap.containers.protocol import (
    Children,
    Container,
    add,
    as_is,
    register,
    with_item,
    without,
)
from treevmap.containers.standins import StandIn

# The batch size, the dim names, the stack dim of a lazy stack, the device, whether it is locked,
# the class, and the tensorclass or TypedTensorDict around it. A named tuple would cost more.
_Meta = tuple[
    tuple[int, ...], tuple[str | None, ...] | None, int | None, torch.device | None, bool, Any, Any
]


_NO_DIMS = torch.Size()


def _remove_dim(meta: _Meta, dim: int) -> _Meta:
    batch_size, names, stack_dim, device, locked, cls, wrapper = meta
    if names is not None:
        names = without(names, dim)
        names = names if any(names) else None
    if stack_dim is not None and dim < stack_dim:
        stack_dim -= 1
    return (
        without(batch_size, dim) if dim else batch_size[1:],
        names,
        stack_dim,
        device,
        locked,
        cls,
        wrapper,
    )


def _insert_dim(meta: _Meta, dim: int, size: int) -> _Meta:
    batch_size, names, stack_dim, device, locked, cls, wrapper = meta
    if names is not None:
        names = with_item(names, dim, None)
    if stack_dim is not None and dim <= stack_dim:
        stack_dim += 1
    return (with_item(batch_size, dim, size), names, stack_dim, device, locked, cls, wrapper)


def _names_of(td: Any) -> tuple[str | None, ...] | None:
    return tuple(td.names) if td._has_names() and any(td.names) else None


def _meta_of(td: Any, cls: type, wrapper: Any = None, stack_dim: int | None = None) -> _Meta:
    return (tuple(td.batch_size), _names_of(td), stack_dim, td.device, td.is_locked, cls, wrapper)


def _with_lock(meta: _Meta, locked: bool) -> _Meta:
    return (*meta[:4], locked, *meta[5:])


def _dense(entries: dict[str, Any], meta: _Meta, cls: Any) -> Any:
    """Build a tensordict without checks, as `_new_unsafe` does. This also works in a trace."""
    td, shape, names = object.__new__(cls), meta[0], meta[1]
    td._tensordict, td._device = entries, meta[3]
    td._batch_size = torch.Size(shape) if shape else _NO_DIMS
    td._td_dim_names = names and list(names)
    return td


# ---------------------------------------------------------------- tensordicts and tensorclasses


def _unwrap(value: Any) -> tuple[Any, Any]:
    """The tensordict that holds the entries, and the class around it."""
    cls = type(value)
    if cls is TensorDict:
        return value, None
    if getattr(cls, "_is_tensorclass", False):
        return _unwrap(value._tensordict)[0], cls
    if issubclass(cls, TypedTensorDict):
        return _unwrap(value._source)[0], cls
    # As with indexing, one example of TensorDictParams is a plain TensorDict.
    return _unwrap(value._param_td) if issubclass(cls, TensorDictParams) else (value, None)


def _wrap(td: Any, wrapper: Any, non_tensors: dict[str, Any]) -> Any:
    if wrapper is None:
        return td
    if not getattr(wrapper, "_is_tensorclass", False):
        return wrapper._wrap_td(td)
    value = object.__new__(wrapper)  # _from_tensordict would run __post_init__ again
    object.__setattr__(value, "_tensordict", td)
    object.__setattr__(value, "_non_tensordict", non_tensors)
    return value


def _flatten(value: Any) -> tuple[Children, _Meta]:
    # Read the private fields, since the properties take longer than the rest of flattening.
    if type(value) is TensorDict:
        names = value._td_dim_names and _names_of(value)
        shape, locked = tuple(value._batch_size), value._is_locked
        return value._tensordict, (
            shape,
            names or None,
            None,
            value._device,
            locked,
            TensorDict,
            None,
        )
    td, wrapper = _unwrap(value)
    cls = type(td)
    if cls is TensorDict:
        entries = td._tensordict
    elif issubclass(cls, LazyStackedTensorDict) and td.tensordicts:
        members = td.tensordicts
        if len({member.is_locked for member in members}) > 1:  # members must agree to be merged
            members = [member.clone(False) for member in members]
        if wrapper is not None:
            members = [_wrap(_unwrap(m)[0], wrapper, _non_tensors_of(value)) for m in members]
        return members, _meta_of(td, cls, wrapper, td.stack_dim)
    else:
        entries, cls = dict(td.items()), cls if issubclass(cls, TensorDict) else TensorDict
    if wrapper is not None and len(entries) < len(getattr(wrapper, "__dataclass_fields__", ())):
        entries = entries | _other_fields(value, entries)
    meta = _meta_of(td, cls, wrapper)
    if type(value) is TensorDictParams:
        meta = _with_lock(meta, value.is_locked)
    return entries, meta


def _non_tensors_of(value: Any) -> dict[str, Any]:
    return dict(value._non_tensordict) if getattr(type(value), "_is_tensorclass", False) else {}


def _other_fields(value: Any, entries: dict[str, Any]) -> dict[str, Any]:
    """The fields of a tensorclass that its tensordict lacks, such as those that are None."""
    cls, non_tensors = type(value), _non_tensors_of(value)
    names = [name for name in cls.__dataclass_fields__ if name in cls.__expected_keys__]
    return {name: _as_child(non_tensors.get(name)) for name in names if name not in entries}


def _unflatten(children: Any, meta: _Meta) -> Any:
    _, names, stack_dim, _, locked, cls, wrapper = meta
    non_tensors = {}
    if stack_dim is not None:
        if wrapper is not None:
            non_tensors = _non_tensors_of(children[0])
            children = [_unwrap(member)[0] for member in children]
        td = cls(*children, stack_dim=stack_dim, stack_dim_name=names and names[stack_dim])
    else:
        if wrapper is not None and not _NON_TENSORS.isdisjoint(map(type, children.values())):
            for name, child in [*children.items()]:
                if type(child) in _NON_TENSORS and children.pop(name) is not None:
                    non_tensors[name] = _from_child(child)
        td = _dense(children, meta, cls)
    if locked and is_compiling():
        td._is_locked = True  # lock_ warns in a trace
    elif locked:
        _lock(td)
    return td if wrapper is None else _wrap(td, wrapper, non_tensors)


def _lock(td: Any) -> None:
    """Lock `td`. Unlike `lock_()`, skip nested tensordicts, which were rebuilt locked already."""
    entries: Any = td._tensordict.values() if type(td) is TensorDict else [None]
    for entry in entries:
        # Record `td` as a locked parent, so that the nested one refuses to be unlocked alone.
        if type(entry) is TensorDict and entry._is_locked:
            entry._lock_parents_weakrefs.append(weakref.ref(td))
        elif type(entry) is not torch.Tensor:
            td.lock_()
            return
    td._is_locked = True


def _stack(members: list[Any], dim: int) -> Any:
    first = members[0]
    if isinstance(first, (NonTensorDataBase, NonTensorStack)):
        return NonTensorStack(*members, stack_dim=dim)
    wrapper = _unwrap(first)[1]
    stack = lazy_stack([_unwrap(member)[0] for member in members], dim)
    return _wrap(stack, wrapper, _non_tensors_of(first))


class _AnyTensorclass(abc.ABC):  # noqa: B024 - membership is by the hook
    """Matches every tensorclass, since the @tensorclass decorator gives them no common base."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return bool(getattr(other, "_is_tensorclass", False))


_BATCH_HOOKS: dict[str, Any] = {
    "batch_shape": lambda meta: meta[0],
    "remove_dim": _remove_dim,
    "insert_dim": _insert_dim,
}


def _update(value: Any, changed: dict[str, Any]) -> None:
    for key, child in changed.items():
        value.set(key, _from_child(child))


_TENSORDICT = Container(
    _flatten,
    _unflatten,
    share=lambda value: value.clone(False),
    stack_dim=lambda meta: meta[2],
    stack=_stack,
    update=_update,
    is_copied=True,
    **_BATCH_HOOKS,
)
for _cls in (TensorDict, TensorDictBase, TensorClass, _AnyTensorclass):
    add(_cls, _TENSORDICT)

# ---------------------------------------------------------------- non-tensor entries


class _Sealed:
    """Non-tensor data that must not be looked into, though it may hold arrays or tensors."""

    def __init__(self, data: Any) -> None:
        self.data = data


register(_Sealed, lambda sealed: ((), sealed.data), lambda _, data: _Sealed(data))

_NON_TENSORS = frozenset({type(None), str, bytes, bool, int, float, StandIn, _Sealed})


def _as_child(data: Any) -> Any:
    return data if type(data) in _NON_TENSORS else _Sealed(data)


def _from_child(child: Any) -> Any:
    return child.data if type(child) is _Sealed else child


def _flatten_non_tensor(value: Any) -> tuple[Children, _Meta]:
    # Drop the lock flag, which comes from the parent tensordict.
    meta = _with_lock(_meta_of(value._tensordict, type(value)), False)
    return {"": _as_child(value.data)}, meta


def _unflatten_non_tensor(children: dict[str, Any], meta: _Meta) -> Any:
    fields = {"data": _from_child(children[""]), "_metadata": None, "_is_non_tensor": True}
    return _wrap(_dense({}, meta, TensorDict), meta[5], fields)


register(
    NonTensorDataBase,
    _flatten_non_tensor,
    _unflatten_non_tensor,
    share=lambda value: value.clone(False),
    stack=_stack,
    **_BATCH_HOOKS,
)

register(
    UnbatchedTensor,
    lambda tensor: ((), (tuple(tensor.batch_size), tensor)),
    lambda _, meta: UnbatchedTensor(meta[1], batch_size=meta[0]),
    batch_shape=lambda meta: meta[0],
    remove_dim=lambda meta, dim: (without(meta[0], dim), meta[1]),
    insert_dim=lambda meta, dim, size: (with_item(meta[0], dim, size), meta[1]),
    share=as_is,
)

# ---------------------------------------------------------------- lazy parameters


def _unflatten_lazy(_: object, meta: Any) -> Any:
    """Note the dim and level, by which tensordict batches the parameter once it is initialized."""
    parameter, dim = meta
    parameter.in_dim, parameter.vmap_level = dim, current_level()
    return parameter


_LAZY = Container(
    lambda parameter: ((), (parameter, None)),
    _unflatten_lazy,
    batch_shape=lambda meta: meta[0].batch_size,
    remove_dim=lambda meta, dim: (meta[0], dim),
    insert_dim=lambda meta, dim, size: meta,
    share=as_is,
    is_lazy=True,
)
for _cls in (_BatchedUninitializedParameter, _BatchedUninitializedBuffer):
    add(_cls, _LAZY)


def tables_within(params: TensorDictParams) -> list[dict[str, Any]]:
    """The live dicts that `params` reads its entries from, instead of its parameter table."""
    pending, tables = [params], []
    while pending:
        td = _unwrap(pending.pop())[0]
        if isinstance(td, LazyStackedTensorDict):
            pending += td.tensordicts
        elif isinstance(td, TensorDict):
            tables.append(td._tensordict)
            pending += [value for value in tables[-1].values() if not torch.is_tensor(value)]
    return tables


def forget_cached_entries(params: TensorDictParams) -> None:
    """Clear the cached method results, which a locked tensordict keeps."""
    root = _unwrap(params)[0]
    for td in (params, root, *root.values(True)):
        if isinstance(td, TensorDictBase):
            td._erase_cache()
