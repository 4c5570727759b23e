"""Reads what the function returned into a `ChunkOutput`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.tensors import as_plain_tensor, is_dense, storage_key
from treevmap.containers.dims import REDUCING, Dims, OutDims, leaves_of, without_lone_tuple
from treevmap.containers.equality import same_values
from treevmap.containers.flatten import Plan, flatten
from treevmap.containers.plain import is_record
from treevmap.containers.protocol import Children, Container, by_key
from treevmap.containers.registry import container_for
from treevmap.containers.search import captured_by, tensors_in
from treevmap.containers.spec import Constant, Node
from treevmap.containers.standins import StandIn
from treevmap.core.errors import OutputMismatchError, Problem, mismatch
from treevmap.core.level import Level
from treevmap.core.output import (
    AllStacked,
    Listed,
    OutputLeaf,
    Repeated,
    Stacked,
    TopK,
    describe_tensor,
)
from treevmap.core.spec import FIRST_LEAF, Leaf, TreeSpec
from treevmap.factored.tensor import as_dense
from treevmap.members.examples import MemberExamples
from treevmap.members.merging import stack_behind
from treevmap.members.slots import is_stateful
from treevmap.members.unsplit import Unsplit, UnsplitReader
from treevmap.pipeline.bind.arguments import Arguments
from treevmap.pipeline.bind.reader import Reader
from treevmap.pipeline.collect.numbers import ReducedNumber, is_number, reduced_number
from treevmap.pipeline.collect.reductions import reduced


class OutputReader(Reader):
    """Reads the output of a vectorized run at `level`, or of one example if `level` is None.

    `keeps_rows`: whether the result may hold one object per example, as a lazy stack does.
    """

    option, root = "out_dims", "output"
    adds_dim = True
    stacks_tensors = True  # whether a lone tensor's rows are simply stacked
    remedy = "If it is the same for all examples, give it None in out_dims."

    def __init__(
        self,
        arguments: Arguments | None = None,
        members: MemberExamples | None = None,
        level: Level | None = None,
        keeps_rows: bool = True,
        portable: bool = False,
    ) -> None:
        self.leaves, self.dims, self.ancestors, self.portable = [], [], [], portable
        self.arguments, self.members, self.level, self.keeps_rows = (
            arguments,
            members,
            level,
            keeps_rows,
        )

    def read(self, value: object, dims: Dims) -> tuple[TreeSpec, Sequence[OutputLeaf]]:
        dims = dims if type(dims) is int else without_lone_tuple(dims, value)
        spec = self.tree(value, dims, self.root)
        if self.level is not None and None not in self.dims:
            tensors, places = self.level.unwrap_all(self.leaves)
            # Fast path: every leaf is a plain tensor whose batch dim is already where it belongs.
            if [*places] == self.dims and {*map(type, tensors)} == {Tensor}:
                return spec, AllStacked(tensors, self.dims)
        found: list[OutputLeaf] = []
        try:
            for leaf, dim in zip(self.leaves, self.dims):  # noqa: B905
                found.append(self.tensor(leaf, dim) if isinstance(leaf, Tensor) else leaf)
        except Problem as problem:
            raise problem.inside(spec.path_of(len(found), self.root)) from None
        return spec, found

    def tensor(self, tensor: Tensor, dim: int | str | TopK) -> OutputLeaf:
        """Unwrap `tensor` and move its batch dim to `dim`, or reduce it if `dim` is a reduction."""
        level, found = self.level, None
        if level is not None:
            tensor, found = level.unwrap(tensor)
        tensor = _without_unbatched_class(as_dense(tensor) if isinstance(dim, int) else tensor)
        place = self._place(dim, tensor.dim() + (found is None)) if isinstance(dim, int) else 0
        if found is not None:
            tensor = tensor if found == place else tensor.movedim(found, place)
        elif level is None:  # a copy, as the next example may overwrite it
            tensor = torch.stack([tensor], place)
        else:  # the output does not depend on the mapped inputs
            is_view = not isinstance(dim, int) or self._is_shared(tensor)
            tensor = tensor.expand(level.size, *tensor.shape).movedim(0, place)
            tensor = tensor if is_view else tensor.clone(memory_format=torch.contiguous_format)
        return Stacked(tensor, place) if isinstance(dim, int) else reduced(dim, tensor)

    def _place(self, dim: int, ndim: int) -> int:
        if not -ndim <= dim < ndim:
            raise Problem(
                f"has {ndim} dims, counting the new one, so {self.option} {dim} is out of range.",
                IndexError,
            )
        return dim % ndim

    def _is_shared(self, tensor: Tensor) -> bool:
        if self.arguments is None or self.portable:
            return False
        return id(tensor) in self.arguments.shared_ids()

    def _is_batched(self, value: object) -> bool:
        return self.level is not None and any(map(self.level.maps, tensors_in(value)))

    def has_rows(self, tensor: Tensor) -> bool:
        """Whether a tensor whose class says that it is unbatched differs between examples."""
        if self.level is not None or self.arguments is None:
            return self._is_batched(tensor)
        # A loop cannot see what a value was computed from. So only an input, or the copy of one of
        # its entries, counts as unbatched.
        inputs = [*[value for _, _, value in self.arguments.batched], *self.arguments.shared]
        return not any(
            storage_key(t) == storage_key(tensor) or (self.ancestors and same_values(t, tensor))
            for t in inputs
            if isinstance(t, type(tensor))
        )

    def constant(self, value: object, dim: Dims) -> TreeSpec:
        if type(dim) not in REDUCING or not is_number(value) or self._is_in_batch():
            return Reader.constant(self, value, dim)
        count = 1 if self.level is None else self.level.size
        return self.leaf(reduced_number(dim, value, count), None)

    def _mark_settings(self, node: Node) -> None:
        """Mark numbers that are settings, which pass through and are not reduced.

        A number is a setting if an argument of the same class holds it in the same field.
        """
        for key, child in node.children():
            if type(child) is Leaf and type(number := self.leaves[child.index]) is ReducedNumber:
                is_setting = self.arguments and self.arguments.holds(node.cls, key, number.constant)
                number.is_setting = bool(is_setting)

    def _is_in_batch(self) -> bool:
        """Whether we are inside a container with a batch shape, whose non-tensors stay as is."""
        containers = map(container_for, map(type, self.ancestors))
        return any(c is not None and c.batch_shape is not None for c in containers)

    def must_open(self, value: object, dim: Dims) -> bool:
        return (type(dim) in REDUCING and is_record(value)) or Reader.must_open(self, value, dim)

    def unmapped(self, value: object) -> TreeSpec:
        if self._is_batched(value):
            raise Problem(
                "depends on the mapped inputs, so its out_dims cannot be None. Give it a dim."
            )
        return Constant(value)

    def opaque(self, value: object, dim: Dims) -> TreeSpec:
        if self._is_batched(captured_by(value)):
            raise Problem("is a callable that holds a mapped tensor. Return the tensor itself.")
        return Reader.opaque(self, value, dim)

    def stand_in(self, value: StandIn, dim: Dims) -> TreeSpec:
        if self.members is None or not self.members.made(value):
            return Constant(value)
        raise Problem(
            "differs between examples and cannot be stacked. It can come back only as an entry "
            "of the container that it came in, and neither reduced nor written to out=.",
            OutputMismatchError,
        )

    def node(self, value: object, container: Container, dim: Dims) -> TreeSpec:
        if type(dim) is int and self.keeps_rows and (self.members or container.stack_dim is None):
            stack = None if self.members is None else stack_behind(self.members, value, container)
            if stack is not None:
                return self._per_row(value, container, dim, stack.container)
            if container.stack is not None and container.stack_dim is None:
                return self._per_row(value, container, dim, None)
        node = Reader.node(self, value, container, dim)
        if container.inferred and type(dim) in REDUCING and isinstance(node, Node):
            self._mark_settings(node)
        return node

    def plan(
        self, value: object, container: Container, children: Children, meta: object, dim: Dims
    ) -> TreeSpec | Plan:
        if not children and isinstance(value, Tensor) and self.has_rows(value):
            return self.leaf(value, dim)
        # A stack's metadata is not searched for tensors: that is slow, and it holds only shapes.
        may_hide = meta is not None and container.stack_dim is None and not container.inferred
        if may_hide and not self.portable and self._is_batched(meta):
            raise Problem(
                "keeps a mapped tensor as metadata or as non-tensor data, which is not stacked. "
                "Store it as a tensor entry of its own."
            )
        if container.batch_shape is None or dim is None:
            if container.inferred:
                self.refuse_lone_module(value)
            if container.inferred and type(dim) in REDUCING:
                pairs = by_key(children).items()
                return meta, [0 if _is_private(k) and is_number(v) else dim for k, v in pairs], None
            return Reader.plan(self, value, container, children, meta, dim)
        if TopK in [*map(type, leaves_of(dim.reduce if type(dim) is OutDims else dim))]:
            raise Problem(
                f"is a {type(value).__name__}, which cannot hold the pairs of values and indices "
                "that topk gives. Return its tensors in a dict."
            )
        ndim = len(container.batch_shape(meta)) + 1
        return self.match_within(value, container, children, meta, dim, ndim)

    def _per_row(
        self, value: object, container: Container, dim: int, stack: Container | None
    ) -> TreeSpec:
        """Keep `value` as one object per row. Without `stack`, equal rows collapse into one."""
        meta = container.flatten(value)[1]
        ndim = 1 if container.batch_shape is None else len(container.batch_shape(meta)) + 1
        join = _Join((stack or container).stack, self.wrap_dim(dim, ndim, value))
        if stack is not None and self.level is None:
            return self.leaf(Listed(join, [self._as_it_is(value)]), None)
        if self.members is not None and ((rows := self.unsplit(value, join)).varies or stack):
            return self.leaf(rows, None)
        return self.leaf(Repeated(join, Reader.node(self, value, container, dim)), None)

    def _as_it_is(self, value: object) -> object:
        """Copy an output, which the next example may overwrite, unless it is a stateful member."""
        if is_stateful(value):
            return value
        tensors, spec = flatten(value)
        return spec.unflatten([tensor.clone() for tensor in tensors])

    def unsplit(
        self, value: object, join: Callable[[list[object]], object] = list, root: str = ""
    ) -> Unsplit:
        reader = UnsplitReader(self.members, self.has_rows, self.portable)
        spec = reader.tree(value, 0, root)
        leaves: list[Any] = [
            leaf if dim is None else self.tensor(leaf, 0) for leaf, dim in reader.pairs()
        ]
        return Unsplit(join, spec, leaves)


class _Join:
    """A container's `stack` hook with its dim. Unlike a closure, it can leave a compiled graph."""

    def __init__(self, stack: Any, dim: int) -> None:
        self.stack, self.dim = stack, dim

    def __call__(self, values: list[object]) -> object:
        return self.stack(values, self.dim)


def _is_private(key: object) -> bool:
    return isinstance(key, str) and key.startswith("_")


def _without_unbatched_class(tensor: Tensor) -> Tensor:
    """Make a batched result a plain tensor if its class marks it as unbatched."""
    if type(tensor) is Tensor or container_for(type(tensor)) is None:
        return tensor
    return as_plain_tensor(tensor)


# ---------------------------------------------------------------- row outputs
# Readers for outputs whose rows may differ in more than their values.


class IrregularReader(OutputReader):
    """Reads an example's output when inputs are sparse or nested, as the output may be too."""

    stacks_tensors = False

    def tensor(self, tensor: Tensor, dim: int | str | TopK) -> OutputLeaf:
        if dim == 0 and self.keeps_rows:
            return Listed(_stack_or_nest, [tensor.clone()])
        return super().tensor(tensor if tensor.is_sparse else tensor.to_dense(), dim)


def _stack_or_nest(rows: list[Any]) -> Tensor:
    """Rows that differ in their first size give a jagged tensor."""
    first = rows[0]
    for row in rows:
        if (row.dim(), row.shape[1:], row.dtype) != (first.dim(), first.shape[1:], first.dtype):
            raise mismatch(*[describe_tensor(t.shape, t.dtype, t.device) for t in (first, row)])
    if any(row.shape != first.shape for row in rows):
        return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    # Compressed rows can be stacked only if all have the same number of entries.
    return torch.stack([row if is_dense(row) else row.to_sparse() for row in rows])


class ListReader(OutputReader):
    """The output is one leaf, which lists what each example returned."""

    stacks_tensors = False

    def read(self, value: object, dims: Dims) -> tuple[TreeSpec, Sequence[OutputLeaf]]:
        if self.level is None:
            return FIRST_LEAF, (_Returned(list, [value]),)
        return FIRST_LEAF, (self.unsplit(value, root=self.root),)


class _Returned(Listed):
    """The very objects that the function returned."""

    __slots__ = ()

    def tensors(self) -> Sequence[Tensor]:
        return flatten(self.values)[0]

    def with_tensors(self, tensors: Sequence[Tensor]) -> Listed:
        values: Any = flatten(self.values)[1].unflatten(tensors)
        return _Returned(self.join, values)


class CollatingReader(OutputReader):
    """For batches with lists of strings: a returned string becomes a list, one per example."""

    def constant(self, value: object, dim: Dims) -> TreeSpec:
        if not isinstance(value, (str, bytes)) or type(dim) is not int or self._is_in_batch():
            return super().constant(value, dim)
        return self.leaf(Unsplit(list, Constant(value), ()), None)

    def stand_in(self, value: StandIn, dim: Dims) -> TreeSpec:
        if self.members is None or not self.members.made(value) or type(dim) is not int:
            return super().stand_in(value, dim)
        return self.leaf(Unsplit(list, FIRST_LEAF, (value,)), None)
