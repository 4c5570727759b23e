"""Names an example that made a vectorized run raise, or else the range that holds one."""

import contextlib
import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dtensors import is_dtensor
from treevmap.compat.transforms import all_rows, current_level, is_batched
from treevmap.compat.wording import FailedCheck, failed_check
from treevmap.core.errors import (
    OutputMismatchError,
    PerExampleValueError,
    Problem,
    is_final,
    name_examples,
    notes_on_examples,
)
from treevmap.core.frame import current_frame
from treevmap.core.lines import is_unconditional, line_of
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.core.rows import Rows
from treevmap.pipeline.execute.vectorized import Factoring, advice_on, vectorized
from treevmap.watch.effects import GiveUp, refusing_side_effects
from treevmap.watch.journal import Journal, undone

# Errors for which no example is sought. After an `AcceleratorError`, the device runs nothing more.
_OF_NO_EXAMPLE = (Problem, OutputMismatchError, PerExampleValueError, torch.AcceleratorError)
_REMEDY = (
    "To find which of them, treevmap would have to run the function again, which may repeat side "
    'effects or take long. Run it with mode="loop" to get the number.'
)
# The most ops that all reruns of a search may run together. Watched ops are several times slower.
_MOST_OPS = 3_000
# The ops of these libraries have no side effects but writes to tensors, which can be undone.
_OP_LIBRARIES = ("aten", "higher_order", "prim", "prims", "treevmap")


def blaming(execute: Executor, program: Program, chunk: Chunk) -> ChunkOutput:
    try:
        return execute(program, chunk)
    except Exception as error:
        blame(error, program, chunk)
        raise


def blame(error: Exception, program: Program, chunk: Chunk) -> None:
    """Add a note to `error` that names the failing example.

    If `error` hides the error that a loop would raise, raise that one instead.
    """
    frame, numbers = current_frame(), program.numbers_of(chunk.rows)[0]
    if isinstance(error, _OF_NO_EXAMPLE) or is_final(error) or frame.auto_runs or frame.recorder:
        return
    check = failed_check(error)
    # A distribution's check failed, and torch then failed to print the batched value. Raise the
    # ValueError that it meant to raise.
    if check is not None and isinstance(error, RuntimeError):
        invalid = ValueError(_text_of(check)).with_traceback(error.__traceback__)
        blame(invalid, program, chunk)
        raise invalid from None
    if check is None and advice_on(error, chunk.tensors):
        return
    # An outer map first finds its own failing example, and then reruns this map for that one.
    if frame.level is not None and frame.level.size > 1:
        return
    if not program.function.is_part_of_stream() and is_unconditional(error):
        return
    if len(numbers) == 1:
        name_examples(error, numbers)
    elif check is not None and (row := _invalid_row(check, len(numbers))) is not None:
        name_examples(error, numbers[row : row + 1])
    elif (found := _Search(program, chunk).result()) is not None:
        for note in () if notes_on_examples(error) else found.inner_notes:
            error.add_note(note)
        name_examples(error, numbers[found.start : found.start + found.count], _REMEDY)


def _text_of(check: FailedCheck) -> str:
    rule = type(check.constraint).__name__.lstrip("_")
    with contextlib.suppress(RuntimeError):  # its bounds may be mapped
        rule = repr(check.constraint)
    text = f"{check.subject} has to satisfy {rule}"
    if is_batched(check.value) and is_batched(check.valid):
        (levels, values), (others, valid) = all_rows(check.value), all_rows(check.valid)
        if levels == others and values.shape == valid.shape:
            text += f", but it is {values[~valid][0].item()}"
    return f"treevmap: {text}."


def _invalid_row(check: FailedCheck, count: int) -> int | None:
    """The row that failed a distribution's check. None if it checked other rows, as in a branch."""
    if not is_batched(check.valid):
        return None
    levels, valid = all_rows(check.valid)
    if levels != {(current_level() or 0) + 1: count}:
        return None
    rows = (~valid).nonzero()[:1, 0].tolist()
    return rows[0] if rows else None


@dataclass(frozen=True)
class _Failure:
    """Rows of the chunk that raise when they run again. It holds none of that run's tensors."""

    start: int
    count: int
    kind: tuple[type, str] | None = None  # the error's type and line
    ops: int = 0  # how many ops ran before the error
    inner_notes: tuple[str, ...] = ()


class _Ops(Journal):
    """Counts the ops of a run, and gives up after `limit`, or at one whose effects are unknown."""

    def __init__(self, limit: float, forbids_effects: bool) -> None:
        super().__init__()
        self.limit, self.forbids_effects, self.count = limit, forbids_effects, 0

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        self.count += 1
        # An op on a DTensor may wait for ranks that have not failed.
        is_foreign = op.namespace not in _OP_LIBRARIES or any(map(is_dtensor, inputs))
        if self.count > self.limit or (self.forbids_effects and is_foreign):
            raise GiveUp
        super().before(op, inputs, written)


class _Search:
    """Bisects the chunk by running parts of it again."""

    def __init__(self, program: Program, chunk: Chunk) -> None:
        self.program, self.chunk = program, chunk
        # `map_over` must name the example, so its search may repeat side effects.
        self.forbids_effects = not program.function.is_part_of_stream()
        self.ops_left = _MOST_OPS if self.forbids_effects else math.inf

    def result(self) -> _Failure | None:
        """None if the chunk does not raise again, as when only compiled code raises."""
        start, count = 0, self.chunk.rows.count
        try:
            if (whole := self._run(start, count, math.inf)) is None:
                return None
        except GiveUp:
            return _Failure(start, count)
        # A part that runs more ops than the whole chunk did has passed the error. Allow a few more,
        # since torch picks its kernels by size.
        known, limit = whole, whole.ops * 1.25 + 20
        while count > 1:
            half = count // 2
            if (found := self._failing_like(whole, start, half, limit)) is not None:
                known, count = found, half
            else:
                start, count = start + half, count - half
        # Confirm the last row, or else fall back to the smallest range that was seen to fail.
        # Running a single row also lets inner maps name their failing example.
        return self._failing_like(whole, start, 1, math.inf) or known

    def _failing_like(
        self, whole: _Failure, start: int, count: int, limit: float
    ) -> _Failure | None:
        with contextlib.suppress(GiveUp):
            found = self._run(start, count, limit)
            return found if found is not None and found.kind == whole.kind else None
        return None

    def _run(self, start: int, count: int, limit: float) -> _Failure | None:
        rows, found = Rows(self.chunk.rows.start + start, count), None
        pairs = zip(self.chunk.tensors, self.program.dims, strict=True)
        with (
            warnings.catch_warnings(action="ignore"),
            torch.autograd.set_multithreading_enabled(False),  # only this thread is traced
            undone(ops := _Ops(min(limit, self.ops_left), self.forbids_effects)) as had_effects,
        ):
            try:
                part = Chunk(rows, [tensor.narrow(dim, start, count) for tensor, dim in pairs])
                with refusing_side_effects() if self.forbids_effects else contextlib.nullcontext():
                    Factoring(vectorized, self.program.size)(self.program, part)
            except Exception as error:
                kind = type(error), line_of(error)
                found = _Failure(start, count, kind, ops.count, (*notes_on_examples(error),))
            finally:
                self.ops_left -= ops.count
            if self.forbids_effects and had_effects():
                # The original run had these effects too, so this rerun began from another state.
                raise GiveUp
        return found
