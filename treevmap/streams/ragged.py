"""`vmap` in auto mode: the rows of a jagged tensor or a ragged lazy stack run in groups."""

from collections.abc import Callable

from treevmap.call import History
from treevmap.options import Options, changed
from treevmap.pipeline.bind.row_outputs import ListReader
from treevmap.streams.grouping import Grouping, listed
from treevmap.streams.windows import Window


class RaggedGroups:
    """Takes over from a loop: it gets the rows one by one, and groups them as `map_over` does."""

    def __init__(self, options: Options, history: History) -> None:
        binding = {"in_dims": 0, "out_dims": 0, "batch_size": None, "reader": ListReader}
        binding["seed"] = None  # the examples hold their keys already
        self.options = changed(
            options,
            binding,
            chunk_size=None,
            reduce=None,
            checkpoint=False,
            out=None,
            progress=False,
        )
        self.history, self.has_grouped = History(self.options), False
        self.history.auto = history.ragged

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
