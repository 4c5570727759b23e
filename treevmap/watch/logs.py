"""Logs of the memory that a run has allocated, and of the older values that it has overwritten."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from treevmap.compat.containers import buffers_of
from treevmap.compat.dispatch import raw_access
from treevmap.compat.tensors import has_no_views, storage_key
from treevmap.compat.transforms import physical

_MISSING: Any = object()


class UndoLog:
    """Saved values, for undoing writes. Each key starts with the storage or dict that held them."""

    def __init__(self) -> None:
        self.tensors: dict[tuple[Hashable, ...], tuple[Tensor, Tensor]] = {}
        self.buffers: dict[tuple[Hashable, ...], tuple[dict[str, Any], str, Any]] = {}
        self.gradients: dict[tuple[Hashable, ...], tuple[Tensor, Tensor | None]] = {}

    def __bool__(self) -> bool:
        return bool(self.tensors or self.buffers or self.gradients)

    def keep(self, tensor: Tensor) -> None:
        """Save the values of `tensor`, which must not be wrapped by any transform."""
        with raw_access():
            if (key := storage_key(tensor)) is None:
                self.tensors.setdefault((id(tensor),), (tensor, tensor.clone()))
                return
            place = (key, tensor.storage_offset(), tensor.shape, tensor.stride())
            if place not in self.tensors:
                # Through .data, restoring is not counted as another write.
                shape = [min(n, 1) if s == 0 else n for n, s in zip(*place[2:], strict=True)]
                view = tensor.data.as_strided(shape, tensor.stride())
                self.tensors[place] = view, view.clone()

    def keep_buffer(self, module: nn.Module, name: str) -> None:
        table = buffers_of(module)
        self.buffers.setdefault(((id(table), name),), (table, name, table.get(name, _MISSING)))

    def keep_gradient(self, leaf: Tensor) -> None:
        self.gradients.setdefault((("grad", id(leaf)),), (leaf, leaf.grad))
        if leaf.grad is not None:
            self.keep(leaf.grad)

    def storages(self) -> set[Hashable]:
        return {place[0] for place in (*self.tensors, *self.buffers, *self.gradients)}

    def now(self) -> "UndoLog":
        """A log that would bring the same places back to their present state."""
        present = UndoLog()
        for tensor, _ in self.tensors.values():
            present.keep(tensor)
        for place, (table, name, _) in self.buffers.items():
            present.buffers[place] = (table, name, table.get(name, _MISSING))
        return present

    def undo(self, applies: Callable[[Hashable], bool] = lambda storage: True) -> None:
        for place, (tensor, earlier) in reversed(self.tensors.items()):
            if applies(place[0]):
                with torch.inference_mode(tensor.is_inference()), raw_access():
                    tensor.copy_(earlier)
        for place, (table, name, earlier) in self.buffers.items():
            if applies(place[0]) and earlier is _MISSING:
                table.pop(name, None)
            elif applies(place[0]):
                table[name] = earlier
        for place, (leaf, gradient) in self.gradients.items():
            if applies(place[0]):
                leaf.grad = gradient


class RunLog:
    """The log of one run of a function, a branch or a single torch call.

    No other example sees the memory that the run has made, so the run may write there freely.
    Any other write is refused, or saved in `writes` so that it can be undone.
    """

    def __init__(self) -> None:
        self.made: dict[int | None, int] = {}  # storage -> number of the torch call that made it
        self.writes = UndoLog()

    def has_made(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self.made

    def note_result(self, result: Tensor, given: Collection[int | None], position: int = 0) -> bool:
        """Note and return whether `result` has new memory. `given` are its arguments' storages."""
        key = storage_key(result)
        if key is None or key in given:
            return False
        if None in given and not has_no_views(result):  # it may be a part of a sparse argument
            return False
        if not physical(result).untyped_storage().resizable():  # the memory is NumPy's, say
            return False
        self.made[key] = position
        return True
