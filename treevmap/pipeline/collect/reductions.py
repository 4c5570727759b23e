"""The reductions. Each chunk condenses to a small state, and states merge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Self, cast

import torch
from torch import Tensor

from treevmap.compat.devices import widest_float
from treevmap.compat.tensors import has_tangent, is_free_to_reuse, requires_grad
from treevmap.core.errors import Problem, mismatch
from treevmap.core.output import Reduced, describe_tensor
from treevmap.core.rows import Rows
from treevmap.rules.factored.tensor import Factored, as_dense
from treevmap.rules.factored.totals import add_into, lazy_sum

State = tuple[Tensor, ...]


def _wide(dtype: torch.dtype) -> torch.dtype | None:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else None


def _inexact(rows: Tensor) -> Tensor:
    is_inexact = rows.is_floating_point() or rows.is_complex()
    return rows if is_inexact else rows.to(torch.get_default_dtype())


def _finite(shift: Tensor) -> Tensor:
    return torch.where(shift.isfinite(), shift, 0)


@dataclass(slots=True, eq=False)
class Reduction(Reduced):
    """The `state` of one reduction over some rows of a tensor. Each subclass is a reduction.

    The first tensor of a state has the shape of one row. For no rows, it is the result.
    """

    state: Final[State]
    dtype: Final[torch.dtype]  # of the rows

    name: ClassVar[str]
    adds: ClassVar[bool] = False  # whether merging is a plain sum, which ranks can all-reduce
    grows: ClassVar[bool] = False  # whether equal rows give something other than their value
    of_no_numbers: ClassVar[float | None] = None  # the result for an empty batch, if there is one

    @classmethod
    def start(cls, rows: Tensor) -> State:
        """The state of rows that lie along dim 0."""
        raise NotImplementedError

    def merge(self, other: State) -> State:
        raise NotImplementedError

    def finish(self, count: int) -> Tensor:
        return self.state[0]

    @staticmethod
    def by_torch(rows: Tensor) -> Tensor:
        """torch's own reduction. It decides the dtype, and the result of an empty batch."""
        raise NotImplementedError

    @staticmethod
    def repeat_number(value: Any, count: int) -> Any:
        """The state of `count` rows that returned the same Python number."""
        return value

    @staticmethod
    def merge_numbers(a: Any, b: Any) -> Any:
        raise NotImplementedError

    # ------------------------------------------------------------ the same for all reductions

    @classmethod
    def of_rows(cls, rows: Tensor) -> Self:
        if rows.shape[0] == 0:
            return cls((cls._checked(rows),), rows.dtype)
        try:
            return cls(cls.start(rows), rows.dtype)
        except (NotImplementedError, TypeError) as error:
            raise _refusal(cls.name, error) from None

    @classmethod
    def _checked(cls, rows: Tensor) -> Tensor:
        try:
            return cls.by_torch(rows)
        except (RuntimeError, IndexError) as error:
            raise _refusal(cls.name, error) from None

    def merged(self, other: "Reduction") -> Self:
        ours, theirs = self.state[0], other.state[0]
        if (ours.shape, self.dtype, ours.device) != (theirs.shape, other.dtype, theirs.device):
            raise mismatch(self.describe(), other.describe())
        return self.with_tensors(self.merge(other.state))

    def result(self, rows: Rows) -> Tensor:
        if rows.count == 0:
            return self.state[0]
        one_row = torch.zeros(1, dtype=self.dtype, device="cpu")
        return self.finish(rows.count).to(self._checked(one_row).dtype)

    def tensors(self) -> Sequence[Tensor]:
        return self.state

    def with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        return type(self)(tuple(tensors), self.dtype)

    def emptied(self) -> Self:
        return self.of_rows(self.state[0][None][:0].to(self.dtype))

    def describe(self) -> str:
        value = self.state[0]
        return f"{describe_tensor(value.shape, self.dtype, value.device)}, by {self.name!r}"


class Sum(Reduction):
    name, adds, grows, of_no_numbers = "sum", True, True, cast(float, 0)
    by_torch = staticmethod(lambda rows: rows.sum(0))
    repeat_number = staticmethod(lambda value, count: value * count)
    merge_numbers = staticmethod(lambda a, b: a + b)

    @classmethod
    def start(cls, rows: Tensor) -> State:
        return (lazy_sum(rows, _wide(rows.dtype)),)

    def settled(self) -> Self:
        return self.with_tensors([as_dense(self.state[0])])

    def finish(self, count: int) -> Tensor:
        return as_dense(self.state[0])

    def merge(self, other: State) -> State:
        """Adding in place saves a copy of, say, all of a model's gradients."""
        (ours,), (theirs,) = self.state, other
        is_plain = type(ours) is Tensor and type(theirs) in (Tensor, Factored)
        is_plain = is_plain and is_free_to_reuse(ours) and is_free_to_reuse(theirs)
        return (add_into(ours, theirs) if is_plain else ours + theirs,)


class Mean(Sum):
    name, grows, of_no_numbers = "mean", False, math.nan
    by_torch = staticmethod(lambda rows: _inexact(rows).mean(0))

    @classmethod
    def start(cls, rows: Tensor) -> State:
        if rows.is_floating_point() or rows.is_complex():
            return Sum.start(rows)
        return (rows.sum(0, dtype=widest_float(rows.device)),)  # a sum of ints could overflow

    def finish(self, count: int) -> Tensor:
        return self.state[0] / count


class Max(Reduction):
    """Where gradients flow, a second tensor counts the ties, which share the gradient evenly."""

    name = "max"
    by_torch = staticmethod(lambda rows: rows.amax(0))
    of_two = staticmethod(torch.maximum)
    merge_numbers = staticmethod(lambda a, b: a if a > b or a != a else b)  # NaN spreads

    @classmethod
    def start(cls, rows: Tensor) -> State:
        best = cls.by_torch(rows)
        differentiable = requires_grad(rows) or has_tangent(rows)
        return (best, (rows == best).sum(0)) if differentiable else (best,)

    def merge(self, other: State) -> State:
        a, b = self.state, other
        best = self.of_two(a[0], b[0])
        if len(a) == len(b) == 1:
            return (best,)
        ours, theirs = ((s[0] == best) * (s[1] if len(s) > 1 else 1) for s in (a, b))
        share = theirs.to(_wide(best.dtype) or best.dtype) / (ours + theirs).clamp(min=1)
        tied = (a[0] == b[0]) & best.isfinite()
        return torch.where(tied, a[0].lerp(b[0], share.to(best.dtype)), best), ours + theirs


class Min(Max):
    name = "min"
    by_torch = staticmethod(lambda rows: rows.amin(0))
    of_two = staticmethod(torch.minimum)
    merge_numbers = staticmethod(lambda a, b: a if a < b or a != a else b)


class LogSumExp(Reduction):
    """A sum of exponentials and its shift. Unlike logaddexp, this survives a chunk of -inf."""

    name, grows, of_no_numbers = "logsumexp", True, -math.inf
    by_torch = staticmethod(lambda rows: rows.logsumexp(0))
    repeat_number = staticmethod(lambda value, count: value + math.log(count))

    @classmethod
    def start(cls, rows: Tensor) -> State:
        rows = _inexact(rows.to(_wide(rows.dtype) or rows.dtype))
        shift = (rows.real if rows.is_complex() else rows).detach().amax(0)
        return (rows - _finite(shift)).exp().sum(0), shift

    def merge(self, other: State) -> State:
        a, b = self.state, other
        shift = torch.maximum(a[1], b[1])
        base = _finite(shift)
        return a[0] * (a[1] - base).exp() + b[0] * (b[1] - base).exp(), shift

    def finish(self, count: int) -> Tensor:
        return self.state[0].log() + _finite(self.state[1])

    @staticmethod
    def merge_numbers(a: Any, b: Any) -> Any:
        if not math.isfinite(a + b):
            return Max.merge_numbers(a, b)
        return max(a, b) + math.log1p(math.exp(-abs(a - b)))


REDUCTIONS: dict[str, type[Reduction]] = {
    kind.name: kind for kind in (Sum, Mean, Max, Min, LogSumExp)
}


def _refusal(name: str, error: Exception) -> Problem:
    return Problem(f"cannot be reduced by {name!r}. torch says: {error}", type(error))
