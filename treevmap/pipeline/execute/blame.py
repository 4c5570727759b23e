"""Finds the example that made a vectorized run raise, by running halves of its chunk again."""

import contextlib
import warnings

import torch

from treevmap.core.errors import (
    OutputMismatchError,
    PerExampleValueError,
    Problem,
    is_final,
    name_examples,
    notes_on_examples,
)
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.core.rows import Rows
from treevmap.pipeline.execute.factoring import Factoring
from treevmap.pipeline.execute.vectorized import advice_on, vectorized
from treevmap.runtime.frame import current_frame
from treevmap.runtime.lines import is_unconditional, line_of
from treevmap.watch.effects import SideEffect, refusing_side_effects
from treevmap.watch.journal import undone

# After an `AcceleratorError`, the device runs nothing more.
_OF_NO_EXAMPLE = (Problem, OutputMismatchError, PerExampleValueError, torch.AcceleratorError)
_REMEDY = (
    "To find which of them, treevmap would have to repeat the function's side effects or random "
    'draws. Run it with mode="loop" to get the number.'
)


def blaming(execute: Executor, program: Program, chunk: Chunk) -> ChunkOutput:
    try:
        return execute(program, chunk)
    except Exception as error:
        blame(error, program, chunk)
        raise


def blame(error: Exception, program: Program, chunk: Chunk) -> None:
    """Note on `error` the number of the chunk's first example that raises it."""
    frame, numbers = current_frame(), program.numbers_of(chunk.rows)[0]
    if isinstance(error, _OF_NO_EXAMPLE) or is_final(error) or advice_on(error, chunk.tensors):
        return
    # An outer map first finds its own example, and then runs this one again for that alone.
    if frame.auto_runs or frame.recorder or (frame.level is not None and frame.level.size > 1):
        return
    if program.numbers is None and is_unconditional(error):
        return
    if len(numbers) == 1:
        name_examples(error, numbers)
        return
    try:
        found = _first_to_raise(program, chunk)
    except SideEffect:
        name_examples(error, numbers, _REMEDY)
        return
    if found is not None:
        position, again = found
        for note in () if notes_on_examples(error) else notes_on_examples(again):
            error.add_note(note)
        name_examples(error, numbers[position : position + 1])


def _first_to_raise(program: Program, chunk: Chunk) -> tuple[int, Exception] | None:
    """Its position in the chunk, and its own error. None if no example raises the chunk's."""
    start, count = 0, chunk.rows.count
    # Compiled code may have raised another type, from another line.
    if (of_all := _error_of(program, chunk, start, count)) is None:
        return None

    def is_alike(error: Exception | None) -> bool:
        return error is not None and (type(error), line_of(error)) == kind

    kind = type(of_all), line_of(of_all)
    del of_all  # its traceback holds the tensors of a whole run
    while count > 1:
        half = count // 2
        is_in_first = is_alike(_error_of(program, chunk, start, half))
        start, count = (start, half) if is_in_first else (start + half, count - half)
    own = _error_of(program, chunk, start, 1)
    return (start, own) if own is not None and is_alike(own) else None


def _error_of(program: Program, chunk: Chunk, start: int, count: int) -> Exception | None:
    # `map_over` promises a number, so it repeats side effects to find that.
    is_careful, found = program.numbers is None, None
    with warnings.catch_warnings(action="ignore"), undone() as had_effects:
        try:
            pairs = zip(chunk.tensors, program.dims, strict=True)
            tensors = [tensor.narrow(dim, start, count) for tensor, dim in pairs]
            with refusing_side_effects(tensors) if is_careful else contextlib.nullcontext():
                Factoring(vectorized)(
                    program, Chunk(Rows(chunk.rows.start + start, count), tensors)
                )
        except Exception as error:
            found = error
        if is_careful and had_effects():
            raise SideEffect
    return found
