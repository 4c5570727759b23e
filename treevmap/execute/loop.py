"""Runs a chunk one example at a time."""

from collections.abc import Iterator, Sequence
from itertools import repeat

from torch import Tensor

from treevmap.chunks.loans import Lender, Loan, give_back
from treevmap.chunks.sources import Dense
from treevmap.collect.collector import Collector
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Program
from treevmap.core.rows import Rows
from treevmap.effects.randomness import RngSnapshot
from treevmap.execute.vectorized import vectorized


def loop(program: Program, chunk: Chunk) -> ChunkOutput:
    if not chunk.rows.count:  # no example can show the output's structure, but vmap can
        return vectorized(program, chunk)
    randomness, start, run = program.randomness, RngSnapshot(), program.function.on_example
    collector = Collector(chunk.rows, frees_chunks=False)
    loans: list[Loan] = []
    # Watching for the user's own generators slows every op, so "error" watches one example.
    is_watched = randomness != "different"
    for row, leaves in zip(chunk.rows.numbers(), _examples(program, chunk, loans), strict=True):
        if not is_watched:
            collector.add(run(leaves, row))
            continue
        start.rewind()
        with start:
            output = run(leaves, row)
        if randomness == "error":
            start.forbid_draws()
            is_watched = False
        collector.add(output)
    if randomness == "error":
        start.forbid_draws()
    give_back(program, loans)
    return collector.output()


def _examples(program: Program, chunk: Chunk, loans: list[Loan]) -> Iterator[Sequence[Tensor]]:
    """The leaves of each example. Those that have to be copies are added to `loans`."""
    dims, within = program.dims, Rows(0, chunk.rows.count)
    parts = [*map(Dense, chunk.tensors, dims)]
    lent = [index for index, part in enumerate(parts) if part.must_copy(within, 1)]
    pairs = zip(program.sources, chunk.tensors, strict=True)
    columns = [source.examples(tensor, chunk.rows) for source, tensor in pairs]
    examples = zip(*columns, strict=True) if columns else repeat((), within.count)
    if not lent:
        yield from examples
        return
    lender = Lender(parts, lent, within, 1, by_value=True)
    for row, example in enumerate(examples):
        leaves = [*example]
        loans += lender.lend(Rows(row, 1), leaves)
        squeezed = {id(leaves[index]): leaves[index].squeeze(dims[index]) for index in lent}
        yield [squeezed.get(id(leaf), leaf) for leaf in leaves]
