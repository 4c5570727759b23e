"""A vmap level that can narrow to its first row in the middle of a run."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.kernels import BATCHED, Op, override
from treevmap.compat.tensors import storage_key
from treevmap.compat.transforms import (
    Level,
    batched_at,
    current_level,
    level_of,
    unwrap_at,
    without_top_level,
)

_narrowing = threading.local()


def _view_of_first_row(op: Op, args: Any, kwargs: Any) -> Any:
    """To inner transforms this is a squeeze of no dims, a view that they can follow."""
    level = getattr(_narrowing, "level", None)
    if level is None or level_of(args[0]) != level or current_level() != level:
        return NotImplemented
    rows, dim = unwrap_at(args[0], level)
    return rows.select(dim or 0, 0)


@functools.cache
def _install() -> None:
    override(torch.ops.aten.squeeze.dims, BATCHED, _view_of_first_row)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `change` applied to the tensors that torch would find in it."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_tensors(change, (value.start, value.stop, value.step)))
    if not isinstance(value, (list, tuple)) or type(value) is torch.Size:
        return value
    items = [map_tensors(change, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(type(value), "_make", type(value))(items)


class FirstRowLevel(Level):
    __slots__ = ("example_views", "first_row_storages", "first_rows", "is_alone")

    def __init__(self, size: int, randomness: str) -> None:
        super().__init__(size, randomness)
        self.is_alone = False
        self.first_row_storages: set[int | None] = set()  # the storages of the first rows
        self.first_rows = WeakTensorKeyDictionary()
        self.example_views = WeakTensorKeyDictionary()  # reached through the example, once alone

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if current_level() == self.number:  # Ctrl-C can strike while it is off the stack
            super().__exit__(kind, error, traceback)

    def maps(self, value: object) -> bool:
        return isinstance(value, Tensor) and batched_at(value, self.number)

    def is_innermost(self) -> bool:
        return current_level() == self.number

    def lifted(self) -> contextlib.AbstractContextManager[None]:
        """Code in this context runs as in a loop, unless it is inside another transform."""
        return without_top_level() if self.is_innermost() else contextlib.nullcontext()

    def rows(self, tensor: Tensor) -> Tensor:
        """The rows along dim 0 of a tensor whose outermost wrapper is ours, or that is shared."""
        rows, dim = unwrap_at(tensor, self.number)
        if dim is None:
            return rows.expand(self.size, *rows.shape)
        return rows.movedim(dim, 0) if dim else rows

    def first_row(self, tensor: Tensor) -> Tensor:
        """A view, and always the same one, so that aliases and autograd flags stay exact."""
        if not self.maps(tensor):
            return tensor
        if tensor not in self.first_rows:
            with no_function_modes(), torch.enable_grad():
                self.set_first_row(tensor, self._select(tensor))
        row: Tensor = self.first_rows[tensor]
        return row

    def _select(self, tensor: Tensor) -> Tensor:
        if level_of(tensor) == self.number:
            rows, dim = unwrap_at(tensor, self.number)
            row = rows.select(dim or 0, 0)
        else:
            _install()
            _narrowing.level = self.number
            try:
                row = torch.ops.aten.squeeze.dims(tensor, [])
            finally:
                _narrowing.level = None
        if type(tensor) is not Tensor:
            row = row.as_subclass(type(tensor))
        vars(row).update(vars(tensor))
        return row

    def set_first_row(self, tensor: Tensor, row: Tensor) -> None:
        self.first_rows[tensor], self.example_views[row] = row, True
        self.first_row_storages.add(storage_key(tensor))

    def go_alone(self) -> None:
        self.is_alone, self.size = True, 1

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        if self.is_alone:  # a copy, as a later example may overwrite it
            return torch.stack([self.first_row(tensor)]), 0
        return super().unwrap(tensor)

    def unwrap_all(self, tensors: Sequence[Tensor]) -> Iterable[Sequence[Any]]:
        if not self.is_alone:
            return super().unwrap_all(tensors)
        return [self.unwrap(tensor)[0] for tensor in tensors], [0] * len(tensors)
