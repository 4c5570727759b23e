"""The kinds of mapped leaf."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

import torch
from torch import Tensor

from treevmap.compat.tensors import autograd_forbids_writes, requires_grad
from treevmap.core.errors import Problem
from treevmap.core.program import Source
from treevmap.core.rows import Rows

_VIEWS_AT_ONCE = 1024  # bounds the memory of the views themselves


def is_differentiated(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and requires_grad(tensor)


class Dense(Source):
    """One tensor that holds all rows."""

    __slots__ = ("dim", "tensor")

    def __init__(self, tensor: Tensor, dim: int) -> None:
        self.tensor, self.dim = tensor, dim

    def tensors(self) -> Sequence[Tensor]:
        return (self.tensor,)

    def _is_whole(self, rows: Rows, size: int) -> bool:
        return rows.count <= size and rows.count == self.tensor.size(self.dim)

    def must_copy(self, rows: Rows, size: int) -> bool:
        """Autograd forbids writes to the views of `split`, so what may be written is copied."""
        if self._is_whole(rows, size) or not is_differentiated(self.tensor):
            return False
        return not autograd_forbids_writes(self.tensor)

    def views(self, rows: Rows, size: int) -> Iterator[Tensor]:
        tensor, dim, stop = self.tensor, self.dim, rows.start + rows.count
        if self._is_whole(rows, size):
            yield tensor
            return
        # The backward of tensor_split is quadratic in the number of chunks, that of split linear.
        if is_differentiated(tensor):
            part = tensor.narrow(dim, rows.start, rows.count)
            is_viewed = autograd_forbids_writes(tensor)
            yield from part.split(size, dim) if is_viewed else part.unsafe_split(size, dim)
            return
        for start in range(rows.start, stop, size * _VIEWS_AT_ONCE):
            end = min(stop, start + size * _VIEWS_AT_ONCE)
            yield from tensor.tensor_split([*range(start, end, size), end], dim)[1:-1]

    def copies(self, rows: Rows, size: int) -> Iterator[Tensor]:
        if rows.picked is not None:
            yield self.tensor.index_select(self.dim, rows.picked.to(self.tensor.device))
            return
        for view in self.views(rows, size):
            yield view.clone(memory_format=torch.contiguous_format)

    def write_back(self, rows: Rows, value: Tensor) -> None:
        if rows.picked is None:
            self.tensor.narrow(self.dim, rows.start, rows.count).copy_(value)
        else:
            self.tensor.movedim(self.dim, 0)[rows.picked] = value.movedim(self.dim, 0)

    def refuse_write_back(self, aliased: set[int]) -> str | None:
        if not aliased or id(self.tensor) not in aliased:
            return None
        return (
            "shares memory with another argument, and the function writes to it. Here it had "
            "to be copied, so the other would miss the write. Pass a clone."
        )

    def examples(self, chunk: Tensor, rows: Rows) -> Iterable[Tensor]:
        # Autograd refuses to record a write to one of unbind's views.
        if rows.count > 1 and (requires_grad(chunk) or not torch.is_grad_enabled()):
            return chunk.unbind(self.dim)
        return map(chunk.select, repeat(self.dim), range(rows.count))


class Members(Source):
    """The same tensor of every member of a stack. Only one chunk is stacked at a time."""

    __slots__ = ("members",)
    dim, gathers = 0, True

    def __init__(self, members: Sequence[Tensor]) -> None:
        self.members = members

    def tensors(self) -> Sequence[Tensor]:
        return self.members

    def must_copy(self, rows: Rows, size: int) -> bool:
        return True

    def copies(self, rows: Rows, size: int) -> Iterator[Tensor]:
        stop = rows.start + rows.count
        for start in range(rows.start, stop, size):
            yield torch.stack([*self.members[start : min(stop, start + size)]])

    def write_back(self, rows: Rows, value: Tensor) -> None:
        for position, row in enumerate(rows.numbers()):
            self.members[row].copy_(value[position])

    def refuse_write_back(self, aliased: set[int]) -> str | None:
        if len({id(member) for member in self.members}) == len(self.members):
            return None
        return (
            "is one tensor in several members, and the function writes to it. Give each member "
            'its own, or use mode="loop".'
        )


class Nested(Dense):
    """A nested tensor, whose rows differ in shape."""

    __slots__ = ()

    def views(self, rows: Rows, size: int) -> Iterator[Tensor]:
        if not self._is_whole(rows, size):
            raise Problem(
                "is a jagged (nested) tensor, which cannot be chunked. Pad it with "
                "to_padded_tensor, or leave out chunk_size."
            )
        return iter((self.tensor,))


class Sources(Sequence[Source]):
    """Makes a tensor's source only when asked: a batch that runs whole needs none."""

    __slots__ = ("dims", "leaves")

    def __init__(self, leaves: Sequence[Tensor | Source], dims: Sequence[int]) -> None:
        self.leaves, self.dims = leaves, dims

    def __len__(self) -> int:
        return len(self.leaves)

    def __getitem__(self, index: int) -> Source:  # type: ignore[override]
        return _source_of(self.leaves[index], self.dims[index])

    def __iter__(self) -> Iterator[Source]:
        return map(_source_of, self.leaves, self.dims)


def _source_of(leaf: Tensor | Source, dim: int) -> Source:
    if isinstance(leaf, Source):
        return leaf
    return Nested(leaf, dim) if leaf.is_nested else Dense(leaf, dim)
