"""Reads what the function returned."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from treevmap.errors import OutputMismatchError, Problem
from treevmap.internals import may_be_batched_at, requires_grad, storage_key
from treevmap.protocol import Children, Container
from treevmap.standins import StandIn, origin_of
from treevmap.tree.dims import OutDims, with_reduce
from treevmap.tree.equality import same_values
from treevmap.tree.inputs import Batch
from treevmap.tree.layout import Constant, Filling, Layout, Part, PerRow, Rowwise, build
from treevmap.tree.lineage import stack_resembled
from treevmap.tree.members import Stack
from treevmap.tree.piece import ROOT, Piece
from treevmap.tree.scan import captured_by, tensors_in
from treevmap.tree.walker import MappingWalker, Plan, Walker


class Output(MappingWalker):
    """Walks the output of one vectorized run (at vmap `level`) or of one example (no level)."""

    __slots__ = ("batch", "keeps_rows", "level", "unsplit")
    option = "out_dims"
    adds_dim = True
    remedy = "If it is the same for all examples, give it None in out_dims."

    def __init__(self, batch: Batch, level: int | None, keeps_rows: bool = True) -> None:
        self.depth, self.portable = 0, batch.portable
        self.batch = batch
        self.level = level
        self.keeps_rows = keeps_rows  # whether the result may hold examples one by one
        self.unsplit: list[Unsplit] = []

    def read(self, value: Any, dims: Any) -> Piece:
        self.leaves, self.dims = [], []
        if type(dims) is not int:
            dims = _without_lone_tuple(dims, value)
        try:
            return Piece(self.root(value, dims), self.leaves, self.dims)
        except Problem as problem:
            raise problem.inside(ROOT) from None

    def unmapped(self, value: Any) -> Layout:
        if self._is_batched(value):
            raise Problem(
                "depends on the mapped inputs, so its out_dims cannot be None. Give it a dim."
            )
        return Constant(value)

    def _is_batched(self, value: Any) -> bool:
        return self.level is not None and any(
            may_be_batched_at(t, self.level) for t in tensors_in(value)
        )

    def opaque(self, value: Any) -> Layout:
        if self._is_batched(captured_by(value)):
            raise Problem("is a callable that holds a mapped tensor. Return the tensor itself.")
        return MappingWalker.opaque(self, value)

    def has_rows(self, tensor: Tensor) -> bool:
        if self.level is not None:
            return may_be_batched_at(tensor, self.level)
        # A loop cannot see what a value came from. Only an input, or an entry's copy, is unmapped.
        inputs = [t for _, _, t in self.batch.sized if isinstance(t, Tensor)]
        return not any(
            storage_key(t) == storage_key(tensor) or (self.depth > 0 and same_values(t, tensor))
            for t in inputs + [t for t in self.batch.shared if type(t) is type(tensor)]
        )

    def stand_in(self, value: StandIn) -> Layout:
        if origin_of(value) not in self.batch.stacks:
            return Constant(value)  # it belongs to an outer map
        raise Problem(
            "differs between examples and cannot be stacked. It can come back only as an entry "
            "of the container that it came in, and neither reduced nor written to out=.",
            OutputMismatchError,
        )

    def node(self, value: Any, container: Container, dim: Any) -> Layout:
        if type(dim) is int and self.keeps_rows:
            stack = stack_resembled(self.batch, value, container) if self.batch.stacks else None
            if stack is not None:
                return self._rowwise(value, container, dim, stack)
            if container.stack is not None and container.stack_dim is None:
                return self._rowwise(value, container, dim, None)
        return MappingWalker.node(self, value, container, dim)

    def plan(
        self, value: Any, container: Container, children: Children, meta: Any, dim: Any
    ) -> Part | Plan:
        # Stacks are the costly case, and their metadata is shapes.
        may_hide = meta is not None and container.stack_dim is None and not container.inferred
        if may_hide and not is_compiling() and self._is_batched(meta):
            raise Problem(
                "keeps a mapped tensor as metadata or as non-tensor data, which is not stacked. "
                "Store it as a tensor entry of its own."
            )
        if container.batch_shape is None or dim is None:
            if container.inferred:
                self.refuse_lone_module(value)
            return MappingWalker.plan(self, value, container, children, meta, dim)
        ndim = len(container.batch_shape(meta)) + 1
        return self.match_within(value, container, children, meta, dim, ndim)

    def set_aside(self, value: Any) -> "Unsplit":
        walker = _RowWalker(self)
        unsplit = Unsplit(walker.root(value, 0))
        unsplit.leaves, unsplit.varies = (
            walker.leaves,
            len(walker.leaves) > 0 or walker.has_stand_ins,
        )
        self.unsplit.append(unsplit)
        return unsplit

    def _rowwise(self, value: Any, container: Container, dim: int, stack: Stack | None) -> Rowwise:
        rows: Any = None
        if stack is not None and self.level is None:
            rows = [Constant(value)]
        elif self.batch.stacks:
            rows = self.set_aside(value)
            if stack is None and not rows.varies:
                rows = None
        if rows is None:
            node = MappingWalker.node(self, value, container, dim)
            rows, dim = [node], node.dim  # type: ignore[union-attr]
        else:
            meta = container.flatten(value)[1]
            ndim = 1 if container.batch_shape is None else len(container.batch_shape(meta)) + 1
            dim = self.wrap_dim(dim, ndim, value)
        index = self.leaf(rows, None)
        join: Any = container.stack if stack is None else stack.container.stack
        return Rowwise(index, join, dim, must_stack=stack is not None)


def _without_lone_tuple(dims: Any, value: Any) -> Any:
    """torch lets `(0,)` stand for `0` when there is one output."""
    if type(dims) is OutDims:
        inner = _without_lone_tuple(dims.dims, value)
        return dims if inner is dims.dims else with_reduce(inner, dims.reduce)
    is_lone = type(dims) is tuple and len(dims) == 1 and not isinstance(value, (tuple, list))
    return dims[0] if is_lone else dims


class _RowWalker(Walker):
    __slots__ = ("has_stand_ins", "output")

    def __init__(self, output: Output) -> None:
        super().__init__(output.portable)
        self.output, self.has_stand_ins = output, False

    def has_rows(self, tensor: Tensor) -> bool:
        return self.output.has_rows(tensor)

    def stand_in(self, value: StandIn) -> Layout:
        if origin_of(value) not in self.output.batch.stacks:
            return Constant(value)
        self.has_stand_ins = True
        return PerRow(value)


class Unsplit:
    """A vectorized value that has yet to come apart into one object for each row."""

    __slots__ = ("layout", "leaves", "varies")

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.leaves: list[Any] = []
        self.varies = False

    def split(self, rows: Sequence[int], copy: bool = False) -> list[Any]:
        """The objects, once the leaves have their rows along dim 0."""
        # Autograd forbids writing to the views that unbind returns.
        columns = [
            [row.clone() for row in leaf.unbind()] if copy or requires_grad(leaf) else leaf.unbind()
            for leaf in self.leaves
        ]
        return [
            build(self.layout, Filling([column[i] for column in columns], row=row))
            for i, row in enumerate(rows)
        ]
