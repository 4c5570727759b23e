"""Joins the outputs of chunks into the output of all their rows, with one sink for each leaf."""

import itertools
from collections.abc import Mapping, Sequence

import torch

from treevmap.compat.dispatch import raw_access
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput, Listed, OutputLeaf, Stacked
from treevmap.core.rows import Rows
from treevmap.core.spec import TreeSpec
from treevmap.pipeline.collect.sinks import Sink, sink_for


class Collector:
    """Joins the outputs of chunks, which must arrive in the order of their rows.

    With `frees_chunks`, each chunk is copied into the result at once, so that it can be freed.
    `sinks` overrides the default sink of some leaves, by index. `root` starts the paths in errors.
    """

    __slots__ = ("frees_chunks", "given", "only", "root", "rows", "sinks", "spec")

    def __init__(
        self,
        rows: Rows,
        frees_chunks: bool = True,
        sinks: Mapping[int, Sink] | None = None,
        root: str = "output",
    ) -> None:
        self.rows, self.frees_chunks, self.given, self.root = rows, frees_chunks, sinks or {}, root
        self.spec: TreeSpec | None = None
        self.sinks: list[Sink] = []
        self.only: ChunkOutput | None = None  # a chunk of all rows has nothing to be joined with

    def add(self, output: ChunkOutput) -> None:
        spec, leaves, rows = self.spec, output.leaves, output.rows
        if spec is None:
            if rows.count == self.rows.count and not self.given:
                self.only = output
                return
            self.spec = spec = output.spec
            self.sinks = [
                self.given.get(index) or sink_for(leaf, self.rows, self.frees_chunks)
                for index, leaf in enumerate(leaves)
            ]
        elif spec is not output.spec and spec != output.spec:
            leaves = [leaves[index] for index in spec.positions_in(output.spec, self.root)]
        try:
            for sink, leaf in zip(self.sinks, leaves):  # noqa: B905
                sink.add(rows, leaf)
        except Problem as problem:
            raise problem.inside(spec.path_of(self.sinks.index(sink), self.root)) from None

    def output(self) -> ChunkOutput:
        if self.only is not None:
            return self.only
        assert self.spec is not None
        leaves: list[OutputLeaf] = []
        try:
            for sink in self.sinks:
                leaves.append(sink.result())
        except Problem as problem:
            raise problem.inside(self.spec.path_of(len(leaves), self.root)) from None
        return ChunkOutput(self.rows, self.spec, leaves)

    def result(self) -> object:
        return self.output().unflatten()


def join_groups(outputs: Sequence[ChunkOutput], rows: Rows) -> ChunkOutput:
    """Join the outputs of groups, each a subset of `rows`, and put the rows back in order."""
    if len(outputs) == 1:
        return outputs[0]
    collector = Collector(rows, frees_chunks=False)
    for output in outputs:
        collector.add(output)
    joined = collector.output()
    assignments = [assignment for output in outputs for assignment in output.assignments]
    if all(
        a.rows.picked is None and b.rows.picked is None and a.rows.start < b.rows.start
        for a, b in itertools.pairwise(outputs)
    ):
        return ChunkOutput(rows, joined.spec, joined.leaves, assignments)
    with raw_access():
        picked = torch.cat([_offsets(output.rows, rows.start) for output in outputs])
    return ChunkOutput(rows, joined.spec, in_order(joined.leaves, picked), assignments)


def in_order(leaves: Sequence[OutputLeaf], numbers: torch.Tensor) -> list[OutputLeaf]:
    """Put the rows of each leaf in order. `numbers[i]` is the position where row `i` belongs."""
    with raw_access():
        order = torch.empty_like(numbers)
        order[numbers] = torch.arange(len(numbers), device="cpu")
    return [_reordered(leaf, Rows(0, len(numbers), order)) for leaf in leaves]


def _offsets(rows: Rows, origin: int) -> torch.Tensor:
    offsets = torch.arange(rows.count, device="cpu") if rows.picked is None else rows.picked
    return offsets + (rows.start - origin)


def _reordered(leaf: OutputLeaf, order: Rows) -> OutputLeaf:
    assert order.picked is not None
    if isinstance(leaf, Stacked):
        index = order.picked.to(leaf.tensor.device)
        return Stacked(leaf.tensor.index_select(leaf.dim, index), leaf.dim)
    if isinstance(leaf, Listed):
        return Listed(leaf.join, [leaf.values[position] for position in order.positions()])
    return leaf
