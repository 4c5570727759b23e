"""A vmap level that can drop all rows but the first in the middle of a run."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from treevmap.compat.dispatch import no_function_modes, raw_access
from treevmap.compat.operators import BATCHED, Op
from treevmap.compat.tensors import storage_key
from treevmap.compat.transforms import (
    current_level,
    level_of,
    sharing_draws,
    without_top_level,
)
from treevmap.core.installs import VALUE_READS
from treevmap.core.kernels import override
from treevmap.core.level import Level, level_numbered
from treevmap.core.program import Program
from treevmap.core.rows import Rows


def _view_of_first_row(op: Op, args: Any, kwargs: Any) -> Any:
    """The kernel for `_select` under an inner transform, which sees only a squeeze of no dims."""
    level = level_numbered(level_of(args[0]))
    if not isinstance(level, FirstRowLevel) or not level.is_selecting or not level.is_innermost():
        return NotImplemented
    return level.rows(args[0])[0]


VALUE_READS.part(
    lambda: override(VALUE_READS, torch.ops.aten.squeeze.dims, BATCHED, _view_of_first_row)
)


class FirstRowLevel(Level):
    def __init__(self, program: Program, rows: Rows) -> None:
        super().__init__(rows.count, program.randomness, lambda: program.numbers_of(rows))
        self.is_selecting = False  # whether a squeeze stands for taking the first row
        self.is_first_only = False
        self.picked: Tensor | None = None  # the rows whose results are kept, if it has followers
        self.first_row_storages: set[int | None] = set()  # the storages of the first rows
        self.first_rows = WeakTensorKeyDictionary()
        self.example_views = WeakTensorKeyDictionary()  # the first rows, and views of them

    def is_innermost(self) -> bool:
        return current_level() == self.number

    def lifted(self) -> contextlib.AbstractContextManager[None]:
        """Pop this level, so that code runs as in a loop. Does nothing inside another transform."""
        return without_top_level() if self.is_innermost() else contextlib.nullcontext()

    def as_one_example(self) -> contextlib.AbstractContextManager[None]:
        """Like `lifted`. Inside another transform the level stays, but shares its draws."""
        if self.randomness == "different" and not self.is_innermost():
            return sharing_draws([self.number])
        return self.lifted()

    def first_row(self, tensor: Tensor) -> Tensor:
        """The first row: always the same view, so that aliases and autograd flags stay exact."""
        if not self.maps(tensor):
            return tensor
        if tensor not in self.first_rows:
            with no_function_modes(), torch.enable_grad():
                self.set_first_row(tensor, self._select(tensor))
        row: Tensor = self.first_rows[tensor]
        return row

    def remaining(self, tensor: Tensor) -> Tensor:
        return self.first_row(tensor) if self.is_first_only else tensor

    def _select(self, tensor: Tensor) -> Tensor:
        if level_of(tensor) == self.number:
            rows, dim = super().unwrap(tensor)
            row = rows.select(dim or 0, 0)
        else:
            self.is_selecting = True
            try:
                row = torch.ops.aten.squeeze.dims(tensor, [])
            finally:
                self.is_selecting = False
        if type(tensor) is not Tensor:
            row = row.as_subclass(type(tensor))
        vars(row).update(vars(tensor))
        return row

    def set_first_row(self, tensor: Tensor, row: Tensor) -> None:
        self.first_rows[tensor], self.example_views[row] = row, True
        self.first_row_storages.add(storage_key(tensor))

    def keep_first_only(self) -> None:
        self.is_first_only, self.size, self.picked = True, 1, None

    def finished(self, rows: Rows) -> Rows:
        if self.picked is None:
            return rows.first() if self.is_first_only else rows
        self.size = len(self.picked)
        with raw_access():
            picked = self.picked if rows.picked is None else rows.picked[self.picked]
        return Rows(rows.start, self.size, picked)

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        if self.is_first_only:  # a copy, as a later example may overwrite it
            return torch.stack([self.first_row(tensor)]), 0
        rows, dim = super().unwrap(tensor)
        if self.picked is None or dim is None:
            return rows, dim
        return rows.index_select(dim, self.picked.to(rows.device)), dim

    def unwrap_all(self, tensors: Sequence[Tensor]) -> Iterable[Sequence[Any]]:
        if self.is_first_only or self.picked is not None:
            return zip(*map(self.unwrap, tensors), strict=True) if tensors else ((), ())
        return super().unwrap_all(tensors)
