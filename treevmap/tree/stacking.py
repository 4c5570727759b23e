"""`stack` and `unstack`: the two ends of a loop, for any container."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from treevmap.errors import Problem
from treevmap.tree.inputs import Batch
from treevmap.tree.joining import join
from treevmap.tree.layout import Filling, build
from treevmap.tree.outputs import Output
from treevmap.tree.piece import ROOT

T = TypeVar("T")


class _StackWalker(Output):
    __slots__ = ()
    option = "dim"
    remedy = ""

    def has_rows(self, tensor: torch.Tensor) -> bool:
        return False


class _UnstackWalker(Batch):
    __slots__ = ()
    option = "dim"
    remedy = ""


def stack(trees: Iterable[T], dim: int = 0) -> T:
    """Stack containers of one structure, tensor by tensor.

    >>> import torch, treevmap
    >>> treevmap.stack([{"x": torch.tensor(1), "unit": "m"}, {"x": torch.tensor(2), "unit": "m"}])
    {'x': tensor([1, 2]), 'unit': 'm'}
    """
    batch, dim = Batch(stack, {}), operator.index(dim)
    try:
        pieces = [_StackWalker(batch, None).read(tree, dim) for tree in trees]
        if not pieces:
            raise Problem("there is nothing to stack. Pass at least one tree.")
        stacked: T = join(pieces, [1] * len(pieces), torch.stack).build(len(pieces))
    except Problem as problem:
        problem.path = problem.path.replace(ROOT, "tree", 1)
        problem.text = problem.text.replace("out_dims", "dim")
        raise problem.public("stack") from None
    return stacked


def unstack(tree: T, dim: int = 0) -> list[T]:
    """The examples along `dim`, as views.

    >>> import torch, treevmap
    >>> treevmap.unstack({"x": torch.tensor([1, 2]), "unit": "m"})
    [{'x': tensor(1), 'unit': 'm'}, {'x': tensor(2), 'unit': 'm'}]
    """
    batch: Any = _UnstackWalker(unstack, {}, merges=False)
    try:
        batch.args.append(batch.read(0, tree, operator.index(dim), is_own_dim=False))
        if not batch.leaves and not batch.sized:
            raise Problem("there is no tensor to unstack.")
        batch.measure(None)
    except Problem as problem:
        raise problem.public("unstack") from None
    columns = [leaf.unbind(dim) for leaf, dim in zip(batch.leaves, batch.dims, strict=True)]
    return [
        build(batch.args[0], Filling([column[row] for column in columns], row=row))
        for row in range(batch.size)
    ]
