"""Lets the batching rules keep products factored while a chunk runs."""

import torch

from treevmap.compat.backward import without_needless_graphs
from treevmap.compat.transforms import current_level, forward_ad_is_on
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.rules.factored.catching import begin_factoring, end_factoring


class Factoring:
    def __init__(self, execute: Executor) -> None:
        self.execute = execute

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        if current_level() is not None or forward_ad_is_on():  # only the outermost map factors
            return self.execute(program, chunk)
        begin_factoring()
        try:
            if torch.is_grad_enabled():
                return self.execute(program, chunk)
            with without_needless_graphs():
                return self.execute(program, chunk)
        finally:
            end_factoring()
