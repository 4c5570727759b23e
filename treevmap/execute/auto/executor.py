"""`mode="auto"`: stay vectorized, else split the rows into groups that agree, else loop."""

import collections
import traceback

import torch
from torch import Tensor

from treevmap.chunks.loans import Lender, Loan, give_back
from treevmap.chunks.sources import source_of
from treevmap.collect.collector import join_groups
from treevmap.compat.dispatch import raw_access
from treevmap.compat.tensors import is_dense, storage_key
from treevmap.compat.transforms import physical
from treevmap.core.errors import LoopFallbackWarning, Problem, is_user_file, warn_user
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Program, Source
from treevmap.core.rows import Rows
from treevmap.effects.overlap import overlaps_itself
from treevmap.effects.randomness import RngSnapshot
from treevmap.execute.auto.attempt import (
    Attempt,
    Loop,
    Redo,
    Split,
    Stop,
    first_sentence,
    is_final,
    user_line,
)
from treevmap.execute.loop import loop
from treevmap.execute.vectorized import vectorized

# A watched run costs about as much as a dozen looped examples. These keep the waste below half a
# loop, plus a constant.
_FREE_RUNS = 12
_ROWS_PER_RUN = 32
_FEW_ROWS = 6  # up to here, even rows that all differ are not worth a warning


class Auto:
    """The executor of one call. Its choices depend only on the rows, so a chunk can be replayed."""

    def __init__(self, warned: set[str]) -> None:
        self.warned = warned  # lives as long as the mapped function
        self.loops_after: int | None = None  # the first row of the chunk that fell back

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        rows = chunk.rows
        if program.is_uneven or (self.loops_after is not None and rows.start > self.loops_after):
            return loop(program, chunk)
        try:
            return _Groups(program, chunk).run()
        except Loop as stop:
            reason, place = stop.reason, stop.place
        # If the loop raises too, the error was the function's own.
        output = loop(program, chunk)
        self.loops_after = rows.start
        if place not in self.warned:
            self.warned.add(place)
            warn_user(
                LoopFallbackWarning(
                    f"{program.function.title()} runs as a Python loop, because of {place}: "
                    f'{reason}. The result is right, but slower. mode="loop" silences this.'
                )
            )
        return output


class _Groups:
    """Runs one chunk in groups. Either all of them succeed, or nothing has happened."""

    def __init__(self, program: Program, chunk: Chunk) -> None:
        self.program, self.rows = program, chunk.rows
        self.tensors = tensors = chunk.tensors
        self.draws = RngSnapshot()
        self.careful: set[str] = set()
        self.loans: list[Loan] = []
        self.peeked: set[int | None] = set()
        self.written: set[int] = set()  # indices of leaves
        owners = collections.Counter(map(storage_key, tensors))
        self.writable = [
            index
            for index, tensor in enumerate(tensors)
            if owners[storage_key(tensor)] == 1 and _has_own_rows(tensor, program.sources[index])
        ]

    def run(self) -> ChunkOutput:
        size = self.rows.count
        with raw_access():
            pending = [torch.arange(size, device="cpu")]  # each group is a tensor of positions
        done: list[ChunkOutput] = []
        runs_left = _FREE_RUNS + size // _ROWS_PER_RUN
        try:
            while pending:
                group = pending.pop()
                runs_left -= 1
                try:
                    done.append(self._attempt(group, rewinds=not done))
                except Redo as redo:
                    if redo.place in self.careful:
                        raise Loop("it writes to a tensor through a view", redo.place) from None
                    self.careful.add(redo.place)
                    pending.append(group)
                except Split as split:
                    most = min(runs_left - len(pending), max(size - 1, _FEW_ROWS))
                    pending += _groups(group, split, most)
            output = join_groups(done, self.rows)
        except BaseException:
            self.draws.rewind()
            raise
        give_back(self.program, self.loans)
        return output

    def _attempt(self, group: Tensor, rewinds: bool) -> ChunkOutput:
        program, tensors, rows = self.program, list(self.tensors), self.rows
        loans = []
        if len(group) < rows.count:
            rows, within = Rows(rows.start, len(group), group), Rows(0, len(group), group)
            sources = [*map(source_of, tensors, program.dims)]
            loans = Lender(sources, range(len(sources)), within, len(group)).lend(within, tensors)
        if rewinds or program.randomness == "same":
            self.draws.rewind()
        # A group's copy is dense, so it would alias where a strided input does not.
        dense = [i for i in self.writable if not loans or self.tensors[i].is_contiguous()]
        writable = {storage_key(tensors[index]): index for index in dense}
        differ = program.randomness == "different"
        attempt = Attempt(len(group), set(writable), self.draws, differ, self.careful)
        for source, tensor in zip(program.sources, tensors, strict=True):
            if source.gathers:
                attempt.columns[id(tensor)] = source.tensors()
        try:
            output = vectorized(program, Chunk(rows, tensors), attempt.watch)
            self.peeked |= attempt.peeked
            self.written.update(writable[key] for key in attempt.journal.storages())
            if any(storage_key(self.tensors[index]) in self.peeked for index in self.written):
                raise Loop("it writes to an input that it also reads as a whole", user_line())
        except BaseException as error:
            attempt.journal.undo()
            if not isinstance(error, Exception) or is_final(error):
                raise
            stop: Stop = attempt.stop or Loop(_reason(error), _place(error))
            raise stop from None
        if attempt.journal.tensors:
            self.loans += loans
        return output


def _groups(group: Tensor, split: Split, most: int) -> list[Tensor]:
    """The parts of `group` whose rows agree, with the earliest last."""
    with raw_access():
        labels, order = split.labels.sort(stable=True)
        counts = labels.unique_consecutive(return_counts=True)[1]
        if len(counts) > most:
            raise Loop("too few examples take the same path", split.place)
        return sorted(group[order].split(counts.tolist()), key=lambda part: -int(part[0]))


def _has_own_rows(tensor: Tensor, source: Source) -> bool:
    if source.gathers:
        return source.refuse_write_back(set()) is None
    tensor = physical(tensor)
    return is_dense(tensor) and not overlaps_itself(tensor)


def _reason(error: Exception) -> str:
    return str(error).split(". ")[0] if isinstance(error, Problem) else first_sentence(error)


def _place(error: Exception) -> str:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    found = [f"{name}:{line}" for name, line in frames if is_user_file(name)]
    return found[-1] if found else user_line()
