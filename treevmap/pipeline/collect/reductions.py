"""The reductions. Each chunk condenses to a small state, and states merge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.devices import widest_float
from treevmap.compat.tensors import has_tangent, is_free_to_reuse, requires_grad
from treevmap.core.errors import Problem, mismatch
from treevmap.core.output import Reduced, describe_tensor
from treevmap.core.rows import Rows

State = tuple[Tensor, Tensor | None]


class Reduction(NamedTuple):
    start: Callable[[Tensor], State]  # from rows along dim 0
    merge: Callable[[State, State], State]
    finish: Callable[[State, int], Tensor]  # with the size of the batch
    whole: Callable[[Tensor, int], Tensor]  # torch's own, for dtypes and empty batches
    adds: bool = False  # whether merging is a plain sum, which ranks can all-reduce


def _wide(dtype: torch.dtype) -> torch.dtype | None:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else None


def _start_sum(rows: Tensor) -> State:
    return rows.sum(0, dtype=_wide(rows.dtype)), None


def _merge_sums(a: State, b: State) -> State:
    """A state's memory is its own. Reusing it saves a copy of, say, all of a model's gradients."""
    is_plain = all(type(t) is Tensor and is_free_to_reuse(t) for t in (a[0], b[0]))
    return a[0].add_(b[0]) if is_plain else a[0] + b[0], None


def _inexact(rows: Tensor) -> Tensor:
    is_inexact = rows.is_floating_point() or rows.is_complex()
    return rows if is_inexact else rows.to(torch.get_default_dtype())


def _start_mean(rows: Tensor) -> State:
    """A sum of ints could overflow."""
    if rows.is_floating_point() or rows.is_complex():
        return _start_sum(rows)
    return rows.sum(0, dtype=widest_float(rows.device)), None


def _mean(rows: Tensor, dim: int) -> Tensor:
    return _inexact(rows).mean(dim)


def _extreme(
    over_rows: Callable[[Tensor, int], Tensor], of_two: Callable[..., Tensor]
) -> Reduction:
    """The second tensor of the state counts ties, which share the gradient evenly."""

    def start(rows: Tensor) -> State:
        best = over_rows(rows, 0)
        differentiable = requires_grad(rows) or has_tangent(rows)
        return best, (rows == best).sum(0) if differentiable else None

    def merge(a: State, b: State) -> State:
        best = of_two(a[0], b[0])
        if a[1] is None and b[1] is None:
            return best, None
        ours, theirs = ((s[0] == best) * (1 if s[1] is None else s[1]) for s in (a, b))
        share = (theirs.to(_wide(best.dtype) or best.dtype) / (ours + theirs).clamp(min=1)).to(
            best.dtype
        )
        tied = (a[0] == b[0]) & best.isfinite()
        return torch.where(tied, a[0].lerp(b[0], share), best), ours + theirs

    return Reduction(start, merge, lambda state, _: state[0], over_rows)


def _finite(shift: Tensor) -> Tensor:
    return torch.where(shift.isfinite(), shift, 0)


def _start_logsumexp(rows: Tensor) -> State:
    """A sum of exponentials and its shift. Unlike logaddexp, this survives a chunk of -inf."""
    rows = _inexact(rows.to(_wide(rows.dtype) or rows.dtype))
    shift = (rows.real if rows.is_complex() else rows).detach().amax(0)
    return (rows - _finite(shift)).exp().sum(0), shift


def _merge_logsumexp(a: Any, b: Any) -> State:
    shift = torch.maximum(a[1], b[1])
    base = _finite(shift)
    return a[0] * (a[1] - base).exp() + b[0] * (b[1] - base).exp(), shift


def _finish_logsumexp(state: Any, _: int) -> Tensor:
    total: Tensor = state[0].log() + _finite(state[1])
    return total


REDUCTIONS = {
    "sum": Reduction(_start_sum, _merge_sums, lambda state, _: state[0], torch.sum, adds=True),
    "mean": Reduction(_start_mean, _merge_sums, lambda state, n: state[0] / n, _mean, adds=True),
    "max": _extreme(torch.amax, torch.maximum),
    "min": _extreme(torch.amin, torch.minimum),
    "logsumexp": Reduction(_start_logsumexp, _merge_logsumexp, _finish_logsumexp, torch.logsumexp),
}


@dataclass(slots=True, eq=False)
class ReducedTensor(Reduced):
    name: Final[str]
    state: Final[State]
    dtype: Final[torch.dtype]  # of the rows

    def merged(self, other: "ReducedTensor") -> "ReducedTensor":
        ours, theirs = self.state[0], other.state[0]
        if (ours.shape, self.dtype, ours.device) != (theirs.shape, other.dtype, theirs.device):
            raise mismatch(self.describe(), other.describe())
        state = REDUCTIONS[self.name].merge(self.state, other.state)
        return ReducedTensor(self.name, state, self.dtype)

    def result(self, rows: Rows) -> Tensor:
        if rows.count == 0:
            return self.state[0]
        one_row = torch.zeros(1, dtype=self.dtype, device="cpu")
        dtype = _reduced_whole(self.name, one_row).dtype
        return REDUCTIONS[self.name].finish(self.state, rows.count).to(dtype)

    def tensors(self) -> Sequence[Tensor]:
        return [tensor for tensor in self.state if tensor is not None]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "ReducedTensor":
        state = (tensors[0], tensors[1] if len(tensors) > 1 else None)
        return ReducedTensor(self.name, state, self.dtype)

    def emptied(self) -> "ReducedTensor":
        return condense(self.name, self.state[0][None][:0].to(self.dtype))

    def describe(self) -> str:
        value = self.state[0]
        return f"{describe_tensor(value.shape, self.dtype, value.device)}, by {self.name!r}"


def condense(name: str, rows: Tensor) -> ReducedTensor:
    """Reduce along dim 0. The state of an empty batch is its result."""
    if rows.shape[0] == 0:
        return ReducedTensor(name, (_reduced_whole(name, rows), None), rows.dtype)
    try:
        return ReducedTensor(name, REDUCTIONS[name].start(rows), rows.dtype)
    except (NotImplementedError, TypeError) as error:
        raise _refusal(name, error) from None


def _reduced_whole(name: str, rows: Tensor) -> Tensor:
    try:
        return REDUCTIONS[name].whole(rows, 0)
    except (RuntimeError, IndexError) as error:
        raise _refusal(name, error) from None


def _refusal(name: str, error: Exception) -> Problem:
    return Problem(f"cannot be reduced by {name!r}. torch says: {error}", type(error))
