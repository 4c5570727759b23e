"""`mode="strict"`: one vectorized run, unless that would silently differ from the loop."""

import contextlib

from treevmap.auto.executor import Auto
from treevmap.compat.validation import failed_check
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.runtime.frame import current_frame
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.tracer import Difference, Tracer
from treevmap.watch.traits import Trait, Traits
from treevmap.watch.writes import WriteTracker


class Strict:
    """Where the function could tell a batch from an example, auto mode runs it instead."""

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
        # Inference tensors do not count their writes, and a second run needs to know of them.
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
            # A distribution fails to print mapped values, and so raises another type of error.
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
