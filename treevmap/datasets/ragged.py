"""`vmap` in auto mode: the rows of a jagged tensor or a ragged lazy stack run in groups."""

import functools
from collections.abc import Callable

from treevmap.auto.executor import AutoHistory
from treevmap.datasets.grouping import Grouping, listed
from treevmap.datasets.windows import Window
from treevmap.options import Options, changed
from treevmap.pipeline.bind.outputs import ListReader
from treevmap.runner import History


class RaggedGroups:
    """Replaces auto mode's loop over ragged rows: it batches equal shapes, as `map_over` does."""

    def __init__(self, options: Options, history: AutoHistory) -> None:
        self.of_batch, self.auto_history, self.has_grouped = options, history, False

    @functools.cached_property
    def options(self) -> Options:
        """The options of a group. It needs no seed, as its examples already hold their RNG keys."""
        binding: dict[str, object] = {"in_dims": 0, "out_dims": 0, "batch_size": None}
        binding |= {"reader": ListReader, "seed": None, "mode": "auto"}
        plain = {"chunk_size": None, "reduce": None, "out": None}
        return changed(self.of_batch, binding, **plain, checkpoint=False, progress=False)

    @functools.cached_property
    def history(self) -> History:
        history = History(self.options)
        history.auto = self.auto_history
        return history

    def __call__(
        self, func: Callable[..., object], examples: list[list[object]], first_number: int
    ) -> list[object]:
        window, grouping = Window(first_number), Grouping(func, self.options, self.history)
        for example in examples:
            window.add((example,))
        values: dict[int, object] = {}
        grouping.run(
            window,
            lambda numbers, output: values.update(zip(numbers, listed(output), strict=True)),
        )
        self.has_grouped = self.has_grouped or grouping.has_grouped
        return [values[number] for number in sorted(values)]
