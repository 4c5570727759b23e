"""`x[i]` with a mapped scalar `i` is a copy, so a write to it misses `x`. This notices those."""

import threading

from torch import Tensor

from treevmap.compat.tensors import version, write_counter
from treevmap.compat.transforms import physical


class _Thread(threading.local):
    # Of the innermost run: each copy's vmap level, its write counter, and the count at first.
    copies: list[tuple[int, Tensor, int | None]] | None = None


lookups = _Thread()


def are_lookups_watched() -> bool:
    return lookups.copies is not None


def note_lookup(level: int, copy: Tensor) -> None:
    if type(rows := physical(copy)) is Tensor and lookups.copies is not None:
        counter = write_counter(rows)
        lookups.copies.append((level, counter, version(counter)))


def was_any_written(least_level: int) -> bool:
    return any(
        level >= least_level and version(counter) != count
        for level, counter, count in lookups.copies or ()
    )
