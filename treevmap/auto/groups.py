"""Runs one chunk in groups of rows that agree, and the rest as a loop.

Rows that ran in the loop's order are committed at once. The others wait, on copies of their
inputs, and are thrown away if the order turns out to matter.
"""

import itertools
import traceback
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from treevmap.auto.aliases import ChunkAliases, RunAliases
from treevmap.auto.attempt import Attempt, is_final
from treevmap.auto.context import Context
from treevmap.auto.stops import Stop, first_sentence, user_line
from treevmap.compat.dispatch import function_modes, raw_access
from treevmap.compat.tensors import requires_grad
from treevmap.core.errors import OrderMatters, Problem
from treevmap.core.lines import is_user_file
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Program, Together
from treevmap.core.rows import Rows
from treevmap.pipeline.chunks.loans import Lender, Loan, give_back
from treevmap.pipeline.chunks.sources import source_of
from treevmap.pipeline.collect.collector import join_groups
from treevmap.pipeline.execute.loop import loop
from treevmap.pipeline.execute.vectorized import vectorized
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.journal import UndoLog

# A watched run costs about as much as a dozen looped examples. These keep the waste below half a
# loop, plus a constant.
_FREE_RUNS = 12
_ROWS_PER_RUN = 32
_FEW_ROWS = 6  # up to here, even rows that all differ are not worth a warning
_SHARED = "it changes something that examples share"


class _Group(NamedTuple):
    positions: Tensor  # within the chunk, ascending
    first: int
    last: int
    careful: frozenset[int]


class _Result(NamedTuple):
    group: _Group
    output: ChunkOutput
    loans: list[Loan]
    context: Context


class Groups:
    """After `run`, `stop` says why rows were looped, and `kept` has the lines of kept tensors."""

    def __init__(
        self, program: Program, chunk: Chunk, known_lines: set[str], together: Together | None
    ) -> None:
        self.program, self.chunk, self.known_lines = program, chunk, known_lines
        self.together = together
        self.is_ordered = False  # whether a run has shown that the order of the rows matters
        self.stop: Stop | None = None
        self.kept: set[str] = set()
        self.memory = ChunkAliases(program, chunk)
        self.outputs: list[ChunkOutput] = []  # of the first `committed` rows
        self.committed = 0
        self.waiting: list[_Result] = []
        self.pending: list[_Group] = []
        self.runs_left = _FREE_RUNS + chunk.rows.count // _ROWS_PER_RUN
        self.passed: set[str] = set()  # the places of stops that later rows were let to try again
        self.keeps: bool | None = False  # whether Python keeps tensors. None after the reruns
        self.trusted: dict[int, Generator] = {}
        self.rng = RngSnapshot(must_repeat=program.randomness == "same")  # as of the last commit

    def run(self) -> ChunkOutput:
        count = self.chunk.rows.count
        with raw_access():
            self.pending = [_Group(torch.arange(count, device="cpu"), 0, count - 1, frozenset())]
        while self.pending and self.stop is None:
            # By their last rows, so that what Python keeps is left by the latest example.
            self.pending.sort(key=lambda group: -group.last)
            self.runs_left -= 1
            self._run(self.pending.pop())
            self._plan_reruns()
        if self.stop is None:
            self._commit()
            return join_groups(self.outputs, self.chunk.rows)
        return self._loop_over_the_rest()

    def _run(self, group: _Group, on_trial: UndoLog | None = None) -> None:
        chunk, loans = self._take(group)
        memory = RunAliases(self.memory, chunk.tensors, is_copy=chunk is not self.chunk)
        is_next = not self.waiting and group.first == self.committed
        is_in_order = is_next and self.program.is_in_order
        context = Context(self.program, chunk, memory, group.careful, self.trusted, is_in_order)
        output = self._attempt(context)
        stop = context.reason
        is_ordered = bool(memory.shared_writes) or memory.is_tangled
        is_void = output is None or (context.is_void and not memory.has_recorded_write)
        if stop is None and output is not None:
            self.waiting.append(_Result(group, output, loans, context))
            return
        assert stop is not None
        self.is_ordered = is_ordered or context.has_drawn
        counts = (is_in_order or not is_ordered) and (is_ordered or not context.is_redrawn)
        if output is not None and not (is_ordered or stop.may_pass or context.has_drawn):
            # Its graph holds the other rows too, and their zero gradients may turn into NaN.
            counts = counts and (memory.has_recorded_write or not _has_graph(context, output))
        if output is not None and counts and not is_void:
            for loan in loans:
                loan.rows = loan.rows.first()
            alone = _Group(group.positions[:1], group.first, group.first, group.careful)
            self.waiting.append(_Result(alone, output, loans, context))
            if is_in_order:
                self._commit()
            self._regroup(group, _cause(stop, memory), done=1)
            return
        # The run does not count.
        memory.restore_inputs()
        if memory.shared_writes and on_trial is None and output is not None:
            # Python believes in its writes. If a second run makes none, they were a set-up.
            self._run(group, on_trial=memory.shared_writes)
            return
        self._undo(context, on_trial)
        if output is not None and (stop.redo or stop.labels is not None) and not is_ordered:
            self._regroup(group, stop, done=0)
        else:
            self.stop = _cause(stop, memory)

    def _plan_reruns(self) -> None:
        """The latest example must leave what Python keeps, so runs that came too soon repeat."""
        lasts = [result.group.last for result in self.waiting]
        if self.keeps and self.stop is None and not self.pending and lasts != sorted(lasts):
            least = min(b for a, b in itertools.pairwise(lasts) if b < a)
            self.pending = [r.group for r in self.waiting if r.group.last > least]
            self.waiting = [r for r in self.waiting if r.group.last <= least]
            self.keeps = None

    def _take(self, group: _Group) -> tuple[Chunk, list[Loan]]:
        rows, count = self.chunk.rows, len(group.positions)
        if count == rows.count:
            return self.chunk, []
        tensors, within = list(self.chunk.tensors), Rows(0, count, group.positions)
        sources = [*map(source_of, tensors, self.program.dims)]
        loans = Lender(sources, range(len(sources)), within, count).lend(within, tensors)
        return Chunk(Rows(rows.start, count, group.positions), tensors), loans

    def _attempt(self, context: Context) -> ChunkOutput | None:
        """None if the function raised. The loop then shows whether that was its own error."""
        program, output = self.program, None
        if program.randomness == "same":
            self.rng.rewind()
        try:
            with self.rng:
                output = vectorized(program, context.chunk, Attempt(context).watch, context.level)
            if program.randomness == "error":
                self.rng.forbid_draws()
        except BaseException as error:
            if not isinstance(error, Exception) or is_final(error):
                self._undo(context, None)
                self.rng.rewind()
                context.leftovers.settle(context.memory.index_of, self.known_lines, warns=False)
                raise
            output, context.reason = None, context.reason or Stop(_place(error), _reason(error))
        warns = output is not None
        kept, lines = context.leftovers.settle(
            context.memory.index_of, self.known_lines | self.kept, warns
        )
        self.kept.update(lines)
        if self.keeps is not None and warns and (kept or context.leftovers.is_any_plain_kept()):
            self.keeps = True
        for mode in function_modes() if kept else ():
            if isinstance(mode, Attempt):  # they may still be mapped by an outer call
                for tensor in kept:
                    mode.context.leftovers.add(tensor)
        return output

    def _undo(self, context: Context, on_trial: UndoLog | None) -> None:
        """Writes that a run on trial did not repeat stay: Python believes that they were made."""
        context.memory.restore_inputs()
        context.memory.shared_writes.undo()
        if on_trial is not None:
            on_trial.undo(context.memory.shared_writes.storages().__contains__)

    def _regroup(self, group: _Group, stop: Stop, done: int) -> None:
        """Plan for the rows of a group whose run stopped, after the first `done`."""
        with raw_access():
            parts, careful = [group.positions[done:]], group.careful
            if stop.labels is not None:
                labels, order = stop.labels[done:].sort(stable=True)
                counts = labels.unique_consecutive(return_counts=True)[1]
                most = max(self.chunk.rows.count - 2, _FEW_ROWS)
                can_go_on = len(counts) <= min(self.runs_left - len(self.pending), most)
                parts = [*parts[0][order].split(counts.tolist())] if can_go_on else []
            elif stop.redo:
                can_go_on = not careful.issuperset(stop.redo) and self.runs_left > 0
                careful |= {*stop.redo}
            else:
                can_go_on = stop.may_pass and stop.place not in self.passed
                self.passed.add(stop.place)
            if can_go_on:
                self.pending += [_Group(p, int(p[0]), int(p[-1]), careful) for p in parts if len(p)]
            else:
                self.stop = stop

    def _commit(self) -> None:
        for _, output, loans, context in self.waiting:
            give_back(self.program, loans)
            for gradients in context.gradients:
                gradients.apply()
            self.outputs.append(output)
            self.committed += output.rows.count
        self.waiting.clear()
        if self.program.randomness != "same":
            self.rng = RngSnapshot(must_repeat=False)

    def is_ragged(self) -> bool:
        """Whether rows that agree in their shapes and strings could still run together."""
        return self.stop is not None and self.stop.is_ragged and not self.is_ordered

    def _loop_over_the_rest(self) -> ChunkOutput:
        program, rows, done = self.program, self.chunk.rows, self.committed
        self.waiting.clear()
        self.rng.rewind()
        assert self.stop is not None
        if self.is_ordered and not program.is_in_order:
            raise OrderMatters(self.stop)
        # A loop works on the members themselves, so their stacked copies must not go back later.
        for index in self.memory.written if done else ():
            if (source := program.sources[index]).gathers:
                with torch.no_grad():
                    source.write_back(Rows(rows.start, done), self.chunk.tensors[index][:done])
        for output in self.outputs:
            for assignment in output.assignments:
                assignment.apply()
        applied = len(self.outputs)
        if done < rows.count:
            pairs = zip(self.chunk.tensors, program.dims, strict=True)
            keys = [(id(tensor), dim) for tensor, dim in pairs]  # tied inputs stay tied
            tied = dict(zip(keys, self.chunk.tensors, strict=True))
            rest = {key: t.narrow(key[1], done, rows.count - done) for key, t in tied.items()}
            tensors = [rest[key] for key in keys]
            later_rows = Chunk(Rows(rows.start + done, rows.count - done), tensors)
            self.outputs.append(
                loop(program, later_rows, self.together if self.is_ragged() else None)
            )
        joined = join_groups(self.outputs, rows)
        later = [new for output in self.outputs[applied:] for new in output.assignments]
        return ChunkOutput(rows, joined.spec, joined.leaves, later, ran_on_members=True)


def _has_graph(context: Context, output: ChunkOutput) -> bool:
    tensors = (tensor for leaf in output.leaves for tensor in leaf.tensors())
    return bool(context.gradients) or any(map(requires_grad, tensors))


def _cause(stop: Stop, memory: RunAliases) -> Stop:
    """After a split or a redo, a shared write still means that the order of the rows matters."""
    if memory.is_tangled or (memory.shared_writes and (stop.labels is not None or stop.redo)):
        return Stop(stop.place, _SHARED, may_pass=not memory.is_tangled)
    return stop


def _reason(error: Exception) -> str:
    return str(error).split(". ")[0] if isinstance(error, Problem) else first_sentence(error)


def _place(error: Exception) -> str:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    found = [f"{name}:{line}" for name, line in frames if is_user_file(name)]
    return found[-1] if found else user_line()
