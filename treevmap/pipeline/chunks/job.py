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
from treevmap.pipeline.chunks.copies import RowCopier, write_back
from treevmap.watch.storages import Unread

_PLACEHOLDER = torch.empty(0, device="cpu")  # holds the place of a copy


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
        wants_copy: Callable[[Source], bool] | None = None,
    ) -> None:
        """Run the next `count` rows, by default all that are left, in chunks of `size`.

        Sources for which `wants_copy` is true are copied even where a view would do.
        """
        program, deliver, sources = self.program, self.deliver, self.sources
        start = self.rows.start + self.rows.count - self.left
        span = Rows(start, self.left if count is None else count)
        copied: list[int] = []
        columns: list[Iterator[Tensor]] = []
        for index, source in enumerate(sources):
            if source.must_copy(span, size) or (wants_copy is not None and wants_copy(source)):
                copied.append(index)
                columns.append(repeat(_PLACEHOLDER))
            else:
                columns.append(self._views(index, span, size))
        copier = RowCopier(sources, copied, span, size, program.checks_values) if copied else None
        left = span.count
        while True:  # an empty batch has one chunk too
            rows = Rows(start, size if left > size else left)  # min() would fix a symbolic size
            tensors = [*map(next, columns)]
            copies = () if copier is None else copier.copy_next(rows, tensors)
            if not is_compiling() and listeners:
                emit("chunk", program.numbers_of(rows)[0])
            if program.shared_members:
                with Unread(program.shared_members) as unread:
                    output = execute(program, Chunk(rows, tensors))
            else:
                output = execute(program, Chunk(rows, tensors))
            if copies:
                if output.ran_on_members:
                    copies = [copy for copy in copies if not copy.source.gathers]
                write_back(program, copies, unread.keys if program.shared_members else ())
            deliver(output)
            for assignment in output.assignments:
                assignment()
            del output, copies, tensors  # before the next chunk allocates
            self.left = self.left - rows.count  # torch.jit.trace makes sizes tensors, so no `-=`
            if left <= size:
                return
            start, left = start + size, left - size

    def _views(self, index: int, span: Rows, size: int) -> Iterator[Tensor]:
        try:
            return self.sources[index].views(span, size)
        except Problem as problem:
            raise problem.inside(self.program.function.path_of(index)) from None
