"""Runs a record for all examples of a chunk: loops in Python, and all else in kernels.

A mapped tensor has its examples along dim 0. A tiny one is packed: flat, with them along dim 1.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.staging.blocks import Block, Branches, Form, Instruction, Scan, filled_in
from treevmap.staging.lanes import is_packed
from treevmap.staging.launches import FEWEST_ROWS, Kernel, Steps, kernel_of, rows_dim
from treevmap.staging.ops import is_random_op
from treevmap.staging.tracing import can_mask, is_straight

_STEPS_PER_COPY = 16  # copying fewer at once would use only a part of each cache line
_FREE_ROWS = 4096  # so many take an accelerator no longer than one does


class Unexpected(Exception):
    """An example has a bad index, or another value than the one that Python read."""


def packed(rows: Tensor, form: Form, dim: int = 0) -> Tensor:
    """`rows` has the examples along `dim`, and what one example holds after it."""
    if not is_packed(form):
        return rows
    return rows.reshape(*rows.shape[: dim + 1], math.prod(form.shape)).mT


def unpacked(tensor: Tensor, form: Form) -> Tensor:
    if not is_packed(form):
        return tensor
    return tensor.mT.view(*tensor.shape[:-2], tensor.shape[-1], *form.shape)


@functools.lru_cache(128)
def _parts(block: Block) -> list[tuple[Instruction, bool]]:
    """The instructions, with each stretch of straight ones as one whose op is a block.

    A flag says whether a compiler may have it.
    """
    parts, needed = [], {*block.results}
    for is_kernel, group in itertools.groupby(reversed(block.instructions), is_straight):
        instructions = [*group][::-1]
        for stretch in (
            [instructions]
            if is_kernel
            else [[instruction] for instruction in reversed(instructions)]
        ):
            made = [variable for instruction in stretch for variable in instruction.outputs]
            used = dict.fromkeys(
                variable for instruction in stretch for variable in instruction.inputs()
            )
            inputs, results = (
                [variable for variable in used if variable not in made],
                [s for s in made if s in needed],
            )
            needed.update(inputs)
            if is_kernel or is_random_op(stretch[0].op):
                forms = {variable: block.forms[variable] for variable in (*inputs, *made)}
                part = Block(
                    inputs=inputs, draws={}, instructions=stretch, results=results, forms=forms
                )
                parts.append((Instruction(part, (inputs,), {}, tuple(results)), is_kernel))
            else:
                parts.append((stretch[0], True))
    return parts[::-1]


class Runner:
    """Its methods take `anchor`, which has an entry for each example that they run."""

    def __init__(self, compiler: Any, is_eager: bool = False) -> None:
        self.compiler, self.is_eager = compiler, is_eager
        self.checks: list[Tensor] = []

    def run(
        self, block: Block, inputs: Sequence[Tensor], count: int, compiles: bool
    ) -> list[Tensor]:
        """From and to unpacked tensors. Without `compiles`, only loop bodies are compiled."""
        forms = [block.forms[variable] for variable in block.inputs]
        everywhere = [form for form in block.forms.values() if form.mapped]
        anchor = torch.zeros(
            count, dtype=torch.bool, device=everywhere[0].device if everywhere else "cpu"
        )
        results = self._block(block, [*map(packed, inputs, forms)], anchor, compiles)
        if self.checks:
            self._count(anchor)
        forms = [block.forms[variable] for variable in block.results]
        return [unpacked(*pair).contiguous() for pair in zip(results, forms, strict=True)]

    def _count(self, flags: Tensor) -> int:
        """How many flags are set. As this waits for the device, it also reads the checks."""
        count, checks, self.checks = flags.count_nonzero(), self.checks, []
        if checks:
            count = count.where(torch.stack([c.to(count.device) for c in checks]).all(), -1)
        if (found := int(count)) < 0:
            raise Unexpected
        return found

    def _launcher(self, kernel: Kernel, anchor: Tensor) -> Callable[..., list[Tensor]]:
        """For launches on contiguous tensors whose shapes stay the same."""
        run = kernel.eager if self.is_eager else kernel.launcher(len(anchor))

        def launch(*inputs: Tensor) -> list[Tensor]:
            results, checks = run(anchor, *inputs)
            self.checks += checks
            return [*results]

        return launch

    def _block(
        self, block: Block, inputs: Sequence[Tensor], anchor: Tensor, compiles: bool
    ) -> list[Tensor]:
        values = dict(zip(block.inputs, inputs, strict=True))
        values.update(zip(block.draws, [d[0] for d in _drawn(block, 1, len(anchor))], strict=True))
        for instruction, may_compile in _parts(block):
            args, op = filled_in(instruction.args, values.__getitem__), instruction.op
            forms = filled_in(instruction.args, block.forms.__getitem__)
            wanted = [block.forms[variable] for variable in instruction.outputs]
            if type(op) is Block:
                compiler = self.compiler if compiles and may_compile else None
                outputs = self._launcher(kernel_of(op, compiler, None), anchor)(*args[0])
            elif type(op) is Branches:
                outputs = self._branches(op, args, forms, wanted, anchor, compiles)
            elif type(op) is Scan:
                outputs = self._scan(op, args, forms, wanted, anchor, compiles)
            else:
                state = [*map(_for_all, args[0], forms[0], itertools.repeat(len(anchor)))]
                outputs = self._while(op.body, state, args[1], anchor, self._count(state[0]))
            values.update(zip(instruction.outputs, outputs, strict=True))
        return [values[variable] for variable in block.results]

    def _results(
        self, block: Block, inputs: Sequence[Tensor], anchor: Tensor, compiles: bool
    ) -> list[Tensor]:
        """Each with rows."""
        pairs = zip(self._block(block, inputs, anchor, compiles), block.results, strict=True)
        return [_for_all(result, block.forms[variable], len(anchor)) for result, variable in pairs]

    def _branches(
        self,
        op: Branches,
        args: Any,
        forms: Any,
        wanted: list[Form],
        anchor: Tensor,
        compiles: bool,
    ) -> list[Tensor]:
        """Each branch runs for its own examples only."""
        predicate = _for_all(args[0], forms[0], len(anchor))[0]
        count, found = self._count(predicate), []
        order = predicate.logical_not().argsort(stable=True)
        parts = order.split([count, len(order) - count])
        for block, inputs, given, rows in zip(op.blocks(), args[1:], forms[1:], parts, strict=True):
            if len(rows):
                inputs = [
                    _for_all(tensor, form, len(order)) if block.forms[variable].mapped else tensor
                    for tensor, form, variable in zip(inputs, given, block.inputs, strict=True)
                ]
                inputs = _taken(inputs, block, rows) if len(rows) < len(order) else inputs
                found.append(self._results(block, inputs, anchor[: len(rows)], compiles))
        columns, inverse = zip(*found, strict=True), order.argsort()
        return [
            torch.cat([part.to(form.dtype) for part in parts], rows_dim(form)).index_select(
                rows_dim(form), inverse.to(form.device)
            )
            for parts, form in zip(columns, wanted, strict=True)
        ]

    def _scan(
        self, op: Scan, args: Any, forms: Any, wanted: list[Form], anchor: Tensor, compiles: bool
    ) -> list[Tensor]:
        body, steps, count = op.body, op.steps, len(anchor)
        carry = _dense([*map(_for_all, args[0], forms[0], itertools.repeat(count))])
        captured, carried = _dense(args[2]), len(body.results) - op.stacked
        compiles = compiles or len(steps) > 1
        is_one_kernel = len(steps) > 1 and all(map(is_straight, body.instructions))
        loop = Steps(carried, len(args[1]), is_while=False)
        kernel = kernel_of(body, self.compiler, loop) if is_one_kernel else None
        size = 1 if kernel is None else kernel.steps
        slabs = []
        for xs, form, variable in zip(args[1], forms[1], body.inputs[len(carry) :], strict=False):
            xs = unpacked(_for_all(xs, form, count), form._replace(mapped=True))
            xs = xs.narrow(2, min(steps[0], steps[-1]), len(steps))
            xs = xs.flip(2) if steps.step < 0 else xs
            slabs.append(_slabs(packed(xs.movedim(2, 0), body.forms[variable], 1), size))
        numbers = torch.arange(-(-len(steps) // size) * size, device=anchor.device)
        launch, ys = None if kernel is None else self._launcher(kernel, anchor), []
        for counts, *xs in zip((numbers < len(steps)).view(-1, size), *slabs, strict=True):
            if kernel is None or launch is None:
                inputs = [*carry, *[x[0] for x in xs], *captured]
                results = self._results(body, inputs, anchor, compiles)
                results[carried:] = [y[None] for y in results[carried:]]
            else:
                flags = [counts] * kernel.is_masked
                results = launch(*carry, *xs, *captured, *_drawn(body, size, count), *flags)
            carry = results[:carried]
            ys.append(results[carried:])
        for index, column in enumerate(zip(*ys, strict=True), carried):
            form = body.forms[body.results[index]]._replace(mapped=True)
            each = -(-_STEPS_PER_COPY // size)
            parts = [torch.cat(column[i : i + each]) for i in range(0, len(column), each)]
            parts[-1] = parts[-1][: len(steps) - size * each * (len(parts) - 1)]
            stacked = torch.cat([unpacked(part, form).movedim(0, 2) for part in parts], 2)
            carry.append(packed(stacked.flip(2) if steps.step < 0 else stacked, wanted[index]))
        return carry

    def _while(
        self, body: Block, state: list[Tensor], captured: list[Tensor], anchor: Tensor, active: int
    ) -> list[Tensor]:
        """Finished examples go along, masked, and are left out once they are half of all."""
        loop = Steps(len(state), 0, is_while=True)
        kernel = kernel_of(body, self.compiler, loop) if can_mask(body) and active else None
        dims = [rows_dim(body.forms[variable]) for variable in body.inputs[: len(state)]]
        state, captured, left_out = _dense(state), _dense(captured), []
        launch = None if kernel is None else self._launcher(kernel, anchor)
        while active:
            count = len(anchor)
            is_worth_it = 2 * active <= count and count > (
                FEWEST_ROWS if anchor.is_cpu else _FREE_ROWS
            )
            if active < count and (kernel is None or is_worth_it):
                kept = active if kernel is None else max(active, FEWEST_ROWS)
                order = state[0][0].logical_not().argsort(stable=True)
                left_out.append((order, _taken(state, body, order[kept:])))
                inputs, anchor = _taken([*state, *captured], body, order[:kept]), anchor[:kept]
                state, captured = inputs[: len(state)], inputs[len(state) :]
                launch = None if kernel is None else self._launcher(kernel, anchor)
            if kernel is None or launch is None:
                state = self._results(body, [*state, *captured], anchor, True)
            else:
                state = launch(*state, *captured, *_drawn(body, kernel.steps, len(anchor)))
            active = self._count(state[0])
        for order, finished in reversed(left_out):
            inverse = torch.empty_like(order).index_copy_(
                0, order, torch.arange(len(order), device=order.device)
            )
            state = _taken(
                [*map(torch.cat, zip(state, finished, strict=True), dims)], body, inverse
            )
        return state


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _for_all(tensor: Tensor, form: Form, count: int) -> Tensor:
    if form.mapped:
        return tensor
    return packed(tensor.expand(count, *form.shape), form._replace(mapped=True))


def _taken(inputs: Sequence[Tensor], block: Block, rows: Tensor) -> list[Tensor]:
    pairs = zip(inputs, map(block.forms.__getitem__, block.inputs), strict=False)
    return [t.index_select(rows_dim(f), rows.to(t.device)) if f.mapped else t for t, f in pairs]


def _slabs(steps: Tensor, size: int) -> Iterator[Tensor]:
    """`size` steps at a time, contiguous. The last step repeats, to fill the last slab."""
    for part in steps.split(size * -(-_STEPS_PER_COPY // size)):
        if missing := -len(part) % size:
            part = torch.cat([part, part[-1:].expand(missing, *part.shape[1:])])
        yield from part.contiguous().split(size)


def _drawn(block: Block, steps: int, count: int) -> list[Tensor]:
    tensors = []
    for variable, draw in block.draws.items():
        form = block.forms[variable]
        shape = (math.prod(form.shape), count) if is_packed(form) else (count, *form.shape)
        tensors.append(
            draw.fill(torch.empty(steps, *shape, dtype=form.dtype, device=form.device), *draw.args)
        )
    return tensors
