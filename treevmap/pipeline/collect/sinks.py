"""A sink receives one leaf of every chunk, in the order of their rows, and gives the whole leaf."""

import torch
from torch import Tensor

from treevmap.compat.tensors import has_values, requires_grad
from treevmap.compat.tracing import is_jit_tracing
from treevmap.compat.transforms import is_wrapped, vmap_levels
from treevmap.core.errors import mismatch
from treevmap.core.output import Listed, OutputLeaf, PerRow, Reduced, Repeated, Stacked
from treevmap.core.rows import Rows

_VIEWS_AT_ONCE = 256


class Sink:
    __slots__ = ()

    def add(self, rows: Rows, leaf: OutputLeaf) -> None:
        raise NotImplementedError

    def result(self) -> OutputLeaf:
        raise NotImplementedError


class Concatenate(Sink):
    """Keeps the chunks until the end."""

    __slots__ = ("first", "kept", "shape")

    def __init__(self, first: Stacked) -> None:
        self.first, self.shape = first, first.tensor.shape
        self.kept: list[Tensor] = []

    def add(self, rows: Rows, leaf: OutputLeaf) -> None:
        first = self.first
        if type(leaf) is not Stacked:
            raise mismatch(first.describe(), leaf.describe())
        tensor = leaf.tensor
        if tensor.shape != self.shape or tensor.dtype is not first.tensor.dtype:
            _check_alike(first, leaf)
        self.kept.append(tensor)

    def result(self) -> Stacked:
        kept, dim = self.kept, self.first.dim
        if len({tensor.device for tensor in kept}) > 1:
            raise mismatch(*sorted({str(tensor.device) for tensor in kept})[:2])
        return Stacked(kept[0] if len(kept) == 1 else torch.cat(kept, dim), dim)


class Gather(Sink):
    """Copies chunks straight into `whole`, which has room for `rows`, so each can be freed.

    The backward of such copies is quadratic in the number of chunks, so from the first chunk that
    needs a gradient on, they are concatenated instead.
    """

    __slots__ = ("dim", "rest", "start", "views", "whole")

    def __init__(self, whole: Tensor, dim: int, rows: Rows) -> None:
        self.whole, self.dim, self.start = whole, dim, rows.start
        # Views of `whole` for the next chunks, in reverse order. Cutting many at once is faster.
        self.views: list[Tensor] = []
        self.rest: Concatenate | None = None

    def add(self, rows: Rows, leaf: OutputLeaf) -> None:
        if type(leaf) is Stacked and self.rest is None:
            tensor = leaf.tensor
            if not (tensor.requires_grad or is_wrapped(tensor)) or self._takes_wrapped(tensor):
                view = self.views.pop() if self.views else None
                if view is None or view.shape != tensor.shape or view.dtype is not tensor.dtype:
                    view = self._cut(rows)
                    _check_alike(Stacked(view, self.dim), leaf)
                view.copy_(tensor)
                return
        if self.rest is None:
            done = Stacked(self.whole.narrow(self.dim, 0, rows.start - self.start), self.dim)
            self.rest = Concatenate(done)
            self.rest.add(Rows(self.start, rows.start - self.start), done)
        self.rest.add(rows, leaf)

    def _takes_wrapped(self, tensor: Tensor) -> bool:
        return not requires_grad(tensor) and vmap_levels(tensor) == vmap_levels(self.whole)

    def _cut(self, rows: Rows) -> Tensor:
        start, count = rows.start - self.start, max(1, rows.count)
        stop = min(self.whole.shape[self.dim], start + count * _VIEWS_AT_ONCE)
        self.views = [
            *self.whole.narrow(self.dim, start, stop - start).split(count, self.dim)[::-1]
        ]
        return self.views.pop()

    def result(self) -> Stacked:
        return Stacked(self.whole, self.dim) if self.rest is None else self.rest.result()


class Fold(Sink):
    __slots__ = ("state",)

    def __init__(self) -> None:
        self.state: Reduced | None = None

    def add(self, rows: Rows, leaf: OutputLeaf) -> None:
        if self.state is None:
            assert isinstance(leaf, Reduced)
            self.state = leaf.settled()
        elif type(leaf) is type(self.state):
            self.state = self.state.merged(leaf)
        else:
            raise mismatch(self.state.describe(), leaf.describe())

    def result(self) -> Reduced:
        assert self.state is not None
        return self.state


class RowList(Sink):
    """Collects one object per row. While all rows are equal, it only counts them."""

    __slots__ = ("first", "repeats", "values")

    def __init__(self, first: PerRow) -> None:
        self.first = first
        self.repeats = 0  # how many rows at the start are like the first
        self.values: list[object] = []

    def add(self, rows: Rows, leaf: OutputLeaf) -> None:
        first = self.first
        if not isinstance(leaf, PerRow):
            raise mismatch(first.describe(), leaf.describe())
        are_repeated = type(first) is Repeated and type(leaf) is Repeated
        if are_repeated and not self.values and first.spec == leaf.spec:  # type: ignore[attr-defined]
            self.repeats += rows.count
        else:
            self.values += leaf.objects(rows)

    def result(self) -> PerRow:
        if not self.values:
            return self.first
        alike = self.first.objects(Rows(0, self.repeats)) if self.repeats else []
        return Listed(self.first.join, alike + self.values)


def _check_alike(first: Stacked, leaf: Stacked) -> None:
    a, b, dim = first.tensor.shape, leaf.tensor.shape, first.dim
    are_alike = dim == leaf.dim and a[:dim] == b[:dim] and a[dim + 1 :] == b[dim + 1 :]
    if not are_alike or first.tensor.dtype is not leaf.tensor.dtype:
        raise mismatch(first.describe(), leaf.describe())


def sink_for(leaf: OutputLeaf, rows: Rows, frees_chunks: bool) -> Sink:
    """The sink for all `rows` of a leaf, judged from its first chunk."""
    if isinstance(leaf, PerRow):
        return RowList(leaf)
    if not isinstance(leaf, Stacked):
        return Fold()
    tensor, dim = leaf.tensor, leaf.dim
    is_plain = has_values(tensor) and tensor.layout is torch.strided and not requires_grad(tensor)
    # torch.jit.trace needs `cat`: on another batch size, traced copies would leave memory unset.
    if not (frees_chunks and is_plain) or is_jit_tracing():
        return Concatenate(leaf)
    shape = (*tensor.shape[:dim], rows.count, *tensor.shape[dim + 1 :])
    # Unlike torch.empty, `new_empty` is batched under an outer vmap if `tensor` is.
    return Gather(tensor.new_empty(shape), dim, rows)
