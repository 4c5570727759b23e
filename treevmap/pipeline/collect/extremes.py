"""The reductions that tell which examples have the largest or the smallest values.

A state holds values and the numbers of their examples.
"""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from treevmap.core.errors import Problem
from treevmap.core.rows import Rows
from treevmap.pipeline.collect.reductions import Reduction, State

_NOBODY = -1  # the position of a place that no example has taken yet


class _Ranking(Reduction):
    def renumbered(self, rows: Rows) -> Self:
        values, positions = self.state
        offsets = positions if rows.picked is None else rows.picked.to(values.device)[positions]
        return self.with_tensors([values, positions.where(positions < 0, offsets + rows.start)])


class ArgMax(_Ranking):
    name = "argmax"
    by_torch = staticmethod(lambda rows: rows.argmax(0))
    best: Any = staticmethod(torch.max)  # it picks the first of equal values, and the first NaN

    @classmethod
    def start(cls, rows: Tensor) -> State:
        cls._checked(torch.zeros(1, dtype=rows.dtype, device="cpu"))
        return tuple(cls.best(rows.detach(), 0))

    def merge(self, other: State) -> State:
        values, positions = map(torch.stack, zip(self.state, other, strict=True))
        positions, order = positions.sort(0)
        best, winners = self.best(values.gather(0, order), 0)
        return best, positions.gather(0, winners[None])[0]

    def finish(self, count: int) -> Tensor:
        return self.state[1]


class ArgMin(ArgMax):
    name = "argmin"
    by_torch = staticmethod(lambda rows: rows.argmin(0))
    best = staticmethod(torch.min)


class Largest(_Ranking):
    """A state always has k places, so that ranks can exchange it."""

    name = "topk"
    by_torch = staticmethod(lambda rows: rows.topk(0, 0).values)
    descends: ClassVar[bool] = True

    @classmethod
    def of_best(cls, rows: Tensor, k: int) -> Self:
        cls._checked(torch.zeros(1, dtype=rows.dtype, device="cpu"))
        positions = rows.detach().argsort(dim=0, descending=cls.descends, stable=True)[:k]
        values, missing = rows.gather(0, positions), (k - len(positions), *rows.shape[1:])
        state = [(values, 0), (positions, _NOBODY)]
        return cls(tuple(torch.cat([t, t.new_full(missing, n)]) for t, n in state), rows.dtype)

    def merge(self, other: State) -> State:
        values, positions = map(torch.cat, zip(self.state, other, strict=True))
        order = positions.argsort(0)
        # Stable sorts, so the last key counts most.
        for key, descends in ((values.detach(), self.descends), (positions == _NOBODY, False)):
            moves = key.gather(0, order).argsort(dim=0, descending=descends, stable=True)
            order = order.gather(0, moves)
        order = order[: len(other[0])]
        return values.gather(0, order), positions.gather(0, order)

    def result(self, rows: Rows) -> Any:
        if (k := len(self.state[0])) > rows.count:
            text = f"has {rows.count} examples, too few for topk({k}). Ask for fewer."
            raise Problem(text, RuntimeError)
        return torch.return_types.topk((self.state[0], self.state[1]))

    def emptied(self) -> Self:
        return self


class Smallest(Largest):
    descends = False
