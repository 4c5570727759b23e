"""Runs one chunk in groups of rows that agree, and the rest as a loop.

Rows that ran in the loop's order are committed at once. The others wait, on copies of their
inputs, and are thrown away if the order turns out to matter.
"""

import itertools
import weakref
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from treevmap.auto.aliases import ChunkAliases, RunAliases
from treevmap.auto.attempt import Attempt
from treevmap.auto.context import Context
from treevmap.auto.followers import Followers
from treevmap.auto.verdict import Findings, Stop, Verdict, verdict
from treevmap.compat.dispatch import no_function_modes, raw_access
from treevmap.compat.tensors import has_values, is_held_by_graph, requires_grad, storage_key
from treevmap.compat.transforms import is_any_map_running, level_of
from treevmap.containers.equality import same_values
from treevmap.core.errors import OrderMatters, Problem, first_sentence, is_final
from treevmap.core.events import Cause, emit, listeners
from treevmap.core.frame import frame_with
from treevmap.core.lines import line_of
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, InGroups, Program
from treevmap.core.rows import Rows
from treevmap.pipeline.chunks.copies import RowCopier, RowCopy, write_back
from treevmap.pipeline.chunks.sources import source_of
from treevmap.pipeline.collect.collector import join_groups
from treevmap.pipeline.execute.loop import loop
from treevmap.pipeline.execute.vectorized import vectorized
from treevmap.seeds.stream import implicit_keys
from treevmap.watch.draws import DrawPolicy
from treevmap.watch.escapes import become, still_alive
from treevmap.watch.logs import UndoLog
from treevmap.watch.watcher import watchers

# ---------------------------------------------------------------- tensors that Python keeps


def settle_kept(
    context: Context, known_lines: Collection[str] | None
) -> tuple[list[Tensor], list[str]]:
    """Turn each batched tensor that Python still holds into what a loop would leave: its last row.

    Returns those tensors, and the source lines of the ones whose rows differ. Rows are compared
    only for lines outside `known_lines`, and not at all if that is None.
    """
    level, escapes = context.level, context.escapes
    kept: list[weakref.ref[Tensor]] = []
    uneven: dict[int, tuple[weakref.ref[Tensor], str]] = {}
    for tensor, line in escapes.take_escaped():
        kept.append(weakref.ref(tensor))
        first_row = level.first_rows.pop(tensor, None)
        is_news = known_lines is not None and line not in known_lines
        if (
            is_news
            and not (level.is_first_only or is_held_by_graph(tensor))
            and _differ(escapes.rows_of(tensor))
        ):
            uneven[id(tensor)] = kept[-1], line
        if first_row is not None and level.is_first_only and level_of(tensor) == level.number:
            become(tensor, first_row)
        else:
            is_input = storage_key(tensor) in context.memory.index_of
            escapes.keep_row(tensor, 0 if level.is_first_only else -1, copies=not is_input)
        del tensor
    lines = [uneven[id(tensor)][1] for tensor in still_alive([ref for ref, _ in uneven.values()])]
    return [held for ref in kept if (held := ref()) is not None], lines


def _differ(rows: Tensor) -> bool:
    with no_function_modes():
        return has_values(rows) and not same_values(rows, rows[-1:].expand(rows.shape))


# ---------------------------------------------------------------- groups

# A watched run costs about as much as a dozen looped examples. These two limits on the number of
# runs keep the wasted time below half a loop, plus a constant.
_FREE_RUNS = 12
_ROWS_PER_RUN = 32
_FEW_ROWS = 6  # up to this many rows may each form a group, without a fallback warning
_DISAGREE = "examples disagree on a value that Python reads"
_SHARED = "it changes something that examples share"


class _Group(NamedTuple):
    positions: Tensor  # within the chunk, ascending
    first: int
    last: int
    slow_calls: frozenset[int]


def _group_of(positions: Tensor, slow_calls: frozenset[int]) -> _Group:
    return _Group(positions, int(positions[0]), int(positions[-1]), slow_calls)


class _Result(NamedTuple):
    group: _Group
    output: ChunkOutput
    copies: list[RowCopy]
    context: Context


class Groups:
    """Runs one chunk. Afterwards `stop` says why rows were looped, if any were.

    `kept` then has the source lines of tensors that Python kept, and whose rows differ.
    """

    def __init__(
        self, program: Program, chunk: Chunk, known_lines: set[str], in_groups: InGroups | None
    ) -> None:
        self.program, self.chunk, self.known_lines = program, chunk, known_lines
        self.in_groups = in_groups
        self.is_ordered = False  # whether a run has shown that the order of the rows matters
        self.stop: Stop | None = None
        self.kept: set[str] = set()
        self.memory = ChunkAliases(program, chunk)
        self.outputs: list[ChunkOutput] = []  # of the first `committed` rows
        self.committed = 0
        self.waiting: list[_Result] = []
        self.pending: list[_Group] = []
        self.runs_left = _FREE_RUNS + chunk.rows.count // _ROWS_PER_RUN
        self.passed: set[str] = set()  # the user's lines where a `may_pass` stop was retried
        # Whether Python keeps tensors from a run. None once `_plan_reruns` has dealt with that.
        self.keeps: bool | None = False
        self.draws = DrawPolicy(program.randomness)  # as of the last commit
        # The keys of all rows' random streams, once the function has read a random value.
        self.keys: tuple[Tensor, Tensor] | None = None

    def run(self) -> ChunkOutput:
        count = self.chunk.rows.count
        with raw_access():
            self.pending = [_Group(torch.arange(count, device="cpu"), 0, count - 1, frozenset())]
        while self.pending and self.stop is None:
            # Run groups in order of last row, so that Python keeps the latest example's tensors.
            self.pending.sort(key=lambda group: -group.last)
            self.runs_left -= 1
            self._run(self.pending.pop())
            self._plan_reruns()
        if self.stop is None:
            self._commit()
            return join_groups(self.outputs, self.chunk.rows)
        return self._loop_over_the_rest()

    def _run(self, group: _Group, first_writes: UndoLog | None = None) -> None:
        """Run `group`. A second try gets `first_writes`, the first try's shared writes."""
        chunk, copies = self._take(group)
        memory = RunAliases(self.memory, chunk.tensors, is_copy=chunk is not self.chunk)
        is_next = not self.waiting and group.first == self.committed
        found = Findings(
            is_in_order=is_next and self.program.is_in_order, is_second_try=first_writes is not None
        )
        context = Context(self.program, chunk, memory, group.slow_calls, found)
        if self.keys is not None:
            with raw_access():
                context.keys = self.keys[0][group.positions], self.keys[1]
        output = self._attempt(context)
        found.raised, found.wrote_shared = output is None, bool(context.log.writes)
        followers = context.followers
        if output is not None and (found.stop or followers):
            found.has_graph = _has_graph(context, output)
        if followers is not None:
            has_effects = output is None or output.assignments or memory.written or context.has_kept
            if found.stop or found.has_graph or has_effects:  # discard the run, and split the rows
                found.stop, found.raised, found.differs_from_loop = followers.stop, False, True
        decision = verdict(found)
        if output is not None and decision is Verdict.ALL_ROWS:
            if followers is not None:
                group = self._without_followers(group, followers)
            self.waiting.append(_Result(group, output, copies, context))
            return
        self.is_ordered = found.order_matters or found.drew_outside_torch
        if output is not None and decision is Verdict.FIRST_ROW:
            for copy in copies:
                copy.rows = copy.rows.first()
            first = _Group(group.positions[:1], group.first, group.first, group.slow_calls)
            self.waiting.append(_Result(first, output, copies, context))
            if found.is_in_order:
                self._commit()
            self._regroup(group, _cause(found), done=1)
        elif decision is Verdict.TRY_AGAIN:
            memory.input_writes.undo()
            self._run(group, first_writes=context.log.writes)
        else:
            self._undo(context, first_writes)
            if decision is Verdict.REGROUP:
                self._regroup(group, _cause(found), done=0)
            else:
                self.stop = _cause(found)

    def _without_followers(self, group: _Group, followers: Followers) -> _Group:
        """Queue the followers as a group of their own, and return the rest of `group`."""
        with raw_access():
            self.pending.append(_group_of(group.positions[~followers.leads], group.slow_calls))
            if listeners:
                self._tell_of_split(group, followers.stop)
            return _group_of(group.positions[followers.leads], group.slow_calls)

    def _tell_of_split(self, group: _Group, stop: Stop) -> None:
        rows = Rows(self.chunk.rows.start, len(group.positions), group.positions)
        remedy = f"The function runs again for each group. {stop.remedy}".rstrip()
        emit("split", self.program.numbers_of(rows)[0], Cause(stop.place, _DISAGREE, remedy))

    def _plan_reruns(self) -> None:
        """Queue a group again if one with earlier examples ran after it.

        As after a loop, Python must be left with the tensors of the last example that kept any.
        """
        lasts = [result.group.last for result in self.waiting]
        if self.keeps and self.stop is None and not self.pending and lasts != sorted(lasts):
            least = min(b for a, b in itertools.pairwise(lasts) if b < a)
            self.pending = [r.group for r in self.waiting if r.group.last > least]
            self.waiting = [r for r in self.waiting if r.group.last <= least]
            self.keeps = None

    def _take(self, group: _Group) -> tuple[Chunk, list[RowCopy]]:
        rows, count = self.chunk.rows, len(group.positions)
        if count == rows.count:
            return self.chunk, []
        tensors, within = list(self.chunk.tensors), Rows(0, count, group.positions)
        sources = [*map(source_of, tensors, self.program.dims)]
        copies = RowCopier(sources, range(len(sources)), within, count).copy_next(within, tensors)
        return Chunk(Rows(rows.start, count, group.positions), tensors), copies

    def _attempt(self, context: Context) -> ChunkOutput | None:
        """The run's output, or None if it raised. A loop then shows whether vmap was at fault."""
        program, output = self.program, None
        try:
            with (
                self.draws,
                frame_with(has_default_dtypes=True),
            ):  # `Attempt` switches the dtype rules on when it meets another dtype
                output = vectorized(program, context.chunk, Attempt(context).watch, context.level)
        except BaseException as error:
            if not isinstance(error, Exception) or is_final(error):
                self._undo(context, None)
                self.draws.rewind()
                settle_kept(context, None)
                raise
            output, found = None, context.findings
            found.stop = found.stop or Stop(line_of(error), _reason(error))
        known_lines = None if output is None else self.known_lines | self.kept
        kept, lines = settle_kept(context, known_lines)
        self.kept.update(lines)
        context.has_kept = bool(kept)
        plain = (tensor for ref in context.made_for_first if (tensor := ref()) is not None)
        if self.keeps is not None and output is not None:
            self.keeps |= bool(kept) or not all(map(is_held_by_graph, plain))
        for watcher in watchers() if kept else ():
            for tensor in kept:  # an outer call may still map them
                watcher.escapes.add(tensor)
        return output

    def _undo(self, context: Context, first_writes: UndoLog | None) -> None:
        """Undo a run's writes. `first_writes` that did not recur were a lazy set-up, and stay."""
        context.memory.input_writes.undo()
        context.log.writes.undo()
        if first_writes is not None:
            first_writes.undo(context.log.writes.storages().__contains__)

    def _regroup(self, group: _Group, stop: Stop, done: int) -> None:
        """Queue the rows of a stopped run, except the first `done`, as groups. Or set `stop`."""
        with raw_access():
            parts, slow_calls = [group.positions[done:]], group.slow_calls
            if stop.labels is not None:
                labels, order = stop.labels[done:].sort(stable=True)
                counts = labels.unique_consecutive(return_counts=True)[1]
                most = max(self.chunk.rows.count - 2, _FEW_ROWS)
                can_go_on = len(counts) <= min(self.runs_left - len(self.pending), most)
                parts = [*parts[0][order].split(counts.tolist())] if can_go_on else []
            elif stop.needs_streams:
                can_go_on = self._start_streams()
            elif stop.redo:
                can_go_on = not slow_calls.issuperset(stop.redo) and self.runs_left > 0
                slow_calls |= {*stop.redo}
            else:
                can_go_on = stop.may_pass and stop.place not in self.passed
                self.passed.add(stop.place)
            if can_go_on and listeners and stop.labels is not None:
                self._tell_of_split(group, stop)
            if can_go_on:
                self.pending += [_group_of(part, slow_calls) for part in parts if len(part)]
            else:
                self.stop = stop

    def _start_streams(self) -> bool:
        """Give each example a random stream, unless an outer map's examples would share them."""
        if self.chunk.rows.count < _ROWS_PER_RUN or is_any_map_running():
            return False
        self.keys = implicit_keys(self.chunk.rows.count)
        self.draws = DrawPolicy(self.program.randomness)  # the keys must not be drawn again
        return True

    def _commit(self) -> None:
        for _, output, copies, context in self.waiting:
            write_back(self.program, copies)
            for gradients in context.gradients:
                gradients.apply()
            self.outputs.append(output)
            self.committed += output.rows.count
        self.waiting.clear()
        if self.program.randomness != "same":
            self.draws = DrawPolicy(self.program.randomness)

    def is_ragged(self) -> bool:
        """Whether rows that agree in their shapes and strings could still run together."""
        return self.stop is not None and self.stop.is_ragged and not self.is_ordered

    def _loop_over_the_rest(self) -> ChunkOutput:
        program, rows, done = self.program, self.chunk.rows, self.committed
        self.waiting.clear()
        self.draws.rewind()
        assert self.stop is not None
        if self.is_ordered and not program.is_in_order:
            raise OrderMatters(self.stop)
        # A loop writes to the members themselves, so write their stacked copies back before it.
        for index in self.memory.written if done else ():
            if (source := program.sources[index]).gathers:
                with torch.no_grad():
                    source.write_back(Rows(rows.start, done), self.chunk.tensors[index][:done])
        for output in self.outputs:
            for assignment in output.assignments:
                assignment()
        applied = len(self.outputs)
        if done < rows.count:
            pairs = zip(self.chunk.tensors, program.dims, strict=True)
            keys = [(id(tensor), dim) for tensor, dim in pairs]  # tied inputs stay tied
            tied = dict(zip(keys, self.chunk.tensors, strict=True))
            rest = {key: t.narrow(key[1], done, rows.count - done) for key, t in tied.items()}
            tensors = [rest[key] for key in keys]
            later_rows = Chunk(Rows(rows.start + done, rows.count - done), tensors)
            # Reuse the keys: the fallback depended on these draws, so new ones would be biased.
            streams = self.keys and (self.keys[0][done:], self.keys[1])
            in_groups = self.in_groups if self.is_ragged() and streams is None else None
            self.outputs.append(loop(program, later_rows, in_groups, streams, self.stop))
        joined = join_groups(self.outputs, rows)
        later = [new for output in self.outputs[applied:] for new in output.assignments]
        return ChunkOutput(rows, joined.spec, joined.leaves, later, ran_on_members=True)


def _has_graph(context: Context, output: ChunkOutput) -> bool:
    tensors = (tensor for leaf in output.leaves for tensor in leaf.tensors())
    return bool(context.gradients) or any(map(requires_grad, tensors))


def _cause(run: Findings) -> Stop:
    """Why the run stopped. A write to shared state overrides a plan to split or redo the run."""
    assert run.stop is not None
    if run.wrote_alias or (run.wrote_shared and run.stop.has_plan()):
        return Stop(run.stop.place, _SHARED, may_pass=not run.wrote_alias)
    return run.stop


def _reason(error: Exception) -> str:
    return str(error).split(". ")[0] if isinstance(error, Problem) else first_sentence(error)
