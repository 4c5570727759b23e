"""`batched=True`: each item is a batch, as a DataLoader collates it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from treevmap.containers.flatten import flatten
from treevmap.containers.search import tensors_in
from treevmap.core.errors import Problem
from treevmap.datasets.grouping import DeliverNumbered, run_part
from treevmap.datasets.windows import Items
from treevmap.members.slots import Examples
from treevmap.options import Options, changed
from treevmap.pipeline.bind.function import bind
from treevmap.pipeline.bind.outputs import CollatingReader
from treevmap.runner import History, Runner
from treevmap.watch.draws import DrawPolicy


def _are_strings(values: Any) -> bool:
    """A list or a tuple of strings, of which some may be None."""
    given = [v for v in values if v is not None] if type(values) in (list, tuple) else []
    return bool(given) and all(isinstance(value, (str, bytes)) for value in given)


def _with_columns(batch: Items) -> tuple[Items, list[Sequence[object]]]:
    """`batch` with each list of one string per example wrapped in `Examples`, and those lists."""
    leaves, spec = flatten(dict(enumerate(batch)), is_leaf=_are_strings, opens_records=True)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]
    lists = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
    size = tensors[0].size(0) if tensors else len(lists[0]) if lists else 0
    marked = {id(column): Examples(column) for column in lists if len(column) == size}
    if not marked:
        return batch, []
    rebuilt: Any = spec.unflatten([marked.get(id(leaf), leaf) for leaf in leaves])
    return [*rebuilt.values()], [column.members for column in marked.values()]


def refuse_uncollated(loader: object, batch: object) -> None:
    """Refuse a batch that has no dim of examples: vmap would map within each example instead."""
    is_list = False
    if isinstance(loader, DataLoader) and type(batch) in (list, tuple):
        is_custom = loader.collate_fn is not default_collate and type(batch) is list
        is_full = len(batch) == loader.batch_size  # type: ignore[arg-type]
        is_list = loader.collate_fn in (list, tuple) or (
            is_custom and is_full and any(t.shape[:1] != (len(batch),) for t in tensors_in(batch))  # type: ignore[arg-type]
        )
    if is_list or hasattr(type(batch), "to_data_list"):  # torch_geometric joins graphs into one
        raise Problem(
            f"a {type(batch).__name__} from this loader has no dim of examples. Pass its dataset "
            "instead, without batched=True."
        )


class Batches:
    """Runs the batches of one `map_over` call, each with `options`."""

    def __init__(self, func: Callable[..., object], options: Options, history: History) -> None:
        self.func, self.options, self.history, self.count = func, options, history, 0
        self.draws = DrawPolicy(options.binding.randomness)

    def _runner(self, columns: list[Sequence[object]]) -> Runner:
        """The `Runner` for a batch whose lists of per-example strings are `columns`."""
        options = changed(self.options, {"reader": CollatingReader}) if columns else self.options
        may_switch = options.binding.mode == "strict" and options.compiler is None
        if may_switch and any(len({*column}) > 1 for column in columns):
            options = changed(options, {"mode": "auto"})  # only auto mode can read unequal strings
        return Runner(self.func, options, self.history)

    def run(self, batch: Items, deliver: DeliverNumbered) -> None:
        start, (args, columns) = self.count, _with_columns(batch)
        runner = self._runner(columns)
        try:
            numbers = range(start, sys.maxsize)
            program = bind(self.func, args, {}, runner.options.binding, numbers=numbers)
        except Problem as problem:
            problem.add_note(f"treevmap: raised for the batch that starts at example {start}.")
            raise
        if program.size:
            run_part(runner, program, self.draws, deliver)
        self.count += program.size
