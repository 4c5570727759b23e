"""Follows storages through the dispatcher."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import (
    DispatchMode,
    WrapperTensor,
    no_function_modes,
    written_by,
)
from treevmap.compat.tensors import storage_key, version
from treevmap.watch.logs import RunLog


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_among(value)
    return found


def storages_among(values: Iterable[Any]) -> set[int | None]:
    return {*map(storage_key, tensors_among(values))}


class StorageWatcher(DispatchMode):
    """Sees every op on unwrapped tensors, below vmap and autograd."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.log = RunLog()
        self.marked: set[int | None] = set()  # storages computed from those that a subclass marks

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        """Called before each op runs. It may raise to prevent it."""

    def allocated(self, tensor: Tensor, is_marked: bool) -> None:
        """Called for each new storage."""

    def aliased(self, tensor: Tensor) -> None:
        """Called for each result that is a view of an input, or that input itself."""

    def is_any_marked(self, inputs: list[Tensor], keys: set[int | None]) -> bool:
        return not self.marked.isdisjoint(keys)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if types and any(issubclass(cls, WrapperTensor) for cls in types):
            return NotImplemented
        kwargs = kwargs or {}
        # Function modes above have seen this op already, as the user wrote it.
        with no_function_modes():
            inputs = tensors_among((*args, *kwargs.values()) if kwargs else args)
            written = written_by(func, args, kwargs)
            written = written and tensors_among(written)
            self.before(func, inputs, written)
            keys = {*map(storage_key, inputs)}
            versions = (
                [*map(version, written)] if written and args and type(args[0]) is list else ()
            )
            result = func(*args, **kwargs)
            # Under any dispatch mode, torch forgets to count the writes of ops on lists of tensors.
            for tensor, before in zip(written, versions, strict=False):
                if before is not None and version(tensor) == before:
                    torch.autograd.graph.increment_version(tensor)
            is_marked = self.is_any_marked(inputs, keys)
            if is_marked:
                self.marked.update(map(storage_key, written))
            for tensor in [result] if type(result) is Tensor else tensors_among((result,)):
                key = storage_key(tensor)
                if key not in keys or is_new_constant(func, tensor):
                    keys.add(key)
                    self.log.made[key] = 0
                    (self.marked.add if is_marked else self.marked.discard)(key)
                    self.allocated(tensor, is_marked)
                else:
                    self.aliased(tensor)
        return result


def is_new_constant(op: Any, tensor: Tensor) -> bool:
    """Whether the op announces new memory from `torch.tensor`, and not a NumPy array's."""
    return op is torch.ops.aten.lift_fresh.default and tensor.untyped_storage().resizable()


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `change` applied to the tensors that torch would find in it."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_tensors(change, (value.start, value.stop, value.step)))
    if not isinstance(value, (list, tuple)) or type(value) is torch.Size:
        return value
    items = [map_tensors(change, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(type(value), "_make", type(value))(items)


class Unread(StorageWatcher):
    """Leaves in `keys` only the storages that no op has read or written."""

    def __init__(self, keys: Iterable[int | None]) -> None:
        super().__init__()
        self.keys = {*keys}

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        self.keys.difference_update(map(storage_key, inputs))
