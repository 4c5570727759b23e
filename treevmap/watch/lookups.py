"""Notices writes to `x[i]` with a mapped scalar `i`: that is a copy, so they never reach `x`."""

from torch import Tensor

from treevmap.compat.tensors import version, write_counter
from treevmap.compat.transforms import physical
from treevmap.runtime.frame import current_frame
from treevmap.runtime.level import Level


def are_lookups_watched() -> bool:
    return current_frame().level is not None


def note_lookup(level: int, copy: Tensor) -> None:
    """`level` is the one that maps the index."""
    if type(rows := physical(copy)) is Tensor:
        counter = write_counter(rows)
        current_frame().level.lookups.append((level, counter, version(counter)))


def was_any_written(run: Level, least_level: int) -> bool:
    return any(
        level >= least_level and version(counter) != count for level, counter, count in run.lookups
    )
