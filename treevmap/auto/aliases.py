"""What a run may write to, and how to take its writes back."""

import collections
import functools
import weakref
from collections.abc import Sequence

from torch import Tensor

from treevmap.compat.dispatch import raw_access
from treevmap.compat.tensors import is_dense, storage_key
from treevmap.compat.transforms import layers, peeled, physical
from treevmap.core.program import Chunk, Program
from treevmap.watch.logs import UndoLog
from treevmap.watch.overlap import overlaps_itself
from treevmap.watch.writes import count_write


class ChunkAliases:
    """What the runs of one chunk know about its inputs, each by its index."""

    def __init__(self, program: Program, chunk: Chunk) -> None:
        self.program, self.tensors = program, chunk.tensors
        self.originals = {storage_key(tensor): index for index, tensor in enumerate(chunk.tensors)}
        self.originals.pop(None, None)
        self.peeked: set[int] = set()  # inputs that were also read unbatched, as via a closure
        self.written: set[int] = set()

    @functools.cached_property
    def has_strided_rows(self) -> bool:
        pairs = zip(self.tensors, self.program.dims, strict=True)
        return any(
            dim or (is_dense(tensor) and not tensor.is_contiguous()) for tensor, dim in pairs
        )

    @functools.cached_property
    def writable(self) -> set[int]:
        """The indices of the inputs in which no other row or argument shares a row's memory."""
        tensors, sources = self.tensors, self.program.sources
        owners = collections.Counter(
            map(storage_key, (*tensors, *self.program.function.shared_tensors()))
        )
        return {
            index
            for index, tensor in enumerate(tensors)
            if owners[storage_key(tensor)] == 1
            and is_dense(tensor)
            and not overlaps_itself(layers(tensor)[-1])
            and sources[index].refuse_write_back(set()) is None
        }


class RunAliases:
    """What one run knows about its inputs and their aliases.

    With `is_copy`, the run works on copies of the inputs.
    """

    def __init__(self, chunk: ChunkAliases, inputs: Sequence[Tensor], is_copy: bool) -> None:
        self.chunk, self.inputs, self.is_copy = chunk, inputs, is_copy
        self.index_of = {storage_key(tensor): index for index, tensor in enumerate(inputs)}
        self.frozen: dict[int | None, list[int]] = {}  # see `freeze`
        self.written: set[int] = set()  # the indices of the inputs that it wrote to
        self.input_writes = UndoLog()

    def may_write(self, index: int) -> bool:
        # A group's copy of an input is contiguous. If the input is not, `reshape` gives a view of
        # the copy where a loop would get new memory, so a write could differ from the loop's.
        is_alike = not self.is_copy or self.chunk.tensors[index].is_contiguous()
        return is_alike and index in self.chunk.writable and index not in self.chunk.peeked

    def keep_input(self, index: int) -> None:
        """Save an input before it is written to, so that the write can be undone."""
        if index not in self.written:
            self.written.add(index)
            self.chunk.written.add(index)
            count_write(self.inputs[index])  # torch does not count a write through .data
            self.input_writes.keep(physical(self.inputs[index]))

    def restore_later_rows(self) -> None:
        """Take back the writes to the inputs, except those to the first row."""
        first_rows = UndoLog()
        for index in self.written:
            *wrappers, rows = layers(self.inputs[index])
            dim = self.chunk.program.dims[index]
            for wrapper in wrappers:  # outer maps add their dims
                dim += (added := peeled(wrapper)[1]) is not None and added <= dim
            with raw_access():
                first_rows.keep(rows.narrow(dim, 0, 1))
        self.input_writes.undo()
        first_rows.undo()

    def freeze(self, tensors: Sequence[Tensor], position: int) -> None:
        """Mark `tensors` so that a write to one of them discards the run.

        The torch call at `position` made a copy where a loop has a view, so a write would differ.
        """
        for tensor in tensors:
            key = storage_key(tensor)
            self.frozen.setdefault(key, []).append(position)
            if key is not None and len(self.frozen[key]) == 1:
                storage = layers(tensor)[-1].untyped_storage()
                # Forget the key when the storage is freed, as a new one may get the same address.
                weakref.finalize(storage, _thaw, weakref.ref(self), key).atexit = False


def _thaw(memory: "weakref.ref[RunAliases]", key: int) -> None:
    if (alive := memory()) is not None:
        alive.frozen.pop(key, None)
