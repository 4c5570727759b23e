"""`stack` and `unstack`, for any container."""

import copy
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from treevmap.containers.ensembles import Ensemble, Path
from treevmap.containers.modules import SCRIPT
from treevmap.containers.protocol import registered
from treevmap.containers.registry import ATOMS, container_for
from treevmap.containers.search import holds_data
from treevmap.containers.spec import Constant
from treevmap.core.errors import Problem
from treevmap.core.spec import TreeSpec
from treevmap.members.merging import OR_AUTO
from treevmap.members.slots import Common, Slot, Stateful
from treevmap.pipeline.bind.inputs import InputReader
from treevmap.pipeline.bind.restack import stack_trees
from treevmap.pipeline.bind.unstacked import Unstacked

# ---------------------------------------------------------------- stacked modules


def stack_modules(members: Sequence[nn.Module]) -> Ensemble:
    reader = InputReader(portable=False, merges=True, keeps_common=True)
    stack = reader.need_merger().stack(None, members, merges=True)
    if stack.problem is not None:
        text = stack.problem.text.replace(OR_AUTO, "")
        raise Problem(text, path="member" + stack.problem.path)
    if isinstance(stack.example, Stateful) and stack.example.is_common:
        raise Problem("all members are one object, so they could not train apart. Pass copies.")
    common = dict(_common(stack, ()))
    memo = {id(part): part for part in common.values()}
    for source in reader.leaves:
        tensors = source.tensors()
        if len({*map(id, tensors)}) < len(tensors):
            problem = "is shared by some members, but not by all. Share it among all, or copy it."
        elif len({t.requires_grad for t in tensors}) > 1:
            problem = "is frozen in some members, but not in all. Make them agree."
        else:
            memo[id(tensors[0])] = _like(tensors[0], torch.stack([t.detach() for t in tensors]))
            continue
        raise Problem(problem, path=stack.path_of(reader.leaves.index(source), "member"))
    return Ensemble(_copy_of(members[0], memo), len(members), tuple(common))


def unstack_modules(ensemble: Ensemble) -> list[nn.Module]:
    reader = InputReader(portable=False, merges=True)
    stack = reader.tree(ensemble, 0)
    common = {id(part): part for _, part in _common(stack, ())}
    return [
        _copy_of(
            ensemble.viewed,
            common | {id(t): _like(t, t.detach()[row].clone()) for t in reader.leaves},
        )
        for row in range(len(ensemble))
    ]


def _copy_of(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Deep-copy `module`, with the replacements that `memo` has by id.

    TorchScript's own copy would ignore `memo`, so scripted submodules are rebuilt here first.
    """
    for part in reversed([*module.modules()]):
        if container_for(type(part)) is SCRIPT and id(part) not in memo:
            attributes, meta = SCRIPT.flatten(part)
            memo[id(part)] = SCRIPT.unflatten(copy.deepcopy(attributes, memo), meta)
    return copy.deepcopy(module, memo)


def _like(model: Tensor, data: Tensor) -> Tensor:
    if isinstance(model, nn.Parameter):
        return nn.Parameter(data, model.requires_grad)
    # The weights of a loaded TorchScript module are plain leaf tensors that require grad.
    return data.requires_grad_(model.requires_grad and model.is_leaf)


def _common(spec: TreeSpec, path: Path) -> Iterator[tuple[Path, object]]:
    """The outermost objects that all members hold."""
    if isinstance(spec, Common) or (isinstance(spec, Stateful) and spec.is_common):
        yield path, spec.members[0]
    elif isinstance(spec, Constant) and type(spec.value) not in ATOMS:
        yield path, spec.value
    for key, child in () if getattr(spec, "is_common", False) else spec.children():
        yield from _common(child, path if isinstance(spec, Slot) else (*path, key))


# ---------------------------------------------------------------- stacking

T = TypeVar("T")


def _is_member(tree: object) -> bool:
    """Whether `tree` is a module to stack into an `Ensemble`.

    A module that was registered as a container, such as TensorDictParams, is not.
    """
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
