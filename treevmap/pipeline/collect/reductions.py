"""The reductions. Each chunk condenses to a small state, and states merge."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat.devices import widest_float
from treevmap.compat.tensors import has_tangent, is_free_to_reuse, is_true_for_all, requires_grad
from treevmap.core.errors import Problem, mismatch
from treevmap.core.frame import frame_with
from treevmap.core.output import Reduced, TopK, describe_tensor
from treevmap.core.rows import Rows
from treevmap.factored.tensor import Factored, add_into, as_dense, lazy_sum

State = tuple[Tensor, ...]
_DENSE_AT_ONCE = 1 << 19  # entries
# The one-pass variance is trusted only if the squared deviations are at least this share of the
# sum of squares. Below that, cancellation has lost too many digits.
_LEAST_SPREAD = 1e-2
_SHRINK = 2.0**-20  # scales values so that a sum of 2**40 squares overflows only if its mean does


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

    The first tensor of a state has the shape of one row. For an empty batch, it is the result.
    """

    state: Final[State]
    dtype: Final[torch.dtype]  # of the rows

    name: ClassVar[str]
    adds: ClassVar[bool] = False  # whether merging is a plain sum, which ranks can all-reduce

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
        except (RuntimeError, IndexError, TypeError) as error:
            raise _refusal(cls.name, error) from None

    def merged(self, other: "Reduction") -> Self:
        ours, theirs = self.state[0], other.state[0]
        if (ours.shape, self.dtype, ours.device) != (theirs.shape, other.dtype, theirs.device):
            raise mismatch(self.describe(), other.describe())
        return self.with_tensors(self.merge(other.state))

    def result(self, rows: Rows) -> Any:
        if rows.count == 0:
            return self.state[0]
        one_row = torch.zeros(1, dtype=self.dtype, device="cpu")
        return self.finish(rows.count).to(self._checked(one_row).dtype)

    def widened(self) -> State:
        """The state in dtypes that do not depend on how many chunks were merged."""
        return self.state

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
    name, adds = "sum", True
    by_torch = staticmethod(lambda rows: rows.sum(0))

    @classmethod
    def start(cls, rows: Tensor) -> State:
        return (lazy_sum(rows, _wide(rows.dtype)),)

    def settled(self) -> Self:
        return self.with_tensors([as_dense(self.state[0])])

    def finish(self, count: int) -> Tensor:
        return as_dense(self.state[0])

    def merge(self, other: State) -> State:
        """Add in place where possible: a state may be as large as a model's gradients."""
        (ours,), (theirs,) = self.state, other
        is_plain = type(ours) is Tensor and type(theirs) in (Tensor, Factored)
        is_plain = is_plain and is_free_to_reuse(ours) and is_free_to_reuse(theirs)
        return (add_into(ours, theirs) if is_plain else ours + theirs,)


class Mean(Sum):
    name = "mean"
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


class LogSumExp(Reduction):
    """The state is sum(exp(x - shift)) and the shift. Unlike logaddexp, it survives -inf chunks."""

    name = "logsumexp"
    by_torch = staticmethod(lambda rows: rows.logsumexp(0))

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


class Variance(Reduction):
    """The state is the sum of squared deviations, the mean and the count, merged by Chan's formula.

    That sum overflows long before the variance does, and is then recomputed in float64. Rows that
    are float64 already are multiplied by `_SHRINK` instead.
    """

    name = "var"

    @staticmethod
    def by_torch(rows: Tensor) -> Tensor:
        """Return NaN, the variance of too few rows, without the warning of torch's `var`."""
        return rows.new_zeros(2, *rows.shape[1:]).var(0) * math.nan

    @classmethod
    def start(cls, rows: Tensor) -> State:
        cls._checked(torch.zeros(0, dtype=rows.dtype, device="cpu"))
        rows = rows.to(_wide(rows.dtype) or rows.dtype)
        rows = rows * _SHRINK if _is_double(rows.dtype) else rows
        if type(rows) is not Factored or rows.content() is None:
            return cls._of_dense(as_dense(rows))
        with frame_with(is_fixed_size=True):
            size, mean, squares = len(rows), rows.mean(0), rows.square().sum(0)
            deviations = squares.addcmul(mean, mean, value=-size)
            if deviations.sub(squares, alpha=_LEAST_SPREAD).amin() >= 0:
                return deviations, mean, _count(rows)
            parts = max(1, min(size // 2, rows.numel() // _DENSE_AT_ONCE))
            picks = torch.arange(size, device=rows.device).tensor_split(parts)
            states = (cls._of_dense(as_dense(rows.index_select(0, pick))) for pick in picks)
            return functools.reduce(lambda a, b: cls(a, rows.dtype).merge(b), states)

    @classmethod
    def _of_dense(cls, rows: Tensor) -> State:
        """Retry an overflow in float64, but as in torch only on a CPU. A GPU would have to sync."""
        if _is_double(rows.dtype) or not rows.is_cpu:
            return cls._by_two_passes(rows)
        if not is_compiling():
            state = cls._by_two_passes(rows)
            if is_true_for_all(state[0].detach().sum() < math.inf):
                return state
        return cls._by_two_passes(rows.to(torch.promote_types(rows.dtype, torch.float64)))

    @staticmethod
    def _by_two_passes(rows: Tensor) -> State:
        count = _count(rows)
        # Center twice: the second mean corrects the rounding error of the first.
        centered = rows - (rough := rows.detach().mean(0))
        rest = centered.mean(0)
        mean = rough.to(torch.promote_types(rows.dtype, count.dtype)) + rest
        return _squared(centered.sub_(rest)).sum(0), mean, count

    def merge(self, other: State) -> State:
        ours, our_mean, our_count = self.widened()
        theirs, their_mean, their_count = other
        step, count = their_mean - our_mean, our_count + their_count
        between = _squared(step) * (our_count * their_count / count)
        return ours + theirs + between, our_mean + step * (their_count / count), count

    def widened(self) -> State:
        return tuple(t.to(torch.promote_types(t.dtype, self.state[2].dtype)) for t in self.state)

    def finish(self, count: int) -> Tensor:
        return self.state[0] / ((count - 1) * (_SHRINK**2 if _is_double(self.dtype) else 1))


def _is_double(dtype: torch.dtype) -> bool:
    return dtype in (torch.float64, torch.complex128)


def _count(rows: Tensor) -> Tensor:
    return torch.full((), rows.shape[0], dtype=widest_float(rows.device), device=rows.device)


def _squared(values: Tensor) -> Tensor:
    return values.real.square() + values.imag.square() if values.is_complex() else values.square()


def _refusal(name: str, error: Exception) -> Problem:
    return Problem(f"cannot be reduced by {name!r}. torch says: {error}", type(error))


# ---------------------------------------------------------------- extremes
# The reductions that tell which examples have the largest or the smallest values.
#
# A state holds values and the numbers of their examples.

_NOBODY = -1  # the position in a top-k entry that no example has filled yet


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
    """The top k. A state always has k entries, so that ranks can exchange states of one shape."""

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
        # Stable sorts, so the last key is the primary one.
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


# ---------------------------------------------------------------- names

REDUCTIONS: dict[str, type[Reduction]] = {
    kind.name: kind for kind in (Sum, Mean, Max, Min, LogSumExp, Variance, ArgMax, ArgMin)
}


def reduced(how: str | TopK, rows: Tensor) -> Reduction:
    """The state for rows that lie along dim 0."""
    if isinstance(how, TopK):
        return (Largest if how.largest else Smallest).of_best(rows, how.k)
    return REDUCTIONS[how].of_rows(rows)
