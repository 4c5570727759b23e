"""Turns a block without loops into a graph of simple ops that change nothing in place."""

import collections
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from treevmap.compat.tracing import trace_functional
from treevmap.staging.blocks import (
    EXPECT,
    Block,
    Branches,
    Form,
    Instruction,
    Scan,
    Variable,
    While,
    filled_in,
)
from treevmap.staging.ops import Test, draws_numbers, made_harmless
from treevmap.watch.storages import tensors_among

_WIDEST_GATE = 64  # entries of a shared tensor whose gradient is still kept for each example


def is_straight(instruction: Instruction) -> bool:
    """Whether all examples can run it as a part of one kernel, with shapes that stay fixed."""
    if type(instruction.op) is Branches:
        return all(can_mask(block) and not block.draws for block in instruction.op.blocks())
    return type(instruction.op) not in (Scan, While) and not draws_numbers(
        instruction.op, instruction.args, instruction.kwargs
    )


def can_mask(block: Block) -> bool:
    """Whether examples that do not get to `block` can run it too, and drop the results."""
    forms = map(block.forms.__getitem__, block.inputs)
    large = [f for f in forms if not f.mapped and math.prod(f.shape) > _WIDEST_GATE]
    return all(map(is_straight, block.instructions)) and not any(
        form.requires_grad for form in large
    )


def traced(block: Block, is_masked: bool) -> fx.GraphModule:
    """A graph from the block's inputs and draws to its results, and to whether all was as expected.

    With `is_masked`, it first takes a flag that says whether the example gets there.
    """
    variables = [*block.inputs, *block.draws]
    forms = [block.forms[variable] for variable in variables]
    device = next((form.device for form in forms if form.mapped), torch.device("cpu"))
    forms = [Form((), torch.bool, device, True, False)] * is_masked + forms

    def run(*inputs: Tensor) -> list[Tensor]:
        active, values = inputs[0] if is_masked else None, inputs[is_masked:]
        checks: list[Tensor] = []
        results = _replay(block, dict(zip(variables, values, strict=True)), active, checks)
        return results + ([functools.reduce(operator.and_, checks)] if checks else [])

    has_gradients = any(form.requires_grad for form in forms)
    return trace_functional(run, [form[:3] for form in forms], decomposes=not has_gradients)


def _replay(
    block: Block, values: dict[Variable, Tensor], active: Tensor | None, checks: list[Tensor]
) -> list[Tensor]:
    def expect(holds: Tensor) -> None:
        checks.append(holds.all() if active is None else holds.all() | ~active)

    def harmless(tensor: Tensor, value: int, is_valid: Test) -> Tensor:
        """Compiled code would end the process at a bad index. Eager code then raises for it."""
        if id(tensor) not in mapped:
            return tensor
        expect(valid := is_valid(tensor))
        return tensor.where(valid, value)

    if active is not None:  # what is dropped may have a NaN gradient, which has to stop here
        for variable, value in values.items():
            if block.forms[variable].requires_grad:
                values[variable] = value.where(active, value.detach())
    for instruction in block.instructions:
        copies = {variable: values[variable].clone() for variable in instruction.written}
        find = collections.ChainMap(copies, values).__getitem__
        args = filled_in(instruction.args, find)
        if instruction.op is EXPECT:
            expect(args[0] == args[1])
            continue
        if type(instruction.op) is Branches:
            outputs = _both(instruction.op, args, active, checks)
        else:
            mapped = {id(find(name)) for name in instruction.inputs() if block.forms[name].mapped}
            args = made_harmless(instruction.op, args, harmless)
            outputs = tensors_among([instruction.op(*args, **filled_in(instruction.kwargs, find))])
            outputs += map(copies.__getitem__, instruction.written)
        values.update(zip(instruction.outputs, outputs, strict=True))
    return [values[variable] for variable in block.results]


def _both(
    branches: Branches,
    args: Sequence[Any],
    active: Tensor | None,
    checks: list[Tensor],
) -> list[Tensor]:
    predicate = args[0].reshape(())
    results = []
    for block, inputs, taken in zip(
        branches.blocks(), args[1:], (predicate, ~predicate), strict=True
    ):
        values = dict(zip(block.inputs, inputs, strict=True))
        results.append(_replay(block, values, taken if active is None else taken & active, checks))
    columns = zip(*results, branches.dtypes, strict=True)
    return [a.to(dtype).where(predicate, b.to(dtype)) for a, b, dtype in columns]
