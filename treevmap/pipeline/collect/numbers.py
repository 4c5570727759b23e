"""Reduces Python numbers, exactly as Python would."""

import enum
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, Final

import torch

from treevmap.core.errors import Problem
from treevmap.core.output import Reduced
from treevmap.core.rows import Rows
from treevmap.pipeline.collect.names import kind_named, reduced
from treevmap.pipeline.collect.reductions import Mean, Reduction


def is_number(value: object) -> bool:
    is_numpy_bool = type(value).__module__ == "numpy" and type(value).__name__.startswith("bool")
    return (isinstance(value, Number) or is_numpy_bool) and not isinstance(value, enum.Enum)


@dataclass(slots=True, eq=False)
class ReducedNumber(Reduced):
    kind: Final[type[Reduction]]
    value: Final[Any]  # a `Reduction` of float64, for a kind that does not merge numbers
    constant: Final[Any]  # what every row returned, or None if they differ
    is_setting: bool  # every row returned what an argument holds in the same field

    def merged(self, other: "ReducedNumber") -> "ReducedNumber":
        is_constant = self.constant is not None and _are_equal(self.constant, other.constant)
        merge = self.kind.merge_numbers if self.kind.merges_numbers else self.kind.merged
        return ReducedNumber(
            self.kind,
            merge(self.value, other.value),
            constant=self.constant if is_constant else None,
            is_setting=is_constant and self.is_setting and other.is_setting,
        )

    def result(self, rows: Rows) -> object:
        if self.is_setting:
            return self.constant
        if not self.kind.merges_numbers:
            result = self.value.result(rows)
            return result.item() if isinstance(result, torch.Tensor) else result
        return self.value / rows.count if self.kind is Mean and rows.count else self.value

    def emptied(self) -> "ReducedNumber":
        if self.is_setting:
            return self
        if not self.kind.merges_numbers:
            return replace(self, value=self.value.emptied(), constant=None)
        return reduced_number(self.kind.name, self.value, 0)

    def renumbered(self, rows: Rows) -> "ReducedNumber":
        is_plain = self.kind.merges_numbers
        return self if is_plain else replace(self, value=self.value.renumbered(rows))

    def describe(self) -> str:
        return f"a Python number, by {self.kind.name!r}"


def _are_equal(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))


def reduced_number(name: str, value: Any, count: int) -> ReducedNumber:
    """For `count` rows that all returned `value`."""
    if not (kind := kind_named(name)).merges_numbers:
        rows = torch.tensor(value + 0.0, dtype=torch.float64, device="cpu").expand(count)
        return ReducedNumber(kind, reduced(name, rows), value, is_setting=False)
    if count:
        return ReducedNumber(kind, kind.repeat_number(value, count), value, is_setting=False)
    if kind.of_no_numbers is None:
        raise Problem(f"cannot be reduced by {kind.name!r}, as the batch is empty.", IndexError)
    return ReducedNumber(kind, kind.of_no_numbers, constant=None, is_setting=False)
