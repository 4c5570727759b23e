"""Runs a block for all examples: parts of it as native kernels, and the rest op by op."""

import enum
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_autocast
from treevmap.compat.operators import Op
from treevmap.compat.tensors import has_storage
from treevmap.compile.batched import Batched, Compiler, by_compiler, by_torch, is_for_compiler
from treevmap.compile.derivatives import pullback_of
from treevmap.compile.ir import (
    DETACH,
    FLOW,
    NO_GRAD,
    Block,
    Cond,
    Instruction,
    Loop,
    Reverse,
    Var,
    loop_of,
    pruned,
)
from treevmap.compile.native.kernels import Launch, kernel_of
from treevmap.compile.native.support import LARGEST, can_lower, is_view
from treevmap.core.frame import in_new_frame
from treevmap.seeds.rejection import Repeat

_LARGEST_OUTSIDE_LOOP = 64  # entries. On larger tensors, torch's own kernels are faster
_MOST_KEPT = 256 << 20  # bytes of activations, in loops that run step by step
_MOST_SLOPES = 1 << 22  # most entries of per-example gradients of shared tensors held at once


class _Way(enum.Enum):
    """How a part of a block runs."""

    NATIVE = enum.auto()  # as one native kernel
    FLOW = enum.auto()  # a branch or a loop, step by step in Python
    COMPILER = enum.auto()  # through the compiler, such as torch.compile
    TORCH = enum.auto()  # op by op


class _Part(NamedTuple):
    block: Block
    kind: _Way


@functools.lru_cache(256)
def _parts_of(block: Block, may_be_native: bool, may_compile: bool) -> list[_Part]:
    """Stretches of instructions that run in the same way."""
    block = pruned(block)
    loops = [loop_of(instruction.op) for instruction in block.instructions]
    lengths = {loop.steps for loop in loops if loop is not None} - {None}

    def kind_of(instruction: Instruction) -> tuple[_Way, object]:
        is_flow, loop = type(instruction.op) in FLOW, loop_of(instruction.op)
        types = block.types_of([*instruction.inputs(), *instruction.outputs])
        if may_be_native and loop is not None and loop.steps is not None:
            # A scan has a kernel of its own, which takes the number of steps as an argument.
            is_native = can_lower(instruction, block.types, LARGEST, has_any_length=True)
            return _Way.NATIVE if is_native else _Way.FLOW, instruction.outputs
        is_per_step = any(not lengths.isdisjoint(kind.shape) for kind in types)
        largest = 0 if is_per_step else _LARGEST_OUTSIDE_LOOP
        largest = LARGEST if is_flow or type(instruction.op) is Repeat else largest
        if may_be_native and largest and can_lower(instruction, block.types, largest):
            return _Way.NATIVE, None
        if is_flow:
            return _Way.FLOW, instruction.outputs
        is_compiled = may_compile and not is_per_step and is_for_compiler(instruction, block)
        return _Way.COMPILER if is_compiled else _Way.TORCH, None

    kinds = [*map(kind_of, block.instructions)]
    for index in reversed(range(len(kinds) - 1)):  # a view costs nothing where it is used
        if (
            type(op := block.instructions[index].op) is Op
            and is_view(op)
            and kinds[index + 1] == (_Way.COMPILER, None)
        ):
            kinds[index] = kinds[index + 1]
    groups = itertools.groupby(zip(kinds, block.instructions, strict=True), lambda pair: pair[0])
    stretches = [(kind, [pair[1] for pair in group]) for (kind, _), group in groups]
    parts, needed = [], {*block.results}
    for kind, instructions in reversed(stretches):
        made = [var for instruction in instructions for var in instruction.outputs]
        used = dict.fromkeys(var for instruction in instructions for var in instruction.inputs())
        is_flow = len(instructions) == 1 and type(instructions[0].op) in FLOW
        inputs = [var for var in used if var not in made]
        results = made if is_flow else [var for var in made if var in needed]
        needed.update(inputs)
        part = Block(inputs, instructions, results, block.types, block.default_dtype)
        parts.append(_Part(part, kind if _is_worth(kind, part, may_be_native) else _Way.TORCH))
    return parts[::-1]


def _is_worth(kind: _Way, part: Block, is_default_compiler: bool) -> bool:
    """Whether compiling the part gains over torch's own kernels."""
    ops = [step.op for step in part.instructions if not is_view(step.op)]
    if kind is _Way.NATIVE:
        return len(ops) > 1 or any(type(op) in (*FLOW, Repeat) for op in ops)
    if kind is _Way.COMPILER and is_default_compiler:  # it gains by fusing pointwise ops
        return sum(type(op) is Op and torch.Tag.pointwise in op.tags for op in ops) > 2
    return True


class BlockRunner:
    """Runs blocks. Parts without a native kernel go to `compiler`. If that is None, all is eager.

    Parts that need gradients go to `compiler` only if `compiles_backward`, because torch cannot
    differentiate a compiled backward pass.
    """

    def __init__(self, compiler: Compiler | None, compiles_backward: bool = False) -> None:
        self.compiler, self.compiles_backward = compiler, compiles_backward
        self.may_be_native, self.kept = compiler is torch.compile, 0

    def run(self, block: Block, inputs: Sequence[Batched], count: int) -> list[Batched]:
        values: dict[Var, Batched] = dict(zip(block.inputs, inputs, strict=True))
        for part, kind in _parts_of(block, self.may_be_native, self.compiler is not None):
            operands = [values[var] for var in part.inputs]
            results = self._native(part, operands, count) if kind is _Way.NATIVE else None
            if results is None:
                results = self._without_kernel(part, kind, operands, count)
            values.update(zip(part.results, results, strict=True))
        return [values[var] for var in block.results]

    def _without_kernel(
        self, part: Block, kind: _Way, operands: list[Batched], count: int
    ) -> list[Batched]:
        if kind is _Way.COMPILER and (self.compiles_backward or not _trainable(operands)):
            assert self.compiler is not None
            return by_compiler(self.compiler, part, operands, count)
        if not any(type(step.op) in FLOW for step in part.instructions):
            return by_torch(part, operands, count)
        if len(part.instructions) > 1:
            return BlockRunner(None).run(part, operands, count)
        ((op, args, _, _),) = part.instructions
        inputs = [operands[part.inputs.index(var)] for var in args]
        run: Any = {Cond: self._cond, Loop: self._loop, Reverse: self._reverse}[type(op)]
        return [*run(op, inputs, count)]

    def _native(self, part: Block, operands: list[Batched], count: int) -> list[Batched] | None:
        """Run `part` as a native kernel. None if it has no kernel after all."""
        trainable = _trainable(operands)
        # Skip the kernel if a large weight needs grad: it would hold a gradient for each example.
        if any(not x.has_rows and x.tensor.numel() > LARGEST for x in trainable):
            return None
        if (launch := kernel_of(part, tuple(x.has_rows for x in operands))) is None:
            return None
        if trainable:
            return _BlockCall(self, part, operands, count, launch).with_gradients(operands)
        return [Batched(tensor, True) for tensor in launch([x.tensor for x in operands], count)]

    def _step(self, body: Block, inputs: list[Batched], count: int) -> list[Batched]:
        """Run one step of a loop. Steps keep their graph until they hold `_MOST_KEPT` bytes.

        Later steps are recomputed in backward, which costs a third more.
        """
        if self.compiler is None or not _trainable(inputs):
            return self.run(body, inputs, count)
        self.kept += _bytes_of(body) * count
        if self.kept <= _MOST_KEPT:
            return BlockRunner(None).run(body, inputs, count)
        return _BlockCall(self, body, inputs, count).with_gradients(inputs)

    # ------------------------------------------------------------ control flow, step by step

    def _cond(self, op: Cond, operands: list[Batched], count: int) -> list[Batched]:
        """Run each branch only on the examples that take it."""
        flags, inputs = operands[0].rows(count), operands[1:]
        if (taken := int(flags.count_nonzero())) in (0, count):
            return self.run(op.true if taken else op.false, inputs, count)
        order = flags.logical_not().argsort(stable=True)
        sides = [
            [x.rows(len(rows)) for x in self.run(side, [x.take(rows) for x in inputs], len(rows))]
            for side, rows in zip(
                (op.true, op.false), order.split([taken, count - taken]), strict=True
            )
        ]
        inverse = order.argsort()
        return [Batched(torch.cat(pair), True).take(inverse) for pair in zip(*sides, strict=True)]

    def _loop(
        self, op: Loop, operands: list[Batched], count: int, tape: list[Any] | None = None
    ) -> list[Batched]:
        """Run a loop. Each step appends its rows (None for all) and inputs to `tape`, if given."""
        carry, xs, captured = op.split(operands)
        if op.steps is None:
            return self._while(op, carry, captured, count, tape)
        ys, columns = [], [x.unbind() for x in xs]
        for step in range(op.steps)[:: -1 if op.reverse else 1]:
            inputs = [*carry, *[column[step] for column in columns], *captured]
            if tape is not None:
                tape.append((None, inputs))
            results = self._step(op.body, inputs, count)
            carry = results[: op.carried]
            ys.append(results[op.carried :])
        return carry + [_stacked(y, count, op.reverse) for y in zip(*ys, strict=True)]

    def _while(
        self,
        op: Loop,
        carry: list[Batched],
        captured: list[Batched],
        count: int,
        tape: list[Any] | None,
    ) -> list[Batched]:
        """Examples leave the batch as they finish."""
        rows = torch.arange(count, device=carry[0].tensor.device)
        finished: list[list[Tensor]] = []
        while True:
            flags = carry[0].rows(len(rows))
            if (going := int(flags.count_nonzero())) < len(rows):
                order = flags.logical_not().argsort(stable=True)
                stay, leave = order[:going], order[going:]
                finished.append([rows[leave], *[x.take(leave).rows(len(leave)) for x in carry]])
                if not going:
                    break
                rows = rows[stay]
                carry, captured = ([x.take(stay) for x in part] for part in (carry, captured))
            if tape is not None:
                tape.append((rows, [*carry, *captured]))
            carry = self._step(op.body, [*carry, *captured], len(rows))
        numbers, *columns = map(torch.cat, zip(*finished, strict=True))
        inverse = numbers.argsort()
        return [Batched(column, True).take(inverse) for column in columns]

    def _reverse(self, op: Reverse, operands: list[Batched], count: int) -> list[Batched]:
        loop, size = op.loop, len(op.loop.body.inputs)
        tape: list[tuple[Tensor | None, list[Batched]]] = []
        self._loop(loop, operands[:size], count, tape)
        carried = sum(index < loop.carried for index in op.wanted)
        scanned = sum(loop.carried <= index < loop.carried + loop.scanned for index in op.wanted)
        carry = [seed.rows(count) for seed in operands[size : size + carried]]
        columns = [
            seed.unbind()[:: 1 if loop.reverse else -1] for seed in operands[size + carried :]
        ]
        totals = [torch.zeros_like(operands[i].rows(count)) for i in op.wanted[carried + scanned :]]
        of_xs, done = [], torch.zeros(count, dtype=torch.int64, device=operands[-1].tensor.device)
        for step, (rows, inputs) in enumerate(reversed(tape)):
            seeds = [Batched(seed if rows is None else seed[rows], True) for seed in carry]
            running = count if rows is None else len(rows)
            seeds += [
                *[c[step] for c in columns],
                Batched(done if rows is None else done[rows], True),
            ]
            found = self.run(op.step, [*inputs, *seeds], running)
            done = done + 1 if rows is None else done.index_put((rows,), done[rows] + 1)
            of_xs.append(found[carried : carried + scanned])
            new = [x.rows(running) for x in found]
            pairs = zip(carry, new, strict=False)
            carry = [b if rows is None else a.index_copy(0, rows, b) for a, b in pairs]
            pairs = zip(totals, new[carried + scanned :], strict=True)
            totals = [a + b if rows is None else a.index_add(0, rows, b) for a, b in pairs]
        stacked = [_stacked(x, count, not loop.reverse) for x in zip(*of_xs, strict=True)]
        return [*[Batched(t, True) for t in carry], *stacked, *[Batched(t, True) for t in totals]]


def _stacked(steps: Sequence[Batched], count: int, reverse: bool) -> Batched:
    rows = [step.rows(count) for step in steps]
    return Batched(torch.stack(rows[::-1] if reverse else rows, 1), True)


@functools.lru_cache(256)
def _bytes_of(block: Block) -> int:
    """The bytes that one example's run of `block` allocates."""
    made = [var for step in block.instructions if not is_view(step.op) for var in step.outputs]
    return sum(kind.numel() * kind.dtype.itemsize for kind in block.types_of(made))


def _trainable(operands: Sequence[Batched]) -> list[Batched]:
    return [x for x in operands if x.tensor.requires_grad] if torch.is_grad_enabled() else []


# ---------------------------------------------------------------- backward() outside the map


class _BlockCall:
    """Runs a block, natively if it has a `launch`, and saves only the inputs for backward."""

    def __init__(
        self,
        runner: BlockRunner,
        block: Block,
        inputs: Sequence[Batched],
        count: int,
        launch: Launch | None = None,
    ) -> None:
        self.runner, self.block, self.count, self.launch = runner, block, count, launch
        self.are_batched = [x.has_rows for x in inputs]

    def with_gradients(self, inputs: Sequence[Batched]) -> list[Batched]:
        results = _BlockFunction.apply(self, *[x.tensor for x in inputs])  # type: ignore[no-untyped-call]
        return [Batched(tensor, True) for tensor in results]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.launch is not None:
            return self.launch(tensors, self.count)
        inputs = [*map(Batched, map(Tensor.detach, tensors), self.are_batched)]
        return [x.rows(self.count) for x in self.runner.run(self.block, inputs, self.count)]

    def backward(
        self, tensors: Sequence[Tensor], given: dict[int, Tensor], wanted: tuple[int, ...]
    ) -> dict[int, Tensor]:
        inputs = [*map(Batched, tensors, self.are_batched)]
        is_second = torch.is_grad_enabled() or any(type(s.op) is Reverse for s in self.block.walk())
        is_native = self.launch is not None and all(map(has_storage, given.values()))
        pull = self._by_pullback if is_native and not is_second else self._by_autograd
        with no_autocast():
            return pull(inputs, given, wanted)

    def _by_pullback(
        self, inputs: list[Batched], given: dict[int, Tensor], wanted: tuple[int, ...]
    ) -> dict[int, Tensor]:
        """Get the gradients by running the block's recorded pullback.

        A shared tensor's gradient is summed over the examples in an order independent of threads.
        """
        block, reached = pullback_of(self.block, tuple(given), wanted)
        operands = [*inputs, *[Batched(tensor, True) for tensor in given.values()]]
        shared = sum(inputs[i].tensor.numel() for i in wanted if not inputs[i].has_rows)
        size, columns = max(_MOST_SLOPES // max(shared, 1), 64), []
        for start in range(0, self.count, size):
            count = min(size, self.count - start)
            slopes = self.runner.run(block, [x.narrow(start, count) for x in operands], count)
            pairs = zip(wanted, [slope.rows(count) for slope in slopes], strict=True)
            columns.append([t if inputs[i].has_rows else t.sum(0, keepdim=True) for i, t in pairs])
        found = {}
        for index, parts in zip(wanted, zip(*columns, strict=True), strict=True):
            slope = parts[0] if len(parts) == 1 else torch.cat(parts)
            slope = slope if inputs[index].has_rows else slope.sum(0)
            # An input that only untaken branches read gets None rather than zeros. As in eager
            # code, the backward of the op that made it then does not run.
            may_skip = not (inputs[index].tensor.is_leaf or _always_reads(self.block, index))
            is_unused = may_skip and not slope.any()
            if index in reached and not is_unused:
                found[index] = slope
        return found

    def _by_autograd(
        self, inputs: list[Batched], given: dict[int, Tensor], wanted: tuple[int, ...]
    ) -> dict[int, Tensor]:
        """Get the gradients by running the block again under autograd.

        A matrix product then sums a shared weight's gradient over the rows directly.
        """
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # One input may be computed from another. Views keep `grad` from following that path.
            inputs = [x._replace(tensor=x.tensor.view_as(x.tensor)) for x in inputs]
            results = [
                x.rows(self.count) for x in BlockRunner(None).run(self.block, inputs, self.count)
            ]
        if not (
            live := [(results[i], seed) for i, seed in given.items() if results[i].requires_grad]
        ):
            return {}
        outputs, seeds = zip(*live, strict=True)
        tensors = [inputs[index].tensor for index in wanted]
        found = torch.autograd.grad(outputs, tensors, seeds, None, creates_graph, allow_unused=True)
        return dict(zip(wanted, found, strict=True))


@functools.lru_cache(256)
def _varying(block: Block, are_trainable: tuple[bool, ...]) -> set[Var]:
    """The variables that a gradient may reach."""
    found = {*itertools.compress(block.inputs, are_trainable)}
    for step in block.instructions:
        if step.op not in (DETACH, NO_GRAD) and not found.isdisjoint(step.inputs()):
            found.update(var for var in step.outputs if block.types[var].is_inexact())
    return found


@functools.lru_cache(256)
def _always_reads(block: Block, index: int) -> bool:
    """Whether the input at `index` is used outside of all branches and while loops."""

    def reads(step: Instruction, place: int) -> bool:
        if type(op := step.op) is Loop and place >= op.carried:
            return op.steps is not None and _always_reads(op.body, place)
        return type(op) is not Cond

    var = block.inputs[index]
    uses = [
        (step, i) for step in block.instructions for i, v in enumerate(step.inputs()) if v == var
    ]
    return var in block.results or any(reads(*use) for use in uses)


class _BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _BlockCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        results, varying = call.forward(tensors), _varying(call.block, ctx.needs_input_grad[1:])
        pairs = zip(results, call.block.results, strict=True)
        ctx.mark_non_differentiable(*[tensor for tensor, var in pairs if var not in varying])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        wanted = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed)
        given = {index: tensor for index, tensor in enumerate(cotangents) if tensor is not None}
        tensors = ctx.saved_tensors
        found = in_new_frame(True, ctx.call.backward, tensors, given, wanted) if given else {}
        return None, *[found.get(index) for index in range(len(tensors))]
