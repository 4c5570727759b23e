"""Records what a run writes to tensors and buffers that existed before it, so it can be undone."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from treevmap.compat.containers import buffers_of
from treevmap.compat.dispatch import no_dispatch_modes, raw_access
from treevmap.compat.tensors import storage_key
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.interception import Listener
from treevmap.watch.storages import StorageWatcher

_MISSING: Any = object()


class UndoLog:
    """Earlier values, by the place that held them. A place starts with its storage or its table."""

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


class Journal(StorageWatcher, Listener):
    """Fills `log` while it is entered."""

    def __init__(self) -> None:
        super().__init__()
        self.log = UndoLog()

    def __enter__(self) -> Self:
        self.listen()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self.stop_listening()

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        for tensor in written:
            if (key := storage_key(tensor)) is None or key not in self.fresh:
                self.log.keep(tensor)

    def on_buffer(self, module: nn.Module, name: str) -> None:
        self.log.keep_buffer(module, name)


@contextlib.contextmanager
def undone(journal: Journal | None = None) -> Iterator[Callable[[], bool]]:
    """The writes and the random draws in this context are taken back. It tells if there are any."""
    start, journal = RngSnapshot(must_repeat=False), journal or Journal()
    try:
        with start, journal:
            yield lambda: bool(journal.log or start.moved())
    finally:
        start.rewind()
        journal.log.undo()


class OpaqueWrites(StorageWatcher):
    """Reports the writes of one call to tensors that it did not make, before they happen."""

    def __init__(self, report: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.report = report
        self.log = UndoLog()

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        for tensor in written:
            if (key := storage_key(tensor)) is None or key not in self.fresh:
                with no_dispatch_modes():
                    self.report(tensor)
                self.log.keep(tensor)
