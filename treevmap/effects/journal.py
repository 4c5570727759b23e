"""Records what a run writes to tensors and buffers that existed before it, so it can be undone."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from treevmap.compat.containers import buffers_of
from treevmap.compat.dispatch import dispatch_modes, raw_access
from treevmap.compat.tensors import storage_key
from treevmap.effects.storages import StorageWatcher

_MISSING: Any = object()


@functools.cache
def _watch_buffers() -> None:
    """Installed once and kept: adding and removing torch's global hooks is not thread-safe."""

    def on_assignment(module: nn.Module, name: str, value: Any) -> None:
        for mode in dispatch_modes():
            if isinstance(mode, Journal):
                mode.rebinding(module, name, value)

    nn.modules.module.register_module_buffer_registration_hook(on_assignment)


class Journal(StorageWatcher):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[Any, tuple[Tensor, Tensor]] = {}  # each with its earlier values
        self.buffers: dict[Any, tuple[dict[str, Any], str, Any]] = {}

    def __enter__(self) -> "Journal":
        _watch_buffers()
        super().__enter__()
        return self

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        for tensor in written:
            if storage_key(tensor) not in self.fresh:
                self.writing(op, tensor, inputs)

    def writing(self, op: Any, tensor: Tensor, inputs: list[Tensor]) -> None:
        self.keep(tensor)

    def keep(self, tensor: Tensor) -> None:
        view = (storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
        if view not in self.tensors:
            with raw_access():
                # Through .data, restoring is not counted as another write.
                self.tensors[view] = tensor.data, tensor.clone()

    def rebinding(self, module: nn.Module, name: str, value: Any) -> None:
        table = buffers_of(module)
        self.buffers.setdefault((id(table), name), (table, name, table.get(name, _MISSING)))

    def storages(self) -> set[int | None]:
        return {view[0] for view in self.tensors}

    def now(self) -> "Journal":
        """A journal that would bring the same places back to their present state."""
        present = Journal()
        for tensor, _ in self.tensors.values():
            present.keep(tensor)
        for key, (table, name, _) in self.buffers.items():
            present.buffers[key] = (table, name, table.get(name, _MISSING))
        return present

    def undo(self) -> None:
        for tensor, earlier in reversed(self.tensors.values()):
            with torch.inference_mode(tensor.is_inference()), raw_access():
                tensor.copy_(earlier)
        for table, name, earlier in self.buffers.values():
            if earlier is _MISSING:
                table.pop(name, None)
            else:
                table[name] = earlier
