"""Reduces Python numbers: in Python if `_IN_PYTHON` has the reduction, else as float64 tensors."""

import enum
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, Final, NamedTuple

import torch

from treevmap.core.errors import Problem
from treevmap.core.output import Reduced, TopK
from treevmap.core.rows import Rows
from treevmap.pipeline.collect.reductions import reduced


class _InPython(NamedTuple):
    """A reduction done in Python, which keeps the numbers' type and all digits of a large int."""

    merge: Callable[[Any, Any], Any]
    repeat: Callable[[Any, int], Any] = lambda value, count: value  # reduces `count` equal rows
    of_no_rows: float | None = None


def _larger(a: Any, b: Any) -> Any:
    return a if a > b or a != a else b  # NaN spreads


def _log_add_exp(a: Any, b: Any) -> Any:
    return _larger(a, b) + (math.log1p(math.exp(-abs(a - b))) if math.isfinite(a + b) else 0)


_IN_PYTHON: dict[str | TopK, _InPython] = {
    "sum": _InPython(operator.add, operator.mul, 0),
    "mean": _InPython(operator.add, operator.mul, math.nan),
    "max": _InPython(_larger),
    "min": _InPython(lambda a, b: a if a < b or a != a else b),
    "logsumexp": _InPython(_log_add_exp, lambda value, count: value + math.log(count), -math.inf),
}


def is_number(value: object) -> bool:
    is_numpy_bool = type(value).__module__ == "numpy" and type(value).__name__.startswith("bool")
    return (isinstance(value, Number) or is_numpy_bool) and not isinstance(value, enum.Enum)


@dataclass(slots=True, eq=False)
class ReducedNumber(Reduced):
    how: Final[str | TopK]
    state: Final[Any]  # a number if `how` is in `_IN_PYTHON`, and else a `Reduction`
    constant: Final[Any]  # what every row returned, or None if they differ
    is_setting: bool  # all rows returned an argument's own field, so it is passed on unreduced

    def merged(self, other: "ReducedNumber") -> "ReducedNumber":
        is_constant = self.constant is not None and _are_equal(self.constant, other.constant)
        rule = _IN_PYTHON.get(self.how)
        return ReducedNumber(
            self.how,
            rule.merge(self.state, other.state) if rule else self.state.merged(other.state),
            constant=self.constant if is_constant else None,
            is_setting=is_constant and self.is_setting and other.is_setting,
        )

    def result(self, rows: Rows) -> object:
        if self.is_setting:
            return self.constant
        if self.how in _IN_PYTHON:
            return self.state / rows.count if self.how == "mean" and rows.count else self.state
        result = self.state.result(rows)
        return result.item() if isinstance(result, torch.Tensor) else result

    def emptied(self) -> "ReducedNumber":
        return self if self.is_setting else reduced_number(self.how, 0, count=0)

    def renumbered(self, rows: Rows) -> "ReducedNumber":
        return self if self.how in _IN_PYTHON else replace(self, state=self.state.renumbered(rows))

    def describe(self) -> str:
        return f"a Python number, by {self.how!r}"


def _are_equal(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))


def reduced_number(how: str | TopK, value: Any, count: int) -> ReducedNumber:
    """The state of reduction `how` for `count` rows that all returned `value`."""
    if (rule := _IN_PYTHON.get(how)) is None:
        rows = torch.tensor(value + 0.0, dtype=torch.float64, device="cpu").expand(count)
        state: Any = reduced(how, rows)
    elif (state := rule.repeat(value, count) if count else rule.of_no_rows) is None:
        raise Problem(f"cannot be reduced by {how!r}, as the batch is empty.", IndexError)
    return ReducedNumber(how, state, value if count else None, is_setting=False)
