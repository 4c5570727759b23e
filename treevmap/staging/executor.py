"""The executor that records a chunk's first example on each call, and runs the record for all.

Since the record is the key of the compiled code, that code cannot be stale.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.auto.aliases import ChunkAliases, RunAliases
from treevmap.auto.attempt import Attempt
from treevmap.auto.context import Context
from treevmap.auto.kept import settle_kept
from treevmap.auto.stops import Stop
from treevmap.auto.verdict import Findings
from treevmap.compat.dispatch import no_autocast, without_dispatch_modes, without_function_modes
from treevmap.compat.tensors import storage_key
from treevmap.compat.tracing import keeping_saved_tensors
from treevmap.compat.transforms import without_top_level
from treevmap.compat.wording import is_out_of_memory
from treevmap.core.errors import LoopFallbackWarning, first_sentence
from treevmap.core.events import emit, listeners
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.pipeline.execute.compiled import FACTORS_ARE_FASTER
from treevmap.pipeline.execute.vectorized import vectorized
from treevmap.runtime.frame import frame_with, in_new_frame, interrupt_behind
from treevmap.runtime.level import Level
from treevmap.runtime.lines import line_of, user_line, warn_user
from treevmap.runtime.switches import switched_off
from treevmap.staging.recorder import Recorder
from treevmap.staging.runner import Runner, Unexpected
from treevmap.staging.scopes import NotRecordable
from treevmap.staging.tracking import Record, is_plain_tensor
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.escapes import still_alive


class Staged:
    """The executor of one call. It falls back to `eager`, and then warns once for each line."""

    def __init__(self, compiler: Any, eager: Executor, is_auto: bool, warned: set[str]) -> None:
        self.compiler, self.eager, self.is_auto, self.warned = compiler, eager, is_auto, warned
        self.refused_at: int | None = None  # the first row of the chunk that fell back

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        is_refused = self.refused_at is not None and chunk.rows.start > self.refused_at
        if is_refused or program.is_uneven:
            return self.eager(program, chunk)
        first = _Run(self, program, chunk)
        if (output := first.output()) is not None:
            if listeners:
                emit("compiled", program.numbers_of(chunk.rows)[0])
            return output
        if first.recorder.shared_writes:  # those that do not recur were a lazy set-up, and stay
            second = _Run(self, program, chunk)  # it only shows which writes recur
            second.recorder.refuse("")
            second.output()
            second.recorder.shared_writes.undo()
            first.recorder.shared_writes.undo(second.recorder.shared_writes.storages().__contains__)
        self.refused_at, stop = chunk.rows.start, first.recorder.refusal
        assert stop is not None
        output = self.eager(program, chunk)  # if the function itself is at fault, this raises
        if listeners:
            emit("not compiled", program.numbers_of(chunk.rows)[0], stop)
        if stop.place not in self.warned and stop.reason != FACTORS_ARE_FASTER:
            self.warned.add(stop.place)
            warn_user(
                LoopFallbackWarning(
                    f"{program.function.title()} is not compiled, because of {stop.place}: "
                    f"{stop.reason}. The result is right, but slower. compile=False silences this."
                )
            )
        return output


class _Run:
    """One attempt to record a chunk's first example, and to run the record."""

    def __init__(self, owner: Staged, program: Program, chunk: Chunk) -> None:
        self.owner, self.program, self.chunk = owner, program, chunk
        rows = chunk.rows.first()
        self.recorder = recorder = Recorder(
            Level(1, program.randomness, lambda: program.numbers_of(rows))
        )
        pairs = zip(chunk.tensors, program.dims, strict=True)
        self.is_plain = all(map(is_plain_tensor, chunk.tensors))
        firsts = [tensor.narrow(dim, 0, 1) for tensor, dim in pairs] if self.is_plain else []
        samples, self.parameters = recorder.parameters(firsts)
        self.sample, self.draws = Chunk(rows, samples), RngSnapshot(must_repeat=False)
        self.context: Context | None = None
        if owner.is_auto:
            memory = RunAliases(ChunkAliases(program, self.sample), samples, is_copy=True)
            self.context = Context(program, self.sample, memory, (), Findings())
            self.context.log.writes = recorder.shared_writes
            recorder.level = self.context.level

    def output(self) -> ChunkOutput | None:
        """None if the recorder has a refusal."""
        recorder, context, output = self.recorder, self.context, None
        if not self.is_plain:
            recorder.refuse("it maps a tensor subclass or a sparse tensor")
            return None
        try:
            with self.draws:
                output = vectorized(
                    self.program, self.sample, self._watch, recorder.level, self._for_all
                )
        except Exception as error:
            if is_out_of_memory(error) or interrupt_behind(error) is not None:
                raise
            reason = str(error) if type(error) is NotRecordable else first_sentence(error)
            stop = context and context.findings.stop
            recorder.refusal = recorder.refusal or stop or Stop(line_of(error), reason)
        if context is not None and still_alive([*map(weakref.ref, settle_kept(context, None)[0])]):
            recorder.refuse("Python keeps a tensor that differs between examples")
        if recorder.refusal is not None:
            self.draws.rewind()
        return output if recorder.refusal is None else None

    @contextlib.contextmanager
    def _watch(
        self, level: Level, leaves: Sequence[Tensor], members: Sequence[object]
    ) -> Iterator[Any]:
        context = self.context
        watching = (
            contextlib.nullcontext()
            if context is None
            else Attempt(context).watch(level, leaves, members)
        )
        with (
            frame_with(recorder=self.recorder),
            self.recorder,
            watching as go_alone,
        ):
            yield go_alone

    def _for_all(self, read: Callable[[Level], ChunkOutput]) -> ChunkOutput:
        """`read(level)` gives the output, with the tensors that `level` unwraps."""
        recorder, context, chunk = self.recorder, self.context, self.chunk
        level = _Outputs(recorder.level, chunk.rows.count)
        if context is not None and (context.findings.stop is not None or context.gradients):
            recorder.refusal = recorder.refusal or context.findings.stop
            recorder.refuse("it calls backward()")
        if any(
            recorder.memories[storage_key(t)].was_written
            or recorder.memories[storage_key(t)].is_stale
            for t in self.sample.tensors
        ):
            recorder.refuse("it writes in place to an input")
        if recorder.refusal is not None:
            raise NotRecordable
        read(level)
        samples = [sample for sample in level.seen.values() if recorder.is_mapped(sample)]
        given = {
            id(sample): (t, dim)
            for sample, t, dim in zip(
                self.sample.tensors, chunk.tensors, self.program.dims, strict=True
            )
        }
        made = [sample for sample in samples if id(sample) not in given]
        record = recorder.close(self.parameters, made)
        self.draws.rewind()
        with level.outside():
            inputs = [
                t.movedim(dim, 0).unsqueeze(dim + 1)
                for t, dim in zip(chunk.tensors, self.program.dims, strict=True)
            ]
            results = self._results(record, [*inputs, *record.captured])  # type: ignore[list-item]
        level.full = {
            id(sample): torch.ops.aten.lift_fresh(t)
            for sample, t in zip(made, results, strict=True)
        }
        level.given, level.is_complete = given, True
        return read(level)

    def _results(self, record: Record, inputs: list[Tensor]) -> Sequence[Tensor]:
        count, compiles = self.chunk.rows.count, not self.recorder.has_loops

        def run(inputs: Sequence[Tensor], is_eager: bool) -> list[Tensor]:
            return Runner(self.owner.compiler, is_eager).run(record.block, inputs, count, compiles)

        try:
            if not any(form.requires_grad for form in record.forms()):
                with torch.no_grad():
                    return run([tensor.detach() for tensor in inputs], False)
            results: Sequence[Tensor] = _Differentiable.apply(run, *inputs)  # type: ignore[no-untyped-call]
            return results
        except Unexpected:
            reason = "Python reads a value that differs between examples, or a divisor is zero"
            remedy = "Branch with treevmap.cond or torch.where."
            self.recorder.refusal = Stop(self.recorder.first_read or user_line(), reason, remedy)
            raise
        except Exception as error:
            if self.recorder.first_flow and not is_out_of_memory(error):
                reason = str(error) if type(error) is NotRecordable else first_sentence(error)
                self.recorder.refusal = Stop(self.recorder.first_flow, reason)
            raise


class _Outputs(Level):
    """Reads the output twice: to see which tensors it has, then with those of all examples."""

    def __init__(self, recorded: Level, size: int) -> None:
        super().__init__(size, recorded.randomness, number=recorded.number)
        self.seen: dict[int, Tensor] = {}
        self.full: dict[int, Tensor] = {}
        self.given: dict[int, tuple[Tensor, int]] = {}
        self.is_complete = False

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        sample, dim = super().unwrap(tensor)
        self.seen[id(sample)] = sample
        if id(sample) in self.given:
            return self.given[id(sample)]
        if (full := self.full.get(id(sample))) is not None:
            return (full, 0) if dim is None else (full.squeeze(dim + 1), 0)
        if dim is not None and not self.is_complete:
            return sample, dim
        # What is left is the same for all examples, though auto mode may have given it rows.
        return (sample if dim is None else sample.squeeze(dim)), None

    def unwrap_all(self, tensors: Sequence[Tensor]) -> Iterable[Sequence[Any]]:
        pairs = [*map(self.unwrap, tensors)]
        return [tensor for tensor, _ in pairs], [dim for _, dim in pairs]

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """The record holds the casts of autocast, and writes to nothing that a mode watches."""
        with (
            without_top_level(),
            without_function_modes(),
            without_dispatch_modes(),
            no_autocast(),
            switched_off(),
        ):
            yield


class _Differentiable(torch.autograd.Function):
    """Compiled code has one derivative. For more, backward runs the same graphs again, eagerly."""

    @staticmethod
    def forward(ctx: Any, run: Any, *inputs: Tensor) -> Any:
        ctx.run, ctx.draws = run, RngSnapshot(must_repeat=False)
        cut = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        with torch.enable_grad(), ctx.draws, keeping_saved_tensors():
            results = run(cut, False)
        ctx.count = len(inputs)
        ctx.save_for_backward(*inputs, *cut, *results)
        ctx.set_materialize_grads(False)
        outputs = [result.detach().clone() for result in results]
        ctx.mark_non_differentiable(
            *[o for o, r in zip(outputs, results, strict=True) if not r.requires_grad]
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *in_new_frame(True, _gradients, ctx, grads)


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    saved, count, is_again = ctx.saved_tensors, ctx.count, torch.is_grad_enabled()
    inputs, results = saved[count : 2 * count], saved[2 * count :]
    if is_again:
        inputs, present = [tensor.view_as(tensor) for tensor in saved[:count]], ctx.draws.now()
        ctx.draws.rewind(everything=True)
        with no_autocast():
            results = ctx.run(inputs, True)
        present.rewind(everything=True)
    pairs = [
        (y, grad)
        for y, grad in zip(results, grads, strict=True)
        if y.requires_grad and grad is not None
    ]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not pairs:
        return [None] * count
    outputs, seeds = zip(*pairs, strict=True)
    with keeping_saved_tensors():
        found = iter(torch.autograd.grad(outputs, wanted, seeds, True, is_again, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]
