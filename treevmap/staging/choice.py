"""Dynamo traces a strict function without flow, streams or shards. Any other is staged."""

import contextlib

from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.options import Options
from treevmap.pipeline.execute.checkpoint import Checkpointed
from treevmap.pipeline.execute.compiled import Compiled, Compiler, NotForDynamo, can_run_compiled
from treevmap.runtime.frame import current_frame, frame_with
from treevmap.staging.executor import Staged


class CompileHistory:
    def __init__(self, compiler: Compiler, chunk_size: object) -> None:
        # Dynamo compiles again for sizes 0 and 1, which is not worth it for one leftover row.
        self.compiled = Compiled(compiler, 1 if chunk_size == 1 else 2)
        self.warned: set[str] = set()  # the user's lines


def can_compile(history: CompileHistory, program: Program) -> bool:
    """A member that is also a shared argument may be written to only if no op reads it."""
    is_eager = program.shared_members or program.is_uneven or history.compiled.has_factors
    return not is_eager and can_run_compiled()


def compiling(
    history: CompileHistory, options: Options, eager: Executor, checkpoints: bool
) -> Executor:
    compiled, is_auto = history.compiled, options.binding.mode == "auto"
    staged: Executor = Staged(options.compiler, eager, is_auto, history.warned)
    staged = Checkpointed(staged) if checkpoints else staged
    traced: Executor = Checkpointed(eager, compiled) if checkpoints else compiled
    eager = Checkpointed(eager) if checkpoints else eager
    has_streams = options.binding.seed is not None or current_frame().stream is not None
    is_staged = is_auto or has_streams or current_frame().local is not None

    def execute(program: Program, chunk: Chunk) -> ChunkOutput:
        with frame_with(on_large_gradient=compiled.on_large_gradient):
            if not (is_staged or compiled.has_flow or compiled.has_factors):
                with contextlib.suppress(NotForDynamo):
                    return traced(program, chunk)
            return (eager if compiled.has_factors else staged)(program, chunk)

    return execute
