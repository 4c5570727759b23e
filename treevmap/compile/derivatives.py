"""The derivative of a block is a block, and so is a block for a batch of inputs.

Each is found by running the block again under torch's own transform, while that is recorded. So the
formulas of single ops are torch's, and only control flow needs rules here.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.graph import apply_by_torch
from treevmap.compat.transforms import current_level, forward_ad_is_on
from treevmap.compile.ir import Block, Cond, Loop, Reverse, Type, pruned, result_types, type_of
from treevmap.compile.recorder import writable_copy
from treevmap.compile.replay import recorded, replay
from treevmap.runtime.frame import current_frame

Flow = Cond | Loop | Reverse
Positions = tuple[int, ...]


class _Call:
    """Not a tuple, which torch's transforms would take apart."""

    def __init__(self, op: Flow, samples: Sequence[Tensor] | None) -> None:
        self.op, self.samples, self.is_grad_enabled = op, samples, torch.is_grad_enabled()


def apply(op: Flow, operands: Sequence[Tensor], samples: Sequence[Tensor] | None = None) -> Any:
    """Record `op`, through whichever transforms are running. `samples` are like its results."""
    call = _Call(op, samples)
    if current_level() is not None:
        return apply_by_torch(FlowFunction, (call, *operands))
    if forward_ad_is_on() or (call.is_grad_enabled and any(t.requires_grad for t in operands)):
        return FlowFunction.apply(call, *operands)  # type: ignore[no-untyped-call]
    return FlowFunction.forward(call, *operands)


class FlowFunction(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *operands: Tensor) -> tuple[Tensor, ...]:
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
    def vmap(info: Any, dims: Any, call: _Call, *operands: Tensor) -> Any:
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


# ---------------------------------------------------------------- reverse mode


class Pullback(NamedTuple):
    block: Block
    reached: Positions  # the wanted inputs that a gradient reaches. The others get zeros


@functools.lru_cache(256)
def pullback_of(block: Block, seeded: Positions, wanted: Positions) -> Pullback:
    """From the inputs and cotangents of the `seeded` results, to those of the `wanted` inputs."""
    count = len(block.inputs)
    reached: list[int] = []

    def pull(*tensors: Tensor) -> list[Tensor]:
        results = replay(pruned(block), tensors[:count], apply)
        pairs = zip([results[index] for index in seeded], tensors[count:], strict=True)
        live = [(result, seed) for result, seed in pairs if result.requires_grad]
        inputs = [tensors[index] for index in wanted]
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if live and inputs:
            outputs, seeds = zip(*live, strict=True)
            # With a graph, torch picks formulas that have derivatives of their own.
            found = torch.autograd.grad(outputs, inputs, seeds, None, True, allow_unused=True)
        reached.extend(i for i, slope in zip(wanted, found, strict=True) if slope is not None)
        slopes = zip(inputs, found, strict=True)
        return [torch.zeros_like(x) if slope is None else slope for x, slope in slopes]

    seeds = block.types_of(block.results[index] for index in seeded)
    return Pullback(recorded(pull, _like(block, *seeds), wanted), tuple(reached))


@functools.lru_cache(256)
def _reverse_of(loop: Loop, seeded: Positions, wanted: Positions) -> Reverse:
    """A carry that no result depends on gets no cotangent, as zero times infinity is NaN."""
    inexact = _inexact(loop.body.types_of(loop.body.inputs[: loop.carried]))
    others = tuple(index for index in wanted if index >= loop.carried)
    while True:
        reached = pullback_of(loop.body, seeded, inexact + others).reached
        grown = tuple(sorted({*seeded, *[index for index in reached if index < loop.carried]}))
        if grown == seeded:
            break
        seeded = grown
    wanted = (*[i for i in seeded if i < loop.carried], *[i for i in others if i in reached])
    return Reverse(loop, pullback_of(loop.body, seeded, wanted).block, seeded, wanted)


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


@functools.lru_cache(256)
def _pushforward_of(block: Block, moving: Positions) -> Block:
    """From the inputs and tangents of the `moving` ones, to the results and their tangents."""
    count, inexact = len(block.inputs), _inexact(block.types_of(block.results))

    def push(*tensors: Tensor) -> list[Tensor]:
        def run(*duals: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            inputs = dict(enumerate(tensors[:count])) | dict(zip(moving, duals, strict=True))
            results = replay(pruned(block), [*inputs.values()], apply)
            return [results[index] for index in inexact], results

        primals = tuple(tensors[index] for index in moving)
        found: Any = torch.func.jvp(run, primals, tensors[count:], has_aux=True)
        return [*found[2], *found[1]]

    return recorded(push, _like(block, *block.types_of(block.inputs[i] for i in moving)))


def _push_forward(op: Flow, operands: Sequence[Tensor], given: dict[int, Tensor]) -> Any:
    types = result_types(op, [*map(type_of, operands)])
    inexact = _inexact(types)
    if isinstance(op, Reverse):
        _refuse_second_derivative()
        found = [types[index].filled(0) for index in inexact]
    elif isinstance(op, Cond):
        moving = tuple(index - 1 for index in given)
        both = Cond(_pushforward_of(op.true, moving), _pushforward_of(op.false, moving))
        found = apply(both, [*operands, *given.values()])[len(types) :] if inexact else []
    else:
        found = _push_through_loop(op, operands, given) if inexact else []
    tangents = dict(zip(inexact, found, strict=True))
    return tuple(tangents.get(index) for index in range(len(types)))


def _push_through_loop(loop: Loop, operands: Sequence[Tensor], given: dict[int, Tensor]) -> Any:
    """The tangents join the carry, the `xs` and the captured tensors."""
    carried = _inexact([*map(type_of, operands[: loop.carried])])
    given = {index: torch.zeros_like(operands[index]) for index in carried} | given
    moving, count = tuple(sorted(given)), len(operands)
    block = _pushforward_of(loop.body, moving)
    origins = [*range(count), *moving]  # the operand that each input belongs to
    groups = loop.split(range(count))
    order = [[i for i, origin in enumerate(origins) if origin in group] for group in groups]
    primals, tangents = (
        range(len(loop.body.results)),
        range(len(loop.body.results), len(block.results)),
    )
    results = [*primals[: loop.carried], *tangents[: len(carried)], *tangents[len(carried) :]]
    inputs = [index for group in order for index in group]
    body = replace(
        block,
        inputs=[block.inputs[index] for index in inputs],
        results=[block.results[index] for index in results],
    )
    tensors = [*operands, *[given[index] for index in moving]]
    op = replace(loop, body=body, carried=len(order[0]), scanned=len(order[1]))
    return apply(op, [tensors[index] for index in inputs])[loop.carried :]


# ---------------------------------------------------------------- an inner map


@functools.lru_cache(256)
def _batch_of(block: Block, are_batched: tuple[bool, ...], size: int) -> Block:
    """Its results all have the batch along dim 0."""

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
    """The other rows get the values of one that has its flag, so they cannot fail on their own."""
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
    shift = batched.carried - loop.carried  # a while loop gains a predicate for all rows
    inputs = [*[carry[0].any()] * shift, *carry, *[x.movedim(0, 1) for x in xs], *captured]
    if isinstance(op, Loop):
        found = apply(batched, inputs)[shift:]
        return [*found[: loop.carried], *[y.movedim(1, 0) for y in found[loop.carried :]]]
    pairs_of_seeds = zip(op.seeded, operands[count:], strict=True)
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
