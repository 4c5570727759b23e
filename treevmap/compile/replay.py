"""Runs a block's ops again, and records a function of such ops as a new block."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_autocast, without_dispatch_modes, without_function_modes
from treevmap.compat.tensors import is_true_for_all
from treevmap.compat.transforms import outside_transforms
from treevmap.compile.ir import (
    DETACH,
    FLOW,
    NO_GRAD,
    Block,
    Expect,
    Instruction,
    Literal,
    Type,
    Var,
    filled_in,
    pruned,
)
from treevmap.compile.recorder import Recorder
from treevmap.core.frame import current_frame, frame_with, in_new_frame
from treevmap.watch.storages import tensors_among

RunFlow = Callable[[Any, list[Tensor]], Sequence[Tensor]]


class Unexpected(Exception):
    """An example fails a check: it has a bad index, or differs from the value that Python read."""


class NotRecordable(Exception):
    """The function cannot be recorded. The message says why."""


@functools.lru_cache(256)
def _last_uses(block: Block) -> list[set[Var]]:
    """For each instruction, the variables that are not needed after it."""
    found, needed = [], {*block.results}
    for instruction in reversed(block.instructions):
        found.append({*instruction.inputs()} - needed)
        needed |= found[-1]
    return found[::-1]


def replay(block: Block, inputs: Sequence[Tensor], run_flow: RunFlow | None = None) -> list[Tensor]:
    """Run the block's ops on `inputs`. If this run is recorded, `run_flow` handles control flow."""
    values: dict[Var, Tensor] = dict(zip(block.inputs, inputs, strict=True))
    for (op, args, kwargs, names), last_uses in zip(
        block.instructions, _last_uses(block), strict=True
    ):
        args = [values[arg] if type(arg) is Var else filled_in(arg, values.get) for arg in args]
        outputs: Sequence[Tensor] = ()
        if type(op) is Expect:
            if not is_true_for_all(args[0] == op.value):
                raise Unexpected
        elif type(op) is Literal:
            outputs = [op.tensor]
        elif run_flow is not None and (op is DETACH or op is NO_GRAD):
            recorder = current_frame().recorder
            assert recorder is not None
            outputs = [recorder.stopping_gradient(op, args[0])]
        elif type(op) in FLOW:
            assert run_flow is not None
            outputs = run_flow(op, args)
        else:
            outputs = tensors_among([op(*args, **kwargs and filled_in(kwargs, values.get))])
        values.update(zip(names, outputs, strict=True))
        for var in last_uses:
            del values[var]
    return [values[var] for var in block.results]


def recorded(
    function: Callable[..., Sequence[Tensor]],
    types: Sequence[Type],
    differentiable: Sequence[int] = (),
) -> Block:
    """Record `function` on tensors of these `types`. Any other tensor it uses becomes a constant.

    The inputs at the positions in `differentiable` require grad.
    """

    def record() -> Block:
        with torch.no_grad():  # the block is not differentiated as it is recorded
            recorder = Recorder()
        recorder.has_flow = True
        inputs = [
            recorder.parameter(kind.filled(1), False).requires_grad_(position in differentiable)
            for position, kind in enumerate(types)
        ]
        with frame_with(recorder=recorder, stream=None, derivative=None, level=None), recorder:
            results = function(*inputs)
        scope = recorder.scope
        names = [recorder.value_of(result).var for result in results]
        if recorder.refusal is not None:
            raise NotRecordable(recorder.refusal.reason)
        constants = [Instruction(Literal(t), [], {}, [var]) for var, t in scope.captured.items()]
        return pruned(Block(scope.parameters, constants + scope.instructions, names, scope.types))

    with (
        without_function_modes(),
        without_dispatch_modes(),
        outside_transforms(),
        no_autocast(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        return in_new_frame(True, record)
