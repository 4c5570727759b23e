"""The source of a leaf that each member holds for itself."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treevmap.core.program import WRITE_TO_ALIAS, Source
from treevmap.core.rows import Rows

WRITE_TO_COMMON = (
    "is one tensor in several members, and the function writes to it. Give each member its own, "
    'or use mode="loop".'
)


class Members(Source):
    """The same tensor of every member of a stack. Only one chunk is stacked at a time."""

    __slots__ = ("members",)
    dim, gathers = 0, True

    def __init__(self, members: Sequence[Tensor]) -> None:
        self.members = members

    def tensors(self) -> Sequence[Tensor]:
        return self.members

    def must_copy(self, rows: Rows, size: int) -> bool:
        return True

    def copies(self, rows: Rows, size: int) -> Iterator[Tensor]:
        stop = rows.start + rows.count
        for start in range(rows.start, stop, size):
            yield torch.stack([*self.members[start : min(stop, start + size)]])

    def write_back(self, rows: Rows, value: Tensor) -> None:
        for position, row in zip(rows.positions(), value.unbind(), strict=True):
            self.members[position].copy_(row)

    def refuse_write_back(self, aliased: set[int]) -> str | None:
        ids = {*map(id, self.members)}
        if len(ids) < len(self.members):
            return WRITE_TO_COMMON
        return None if ids.isdisjoint(aliased) else WRITE_TO_ALIAS
