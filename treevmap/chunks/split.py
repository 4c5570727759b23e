"""Cuts leaves into chunks. What cannot be a view is a `Loan`: gathered, then written back."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.errors import Problem
from treevmap.internals import (
    autograd_forbids_writes,
    physical,
    raw_access,
    requires_grad,
    version,
)
from treevmap.overlap import shares_memory
from treevmap.tree.equality import same_values
from treevmap.tree.inputs import Batch
from treevmap.tree.members import Column

_CHUNKS_AT_ONCE = 1024  # bounds the memory of the views themselves


class Loan:
    """A private copy of some rows of a leaf, which can tell whether the function changed it.

    `rows` is a range, or a tensor of row numbers.
    """

    __slots__ = ("before", "dim", "grad_fn", "index", "leaf", "rows", "tensor", "version")

    def __init__(
        self, index: int, leaf: Any, dim: int, rows: Any, view: Tensor | None = None
    ) -> None:
        self.index, self.leaf, self.dim, self.rows = index, leaf, dim, rows
        self.before: Tensor | None = None
        if is_compiling():
            self.tensor = self._gather(view)
            return
        if torch.is_inference_mode_enabled():
            # Only normal tensors count their writes.
            with torch.inference_mode(False), torch.no_grad():
                self.tensor = self._gather(view)
        else:
            self.tensor = self._gather(view)
        self.version, self.grad_fn = version(self.tensor), physical(self.tensor).grad_fn
        if self._may_be_statistics():
            self.watch_values()

    def watch_values(self) -> None:
        """Also notice writes that torch does not count, as through .data or NumPy."""
        with raw_access():
            self.before = physical(self.tensor).clone()

    def _gather(self, view: Tensor | None) -> Tensor:
        if view is not None:
            return view.clone(memory_format=torch.contiguous_format)
        if type(self.leaf) is Column:
            return torch.stack([self.leaf.tensors[row] for row in self.rows])
        gathered: Tensor = self.leaf.index_select(self.dim, self.rows.to(self.leaf.device))
        return gathered

    def _may_be_statistics(self) -> bool:
        """Norm layers update their running statistics without counting the write."""
        tensor = self.tensor
        return tensor.dim() == 2 and tensor.is_floating_point() and not self._is_trainable()

    def _is_trainable(self) -> bool:
        return requires_grad(self.leaf.tensors[0] if type(self.leaf) is Column else self.leaf)

    def was_written(self) -> bool:
        if is_compiling():  # a trace cannot tell, so all but trainable tensors go back
            return not self._is_trainable()
        if version(self.tensor) != self.version:
            return True
        with raw_access():
            return self.before is not None and not same_values(self.before, physical(self.tensor))

    def problem(self, batch: Batch) -> str | None:
        """Why the changes cannot go back, if so."""
        if is_compiling():
            return None
        if type(self.leaf) is not Column:
            own = batch.leaves[self.index]
            others = [t for t in (*batch.leaves, *batch.shared_tensors()) if t is not own]
            if not any(shares_memory(own, other) for other in others):
                return None
            return (
                "shares memory with another argument, and the function writes to it. Here it had "
                "to be copied, so the other would miss the write. Pass a clone."
            )
        if len({id(tensor) for tensor in self.leaf.tensors}) == len(self.leaf.tensors):
            return None
        return (
            "is one tensor in several members, and the function writes to it. Give each member "
            'its own, or use mode="loop".'
        )

    def give_back(self) -> None:
        real = self.tensor if is_compiling() else physical(self.tensor)
        was_unrecorded = real.requires_grad and (is_compiling() or real.grad_fn is self.grad_fn)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not was_unrecorded):
            self._copy_back()

    def _copy_back(self) -> None:
        if type(self.leaf) is Column:
            for position, row in enumerate(self.rows):
                self.leaf.tensors[row].copy_(self.tensor[position])
        elif isinstance(self.rows, range):
            self.leaf.narrow(self.dim, self.rows.start, len(self.rows)).copy_(self.tensor)
        else:
            self.leaf[(*[slice(None)] * self.dim, self.rows)] = self.tensor


def give_back(batch: Batch, loans: Sequence[Loan]) -> None:
    written = [loan for loan in loans if loan.was_written()]
    for loan in written:
        if (text := loan.problem(batch)) is not None:
            raise Problem(text, path=batch.path_of(loan.index))
    for loan in written:
        loan.give_back()


def borrow(
    leaves: Sequence[Any], dims: Sequence[int], rows: Any, tensors: list[Any], lent: Any
) -> list[Loan]:
    """Replace `tensors[index]`, a view or None, by a private copy, for each index in `lent`."""
    loans: dict[Any, Loan] = {}
    for index in lent:
        leaf, dim = leaves[index], dims[index]
        key = (id(leaf), dim)  # tied leaves stay tied
        if key not in loans:
            loans[key] = Loan(index, leaf, dim, rows, tensors[index])
        tensors[index] = loans[key].tensor
    return list(loans.values())


def _cut(leaf: Any, dim: int, rows: range, size: int) -> tuple[Sequence[Any], bool]:
    """Views of `size` rows each, and whether they must be copied before use."""
    if type(leaf) is Column:
        return [None] * max(1, -(-len(rows) // size)), True
    if len(rows) <= size and len(rows) == leaf.size(dim):
        return [leaf], False
    if not (torch.is_grad_enabled() and requires_grad(leaf)):
        return leaf.tensor_split([*rows[::size], rows.stop], dim)[1:-1], False
    # The backward of tensor_split is quadratic in the number of chunks. That of split is linear,
    # but autograd forbids writing to its views, so a tensor that may be written is copied.
    part = leaf if len(rows) == leaf.size(dim) else leaf.narrow(dim, rows.start, len(rows))
    if autograd_forbids_writes(leaf):
        return part.split(size, dim), False
    return part.unsafe_split(size, dim), True


def chunks(
    batch: Batch, leaves: Sequence[Any], rows: range, size: int, private: Any = None
) -> Iterator[tuple[range, list[Any], Sequence[Loan]]]:
    """The rows, tensors and loans of each chunk. `private(view)` asks for copies."""
    if len(rows) > size:
        _refuse_jagged(batch, leaves)
    dims, span = batch.dims, size * _CHUNKS_AT_ONCE
    for offset in range(0, max(1, len(rows)), span):
        block = rows[offset : offset + span]
        cuts = [_cut(leaf, dim, block, size) for leaf, dim in zip(leaves, dims, strict=True)]
        columns = [views for views, _ in cuts]
        lent = [i for i, (v, copy) in enumerate(cuts) if copy or (private and private(v[0]))]
        parts = [block[start : start + size] for start in range(0, max(1, len(block)), size)]
        for chunk, *views in zip(parts, *columns, strict=True):
            tensors = [*views]  # older Dynamo unpacks into a tuple
            yield chunk, tensors, borrow(leaves, dims, chunk, tensors, lent) if lent else ()


def _refuse_jagged(batch: Batch, leaves: Sequence[Any]) -> None:
    for index, leaf in enumerate(leaves):
        if type(leaf) is not Column and leaf.is_nested:
            raise Problem(
                "is a jagged (nested) tensor, which cannot be chunked. Pad it with "
                "to_padded_tensor, or leave out chunk_size.",
                path=batch.path_of(index),
            )


def examples(batch: Batch, tensors: list[Tensor], count: int) -> tuple[Iterator[Any], list[Loan]]:
    """The tensors of each example of a chunk, and the loans among them."""
    columns: dict[Any, Iterable[Tensor]] = {}
    loans: list[Loan] = []
    for index, (tensor, dim) in enumerate(zip(tensors, batch.dims, strict=True)):
        if not (torch.is_grad_enabled() and requires_grad(tensor)):
            columns[index] = map(tensor.select, repeat(dim), range(count))
        elif autograd_forbids_writes(tensor):
            columns[index] = tensor.unbind(dim)
        elif twins := [i for i in range(index) if tensors[i] is tensor and batch.dims[i] == dim]:
            columns[index] = columns[twins[0]]
        else:  # as in _cut
            views = enumerate(tensor.split(1, dim))
            loans += [Loan(index, tensor, dim, range(row, row + 1), view) for row, view in views]
            columns[index] = [loan.tensor.squeeze(dim) for loan in loans[-count:]]
    for loan in loans:
        loan.watch_values()
    return zip(*columns.values(), strict=True) if columns else repeat((), count), loans
