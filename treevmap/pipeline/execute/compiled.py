"""`compile=`: compiles the body of one chunk. The loop over chunks stays in Python."""

import collections
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat.tensors import is_dense, storage_key
from treevmap.compat.tracing import dynamo_is_waiting, traced_stack
from treevmap.compat.transforms import current_level, forward_ad_is_on
from treevmap.core.errors import Problem
from treevmap.core.events import Cause, Event, emit, listeners, listening
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.core.rows import Rows
from treevmap.pipeline.chunks.loans import Lender, give_back
from treevmap.pipeline.chunks.sources import Dense
from treevmap.pipeline.execute.vectorized import vectorized
from treevmap.runtime.frame import current_frame, frame_with
from treevmap.runtime.level import TracedLevel
from treevmap.runtime.lines import is_user_file

Compiler = Callable[[Executor], Executor]

FACTORS_ARE_FASTER = "its per-example gradients are faster as factors"
_numbers = itertools.count()


def _body(program: Program, chunk: Chunk) -> ChunkOutput:
    if not is_compiling() and dynamo_is_waiting():
        output: ChunkOutput = torch.compiler.disable(_body)(program, chunk)
        return output
    # A size that is read from a shape can become symbolic.
    size = chunk.tensors[0].shape[program.dims[0]] if chunk.tensors else chunk.rows.count
    level = TracedLevel(size, program.randomness) if is_compiling() else None
    try:
        return vectorized(program, chunk, None, level)
    except Problem:  # a graph break in a try block makes Dynamo give up this whole frame
        raise


class NotForDynamo(BaseException):
    """Stops Dynamo's trace, before anything has run. Dynamo would wrap an `Exception`."""


class Compiled:
    """Lives as long as the mapped function. Chunks of under `smallest` rows run eagerly."""

    def __init__(self, compiler: Compiler, smallest: int) -> None:
        self.body = compiler(_own_body())
        self.graph_break: Cause | None = None  # looked for only while anyone listens
        self.smallest = smallest
        self.has_flow = False  # if so, the function is staged instead
        self.has_factors = False  # if so, it runs eagerly: compiled gradients would be dense

    def on_flow(self, is_traced: bool) -> None:
        self.has_flow = True
        if is_traced and current_frame().level is None:
            raise NotForDynamo

    def on_large_gradient(self, is_traced: bool) -> None:
        frame = current_frame()
        if self.has_flow or frame.is_in_loop:  # compiling the loop gains more
            return
        self.has_factors = True
        if frame.recorder is not None:
            frame.recorder.refuse(FACTORS_ARE_FASTER)
        elif is_traced and frame.level is None:
            raise NotForDynamo

    def accepts(self, chunk: Chunk) -> bool:
        return chunk.rows.count >= self.smallest and can_run_compiled()

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        if not self.accepts(chunk):
            return vectorized(program, chunk)
        # Strides that depend on the whole batch, and the bases of views, would cause recompilation.
        tensors, rows = list(chunk.tensors), Rows(0, chunk.rows.count)
        owners = collections.Counter(map(storage_key, tensors))  # copies would part aliases
        odd = [
            i
            for i, t in enumerate(tensors)
            if owners[storage_key(t)] == 1 and is_dense(t) and _has_gaps(t)
        ]
        loans = Lender([*map(Dense, tensors, program.dims)], odd, rows, rows.count).lend(
            rows, tensors
        )
        tensors = [tensor if tensor.requires_grad else tensor.detach() for tensor in tensors]
        with frame_with(on_flow=self.on_flow):
            run = self._told if listeners else self.body
            output = run(program, Chunk(chunk.rows, tensors))
        give_back(program, loans)
        # CUDA graphs reuse their output buffers on the next run.
        leaves = [leaf.cloned() for leaf in output.leaves]
        return ChunkOutput(chunk.rows, output.spec, leaves, output.assignments)

    def _told(self, program: Program, chunk: Chunk) -> ChunkOutput:
        """Run the body, and tell whether Dynamo has compiled it. Only eager code makes events."""
        heard: list[Event] = []
        with listening(heard.append):
            output = self.body(program, chunk)
        numbers, call = program.numbers_of(chunk.rows)[0], current_frame().call
        if not any(event.call is call for event in heard):
            emit("compiled", numbers)
            return output
        self.graph_break = self.graph_break or _graph_break(program, chunk)
        emit("not compiled", numbers, self.graph_break)
        return output


def _own_body() -> Executor:
    """Dynamo counts recompilations per code object, so each mapped function gets its own."""
    name = f"chunk_{next(_numbers)}"
    code = _body.__code__.replace(co_name=name, co_qualname=name)
    return FunctionType(code, _body.__globals__, name)


def _graph_break(program: Program, chunk: Chunk) -> Cause:
    """Dynamo only says where it stops if it may not go on. Nothing runs here."""

    def never_run(*graph: object) -> NoReturn:
        raise NotForDynamo

    try:
        torch.compile(_own_body(), backend=never_run, fullgraph=True)(program, chunk)
    except NotForDynamo:
        pass
    except Exception as error:
        stack = [frame for frame in traced_stack(error) if is_user_file(frame.filename)]
        place = f"{stack[-1].filename}:{stack[-1].lineno}" if stack else ""
        reason = f"Dynamo stops: {str(error).partition(chr(10))[0]}"
        return Cause(place, reason, "Move that code out of the function.")
    return Cause("", "Dynamo has given up", 'Run with TORCH_LOGS="recompiles" to see why.')


def can_run_compiled() -> bool:
    """Compiled code can run neither under an eager transform nor on dual tensors."""
    return current_level() is None and not forward_ad_is_on()


def _has_gaps(tensor: Tensor) -> bool:
    return tensor.stride() != torch.empty(tensor.shape, device="meta").stride()
