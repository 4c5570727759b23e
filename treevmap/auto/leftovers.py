"""Mapped tensors that Python keeps after a run become what the loop would leave: the last row."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Collection
from types import CodeType

import torch
from torch import Tensor

from treevmap.auto.level import FirstRowLevel
from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.tensors import has_values, is_held_by_graph, storage_key, take_place
from treevmap.compat.transforms import DEAD_LEVEL, batched_at, layers, level_of, peeled
from treevmap.core.lines import is_user_file
from treevmap.tree.equality import same_values


class Leftovers:
    def __init__(self, level: FirstRowLevel) -> None:
        self.level = level
        self.plain: list[weakref.ref[Tensor]] = []
        self.made: list[tuple[weakref.ref[Tensor], CodeType | None, int]] = []

    def add(self, tensor: Tensor) -> None:
        frame = sys._getframe(2)
        while not is_user_file((code := frame.f_code).co_filename) and frame.f_back is not None:
            frame = frame.f_back
        offset = frame.f_lasti
        self.made.append((weakref.ref(tensor), code, offset))
        if level_of(tensor) != self.level.number:  # an inner transform may hand out what it wraps
            self.made += [(weakref.ref(layer), code, offset) for layer in layers(tensor)[1:-1]]

    def add_input(self, tensor: Tensor) -> None:
        self.made.append((weakref.ref(tensor), None, 0))

    def add_plain(self, tensor: Tensor) -> None:
        """For one that a run made after it went on alone."""
        self.plain.append(weakref.ref(tensor))

    def is_any_plain_kept(self) -> bool:
        return any((t := ref()) is not None and not is_held_by_graph(t) for ref in self.plain)

    def settle(
        self, inputs: Collection[int | None], known: Collection[str], warns: bool
    ) -> tuple[list[Tensor], list[str]]:
        """The tensors that were kept, and the lines of those whose rows differed.

        `inputs` are storage keys. Lines that are `known` need no second look.
        """
        living = ((ref(), code, offset) for ref, code, offset in self.made)
        kept = {id(held): (held, code, offset) for held, code, offset in living if held is not None}
        self.made.clear()
        found: list[tuple[weakref.ref[Tensor], str | None]] = []
        while kept:
            held, code, offset = kept.popitem()[1]
            if batched_at(held, self.level.number):
                line = _line(code, offset)
                is_news = warns and line not in known and not is_held_by_graph(held)
                differs = self._unbatch(held, inputs, compares=is_news)
                found.append((weakref.ref(held), line if differs else None))
            del held
        if any(line for _, line in found):
            gc.collect()  # what only garbage holds was not kept
        alive = [(tensor, line) for ref, line in found if (tensor := ref()) is not None]
        return [tensor for tensor, _ in alive], [line for _, line in alive if line]

    def _unbatch(self, tensor: Tensor, inputs: Collection[int | None], compares: bool) -> bool:
        level, differs = self.level, False
        first_row = level.first_rows.pop(tensor, None)
        with no_function_modes(), torch.enable_grad():
            row = tensor if first_row is None else first_row
            if first_row is None or not level.is_alone or level_of(tensor) != level.number:
                is_leaf = layers(tensor)[-1].is_leaf
                row, added = tensor, []
                while level_of(row) >= level.number or level_of(row) == DEAD_LEVEL:
                    is_ours = level_of(row) == level.number
                    row, dim = peeled(row)  # all come off first: ended levels refuse any op
                    added += [] if dim is None else [(dim, is_ours)]
                for dim, is_ours in reversed(added):
                    rows, row = row, row.select(dim, 0 if level.is_alone and is_ours else -1)
                    if is_ours and compares and not level.is_alone and has_values(rows):
                        differs = not same_values(rows, row.unsqueeze(dim).expand(rows.shape))
                if storage_key(row) not in inputs:
                    row = row.clone()  # a view would keep all rows alive
                    row = row.detach().requires_grad_() if is_leaf and row.requires_grad else row
            row = row.as_subclass(Tensor) if not row.is_leaf or not row.requires_grad else row
            # torch refuses while its profiler watches the tensor. Using it later is then an error.
            with contextlib.suppress(RuntimeError):
                take_place(tensor, row)
        return differs


def _line(code: CodeType | None, offset: int) -> str:
    if code is None:
        return "its arguments"
    number = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{number}"
