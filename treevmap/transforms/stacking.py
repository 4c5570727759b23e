"""`stack` and `unstack`: the two ends of a loop, for any container."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from torch import nn

from treevmap.containers.ensembles import Ensemble
from treevmap.containers.protocol import registered
from treevmap.core.errors import Problem
from treevmap.pipeline.bind.restack import stack_trees
from treevmap.pipeline.bind.unstacked import Unstacked
from treevmap.transforms.stacked_modules import stack_modules, unstack_modules
from treevmap.tree.search import holds_data

T = TypeVar("T")


def _is_member(tree: object) -> bool:
    """A module that was registered as a container, such as TensorDictParams, is not."""
    is_plain = isinstance(tree, (nn.ModuleList, Ensemble)) or registered(type(tree)) is None
    return (
        isinstance(tree, nn.Module) and is_plain and (holds_data(tree) or bool(tree.state_dict()))
    )


def stack(trees: Iterable[T], dim: int = 0) -> T:
    """Stack containers of one structure, tensor by tensor.

    >>> import torch, treevmap
    >>> treevmap.stack([{"x": torch.tensor(1), "unit": "m"}, {"x": torch.tensor(2), "unit": "m"}])
    {'x': tensor([1, 2]), 'unit': 'm'}

    Modules give one module with new, stacked parameters, to be mapped under dim 0. Whatever all
    members hold, such as one backbone, is neither stacked nor copied.

    >>> ensemble = treevmap.stack([torch.nn.Linear(3, 2) for _ in range(4)])
    >>> treevmap.vmap(lambda member: member(torch.ones(3)))(ensemble).shape
    torch.Size([4, 2])
    """
    listed: list[Any] = list(trees)
    try:
        if not listed:
            raise Problem("there is nothing to stack. Pass at least one tree.")
        if not _is_member(listed[0]):
            return cast(T, stack_trees(listed, operator.index(dim), "tree"))
        if dim != 0:
            raise Problem(f"modules stack along dim 0, not {dim}.")
        return cast(T, stack_modules(listed))
    except Problem as problem:
        raise problem.public("stack") from None


def unstack(tree: T, dim: int = 0) -> list[T]:
    """The examples along `dim`, as views. A stack of modules gives ordinary modules, as copies.

    >>> import torch, treevmap
    >>> treevmap.unstack({"x": torch.tensor([1, 2]), "unit": "m"})
    [{'x': tensor(1), 'unit': 'm'}, {'x': tensor(2), 'unit': 'm'}]
    """
    if isinstance(tree, Ensemble) and dim == 0:
        return cast(list[T], unstack_modules(tree))
    try:
        return [*Unstacked(lambda tree: tree, tree, operator.index(dim), None).each()]
    except Problem as problem:
        raise problem.public("unstack") from None
