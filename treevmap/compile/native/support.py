"""Which instructions have a lowering, directly or through simpler ops."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import Op, torchs_decomposition
from treevmap.compile.ir import (
    NO_GRAD,
    Block,
    Instruction,
    Loop,
    Type,
    Var,
    blocks_of,
    filled_in,
    loop_of,
    pruned,
)
from treevmap.compile.native import ops
from treevmap.compile.native.code import SCALARS
from treevmap.compile.native.decompositions import DECOMPOSITIONS
from treevmap.compile.native.scalars import POINTWISE
from treevmap.compile.replay import recorded
from treevmap.seeds.rejection import Repeat
from treevmap.watch.storages import tensors_among

aten = torch.ops.aten
LARGEST = 4096  # the most entries that one example's tensor may have in a kernel
# A matrix product may have this many times `largest` multiplications. Beyond, torch is faster.
_MOST_TERMS = 5
_LOOKUPS = (aten.index, aten.gather, aten.index_select, aten.embedding, aten.take)


def is_view(op: Any) -> bool:
    return op is NO_GRAD or (type(op) is Op and op.is_view and op.overloadpacket is not aten.to)


@functools.cache
def rule_for(op: Op) -> Callable[..., Any] | None:
    name = op.overloadpacket.__name__
    if op in ops.RULES or op.namespace != "aten":
        return ops.RULES.get(op)
    if name in POINTWISE:
        return functools.partial(ops.pointwise, name)
    return functools.partial(ops.view, op) if is_view(op) else None


class _TypedOp:
    """A cache key: an op and its arguments, with types in place of tensors, compared as text."""

    def __init__(self, instruction: Instruction, types: Mapping[Var, Type]) -> None:
        self.instruction, self.types = instruction, [types[var] for var in instruction.inputs()]
        arguments = filled_in([instruction.args, instruction.kwargs], types.__getitem__)
        self.text = repr((instruction.op, arguments, torch.get_default_dtype()))

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TypedOp) and self.text == other.text


def decomposition_of(instruction: Instruction, types: Mapping[Var, Type]) -> Block | None:
    """The instruction as a block of simpler ops, whose inputs are the instruction's, in order."""
    block = _decomposed(_TypedOp(instruction, types))
    wanted = [types[var] for var in instruction.outputs]
    return block if block is not None and block.types_of(block.results) == wanted else None


@functools.lru_cache(1024)
def _decomposed(call: _TypedOp) -> Block | None:
    op, args, kwargs, _ = call.instruction
    if (function := DECOMPOSITIONS.get(op) or torchs_decomposition(op)) is None:
        return None

    if "upsample" in op.name() and not call.types[0].is_inexact():  # it rounds differently
        return None

    def run(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        operands, options = filled_in([args, kwargs], lambda _: next(given))
        return tensors_among([function(*operands, **options)])

    try:
        block = recorded(run, call.types)
    except Exception:  # for example, if the decomposition reads a tensor's values
        return None
    return None if any(step.op is op for step in block.instructions) else block


@functools.lru_cache(64)
def loop_for(op: Repeat, *types: Type) -> Loop:
    """The while loop that runs `op` for a single entry of its tensors."""
    body = recorded(lambda _, *state: op.step(*state), [t._replace(shape=()) for t in types])
    return Loop(body, len(body.results))


def can_lower(
    instruction: Instruction,
    types: Mapping[Var, Type],
    largest: int,
    has_any_length: bool = False,
    depth: int = 8,
) -> bool:
    """Whether the instruction can go into a kernel, with tensors of up to `largest` entries.

    With `has_any_length`, `largest` limits one step of a scan, not all steps together. Its `xs`
    and `ys` then stay in the caller's memory.
    """
    op = instruction.op
    given, made = (
        [types[var] for var in part] for part in (instruction.inputs(), instruction.outputs)
    )
    if any(kind.dtype not in SCALARS or kind.device.type != "cpu" for kind in (*given, *made)):
        return False
    if blocks := blocks_of(op):
        steps = loop.steps if has_any_length and (loop := loop_of(op)) else None
        sizes = [
            kind.numel() // (steps if steps and kind.shape[:1] == (steps,) else 1) for kind in made
        ]
        return max(sizes, default=0) <= largest and all(map(_can_lower_block, blocks))
    is_lookup = type(op) is Op and op.overloadpacket in _LOOKUPS
    touched = made if is_view(op) else [*given[is_lookup:], *made]
    if max(map(Type.numel, touched), default=0) > largest:
        return False
    if op in (aten.mm.default, aten.bmm.default):
        return made[0].numel() * given[0].shape[-1] <= largest * _MOST_TERMS
    if type(op) is not Op or rule_for(op) is not None:
        return True
    block = decomposition_of(instruction, types) if depth else None
    return block is not None and all(
        can_lower(step, block.types, LARGEST, depth=depth - 1) for step in block.instructions
    )


@functools.lru_cache(256)
def _can_lower_block(block: Block) -> bool:
    is_small = all(kind.numel() <= LARGEST for kind in block.types_of(block.results))
    return is_small and all(
        can_lower(step, block.types, LARGEST) for step in pruned(block).instructions
    )
