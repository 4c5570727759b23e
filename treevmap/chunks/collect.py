"""Collects the pieces of a call, in order, into its result. Each leaf has a sink of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.chunks.reductions import REDUCTIONS, Partial, finish
from treevmap.internals import is_wrapped, requires_grad, vmap_levels
from treevmap.tree.piece import (
    Piece,
    aligned,
    check_alike,
    describe_tensor,
    is_uniform,
    join_rowwise,
    mismatch,
)


class Sink:
    """Receives one leaf of every piece. `first` holds the structure, and no tensors."""

    def __init__(self, first: Piece, index: int, size: int) -> None:
        self.first, self.index, self.size = first, index, size

    def add(self, leaf: Any, start: int, count: int) -> None:
        raise NotImplementedError

    def result(self) -> Any:
        raise NotImplementedError


class Gather(Sink):
    """Copies chunks straight into the result, until one needs a gradient.

    The backward of such copies is quadratic in the number of chunks, so from then on the chunks
    are kept and concatenated.
    """

    def __init__(self, first: Piece, index: int, size: int) -> None:
        super().__init__(first, index, size)
        self.dim = first.dims[index]
        self.buffer: Any = None
        self.kept: list[Tensor] = []

    def add(self, leaf: Tensor, start: int, count: int) -> None:
        is_plain = self.buffer is not None and not (leaf.requires_grad or is_wrapped(leaf))
        if not (is_plain or self._uses_buffer(leaf, start, count)):
            self.kept.append(leaf)
            check_alike(self.first, self.index, (self.kept[0], leaf), self.dim)
            return
        dim, buffer = self.dim, self.buffer
        rows = buffer[start : start + count] if dim == 0 else buffer.narrow(dim, start, count)
        if rows.shape != leaf.shape or rows.dtype is not leaf.dtype:
            check_alike(self.first, self.index, (rows, leaf), dim)
        rows.copy_(leaf)

    def _uses_buffer(self, leaf: Tensor, start: int, count: int) -> bool:
        """Allocates the buffer, or gives it up, as the leaf requires."""
        if self.kept or count == self.size or is_compiling() or leaf.layout is not torch.strided:
            return False
        if self.buffer is None and not requires_grad(leaf):
            shape = list(leaf.shape)
            shape[self.dim] = self.size
            self.buffer = leaf.new_empty(shape)  # unlike torch.empty, it joins an outer vmap
        elif self.buffer is not None and (
            requires_grad(leaf) or vmap_levels(leaf) != vmap_levels(self.buffer)
        ):
            self.kept, self.buffer = [self.buffer.narrow(self.dim, 0, start)], None
        return self.buffer is not None

    def result(self) -> Any:
        if not self.kept:
            return self.buffer
        return self.kept[0] if len(self.kept) == 1 else torch.cat(self.kept, self.dim)


class Fold(Sink):
    def __init__(self, first: Piece, index: int, size: int) -> None:
        super().__init__(first, index, size)
        self.reduction = REDUCTIONS[first.dims[index]]
        self.partial: Any = None

    def add(self, leaf: Partial, start: int, count: int) -> None:
        if self.partial is None:
            self.partial = leaf
            return
        kinds = [(p.state[0].shape, p.dtype, p.state[0].device) for p in (self.partial, leaf)]
        if kinds[0] != kinds[1]:
            raise mismatch(self.first.path_of(self.index), *[describe_tensor(*k) for k in kinds])
        self.partial = Partial(self.reduction.merge(self.partial.state, leaf.state), leaf.dtype)

    def result(self) -> Any:
        return finish(self.first, self.index, self.partial, self.size)


class Rows(Sink):
    """The leaf of a `Rowwise` part."""

    def __init__(self, first: Piece, index: int, size: int) -> None:
        super().__init__(first, index, size)
        self.lists: list[list[Any]] = []
        self.counts: list[int] = []

    def add(self, leaf: list[Any], start: int, count: int) -> None:
        if self.lists and is_uniform(leaf) and self.lists[-1] == leaf:
            self.counts[-1] += count
        else:
            self.lists.append(leaf)
            self.counts.append(count)

    def result(self) -> Any:
        return join_rowwise(self.lists, self.counts)


class Collector:
    def __init__(self, size: int) -> None:
        self.size = size
        self.filled = 0
        self.first: Any = None
        self.sinks: list[Sink] = []

    def add(self, piece: Piece, count: int) -> None:
        if self.first is None:
            self.begin(piece)
        leaves, start = aligned(self.first, piece), self.filled
        for sink in self.sinks:
            sink.add(leaves[sink.index], start, count)
        self.filled = start + count

    def begin(self, piece: Piece) -> None:
        self.first = Piece(piece.layout, [], piece.dims)
        self.sinks = self.make_sinks(piece)

    def make_sinks(self, piece: Piece) -> list[Sink]:
        return [
            (Rows if dim is None else Fold if type(dim) is str else Gather)(
                self.first, i, self.size
            )
            for i, dim in enumerate(piece.dims)
        ]

    def result(self) -> Any:
        self.first.leaves = [sink.result() for sink in self.sinks]
        return self.first.build(self.size)
