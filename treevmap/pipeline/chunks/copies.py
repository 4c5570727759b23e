"""Rows that the function gets as copies. What it writes to them goes back to their source."""

import contextlib
import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.tensors import has_no_views, storage_key, uncounted_writes, version
from treevmap.compat.transforms import layers, physical
from treevmap.core.errors import WriteToAlias
from treevmap.core.program import Program, Source
from treevmap.core.rows import Rows
from treevmap.watch.overlap import overlapping
from treevmap.watch.writes import WriteTracker, count_write, countable, were_written


class RowCopy:
    """A copy of `rows` of `source`, which is the program's source `index` or a chunk of it."""

    __slots__ = ("history", "index", "rows", "source", "tensor", "tracker", "version")

    def __init__(self, index: int, source: Source, rows: Rows, tensor: Tensor, by_value: bool):
        self.index, self.source, self.rows, self.tensor = index, source, rows, tensor
        self.tracker = WriteTracker((tensor,), by_value)
        self.version, self.history = version(tensor), self._history()

    def _history(self) -> object:
        if self.tracker.counts[0] is None:
            return None
        with no_function_modes():
            return physical(self.tensor).grad_fn

    def write_back(self) -> None:
        """Write the copy back. Autograd sees this only if it saw the function's write to it."""
        is_unrecorded = layers(self.tensor)[-1].requires_grad and self._history() is self.history
        value, targets = self.tensor, self.source.tensors()
        is_uncounted = self.version is not None and version(value) == self.version
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and not is_unrecorded),
            uncounted_writes(targets) if is_uncounted else contextlib.nullcontext(),
        ):
            if value.shape[self.source.dim] != self.rows.count:  # the run kept only its first rows
                value = value.narrow(self.source.dim, 0, self.rows.count)
            self.source.write_back(self.rows, value)
        for target in targets if is_uncounted and not self.source.gathers else ():
            count_write(target)  # the target may itself be a copy, whose tracker must see this


class RowCopier:
    """Makes copies of `rows` of the sources at `indices`, `size` rows at a time."""

    def __init__(
        self,
        sources: Sequence[Source],
        indices: Sequence[int],
        rows: Rows,
        size: int,
        by_value: bool = False,
    ) -> None:
        self.sources, self.by_value = sources, by_value
        # A tensor that is passed twice is copied once, so that it stays one tensor.
        ties: dict[tuple[int, ...], list[int]] = {}
        for index in indices:
            source = sources[index]
            ties.setdefault((source.dim, *map(id, source.tensors())), []).append(index)
        self.iterators = [(tied, sources[tied[0]].copies(rows, size)) for tied in ties.values()]

    def copy_next(self, rows: Rows, tensors: list[Tensor]) -> list[RowCopy]:
        """Put the copies of the next chunk, which has these `rows`, into `tensors`."""
        copies = []
        for tied, iterator in self.iterators:
            tensor = countable(functools.partial(next, iterator))
            source = self.sources[tied[0]]
            copies.append(
                RowCopy(tied[0], source, rows, tensor, self.by_value and not source.gathers)
            )
            for index in tied:
                tensors[index] = tensor
        return copies


def write_back(
    program: Program, copies: Sequence[RowCopy], unread: Collection[int | None] = ()
) -> None:
    """Write back all copies that were changed. If one of them is refused, write none.

    `unread` are storages that the function never read, so they cannot have missed a write.
    """
    answers = were_written([copy.tracker for copy in copies])
    written = [copy for copy, was_written in zip(copies, answers, strict=True) if was_written]
    if not written:
        return
    aliased = _aliased(program, [program.sources[copy.index] for copy in written], unread)
    for index in {copy.index: None for copy in written}:
        if (text := program.sources[index].refuse_write_back(aliased)) is not None:
            raise WriteToAlias(text, path=program.function.path_of(index))
    for copy in written:
        copy.write_back()


def _aliased(
    program: Program, written: Sequence[Source], unread: Collection[int | None]
) -> set[int]:
    """The ids of the arguments that overlap another. Empty if nothing in `written` has an alias."""
    sources, shared = program.sources, program.function.shared_tensors()
    shared = (
        [tensor for tensor in shared if storage_key(tensor) not in unread] if unread else shared
    )
    # Members' tensors keep their duplicates: one tensor in two rows counts as an overlap.
    listed = [t for source in sources if source.gathers for t in source.tensors()]
    whole = [t for source in sources if not source.gathers for t in source.tensors()]
    arguments = [*listed, *{id(t): t for t in (*whole, *shared)}.values()]
    if len({*map(id, arguments)}) == len(arguments) and not torch.compiler.is_compiling():
        with contextlib.suppress(NotImplementedError):  # a tensor has no plain storage
            if all(has_no_views(t) for source in written for t in source.tensors()):
                return set()
    return {id(arguments[position]) for pair in overlapping(arguments) for position in pair}
