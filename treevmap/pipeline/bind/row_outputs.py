"""Readers for outputs whose rows may differ in more than their values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.tensors import is_dense
from treevmap.containers.standins import StandIn
from treevmap.core.errors import mismatch
from treevmap.core.output import Listed, OutputLeaf, TopK, describe_tensor
from treevmap.core.spec import FIRST_LEAF, TreeSpec
from treevmap.members.unsplit import Unsplit
from treevmap.pipeline.bind.outputs import OutputReader
from treevmap.tree.dims import Dims
from treevmap.tree.flatten import flatten
from treevmap.tree.spec import Constant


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
    """For batches that hold lists of strings: a string comes back as such a list too."""

    def constant(self, value: object, dim: Dims) -> TreeSpec:
        if not isinstance(value, (str, bytes)) or type(dim) is not int or self._is_in_batch():
            return super().constant(value, dim)
        return self.leaf(Unsplit(list, Constant(value), ()), None)

    def stand_in(self, value: StandIn, dim: Dims) -> TreeSpec:
        if self.members is None or not self.members.made(value) or type(dim) is not int:
            return super().stand_in(value, dim)
        return self.leaf(Unsplit(list, FIRST_LEAF, (value,)), None)
