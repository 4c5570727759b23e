"""Differentiates or batches a block, which gives a new block.

The new block is recorded while the old one is replayed under torch's own transform. So the formulas
of single ops are torch's, and only control flow needs rules here.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from treevmap.compat.graph import apply_by_torch
from treevmap.compat.operators import SPECIAL_ZEROS
from treevmap.compat.transforms import current_level, forward_ad_is_on
from treevmap.compile.ir import Block, Cond, Loop, Reverse, Type, Var, pruned, result_types, type_of
from treevmap.compile.recorder import writable_copy
from treevmap.compile.replay import recorded, replay
from treevmap.core.frame import current_frame

Flow = Cond | Loop | Reverse
Positions = tuple[int, ...]
_MOST_PHASES = 2  # each is another copy of a loop's body
_COUNT = Var("%count")


class _FlowCall:
    """The non-tensor arguments of `FlowFunction`. torch's transforms would take a tuple apart."""

    def __init__(self, op: Flow, samples: Sequence[Tensor] | None) -> None:
        self.op, self.samples, self.is_grad_enabled = op, samples, torch.is_grad_enabled()


def apply(op: Flow, operands: Sequence[Tensor], samples: Sequence[Tensor] | None = None) -> Any:
    """Record `op` under the running transforms. It returns copies of `samples`, or else ones."""
    call = _FlowCall(op, samples)
    if current_level() is not None:
        return apply_by_torch(FlowFunction, (call, *operands))
    if forward_ad_is_on() or (call.is_grad_enabled and any(t.requires_grad for t in operands)):
        return FlowFunction.apply(call, *operands)  # type: ignore[no-untyped-call]
    return FlowFunction.forward(call, *operands)


class FlowFunction(torch.autograd.Function):
    @staticmethod
    def forward(call: _FlowCall, *operands: Tensor) -> tuple[Tensor, ...]:
        def make_outputs() -> list[Tensor]:
            if call.samples is not None:
                return [writable_copy(sample, False) for sample in call.samples]
            return [kind.filled(1) for kind in result_types(call.op, [*map(type_of, operands)])]

        recorder = current_frame().recorder
        assert recorder is not None
        return tuple(recorder.add_flow(call.op, operands, make_outputs, call.is_grad_enabled))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Any) -> None:
        ctx.flow = inputs[0].op
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        wanted = tuple(
            index for index, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed
        )
        given = {index: tensor for index, tensor in enumerate(cotangents) if tensor is not None}
        found = _pull_back(ctx.flow, ctx.saved_tensors, given, wanted) if given else {}
        return None, *[found.get(index) for index in range(len(ctx.saved_tensors))]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        given = {index: tensor for index, tensor in enumerate(tangents) if tensor is not None}
        return _push_forward(ctx.flow, ctx.saved_tensors, given)

    @staticmethod
    def vmap(info: Any, dims: Any, call: _FlowCall, *operands: Tensor) -> Any:
        pairs = zip(operands, dims[1:], strict=True)
        moved = [tensor if dim is None else tensor.movedim(dim, 0) for tensor, dim in pairs]
        are_batched = tuple(dim is not None for dim in dims[1:])
        results = _for_batch(call.op, moved, are_batched, info.batch_size)
        return tuple(results), (0,) * len(results)


def _refuse_second_derivative() -> None:
    recorder = current_frame().recorder
    assert recorder is not None
    recorder.refuse("it takes a second derivative of a loop")


def _inexact(types: Sequence[Type]) -> Positions:
    return tuple(index for index, kind in enumerate(types) if kind.is_inexact())


def _like(block: Block, *more: Type) -> list[Type]:
    return [*block.types_of(block.inputs), *more]


def _growing(first: Positions, reach: Callable[[Positions], Iterable[int]]) -> list[Positions]:
    """Which carries have a derivative, at each of a loop's first steps and then at all later ones.

    Giving the other carries a zero derivative would be wrong: zero times an infinite slope is NaN.
    """
    phases = [first]
    while (grown := tuple(sorted({*phases[-1], *reach(phases[-1])}))) != phases[-1]:
        phases.append(grown)
    return [*phases[:-1][:_MOST_PHASES], phases[-1]]


def _in_phases(blocks: Sequence[Block], first: int = 0) -> Block:
    """A block that picks among `blocks` by the step count, which is its extra last input."""

    def counted(block: Block) -> Block:
        return replace(block, inputs=[*block.inputs, _COUNT], types=block.types | {_COUNT: kind})

    kind = Type((), torch.int64, blocks[0].types[blocks[0].inputs[0]].device)
    if len(blocks) == 1:
        return counted(blocks[0])
    choice = Cond(counted(blocks[0]), _in_phases(blocks[1:], first + 1))
    return recorded(lambda *xs: apply(choice, [xs[-1] == first, *xs]), _like(choice.true))


# ---------------------------------------------------------------- reverse mode


class PullbackBlock(NamedTuple):
    block: Block
    reached: Positions  # the wanted inputs that a gradient reaches. The others get zeros


@functools.lru_cache(256)
def pullback_of(
    block: Block, seeded: Positions, wanted: Positions, used: Positions | None = None
) -> PullbackBlock:
    """The VJP of `block`, as a block that gives the cotangents of the `wanted` inputs.

    It takes the inputs of `block`, then cotangents for the `seeded` results. If `used` is given,
    the cotangents of other results are ignored.
    """
    count = len(block.inputs)
    reached: list[int] = []

    def pull(*tensors: Tensor) -> list[Tensor]:
        results = replay(pruned(block), tensors[:count], apply)
        seeds = dict(zip(seeded, tensors[count:], strict=True))
        pairs = [(results[index], seeds[index]) for index in (seeded if used is None else used)]
        live = [(result, seed) for result, seed in pairs if result.requires_grad]
        inputs = [tensors[index] for index in wanted]
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if live and inputs:
            outputs, cotangents = zip(*live, strict=True)
            # With a graph, torch picks formulas that have derivatives of their own.
            found = torch.autograd.grad(outputs, inputs, cotangents, None, True, allow_unused=True)
        reached.extend(i for i, slope in zip(wanted, found, strict=True) if slope is not None)
        slopes = zip(inputs, found, strict=True)
        return [torch.zeros_like(x) if slope is None else slope for x, slope in slopes]

    seeds = block.types_of(block.results[index] for index in seeded)
    derivative = recorded(pull, _like(block, *seeds), wanted)
    # The forward pass has already run the checks.
    return PullbackBlock(pruned(derivative, keeps_checks=False), tuple(reached))


@functools.lru_cache(256)
def _reverse_of(loop: Loop, seeded: Positions, wanted: Positions) -> Reverse:
    inexact = _inexact(loop.body.types_of(loop.body.inputs[: loop.carried]))
    others = tuple(index for index in wanted if index >= loop.carried)

    def reach(seeded: Positions) -> Positions:
        return pullback_of(loop.body, seeded, inexact + others).reached

    phases = _growing(seeded, lambda seeded: [i for i in reach(seeded) if i < loop.carried])
    seeded = phases[-1]
    wanted = (*[i for i in seeded if i < loop.carried], *[i for i in others if i in reach(seeded)])
    steps = [pullback_of(loop.body, seeded, wanted, used).block for used in phases]
    return Reverse(loop, _in_phases(steps), seeded, wanted, phases[0])


def _pull_back(
    op: Flow, operands: Sequence[Tensor], given: dict[int, Tensor], wanted: Positions
) -> dict[int, Tensor]:
    if isinstance(op, Reverse):
        _refuse_second_derivative()
        return {}
    if isinstance(op, Cond):
        inner = tuple(index - 1 for index in wanted)
        true, false = (pullback_of(side, tuple(given), inner) for side in (op.true, op.false))
        found = apply(Cond(true.block, false.block), [*operands, *given.values()])
        reached = {*true.reached, *false.reached}
        return {i + 1: slope for i, slope in zip(inner, found, strict=True) if i in reached}
    reverse = _reverse_of(op, tuple(given), wanted)
    seeds = [given[i] if i in given else torch.zeros_like(operands[i]) for i in reverse.seeded]
    found = apply(reverse, [*operands, *seeds]) if reverse.wanted else ()
    return {i: slope for i, slope in zip(reverse.wanted, found, strict=True) if i in wanted}


# ---------------------------------------------------------------- forward mode


class _Pushforward(NamedTuple):
    block: Block
    moved: Positions  # the results that have a tangent. The other inexact ones get zeros


@functools.lru_cache(256)
def _pushforward_of(block: Block, given: Positions, used: Positions) -> _Pushforward:
    """The JVP of `block`, as a block that gives the results and then their tangents.

    It takes the inputs, then tangents for the `given` inputs, and ignores those not in `used`.
    """
    count, inexact = len(block.inputs), _inexact(block.types_of(block.results))
    moved: list[int] = []

    def push(*tensors: Tensor) -> list[Tensor]:
        def run(*duals: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            inputs = dict(enumerate(tensors[:count])) | dict(zip(used, duals, strict=True))
            results = replay(pruned(block), [*inputs.values()], apply)
            moved.extend(i for i in inexact if unpack_dual(results[i]).tangent is not None)
            return [results[index] for index in inexact], results

        if not (used and inexact):
            outputs, results = run(*[tensors[index] for index in used])
            return [*results, *map(torch.zeros_like, outputs)]
        tangents = tuple(tensors[count + given.index(index)] for index in used)
        found: Any = torch.func.jvp(run, tuple(tensors[i] for i in used), tangents, has_aux=True)
        return [*found[2], *found[1]]

    types = _like(block, *block.types_of(block.inputs[index] for index in given))
    return _Pushforward(recorded(push, types), tuple(moved))


def _push_forward(op: Flow, operands: Sequence[Tensor], given: dict[int, Tensor]) -> Any:
    types = result_types(op, [*map(type_of, operands)])
    inexact = _inexact(types)
    if isinstance(op, Reverse):
        _refuse_second_derivative()
        found: dict[int, Tensor] = {}
    elif isinstance(op, Cond):
        moving = tuple(index - 1 for index in given)
        true, false = (_pushforward_of(side, moving, moving) for side in (op.true, op.false))
        results = apply(Cond(true.block, false.block), [*operands, *given.values()])
        pairs = zip(inexact, results[len(types) :], strict=True)
        found = {i: tangent for i, tangent in pairs if i in true.moved or i in false.moved}
    else:
        found = _push_through_loop(op, operands, given)
    for index in {*inexact} - found.keys():  # torch refuses None as an inexact result's tangent
        found[index] = SPECIAL_ZEROS(
            types[index].shape, dtype=types[index].dtype, device=types[index].device
        )
    return tuple(found.get(index) for index in range(len(types)))


def _push_through_loop(
    loop: Loop, operands: Sequence[Tensor], given: dict[int, Tensor]
) -> dict[int, Tensor]:
    op, order, moving, moved = _tangent_loop(loop, tuple(given))
    tangents = [given[i] if i in given else torch.zeros_like(operands[i]) for i in moving]
    tensors = [*operands, *tangents, torch.zeros((), dtype=torch.int64, device=operands[0].device)]
    results = apply(op, [tensors[index] for index in order])
    return dict(
        zip(moved, [*results[loop.carried : op.carried - 1], *results[op.carried :]], strict=True)
    )


class _TangentLoop(NamedTuple):
    op: Loop  # its last carry counts the steps
    order: Positions  # each operand's index in [*old operands, *their tangents, step count]
    moving: Positions  # the inputs that have a tangent
    moved: Positions  # the results that have a tangent


@functools.lru_cache(256)
def _tangent_loop(loop: Loop, given: Positions) -> _TangentLoop:
    """`loop` in forward mode: tangents join the carry, the `xs` and the captured tensors."""

    def moved_by(moving: Positions) -> Positions:
        return _pushforward_of(loop.body, moving, moving).moved

    phases = _growing(given, lambda moving: [i for i in moved_by(moving) if i < loop.carried])
    moving, count = phases[-1], len(loop.body.inputs)
    block = _in_phases([_pushforward_of(loop.body, moving, used).block for used in phases])
    origins = [*range(count), *moving]  # the operand that each input belongs with
    groups = [
        [i for i, of in enumerate(origins) if of in part] for part in loop.split(range(count))
    ]
    groups[0].append(len(origins))
    order = tuple(index for group in groups for index in group)
    carried = [index for index in moving if index < loop.carried]
    moved = (*carried, *[index for index in moved_by(moving) if index >= loop.carried])
    inexact, size = _inexact(loop.body.types_of(loop.body.results)), len(loop.body.results)

    def step(*tensors: Tensor) -> list[Tensor]:
        inputs = [tensors[order.index(index)] for index in range(len(order))]
        results = replay(block, inputs, apply)
        tangents = [results[size + inexact.index(index)] for index in moved]
        carry = [*results[: loop.carried], *tangents[: len(carried)], inputs[-1] + 1]
        return [*carry, *tangents[len(carried) :]]

    body = recorded(step, [_like(block)[index] for index in order])
    op = replace(loop, body=body, carried=len(groups[0]), scanned=len(groups[1]))
    return _TangentLoop(op, order, moving, moved)


# ---------------------------------------------------------------- an inner map


@functools.lru_cache(256)
def _batch_of(block: Block, are_batched: tuple[bool, ...], size: int) -> Block:
    """The block for a batch of `size` inputs. Its results all have the batch along dim 0."""

    def run(*tensors: Tensor) -> list[Tensor]:
        dims = (0, *[0 if is_batched else None for is_batched in are_batched])
        anchor = torch.zeros(size)  # vmap needs one batched argument
        each = torch.vmap(lambda _, *inputs: replay(pruned(block), inputs, apply), dims)
        return each(anchor, *tensors) if block.results else []

    pairs = zip(block.types_of(block.inputs), are_batched, strict=True)
    return recorded(run, [t._replace(shape=(size, *t.shape)) if b else t for t, b in pairs])


def _along(flags: Tensor, tensor: Tensor) -> Tensor:
    return flags.reshape(-1, *[1] * (tensor.dim() - 1))


def _only_where(flags: Tensor, tensors: Sequence[Tensor], are_batched: Sequence[bool]) -> Any:
    """Give unflagged rows the values of a flagged one, since their own could make an op raise."""
    donor = flags.long().argmax(0, keepdim=True)
    pairs = zip(tensors, are_batched, strict=True)
    return [t.where(_along(flags, t), t[donor].detach()) if b else t for t, b in pairs]


def _for_batch(
    op: Flow, operands: Sequence[Tensor], are_batched: tuple[bool, ...], size: int
) -> list[Tensor]:
    if isinstance(op, Cond):
        return _cond_for_batch(op, operands, are_batched, size)
    loop = op.loop if isinstance(op, Reverse) else op
    count, end = len(loop.body.inputs), loop.carried + loop.scanned
    needed = {*range(end), *range(count, len(operands)), *getattr(op, "wanted", ())}
    pairs = enumerate(zip(operands, are_batched, strict=True))
    operands = [t if b or i not in needed else t.expand(size, *t.shape) for i, (t, b) in pairs]
    flags = tuple(is_batched or index in needed for index, is_batched in enumerate(are_batched))
    carry, xs, captured = loop.split(operands[:count])
    batched = _loop_for_batch(loop, flags[:count], size)
    shift = batched.carried - loop.carried  # a while loop gains a carry: does any row go on?
    inputs = [*[carry[0].any()] * shift, *carry, *[x.movedim(0, 1) for x in xs], *captured]
    if isinstance(op, Loop):
        found = apply(batched, inputs)[shift:]
        return [*found[: loop.carried], *[y.movedim(1, 0) for y in found[loop.carried :]]]
    pairs_of_seeds = [p for p in zip(op.seeded, operands[count:], strict=True) if p[0] in op.given]
    seeds = {i + shift: t if i < loop.carried else t.movedim(0, 1) for i, t in pairs_of_seeds}
    slopes = _pull_back(batched, inputs, seeds, tuple(index + shift for index in op.wanted))
    found = [slopes.get(i + shift, torch.zeros_like(inputs[i + shift])) for i in op.wanted]
    positions = zip(op.wanted, found, strict=True)
    return [t.movedim(1, 0) if loop.carried <= i < end else t for i, t in positions]


@functools.lru_cache(256)
def _loop_for_batch(loop: Loop, are_batched: tuple[bool, ...], size: int) -> Loop:
    body = _batch_of(loop.body, are_batched, size)
    if loop.steps is not None:
        return replace(loop, body=body)

    def step(_: Tensor, *inputs: Tensor) -> list[Tensor]:
        results = replay(body, _only_where(going := inputs[0], inputs, are_batched), apply)
        pairs = zip(results, inputs, strict=False)
        carry = [new.where(_along(going, new), old) for new, old in pairs]
        return [carry[0].any(), *carry]

    types = _like(body)
    return Loop(recorded(step, [types[0]._replace(shape=()), *types]), loop.carried + 1)


@functools.lru_cache(256)
def _zeros_like(block: Block) -> Block:
    types = block.types_of(block.results)
    return recorded(lambda *_: [kind.filled(0) for kind in types], _like(block))


def _cond_for_batch(
    op: Cond, operands: Sequence[Tensor], are_batched: tuple[bool, ...], size: int
) -> list[Tensor]:
    sides = [_batch_of(side, are_batched[1:], size) for side in (op.true, op.false)]
    predicate, *inputs = operands
    if not are_batched[0]:
        return [*apply(Cond(*sides), operands)]
    true, false = (
        apply(
            Cond(side, _zeros_like(side)),
            [flags.any(), *_only_where(flags, inputs, are_batched[1:])],
        )
        for side, flags in zip(sides, (predicate, ~predicate), strict=True)
    )
    return [a.where(_along(predicate, a), b) for a, b in zip(true, false, strict=True)]
