"""A mapped tensor that Python keeps after a run becomes what a loop would leave: the last row."""

import weakref
from collections.abc import Collection

from torch import Tensor

from treevmap.auto.context import Context
from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.tensors import has_values, is_held_by_graph, storage_key
from treevmap.compat.transforms import level_of
from treevmap.tree.equality import same_values
from treevmap.watch.escapes import become, still_alive


def settle_kept(
    context: Context, known_lines: Collection[str] | None
) -> tuple[list[Tensor], list[str]]:
    """The tensors that were kept, and the lines of those whose rows differ.

    Rows are compared only for lines that are not known yet, and with None not at all.
    """
    level, escapes = context.level, context.escapes
    kept: list[weakref.ref[Tensor]] = []
    uneven: dict[int, tuple[weakref.ref[Tensor], str]] = {}
    for tensor, line in escapes.take_escaped():
        kept.append(weakref.ref(tensor))
        first_row = level.first_rows.pop(tensor, None)
        is_news = known_lines is not None and line not in known_lines
        if (
            is_news
            and not (level.is_alone or is_held_by_graph(tensor))
            and _differ(escapes.rows_of(tensor))
        ):
            uneven[id(tensor)] = kept[-1], line
        if first_row is not None and level.is_alone and level_of(tensor) == level.number:
            become(tensor, first_row)
        else:
            is_input = storage_key(tensor) in context.memory.index_of
            escapes.keep_row(tensor, 0 if level.is_alone else -1, copies=not is_input)
        del tensor
    lines = [uneven[id(tensor)][1] for tensor in still_alive([ref for ref, _ in uneven.values()])]
    return [held for ref in kept if (held := ref()) is not None], lines


def _differ(rows: Tensor) -> bool:
    with no_function_modes():
        return has_values(rows) and not same_values(rows, rows[-1:].expand(rows.shape))
