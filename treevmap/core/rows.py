"""A selection of a program's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from torch import Tensor

from treevmap.compat.dispatch import raw_access


@dataclass(slots=True)
class Rows:
    """`count` rows from position `start` on or, with `picked`, those at these offsets from it.

    A `range` would not do: it would fix the batch size in a trace.
    """

    start: Final[int]
    count: Final[int]
    picked: Final[Tensor | None] = None  # on the CPU

    def positions(self) -> Sequence[int]:
        if self.picked is None:
            return range(self.start, self.start + self.count)
        with raw_access():
            return (self.picked + self.start).tolist()

    def first(self) -> "Rows":
        if self.picked is None:
            return Rows(self.start, 1)
        with raw_access():
            return Rows(self.start + int(self.picked[0]), 1)
