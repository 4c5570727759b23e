"""The chunk loop."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from treevmap.chunks.collect import Collector
from treevmap.chunks.split import Loan, chunks, give_back
from treevmap.errors import title_of
from treevmap.tree.inputs import Batch
from treevmap.tree.piece import Piece

# Runs one chunk: its tensors, and the numbers of its rows within the batch.
Runner = Callable[[list[Tensor], Sequence[int]], Piece]


class Job:
    """Runs `rows` of a batch into a collector, a stretch at a time."""

    def __init__(self, batch: Batch, rows: range, collector: Collector) -> None:
        self.batch, self.rows, self.collector = batch, rows, collector
        self.on_rows: Callable[[int], Any] | None = None

    def __str__(self) -> str:
        return title_of(self.batch.func)

    @property
    def left(self) -> int:
        return len(self.rows) - self.collector.filled

    def advance(
        self,
        run: Runner,
        size: int,
        count: int | None = None,
        private: Callable[[Tensor], bool] | None = None,
    ) -> None:
        """Run the next `count` rows, or all. `private` picks inputs to hand over as copies."""
        batch, collector = self.batch, self.collector
        rows = self.rows[collector.filled :][:count]
        for chunk, tensors, loans in chunks(batch, batch.leaves, rows, size, private):
            count = len(chunk)
            if loans:
                self.lend(loans)
            piece = run(tensors, chunk)
            if loans or piece.updates:
                self.write_back(loans, piece)
            collector.add(piece, count)
            del piece, loans  # before the next chunk allocates
            tensors.clear()
            if self.on_rows is not None:
                self.on_rows(count)

    def lend(self, loans: Sequence[Loan]) -> None:
        """Called before the function gets private copies."""

    def write_back(self, loans: Sequence[Loan], piece: Piece) -> None:
        give_back(self.batch, loans)
        for update, member, changed in piece.updates:
            update(member, changed)
