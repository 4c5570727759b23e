"""The loop over chunks."""

from collections.abc import Callable, Iterator
from itertools import repeat

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.core.errors import Problem
from treevmap.core.events import emit, listeners
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program, Source
from treevmap.core.rows import Rows
from treevmap.pipeline.chunks.loans import Lender, give_back
from treevmap.watch.storages import Unread

_LENT = torch.empty(0, device="cpu")  # holds the place of a copy


class Job:
    """Runs `rows` of a program in order, and hands each chunk's output to `deliver`."""

    __slots__ = ("deliver", "left", "program", "rows", "sources")

    def __init__(self, program: Program, rows: Rows, deliver: Callable[[ChunkOutput], None]):
        self.program, self.rows, self.deliver = program, rows, deliver
        self.left = rows.count
        # torch 2.11 cannot trace `[*program.sources]`.
        self.sources = [program.sources[index] for index in range(len(program.dims))]

    def advance(
        self,
        execute: Executor,
        size: int,
        count: int | None = None,
        copies: Callable[[Source], bool] | None = None,
    ) -> None:
        """Run the next `count` rows, or all, `size` at a time. `copies` picks sources to copy."""
        program, deliver, sources = self.program, self.deliver, self.sources
        start = self.rows.start + self.rows.count - self.left
        span = Rows(start, self.left if count is None else count)
        lent: list[int] = []
        columns: list[Iterator[Tensor]] = []
        for index, source in enumerate(sources):
            if source.must_copy(span, size) or (copies is not None and copies(source)):
                lent.append(index)
                columns.append(repeat(_LENT))
            else:
                columns.append(self._views(index, span, size))
        lender = Lender(sources, lent, span, size, program.checks_values) if lent else None
        left = span.count
        while True:  # an empty batch has one chunk too
            rows = Rows(start, size if left > size else left)  # min() would fix a symbolic size
            tensors = [*map(next, columns)]
            loans = () if lender is None else lender.lend(rows, tensors)
            if not is_compiling() and listeners:
                emit("chunk", program.numbers_of(rows)[0])
            if program.shared_members:
                with Unread(program.shared_members) as unread:
                    output = execute(program, Chunk(rows, tensors))
            else:
                output = execute(program, Chunk(rows, tensors))
            if loans:
                if output.ran_on_members:
                    loans = [loan for loan in loans if not loan.source.gathers]
                give_back(program, loans, unread.keys if program.shared_members else ())
            deliver(output)
            for assignment in output.assignments:
                assignment()
            del output, loans, tensors  # before the next chunk allocates
            self.left = self.left - rows.count  # torch.jit.trace makes sizes tensors, so no `-=`
            if left <= size:
                return
            start, left = start + size, left - size

    def _views(self, index: int, span: Rows, size: int) -> Iterator[Tensor]:
        try:
            return self.sources[index].views(span, size)
        except Problem as problem:
            raise problem.inside(self.program.function.path_of(index)) from None
