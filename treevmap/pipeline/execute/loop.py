"""Runs a chunk one example at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from torch import Tensor

from treevmap.core.events import Cause, listeners, timed
from treevmap.core.frame import current_frame
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, InGroups, Program
from treevmap.core.rows import Rows
from treevmap.pipeline.chunks.copies import RowCopier, RowCopy, write_back
from treevmap.pipeline.chunks.sources import Aliased, source_of
from treevmap.seeds.stream import Stream, drawing_from
from treevmap.watch.draws import DrawPolicy

_ASKED = Cause(
    "",
    'it has mode="loop", or examples that are unlike all others',
    'Use mode="auto", and pad ragged examples to a few shapes.',
)


def loop(
    program: Program,
    chunk: Chunk,
    in_groups: InGroups | None = None,
    keys: tuple[Tensor, Tensor] | None = None,
    cause: Cause | None = None,
) -> ChunkOutput:
    """Run each example on its own. With `in_groups`, those of equal shapes run as one batch.

    `keys` is a result of `implicit_keys`: each example's random key, and torch's RNG state.
    """
    if not listeners or in_groups is not None:  # groups emit their own events
        return _loop(program, chunk, in_groups, keys)
    with timed("loop", cause or _ASKED, program.numbers_of(chunk.rows)[0]):
        return _loop(program, chunk, in_groups, keys)


def _loop(
    program: Program, chunk: Chunk, in_groups: InGroups | None, keys: tuple[Tensor, Tensor] | None
) -> ChunkOutput:
    copies: list[RowCopy] = []
    rows, run = chunk.rows, program.function.on_examples
    examples = _examples(program, chunk, copies)
    current_frame().inputs = chunk.tensors
    if keys is not None:
        with drawing_from(*keys):
            output = run(_each_with_its_key(examples, *keys), rows)
    elif program.randomness == "different" or in_groups is not None:
        output = run(examples, rows, in_groups)
    else:
        with DrawPolicy(program.randomness) as draws:
            output = run(_each_as_a_run(examples, draws), rows)
    write_back(program, copies)
    return output


def _each_with_its_key(
    examples: Iterable[Sequence[Tensor]], keys: Tensor, torchs_state: Tensor
) -> Iterator[Sequence[Tensor]]:
    for leaves, key in zip(examples, keys, strict=True):
        current_frame().stream = Stream(key, 0, torchs_state)
        yield leaves


def _each_as_a_run(
    examples: Iterable[Sequence[Tensor]], draws: DrawPolicy
) -> Iterator[Sequence[Tensor]]:
    for leaves in examples:
        draws.start_run()
        yield leaves


def _examples(program: Program, chunk: Chunk, copies: list[RowCopy]) -> Iterator[Sequence[Tensor]]:
    """The leaves of each example. Those that have to be copies are added to `copies`."""
    dims, within = program.dims, Rows(0, chunk.rows.count)
    parts = [*map(source_of, chunk.tensors, dims)]
    copied = [
        index
        for index, part in enumerate(parts)
        if part.must_copy(within, 1) and not isinstance(program.sources[index], Aliased)
    ]
    pairs = zip(program.sources, chunk.tensors, strict=True)
    columns = [source.examples(tensor, chunk.rows) for source, tensor in pairs]
    examples = zip(*columns, strict=True) if columns else repeat((), within.count)
    if not copied:
        yield from examples
        return
    copier = RowCopier(parts, copied, within, 1, by_value=True)
    for row, example in enumerate(examples):
        leaves = [*example]
        copies += copier.copy_next(Rows(row, 1), leaves)
        squeezed = {id(leaves[index]): leaves[index].squeeze(dims[index]) for index in copied}
        yield [squeezed.get(id(leaf), leaf) for leaf in leaves]
