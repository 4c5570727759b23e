"""Stacking whole trees, and giving an ensemble what the function assigned to its members."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from treevmap.bind.arguments import Arguments
from treevmap.bind.outputs import OutputReader
from treevmap.bind.steps import Stateful
from treevmap.collect.collector import Collector
from treevmap.containers.protocol import by_key
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.rows import Rows


class _TreeReader(OutputReader):
    option, remedy = "dim", ""


def stack_trees(trees: Sequence[object], dim: int, root: str) -> object:
    """`root` starts the paths in errors."""
    collector = Collector(Rows(0, len(trees)), frees_chunks=False, root=root)
    for row, tree in enumerate(trees):
        reader = _TreeReader(None, None, None)
        reader.root = root
        collector.add(ChunkOutput(Rows(row, 1), *reader.read(tree, dim)))
    return collector.result()


def restack_assignments(arguments: Arguments, size: int) -> None:
    """All of them, or else none."""
    steps = [step for step in arguments.steps if isinstance(step, Stateful) and step.assigned]
    try:
        changes = [_stacked(step, size, arguments.path_of(step)) for step in steps]
    except Problem as problem:
        problem.text = (
            "cannot stay stacked after what the function assigns to it. Pass the members in an "
            "nn.ModuleList."
        )
        raise
    for step, changed in zip(steps, changes, strict=True):
        update: Any = step.example.container.update
        update(step.members[0], changed)


def _stacked(step: Stateful, size: int, path: str) -> dict[object, object]:
    before, changed = by_key(step.example.container.flatten(step.members[0])[0]), {}
    for key, rows in step.assigned.items():
        old = before.get(key)
        unchanged = old.unbind() if isinstance(old, Tensor) else [old] * size
        values = [rows.get(row, unchanged[row]) for row in range(size)]
        changed[key] = new = stack_trees(values, 0, path + step.example.step(key))
        if isinstance(old, nn.Parameter) and isinstance(new, Tensor):
            changed[key] = nn.Parameter(new.detach(), old.requires_grad)
    return changed
