"""`stack` and `unstack`: the two ends of a loop, for any container."""

import operator
from collections.abc import Iterable
from typing import TypeVar, cast

from treevmap.bind.arguments import read_arguments
from treevmap.bind.inputs import InputReader
from treevmap.bind.outputs import OutputReader
from treevmap.bind.run import Run
from treevmap.bind.sizes import measure
from treevmap.collect.collector import Collector
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.rows import Rows

T = TypeVar("T")


class _ExampleReader(OutputReader):
    option, root, remedy = "dim", "tree", ""


class _BatchReader(InputReader):
    option, remedy = "dim", ""


def stack(trees: Iterable[T], dim: int = 0) -> T:
    """Stack containers of one structure, tensor by tensor.

    >>> import torch, treevmap
    >>> treevmap.stack([{"x": torch.tensor(1), "unit": "m"}, {"x": torch.tensor(2), "unit": "m"}])
    {'x': tensor([1, 2]), 'unit': 'm'}
    """
    trees, dim = list(trees), operator.index(dim)
    collector = Collector(Rows(0, len(trees)), frees_chunks=False, root=_ExampleReader.root)
    try:
        if not trees:
            raise Problem("there is nothing to stack. Pass at least one tree.")
        for row, tree in enumerate(trees):
            spec, leaves = _ExampleReader(None, None, None).read(tree, dim)
            collector.add(ChunkOutput(Rows(row, 1), spec, leaves))
        return cast(T, collector.result())
    except Problem as problem:
        raise problem.public("stack") from None


def unstack(tree: T, dim: int = 0) -> list[T]:
    """The examples along `dim`, as views.

    >>> import torch, treevmap
    >>> treevmap.unstack({"x": torch.tensor([1, 2]), "unit": "m"})
    [{'x': tensor(1), 'unit': 'm'}, {'x': tensor(2), 'unit': 'm'}]
    """
    reader = _BatchReader(portable=False, merges=False)
    try:
        arguments = read_arguments(reader, lambda tree: tree, [tree], {}, operator.index(dim))
        if not reader.leaves and not reader.batched:
            raise Problem("there is no tensor to unstack.")
        size = measure(reader, arguments, None)
    except Problem as problem:
        raise problem.public("unstack") from None
    columns = [leaf.unbind(dim) for leaf, dim in zip(reader.leaves, reader.dims, strict=True)]
    runs = (Run(arguments, [column[row] for column in columns], row) for row in range(size))
    return [cast(T, arguments.call(run.leaves)) for run in runs]
