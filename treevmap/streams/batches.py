"""`batched=True`: each item is a batch, as a DataLoader collates it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from treevmap.call import History, MappedFunction
from treevmap.containers.plain import is_record
from treevmap.containers.registry import container_for
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.core.spec import TreeSpec
from treevmap.members.slots import Examples
from treevmap.options import Options, changed
from treevmap.pipeline.bind.function import bind
from treevmap.pipeline.bind.row_outputs import CollatingReader
from treevmap.pipeline.chunks.job import Job
from treevmap.pipeline.execute.loop import loop
from treevmap.streams.blame import blame
from treevmap.streams.grouping import Deliver, SameStart
from treevmap.streams.ragged import WithRaggedGroups
from treevmap.streams.windows import Row
from treevmap.tree.dims import Dims
from treevmap.tree.flatten import Flattener
from treevmap.tree.search import tensors_in


def _are_strings(values: Sequence[object]) -> bool:
    """Some may be missing."""
    given = [value for value in values if value is not None]
    return bool(given) and all(isinstance(value, (str, bytes)) for value in given)


class _Columns(Flattener):
    """Its leaves are the tensors, and the lists and tuples of strings."""

    def part(self, value: Any, dim: Dims) -> TreeSpec:
        if type(value) in (list, tuple) and _are_strings(value):
            return self.leaf(value, dim)
        return super().part(value, dim)

    def nest(self, value: Any, dim: Dims) -> TreeSpec:
        container: Any = container_for(type(value))
        return self.node(value, container, dim)

    def must_open(self, value: object, dim: Dims) -> bool:
        return is_record(value) or super().must_open(value, dim)


def _with_columns(batch: Row, start: int) -> tuple[Row, list[Sequence[object]]]:
    """Marks the lists of strings that are as long as the batch, and gives them too."""
    reader = _Columns()
    spec, leaves = reader.tree([*batch, None], 0), reader.leaves
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]
    lists = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
    size = tensors[0].size(0) if tensors else len(lists[0]) if lists else 0
    numbers = range(start, start + size)
    marked = {id(column): Examples(column, numbers) for column in lists if len(column) == size}
    if not marked:
        return batch, []
    rebuilt: Any = spec.unflatten([marked.get(id(leaf), leaf) for leaf in leaves])
    return rebuilt[:-1], [column.members for column in marked.values()]


def refuse_uncollated(loader: object, batch: object) -> None:
    """Mapping a list of examples would map within each of them."""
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
    """Serves one call. `options` are those of a batch's run."""

    def __init__(self, func: Callable[..., object], options: Options, history: History) -> None:
        self.func, self.options, self.history, self.count = func, options, history, 0
        self.draws = SameStart(options.binding.randomness)

    def _mapped(self, columns: list[Sequence[object]]) -> MappedFunction:
        """For a batch that has these columns of strings."""
        options = changed(self.options, {"reader": CollatingReader}) if columns else self.options
        may_switch = options.binding.mode == "strict" and options.compiler is None
        if may_switch and any(len({*column}) > 1 for column in columns):
            options = changed(options, {"mode": "auto"})  # only it can read strings that differ
        return WithRaggedGroups(self.func, options, self.history)

    def run(self, batch: Row, deliver: Deliver) -> None:
        start = self.count

        def deliver_chunk(output: ChunkOutput) -> None:
            deliver(range(self.count, self.count + output.rows.count), output)
            self.count += output.rows.count

        args, columns = _with_columns(batch, start)
        mapped = self._mapped(columns)
        try:
            program = bind(self.func, args, {}, mapped.options.binding)
        except Problem as problem:
            problem.add_note(f"treevmap: raised for the batch that starts at example {start}.")
            raise
        if program.size == 0:
            return
        try:
            with self.draws.run():
                mapped.run(program, Rows(0, program.size), deliver_chunk)
            program.function.finish(program.size)
        except Exception as error:
            rest = range(self.count, start + program.size)
            blame(error, rest, lambda number: _run_alone(program, number - start))
            raise


def _run_alone(program: Program, row: int) -> None:
    Job(program, Rows(row, 1), lambda output: None).advance(loop, 1)
