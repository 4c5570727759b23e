"""Binds the arguments of a call to the user's function, which leaves a flat `Program`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Final

import torch
from torch import Tensor

from treevmap.bind.arguments import Arguments, InDims, read_arguments
from treevmap.bind.inputs import InputReader
from treevmap.bind.members import Varying
from treevmap.bind.outputs import OutputReader
from treevmap.bind.run import Run
from treevmap.bind.sizes import measure
from treevmap.bind.unsplit import MemberAssignment
from treevmap.chunks.sources import Sources
from treevmap.collect.collector import Collector
from treevmap.compat.transforms import Level
from treevmap.core.errors import PerExampleValueError, title_of
from treevmap.core.output import ChunkOutput, Stacked
from treevmap.core.program import Program, Watch
from treevmap.core.rows import Rows
from treevmap.core.spec import FIRST_LEAF, Leaf
from treevmap.tree.dims import Dims
from treevmap.tree.spec import Constant


@dataclass(slots=True, eq=False)
class Mapping:
    """How a function's trees map to rows."""

    in_dims: Final[InDims]
    out_dims: Final[Dims]  # with the reductions
    batch_size: Final[int | None]
    randomness: Final[str]
    merges_members: Final[bool]  # False if every example will run alone
    keeps_rows: Final[bool]  # whether the result may hold examples one by one


def bind(
    func: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    mapping: Mapping,
    portable: bool,
) -> Program:
    """`portable`: the function will be traced, by a compiler around the call or inside it."""
    reader = InputReader(portable, mapping.merges_members)
    arguments = read_arguments(reader, func, args, kwargs, mapping.in_dims)
    size, dims = measure(reader, arguments, mapping.batch_size), reader.dims
    sources = Sources(reader.leaves, dims)
    function = BoundFunction(arguments, mapping, portable)
    if not arguments.steps:
        return Program(function, sources, dims, size, mapping.randomness, reader.leaves)
    is_uneven = any(type(step) is Varying and step.is_uneven() for step in arguments.steps)
    return Program(function, sources, dims, size, mapping.randomness, None, is_uneven)


@dataclass(slots=True, eq=False)
class BoundFunction:
    """The `FlatFunction` of one call."""

    arguments: Final[Arguments]
    mapping: Final[Mapping]
    portable: Final[bool]

    def on_chunk(
        self, leaves: list[Tensor], rows: Rows, level: Level, watch: Watch | None
    ) -> ChunkOutput:
        arguments, mapping = self.arguments, self.mapping
        run = Run(arguments, leaves, None) if arguments.steps else None
        if watch is None:
            value = arguments.call(leaves if run is None else run.leaves)
        else:
            with watch(level, () if run is None else run.examples()):
                value = arguments.call(leaves if run is None else run.leaves)
            if run is not None and run.refusals.texts:  # the function caught the error
                raise PerExampleValueError(run.refusals.texts[0])
        if run is None and type(value) is Tensor and type(mapping.out_dims) is int:
            tensor, dim = level.unwrap(value)
            if dim == mapping.out_dims and type(tensor) is Tensor:  # the usual case needs no reader
                return ChunkOutput(rows, FIRST_LEAF, (Stacked(tensor, dim),))
        reader = OutputReader(arguments, run, level, mapping.keeps_rows, self.portable)
        spec, found = reader.read(value, mapping.out_dims)
        if run is None:
            return ChunkOutput(rows, spec, found)
        assignments = [
            MemberAssignment(step, reader.unsplit(changed), rows) for step, changed in run.changes()
        ]
        return ChunkOutput(rows, spec, found, assignments)

    def on_examples(self, examples: Iterable[Sequence[Tensor]], rows: Rows) -> ChunkOutput:
        arguments, dims = self.arguments, self.mapping.out_dims
        collector = Collector(rows, frees_chunks=False)
        alike: list[Tensor] = []  # lone tensors of one kind, which are cheaper to join directly
        kind = None
        for row, leaves in enumerate(examples, rows.start):
            run = Run(arguments, leaves, row) if arguments.steps else None
            value = arguments.call(leaves if run is None else run.leaves)
            if type(value) is Tensor and dims == 0 and len(alike) == row - rows.start:
                kind = kind or (value.shape, value.dtype)
                if kind == (value.shape, value.dtype):
                    alike.append(value.clone())  # the next example may overwrite it
                    continue
            if alike and len(alike) == row - rows.start:
                collector.add(_stacked(alike, rows.start))
            reader = OutputReader(arguments, run, None, self.mapping.keeps_rows)
            collector.add(ChunkOutput(Rows(row, 1), *reader.read(value, dims)))
        return _stacked(alike, rows.start) if len(alike) == rows.count else collector.output()

    def title(self) -> str:
        return title_of(self.arguments.func)

    def path_of(self, index: int) -> str:
        return self.arguments.path_of(Leaf(index))

    def shared_tensors(self) -> list[Tensor]:
        return self.arguments.shared_tensors()

    def settings(self) -> list[object]:
        arguments = self.arguments
        values = [*arguments.shared, *arguments.keywords.values()]
        values += [spec.value for spec in arguments.positional if type(spec) is Constant]
        return [value for value in values if type(value) in (int, bool, str, torch.Size)]


def _stacked(tensors: list[Tensor], start: int) -> ChunkOutput:
    return ChunkOutput(Rows(start, len(tensors)), FIRST_LEAF, (Stacked(torch.stack(tensors), 0),))
