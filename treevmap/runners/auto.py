"""`mode="auto"`: stay vectorized, else split the rows into groups that agree, else loop."""

import collections
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.chunks.split import Loan, borrow, give_back
from treevmap.errors import LoopFallbackWarning, Problem, is_user_file, title_of, warn_user
from treevmap.internals import physical, raw_access, storage_key
from treevmap.options import Options
from treevmap.overlap import overlaps_itself
from treevmap.randomness import Draws
from treevmap.runners.attempt import (
    Attempt,
    Loop,
    Redo,
    Split,
    Stop,
    first_sentence,
    is_final,
    user_line,
)
from treevmap.runners.loop import loop
from treevmap.runners.vectorized import split_rows, vectorize
from treevmap.tree.inputs import Batch
from treevmap.tree.joining import join, place_rows
from treevmap.tree.members import Column
from treevmap.tree.piece import Piece

# A watched run costs about as much as a dozen looped examples. These keep the waste below half a
# loop, plus a constant.
_FREE_RUNS = 12
_ROWS_PER_RUN = 32
_FEW_ROWS = 6  # up to here, even rows that all differ are not worth a warning


class Auto:
    """The runner of one call. Its choices depend only on the rows, so a chunk can be replayed."""

    def __init__(self, options: Options, batch: Batch, warned: set[str]) -> None:
        self.options, self.batch = options, batch
        self.warned = warned  # lives as long as the mapped function
        self.loops_after: int | None = None  # the first row of the chunk that fell back
        if any(stack.is_uneven for stack in batch.stacks):
            self.loops_after = -1

    def __call__(self, tensors: list[Tensor], rows: Sequence[int]) -> Piece:
        if self.loops_after is not None and rows[0] > self.loops_after:
            return loop(self.options, self.batch, tensors, rows)
        try:
            return _Chunk(self.options, self.batch, tensors, rows).run()
        except Loop as stop:
            reason, place = stop.reason, stop.place
        if not rows:
            raise Problem(
                f"the batch is empty, and the function cannot run without an example: {reason}.",
                RuntimeError,
            )
        # If the loop raises too, the error was the function's own.
        piece = loop(self.options, self.batch, tensors, rows)
        self.loops_after = rows[0]
        if place not in self.warned:
            self.warned.add(place)
            warn_user(
                LoopFallbackWarning(
                    f"{title_of(self.batch.func)} runs as a Python loop, because of {place}: "
                    f'{reason}. The result is right, but slower. mode="loop" silences this.'
                )
            )
        return piece


class _Chunk:
    """Runs one chunk in groups. Either all of them succeed, or nothing has happened."""

    def __init__(
        self, options: Options, batch: Batch, tensors: list[Tensor], rows: Sequence[int]
    ) -> None:
        self.options, self.batch, self.tensors, self.rows = options, batch, tensors, rows
        self.draws = Draws()
        self.careful: set[str] = set()
        self.loans: list[Loan] = []
        self.peeked: set[int | None] = set()
        self.written: set[int] = set()  # indices of leaves
        owners = collections.Counter(map(storage_key, tensors))
        self.writable = [
            index
            for index, tensor in enumerate(tensors)
            if owners[storage_key(tensor)] == 1 and _has_own_rows(tensor, batch.leaves[index])
        ]

    def run(self) -> Piece:
        size = len(self.rows)
        with raw_access():
            pending = [torch.arange(size, device="cpu")]  # each group is a tensor of positions
        done: list[tuple[Tensor, Piece]] = []
        runs_left = _FREE_RUNS + size // _ROWS_PER_RUN
        try:
            while pending:
                group = pending.pop()
                runs_left -= 1
                try:
                    done.append((group, self._attempt(group, rewinds=not done)))
                except Redo as redo:
                    if redo.place in self.careful:
                        raise Loop("it writes to a tensor through a view", redo.place) from None
                    self.careful.add(redo.place)
                    pending.append(group)
                except Split as split:
                    most = min(runs_left - len(pending), max(size - 1, _FEW_ROWS))
                    pending += _groups(group, split, most)
            piece = done[0][1] if len(done) == 1 else _in_order(done)
        except BaseException:
            self.draws.rewind()
            raise
        give_back(self.batch, self.loans)
        return piece

    def _attempt(self, group: Tensor, rewinds: bool) -> Piece:
        options, batch = self.options, self.batch
        tensors: list[Any] = list(self.tensors)
        loans = []
        if len(group) < len(self.rows):
            tensors = [None] * len(tensors)
            loans = borrow(self.tensors, batch.dims, group, tensors, range(len(tensors)))
        if rewinds or options.randomness == "same":
            self.draws.rewind()
        # A group's copy is dense, so it would alias where a strided input does not.
        dense = [i for i in self.writable if not loans or self.tensors[i].is_contiguous()]
        writable = {storage_key(tensors[index]): index for index in dense}
        differ = options.randomness == "different"
        attempt = Attempt(len(group), set(writable), self.draws, differ, self.careful)
        for leaf, tensor in zip(batch.leaves, tensors, strict=True):
            if type(leaf) is Column:
                attempt.columns[id(tensor)] = leaf.tensors
        try:
            piece = vectorize(options, batch, tensors, len(group), attempt.watch)
            piece = split_rows(
                piece, [self.rows[i] for i in _listed(group)] if batch.stacks else ()
            )
            if any(stack.was_read for stack in batch.stacks):  # and the function caught the error
                raise Loop("it uses a value that differs between examples", user_line())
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
        return piece


def _groups(group: Tensor, split: Split, most: int) -> list[Tensor]:
    """The parts of `group` whose rows agree, with the earliest last."""
    with raw_access():
        labels, order = split.labels.sort(stable=True)
        counts = labels.unique_consecutive(return_counts=True)[1]
        if len(counts) > most:
            raise Loop("too few examples take the same path", split.place)
        return sorted(group[order].split(counts.tolist()), key=lambda part: -int(part[0]))


def _listed(positions: Tensor) -> list[int]:
    with raw_access():
        return positions.tolist()


def _has_own_rows(tensor: Tensor, leaf: object) -> bool:
    if type(leaf) is Column:
        return len({id(member) for member in leaf.tensors}) == len(leaf.tensors)
    tensor = physical(tensor)
    return not tensor.is_nested and not overlaps_itself(tensor)


def _reason(error: Exception) -> str:
    return str(error).split(". ")[0] if isinstance(error, Problem) else first_sentence(error)


def _place(error: Exception) -> str:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    found = [f"{name}:{line}" for name, line in frames if is_user_file(name)]
    return found[-1] if found else user_line()


def _in_order(done: list[tuple[Tensor, Piece]]) -> Piece:
    """Join the pieces of the groups, and put their rows back in order."""
    piece = join([piece for _, piece in done], [len(group) for group, _ in done], torch.cat)
    with raw_access():
        positions = torch.cat([group for group, _ in done])
        order = torch.empty_like(positions)
        order[positions] = torch.arange(len(positions), device="cpu")
    for index, leaf in enumerate(piece.leaves):
        if isinstance(leaf, Tensor):
            dim = place_rows(piece, index, leaf.dim())
            piece.leaves[index] = leaf.index_select(dim, order.to(leaf.device))
        elif len(leaf) > 1:
            piece.leaves[index] = [leaf[position] for position in _listed(order)]
    return piece
