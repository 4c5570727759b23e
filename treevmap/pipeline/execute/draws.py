"""`randomness="same"` across chunks."""

from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.watch.draws import RngSnapshot


class SameDraws:
    """Every chunk starts from the generator states in `start`."""

    def __init__(self, execute: Executor, start: RngSnapshot) -> None:
        self.execute, self.start = execute, start

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        self.start.rewind()
        with self.start:
            return self.execute(program, chunk)
