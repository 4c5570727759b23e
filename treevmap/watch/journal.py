"""Records what a run writes to tensors and buffers that existed before it, so it can be undone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor, nn

from treevmap.compat.dispatch import (
    no_dispatch_modes,
)
from treevmap.compat.tensors import storage_key
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.interception import Listener
from treevmap.watch.storages import StorageWatcher


class TensorJournal(StorageWatcher):
    """Logs each write to a tensor whose creation it did not see. Calls `report(tensor)` first."""

    def __init__(self, report: Callable[[Tensor], object] | None = None) -> None:
        super().__init__()
        self.report = report

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        for tensor in written:
            if storage_key(tensor) is None or not self.log.has_made(tensor):
                if self.report is not None:
                    with no_dispatch_modes():
                        self.report(tensor)
                self.log.writes.keep(tensor)


class Journal(TensorJournal, Listener):
    """Also logs each assignment to a module's buffer."""

    def __enter__(self) -> Self:
        self.listen()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self.stop_listening()

    def on_buffer(self, module: nn.Module, name: str) -> None:
        self.log.writes.keep_buffer(module, name)


@contextlib.contextmanager
def undone(journal: Journal | None = None) -> Iterator[Callable[[], bool]]:
    """Undoes the writes and draws in this context. Yields a test for whether there were any."""
    start, journal = RngSnapshot(must_repeat=False), journal or Journal()
    try:
        with start, journal:
            yield lambda: bool(journal.log.writes or start.moved())
    finally:
        start.rewind()
        journal.log.writes.undo()
