"""`batched=True`: each item is a batch, as a DataLoader collates it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from treevmap.bind.function import bind
from treevmap.bind.steps import Examples
from treevmap.bind.uneven import CollatingReader
from treevmap.call import History
from treevmap.chunks.job import Job
from treevmap.containers.plain import is_record
from treevmap.containers.registry import container_for
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.core.spec import TreeSpec
from treevmap.examples.blame import blame
from treevmap.examples.grouping import Deliver, SameStart, WithRaggedGroups
from treevmap.examples.reuse import Row
from treevmap.execute.loop import loop
from treevmap.options import Options, changed
from treevmap.tree.dims import Dims
from treevmap.tree.flatten import Flattener


class _Columns(Flattener):
    """Its leaves are the tensors, and the lists and tuples of strings."""

    def part(self, value: Any, dim: Dims) -> TreeSpec:
        if type(value) in (list, tuple) and {*map(type, value)} == {str}:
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
    marked = {id(own): Examples(own, numbers) for own in lists if len(own) == size}
    if not marked:
        return batch, []
    rebuilt: Any = spec.unflatten([marked.get(id(leaf), leaf) for leaf in leaves])
    return rebuilt[:-1], [column.members for column in marked.values()]


class Batches:
    """Serves one call. `options` are those of a batch's run."""

    def __init__(self, func: Callable[..., object], options: Options, history: History) -> None:
        self.func, self.count = func, 0
        self.draws = SameStart(options.binding.randomness)
        collating = changed(options, {"reader": CollatingReader})
        # Only auto mode can read a string that differs between examples.
        may_watch = options.binding.mode == "strict" and options.compiler is None
        watching = changed(collating, {"mode": "auto"}) if may_watch else collating
        self.plain, self.collating, self.watching = (
            WithRaggedGroups(func, own, history) for own in (options, collating, watching)
        )

    def run(self, batch: Row, deliver: Deliver) -> None:
        start = self.count

        def deliver_chunk(output: ChunkOutput) -> None:
            deliver(range(self.count, self.count + output.rows.count), output)
            self.count += output.rows.count

        args, columns = _with_columns(batch, start)
        differ = any(len({*column}) > 1 for column in columns)
        mapped = self.watching if differ else self.collating if columns else self.plain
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
