"""`stack` and `unstack` for modules."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treevmap.containers.ensembles import Ensemble, Path
from treevmap.containers.modules import SCRIPT
from treevmap.containers.registry import ATOMS, container_for
from treevmap.core.errors import Problem
from treevmap.core.spec import TreeSpec
from treevmap.members.merging import OR_AUTO
from treevmap.members.slots import Common, Slot, Stateful
from treevmap.pipeline.bind.inputs import InputReader
from treevmap.tree.spec import Constant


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
    """`memo` has replacements by id. TorchScript's own copy would ignore them."""
    for part in reversed([*module.modules()]):
        if container_for(type(part)) is SCRIPT and id(part) not in memo:
            attributes, meta = SCRIPT.flatten(part)
            memo[id(part)] = SCRIPT.unflatten(copy.deepcopy(attributes, memo), meta)
    return copy.deepcopy(module, memo)


def _like(model: Tensor, data: Tensor) -> Tensor:
    if isinstance(model, nn.Parameter):
        return nn.Parameter(data, model.requires_grad)
    return data.requires_grad_(model.requires_grad and model.is_leaf)  # as a loaded script has it


def _common(spec: TreeSpec, path: Path) -> Iterator[tuple[Path, object]]:
    """The outermost objects that all members hold."""
    if isinstance(spec, Common) or (isinstance(spec, Stateful) and spec.is_common):
        yield path, spec.members[0]
    elif isinstance(spec, Constant) and type(spec.value) not in ATOMS:
        yield path, spec.value
    for key, child in () if getattr(spec, "is_common", False) else spec.children():
        yield from _common(child, path if isinstance(spec, Slot) else (*path, key))
