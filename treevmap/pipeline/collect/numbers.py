"""Reduces Python numbers, exactly as Python would."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from typing import Any, Final, NamedTuple

from treevmap.core.errors import Problem
from treevmap.core.output import Reduced
from treevmap.core.rows import Rows


def is_number(value: object) -> bool:
    is_numpy_bool = type(value).__module__ == "numpy" and type(value).__name__.startswith("bool")
    return (isinstance(value, Number) or is_numpy_bool) and not isinstance(value, enum.Enum)


def _log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high + math.log1p(math.exp(low - high)) if math.isfinite(a + b) else _larger(a, b)


def _larger(a: Any, b: Any) -> Any:
    return a if a > b or a != a else b  # NaN spreads, as in torch


class _Reduction(NamedTuple):
    repeat: Callable[[Any, int], Any]  # for one value in that many rows
    merge: Callable[[Any, Any], Any]
    of_none: Any


_SUM = _Reduction(lambda value, count: value * count, lambda a, b: a + b, 0)
_REDUCTIONS = {
    "sum": _SUM,
    "mean": _SUM._replace(of_none=math.nan),
    "max": _Reduction(lambda value, _: value, _larger, None),
    "min": _Reduction(lambda value, _: value, lambda a, b: a if a < b or a != a else b, None),
    "logsumexp": _Reduction(lambda value, count: value + math.log(count), _log_add, -math.inf),
}


@dataclass(slots=True, eq=False)
class ReducedNumber(Reduced):
    name: Final[str]
    value: Final[Any]

    def merged(self, other: "ReducedNumber") -> "ReducedNumber":
        return ReducedNumber(self.name, _REDUCTIONS[self.name].merge(self.value, other.value))

    def result(self, rows: Rows) -> object:
        return self.value / rows.count if self.name == "mean" and rows.count else self.value

    def emptied(self) -> "ReducedNumber":
        return condense_number(self.name, self.value, 0)

    def describe(self) -> str:
        return f"a Python number, by {self.name!r}"


def condense_number(name: str, value: object, count: int) -> ReducedNumber:
    """For `count` rows that all returned `value`."""
    reduction = _REDUCTIONS[name]
    if count == 0 and reduction.of_none is None:
        raise Problem(f"cannot be reduced by {name!r}, as the batch is empty.", IndexError)
    return ReducedNumber(name, reduction.of_none if count == 0 else reduction.repeat(value, count))
