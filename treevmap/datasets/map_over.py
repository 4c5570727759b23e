"""One call of `map_over`: read, run, and put the outputs back in the order of the examples."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from treevmap.core.errors import Problem, name_examples
from treevmap.core.frame import in_new_frame
from treevmap.core.installs import RULES
from treevmap.core.output import ChunkOutput, Reduced
from treevmap.core.rows import Rows
from treevmap.datasets.batches import Batches, refuse_uncollated
from treevmap.datasets.grouping import Grouping, listed
from treevmap.datasets.windows import length_of, windows, zipped
from treevmap.options import Options, changed
from treevmap.pipeline.bind.outputs import ListReader
from treevmap.pipeline.collect.collector import Collector, in_order
from treevmap.pipeline.collect.progress import progress_bar
from treevmap.runner import History


class _List:
    """Collects a list of what each example returned."""

    def __init__(self) -> None:
        self.values: dict[int, object] = {}

    def add(self, numbers: Sequence[int], output: ChunkOutput) -> None:
        self.values.update(zip(numbers, listed(output), strict=True))

    def result(self) -> object:
        return [self.values[number] for number in range(len(self.values))]


class _Joined:
    """Collects one stacked or reduced tree for all examples, as `vmap` would give it."""

    def __init__(self) -> None:
        self.collector = Collector(Rows(0, -1), frees_chunks=False)  # the length is not known
        self.count = 0
        self.numbers: list[int] = []  # example numbers in run order, unless all is reduced

    def add(self, numbers: Sequence[int], output: ChunkOutput) -> None:
        try:
            self.collector.add(output)
        except Problem as problem:
            name_examples(problem, numbers)
            raise
        self.count += len(numbers)
        if not all(isinstance(leaf, Reduced) for leaf in output.leaves):
            self.numbers += numbers

    def output(self) -> ChunkOutput:
        if not self.count:
            raise Problem("there are no examples, so it cannot tell what the result is like.")
        output = self.collector.output()
        leaves = output.leaves
        if self.numbers != sorted(self.numbers):
            leaves = in_order(leaves, torch.tensor(self.numbers, device="cpu"))
        return ChunkOutput(Rows(0, self.count), output.spec, leaves)


def map_over_items(
    func: Callable[..., object], options: Options, iterables: Sequence[Any], batched: bool
) -> object:
    """Run `map_over`. The iterables are read outside any frame, as they are no part of the map."""
    RULES.install()
    history = History(options)
    is_list, label = not batched and options.reduce is None, options.progress
    result = _List() if is_list else _Joined()
    binding = {"name": "map_over", "reader": ListReader if is_list else None}
    options = changed(options, binding, progress=False)
    with progress_bar(label, length_of(iterables, batched)) as count:

        def deliver(numbers: Sequence[int], output: ChunkOutput) -> None:
            result.add(numbers, output)
            count(len(numbers))

        if batched:
            batches = Batches(func, options, history)
            for batch in zipped(iterables):
                for loader, item in zip(iterables, batch, strict=True):
                    refuse_uncollated(loader, item)
                in_new_frame(True, batches.run, batch, deliver)
        else:
            grouping, size = Grouping(func, options, history), options.chunk_size
            for window in windows(
                iterables, size if isinstance(size, int) else 1, not grouping.loops
            ):
                in_new_frame(True, grouping.run, window, deliver)
    if isinstance(result, _List):
        return result.result()
    return result.output().unflatten()
