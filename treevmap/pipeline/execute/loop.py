"""Runs a chunk one example at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from torch import Tensor

from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Program, Together
from treevmap.core.rows import Rows
from treevmap.pipeline.chunks.loans import Lender, Loan, give_back
from treevmap.pipeline.chunks.sources import Aliased, source_of
from treevmap.watch.draws import RngSnapshot


def loop(program: Program, chunk: Chunk, together: Together | None = None) -> ChunkOutput:
    """With `together`, examples that agree in their shapes still run as one."""
    loans: list[Loan] = []
    rows, run = chunk.rows, program.function.on_examples
    examples = _examples(program, chunk, loans)
    start = RngSnapshot(must_repeat=program.randomness == "same")
    if program.randomness == "different" or together is not None:
        output = run(examples, rows, together)
    else:
        with start:
            output = run(
                _rewound(examples, start) if program.randomness == "same" else examples, rows
            )
        if program.randomness == "error":
            start.forbid_draws()
    give_back(program, loans)
    return output


def _rewound(
    examples: Iterable[Sequence[Tensor]], start: RngSnapshot
) -> Iterator[Sequence[Tensor]]:
    for leaves in examples:
        start.rewind()
        yield leaves


def _examples(program: Program, chunk: Chunk, loans: list[Loan]) -> Iterator[Sequence[Tensor]]:
    """The leaves of each example. Those that have to be copies are added to `loans`."""
    dims, within = program.dims, Rows(0, chunk.rows.count)
    parts = [*map(source_of, chunk.tensors, dims)]
    lent = [
        index
        for index, part in enumerate(parts)
        if part.must_copy(within, 1) and not isinstance(program.sources[index], Aliased)
    ]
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
