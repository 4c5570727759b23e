"""Stacking whole trees, and giving an ensemble what the function assigned to its members."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from treevmap.containers.protocol import by_key
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.rows import Rows
from treevmap.members.slots import Stateful
from treevmap.pipeline.bind.arguments import Arguments
from treevmap.pipeline.bind.outputs import OutputReader
from treevmap.pipeline.collect.collector import Collector


def stack_trees(trees: Sequence[object], dim: int, root: str) -> object:
    """Stack the leaves of `trees` along `dim`. `root` starts the paths in errors."""
    collector = Collector(Rows(0, len(trees)), frees_chunks=False, root=root)
    for row, tree in enumerate(trees):
        reader = OutputReader()
        reader.root, reader.option, reader.remedy = root, "dim", ""
        collector.add(ChunkOutput(Rows(row, 1), *reader.read(tree, dim)))
    return collector.result()


def restack_assignments(arguments: Arguments, size: int) -> None:
    """Stack and apply what the function assigned to ensembles. On an error, none is applied."""
    slots = [slot for slot in arguments.slots if isinstance(slot, Stateful) and slot.assigned]
    try:
        changes = [_stacked(slot, size, arguments.path_of(slot)) for slot in slots]
    except Problem as problem:
        problem.text = (
            "cannot stay stacked after what the function assigns to it. Pass the members in an "
            "nn.ModuleList."
        )
        raise
    for slot, changed in zip(slots, changes, strict=True):
        update: Any = slot.example.container.update
        update(slot.members[0], changed)


def _stacked(slot: Stateful, size: int, path: str) -> dict[object, object]:
    before, changed = by_key(slot.example.container.flatten(slot.members[0])[0]), {}
    for key, rows in slot.assigned.items():
        old = before.get(key)
        unchanged = old.unbind() if isinstance(old, Tensor) else [old] * size
        values = [rows.get(row, unchanged[row]) for row in range(size)]
        changed[key] = new = stack_trees(values, 0, path + slot.example.accessor(key))
        if isinstance(old, nn.Parameter) and isinstance(new, Tensor):
            changed[key] = nn.Parameter(new.detach(), old.requires_grad)
    return changed
