"""The kinds of `Source`: how each kind of mapped tensor is cut into chunks and examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat

import torch
from torch import Tensor

from treevmap.compat.tensors import (
    as_single_view,
    autograd_forbids_writes,
    is_dense,
    is_differentiated,
    version,
)
from treevmap.core.errors import Problem
from treevmap.core.program import WRITE_TO_ALIAS, Source
from treevmap.core.rows import Rows
from treevmap.watch.overlap import overlapping

_VIEWS_AT_ONCE = 1024  # bounds the memory of the views themselves


def _views_of_leaf(tensor: Tensor, size: int, dim: int, count: int | None) -> Iterator[Tensor]:
    """Chunks of an autograd leaf, as views that may be updated under no_grad like the leaf.

    Once the leaf's version is no longer `count`, each later chunk gets its own version counter.
    Otherwise a write to one chunk would invalidate what autograd saved of the earlier chunks.
    """
    apart = None
    for position, view in enumerate(tensor.split(size, dim)):
        if version(tensor) == count:
            yield as_single_view(view)
        else:
            apart = apart or tensor.unsafe_split(size, dim)
            yield apart[position]


class Dense(Source):
    """One tensor that holds all rows."""

    __slots__ = ("dim", "tensor", "writes")

    def __init__(self, tensor: Tensor, dim: int) -> None:
        self.tensor, self.dim = tensor, dim
        self.writes = version(tensor)

    def tensors(self) -> Sequence[Tensor]:
        return (self.tensor,)

    def _is_whole(self, rows: Rows, size: int) -> bool:
        return rows.count <= size and rows.count == self.tensor.size(self.dim)

    def must_copy(self, rows: Rows, size: int) -> bool:
        """Copy chunks that need grad and may be written: autograd forbids writes to split views."""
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
            if autograd_forbids_writes(tensor):
                yield from _views_of_leaf(part, size, dim, self.writes)
            else:
                yield from part.unsafe_split(size, dim)
            return
        for start in range(rows.start, stop, size * _VIEWS_AT_ONCE):
            end = min(stop, start + size * _VIEWS_AT_ONCE)
            yield from tensor.tensor_split([*range(start, end, size), end], dim)[1:-1]

    def copies(self, rows: Rows, size: int) -> Iterator[Tensor]:
        if rows.picked is not None:
            yield self.tensor.index_select(self.dim, rows.picked.to(self.tensor.device))
            return
        for view in self.views(rows, size):
            is_example = size == 1 and type(view) is Tensor and not view.is_contiguous()
            yield (
                _with_gaps(view)
                if is_example
                else view.clone(memory_format=torch.contiguous_format)
            )

    def write_back(self, rows: Rows, value: Tensor) -> None:
        if rows.picked is None:
            self.tensor.narrow(self.dim, rows.start, rows.count).copy_(value)
        else:
            self.tensor.movedim(self.dim, 0)[rows.picked] = value.movedim(self.dim, 0)

    def refuse_write_back(self, aliased: set[int]) -> str | None:
        return WRITE_TO_ALIAS if aliased and id(self.tensor) in aliased else None

    def examples(self, chunk: Tensor, rows: Rows) -> Iterable[Tensor]:
        if is_differentiated(chunk):
            return (
                view.squeeze(self.dim)
                for view in Dense(chunk, self.dim).views(Rows(0, rows.count), 1)
            )
        if not torch.is_grad_enabled():  # with grad, autograd may refuse writes to unbind's views
            return chunk.unbind(self.dim)
        return map(chunk.select, repeat(self.dim), range(rows.count))


class Aliased(Dense):
    """A tensor that is never copied, as another argument shares its memory and must see writes."""

    __slots__ = ()

    def must_copy(self, rows: Rows, size: int) -> bool:
        return False

    def views(self, rows: Rows, size: int) -> Iterator[Tensor]:
        stop = rows.start + rows.count
        for start in range(rows.start, max(stop, rows.start + 1), size):
            yield self.tensor.narrow(self.dim, start, min(size, stop - start))

    def examples(self, chunk: Tensor, rows: Rows) -> Iterable[Tensor]:
        return map(chunk.select, repeat(self.dim), range(rows.count))


def with_aliases_marked(
    leaves: Sequence[Tensor | Source], dims: Sequence[int], shared: Callable[[], list[Tensor]]
) -> Sequence[Tensor | Source]:
    """Wrap overlapping leaves in `Aliased`. That matters only if some leaf is differentiated."""
    by_id = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    if not any(map(is_differentiated, by_id.values())):
        return leaves
    tensors = [*by_id.values(), *shared()]
    aliased = {id(tensors[position]) for pair in overlapping(tensors) for position in pair}
    return [
        Aliased(leaf, dim)
        if isinstance(leaf, Tensor) and id(leaf) in aliased and not autograd_forbids_writes(leaf)
        else leaf
        for leaf, dim in zip(leaves, dims, strict=True)
    ]


class Irregular(Dense):
    """A sparse or nested tensor. Its rows are not views, and torch cuts only COO tensors."""

    __slots__ = ("is_strict", "needs_loop")

    def __init__(self, tensor: Tensor, dim: int, is_strict: bool) -> None:
        self.tensor, self.dim, self.is_strict = tensor, dim, is_strict
        self.needs_loop = not (is_strict and tensor.is_sparse)

    def must_copy(self, rows: Rows, size: int) -> bool:
        return False

    def views(self, rows: Rows, size: int) -> Iterator[Tensor]:
        tensor, stop = self.tensor, rows.start + rows.count
        if self._is_whole(rows, size) or (self.needs_loop and not self.is_strict):
            # Pass the tensor uncut. In a loop, `examples` picks the chunk's rows from it.
            return repeat(tensor)
        if self.needs_loop:
            kind = "jagged (nested)" if tensor.is_nested else "compressed sparse"
            raise Problem(
                f'is a {kind} tensor, which strict mode cannot chunk. Use mode="auto", or make it '
                f"dense with {'to_padded_tensor' if tensor.is_nested else 'to_dense'}."
            )
        numbers = torch.arange(rows.start, stop, device=tensor.device)
        return (tensor.index_select(self.dim, part) for part in numbers.split(size))

    def copies(self, rows: Rows, size: int) -> Iterator[Tensor]:
        return map(Tensor.clone, self.views(rows, size))

    def examples(self, chunk: Tensor, rows: Rows) -> Iterable[Tensor]:
        if chunk.is_nested and self.dim == 0:
            return chunk.unbind()[rows.start : rows.start + rows.count]
        return map(chunk.select, repeat(self.dim), rows.positions())

    def refuse_write_back(self, aliased: set[int]) -> str | None:
        return "is sparse or nested, and the function writes to a copy of it. Write to a clone."


def _with_gaps(view: Tensor) -> Tensor:
    """Copy `view` with gaps where its strides have them, so `reshape` copies in the same cases."""
    strides, reach, their_reach = [1] * view.dim(), 1, 1
    for stride, size, dim in sorted(zip(view.stride(), view.shape, range(view.dim()), strict=True)):
        if size > 1:
            strides[dim] = reach + (stride != their_reach)
            reach, their_reach = strides[dim] * size, stride * size
    return view.new_empty_strided(view.shape, strides).copy_(view)


class Sources(Sequence[Source]):
    """Makes a tensor's source only when asked: a batch that runs whole needs none."""

    __slots__ = ("dims", "is_strict", "leaves")

    def __init__(self, leaves: Sequence[Tensor | Source], dims: Sequence[int], is_strict: bool):
        self.leaves, self.dims, self.is_strict = leaves, dims, is_strict

    def __len__(self) -> int:
        return len(self.leaves)

    def __getitem__(self, index: int) -> Source:  # type: ignore[override]
        return source_of(self.leaves[index], self.dims[index], self.is_strict)

    def __iter__(self) -> Iterator[Source]:
        return map(source_of, self.leaves, self.dims, repeat(self.is_strict))


def source_of(leaf: Tensor | Source, dim: int, is_strict: bool = False) -> Source:
    if isinstance(leaf, Source):
        return leaf
    return Dense(leaf, dim) if is_dense(leaf) else Irregular(leaf, dim, is_strict)
