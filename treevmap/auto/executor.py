"""`mode="auto"`: stay vectorized, else split the rows into groups that agree, else loop."""

import contextlib

from treevmap.auto.groups import Groups
from treevmap.auto.values import TOO_FEW
from treevmap.auto.verdict import Stop
from treevmap.compat.wording import failed_check
from treevmap.core.backoff import Backoff
from treevmap.core.errors import LoopDifferenceWarning, LoopFallbackWarning, OrderMatters, Problem
from treevmap.core.events import Cause
from treevmap.core.frame import current_frame
from treevmap.core.lines import warn_user
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, InGroups, Program
from treevmap.pipeline.execute.loop import loop
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.tracer import Difference, Tracer
from treevmap.watch.traits import Trait, Traits
from treevmap.watch.writes import WriteTracker


class AutoHistory:
    """What the calls of one mapped function have shown."""

    def __init__(self) -> None:
        self.looped: set[str] = set()  # the user's lines already warned of as causing a loop
        self.cause: Cause | None = None  # the cause of the latest loop
        self.kept: set[str] = set()
        self.replaces_strict = False  # whether a strict run has differed from the loop
        # The `FlatFunction.settings` for which calls loop without trying to batch.
        self.hopeless = Backoff(shortest=4)


class Auto:
    """The executor of one call. Its choices depend only on the rows, so a chunk can be replayed."""

    def __init__(self, history: AutoHistory, in_groups: InGroups | None) -> None:
        self.history, self.in_groups = history, in_groups
        self.loops_after: int | None = None  # the first row of the chunk that fell back
        self.is_first, self.is_ragged = True, False

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        history, start, in_groups = self.history, chunk.rows.start, self.in_groups
        if self.is_first and history.hopeless.setbacks:
            is_hopeless = history.hopeless.begin_call(_settings(program)) is not None
            self.loops_after = -1 if is_hopeless else None
        self.is_first = False
        if program.is_uneven or (self.loops_after is not None and start > self.loops_after):
            in_groups = in_groups if program.is_uneven or self.is_ragged else None
            return loop(
                program, chunk, in_groups, cause=None if program.is_uneven else history.cause
            )
        groups = Groups(program, chunk, history.kept, in_groups)
        try:
            output = groups.run()
        except OrderMatters as order:
            self._fell_back(program, order.args[0], is_replay=False)
            raise
        for line in groups.kept - history.kept:
            history.kept.add(line)
            warn_user(_kept(program, line))
        if groups.stop is not None:
            self.is_ragged = groups.is_ragged()
            if not (self.is_ragged and in_groups is not None and in_groups.has_grouped):
                self._fell_back(program, groups.stop, is_replay=self.loops_after == start)
            self.loops_after = start
        return output

    def _fell_back(self, program: Program, stop: Stop, is_replay: bool) -> None:
        self.history.cause = Cause(stop.place, stop.reason, stop.remedy)
        if stop.reason == TOO_FEW and not is_replay:  # finding that out again would waste many runs
            self.history.hopeless.note(_settings(program))
        if stop.place not in self.history.looped:
            self.history.looped.add(stop.place)
            warn_user(
                LoopFallbackWarning(
                    f"{program.function.title()} runs as a Python loop, because of {stop.place}: "
                    f"{stop.reason}. The result is right, but slower. "
                    f'{stop.remedy}{" " * bool(stop.remedy)}mode="loop" silences this.'
                )
            )


def _settings(program: Program) -> tuple[object, ...]:
    return tuple(program.function.settings())


def _kept(program: Program, line: str) -> LoopDifferenceWarning:
    return LoopDifferenceWarning(
        f"{program.function.title()}: Python keeps a tensor from {line} that differs between "
        "examples. It now has the last example's value, as after a loop. But the function ran once "
        "for many examples, so a list has fewer entries than after a loop, and no example saw what "
        'another kept. Return the tensor instead, or use mode="loop".'
    )


# ---------------------------------------------------------------- strict


class Strict:
    """`mode="strict"`: one vectorized run, unless that would silently differ from the loop.

    Where the function could tell a batch from an example, auto mode runs it instead.
    """

    def __init__(self, execute: Executor, auto: Auto, traits: Traits) -> None:
        self.execute, self.auto, self.traits = execute, auto, traits

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        traits, history = self.traits, self.auto.history
        if history.replaces_strict or program.is_uneven:
            return self.auto(program, chunk)
        reads_state = not traits.is_complete or traits.found & _READS_AUTOGRAD_STATE
        if program.has_uneven_gradients and reads_state:
            with Tracer(traits):
                return self.auto(program, chunk)
        if traits.is_plain:
            return self.execute(program, chunk)
        # A rerun is safe only if no input was written to. Inference tensors do not count writes.
        by_value = Trait.CATCHES in traits.found and any(t.is_inference() for t in chunk.tensors)
        inputs, draws = WriteTracker(chunk.tensors, by_value), RngSnapshot(must_repeat=False)
        stream = current_frame().stream
        offset = 0 if stream is None else stream.offset
        tracer, watch = Tracer(traits), _NOTHING if program.randomness == "error" else draws
        try:
            with tracer, watch:
                output = self.execute(program, chunk)
            if not tracer.differences:
                return output
            del output
        except RuntimeError as error:
            # A distribution cannot print batched values, so its failed check raises a RuntimeError.
            if not tracer.differences or failed_check(error) is None:
                raise
        if any(map(inputs.was_written, range(len(chunk.tensors)))):
            raise _refusal(tracer.differences[0], "it may have written to its inputs")
        of_values = [found for found in tracer.differences if found.depends_on_values]
        if of_values and program.randomness == "different" and draws.moved():
            raise _refusal(of_values[0], "new draws would be biased against that error")
        draws.rewind()
        if stream is not None:
            stream.offset = offset
        history.replaces_strict = True
        return self.auto(program, chunk)


_NOTHING = contextlib.nullcontext()
_READS_AUTOGRAD_STATE = Trait.READS_GRAD | Trait.READS_GRAPH


def _refusal(difference: Difference, obstacle: str) -> Problem:
    return Problem(
        f"at {difference.place}, the function {difference.reason}. In a loop, examples could take "
        f'another path there. It cannot run again to find out, as {obstacle}. Use mode="auto".',
        RuntimeError,
    )
