"""Finds the mapped tensors that Python still holds when their level has ended."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.tensors import is_view_from_no_grad, take_place
from treevmap.compat.transforms import (
    UNUSED_LEVEL,
    is_wrapped,
    layers,
    level_of,
    peeled,
    physical,
    wrap_at,
)
from treevmap.core.level import Level
from treevmap.core.lines import is_user_file


class Escapes:
    """Follows the tensors of one run at `level`, each with the place in the code that made it."""

    def __init__(self, level: Level) -> None:
        self.level = level
        self.made: list[tuple[weakref.ref[Tensor], CodeType | None, int]] = []

    def add(self, tensor: Tensor) -> None:
        frame = sys._getframe(2)
        while not is_user_file((code := frame.f_code).co_filename) and frame.f_back is not None:
            frame = frame.f_back
        offset = frame.f_lasti
        self.made.append((weakref.ref(tensor), code, offset))
        if level_of(tensor) != self.level.number:  # an inner transform may hand out what it wraps
            self.made += [(weakref.ref(layer), code, offset) for layer in layers(tensor)[1:-1]]

    def add_without_place(self, tensor: Tensor) -> None:
        self.made.append((weakref.ref(tensor), None, 0))

    def alive(self) -> list[Tensor]:
        return [tensor for ref, _, _ in self.made if (tensor := ref()) is not None]

    def take_escaped(self) -> Iterator[tuple[Tensor, str]]:
        """Each tensor that is still alive and mapped, with the line that made it."""
        living = ((ref(), code, offset) for ref, code, offset in self.made)
        kept = {id(held): (held, code, offset) for held, code, offset in living if held is not None}
        self.made.clear()
        while kept:
            held, code, offset = kept.popitem()[1]
            if self.level.maps(held):
                yield held, _line(code, offset)

    def disable(self) -> None:
        """Make any use of an escaped tensor raise. Else a later level would treat it as its own."""
        for tensor, _ in self.take_escaped() if self.made else ():
            rows, dim = self.level.unwrap(tensor)
            if dim is not None:
                with contextlib.suppress(RuntimeError):  # as in `become`
                    take_place(tensor, wrap_at(rows, dim, UNUSED_LEVEL))

    def rows_of(self, tensor: Tensor) -> Tensor:
        """The rows of an escaped tensor, along dim 0. Inner maps give their last row."""
        number, inner_dims = self.level.number, []
        while level_of(tensor) != number:  # all wrappers come off first: ended levels refuse any op
            tensor, dim = peeled(tensor)
            inner_dims += [] if dim is None else [dim]
        rows, dim = peeled(tensor)
        with no_function_modes(), torch.enable_grad():
            if is_view_from_no_grad(physical(rows)):
                with torch.no_grad():
                    rows = rows.detach()
            rows = rows.movedim(dim or 0, 0)
            for dim in reversed(inner_dims):
                rows = rows.select(dim + 1, -1)
        return rows

    def keep_row(self, tensor: Tensor, index: int, copies: bool = True) -> None:
        """Turn an escaped tensor into its row `index`. A copy lets the other rows be freed."""
        with no_function_modes(), torch.enable_grad():
            row = self.rows_of(tensor)[index]
            if copies:
                is_leaf = row.requires_grad and physical(tensor).is_leaf and not is_wrapped(row)
                row = row.detach().clone().requires_grad_() if is_leaf else row.clone()
            become(tensor, row)


def become(tensor: Tensor, other: Tensor) -> None:
    # torch refuses the swap while its profiler watches the tensor. A later use of it then raises.
    with no_function_modes(), contextlib.suppress(RuntimeError):
        take_place(
            tensor, other if other.is_leaf and other.requires_grad else other.as_subclass(Tensor)
        )


def still_alive(refs: Sequence["weakref.ref[Tensor]"]) -> list[Tensor]:
    """The tensors of `refs` that survive a garbage collection."""
    if any(ref() is not None for ref in refs):
        gc.collect()
    return [tensor for ref in refs if (tensor := ref()) is not None]


def _line(code: CodeType | None, offset: int) -> str:
    if code is None:
        return "its arguments"
    number = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{number}"
