"""Walks a block, and writes the code of each instruction.

All lanes run all code. The mask `active` says which lanes take the current branch or loop step.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from treevmap.compile.ir import (
    FLOW,
    NO_GRAD,
    Block,
    Cond,
    Expect,
    Instruction,
    Literal,
    Loop,
    Reverse,
    Type,
    Var,
    View,
    filled_in,
    pruned,
)
from treevmap.compile.native import ops
from treevmap.compile.native.arrays import Arena, Array, CallerRows, Scratch, dense
from treevmap.compile.native.code import UNROLLED, Code, Index, Variable, Vector
from treevmap.compile.native.support import decomposition_of, loop_for, rule_for
from treevmap.seeds.rejection import Repeat

ANY_LENGTH = -1  # as a scan's `steps`: the kernel gets the real number at launch
_LONGEST_UNGUARDED = 12  # instructions. Shorter branches run even if no lane takes them


class Lowering:
    """Writes a block's IR. The flag at `stop` ends all threads. The label `exit` ends only one."""

    def __init__(self, code: Code, stop: str, steps: str) -> None:
        self.code, self.arena, self.stop, self.steps = code, Arena(code), stop, steps
        self.active = code.constant(True, torch.bool)
        self.scopes: list[dict[Any, Array]] = []  # what is still needed, in each open block
        self.outputs: dict[Var, Array] = {}  # the caller's tensors for the results of a scan
        self.tapes: list[_Tape] = []

    def fail_if(self, flag: str) -> None:
        self.code.go_on_if(self.code.value(f"xor i1 {flag}, true"), "failed")

    def fail_where(self, flags: Vector) -> None:
        self.fail_if((flags & self.active).any())

    def _leave_if_stopped(self) -> None:
        flag = self.code.value(f"load volatile i64, ptr {self.stop}")
        self.code.go_on_if(self.code.value(f"icmp eq i64 {flag}, 0"), "exit")

    def writable(self, array: Array, *others: Array) -> Array:
        """`array` itself, if nothing else needs its memory. Otherwise a copy."""
        held = [*others, *[value for scope in self.scopes for value in scope.values()]]
        is_free = isinstance(array.storage, Scratch) and all(
            x.storage is not array.storage for x in held
        )
        return (
            array
            if is_free and array.is_dense() and array.numel() > UNROLLED
            else self.arena.copy(array)
        )

    def written(self, array: Array) -> Array:
        """Move a small array back to registers. Call this once all writes to it are done."""
        return self.arena.snapshot(array) if array.numel() <= UNROLLED else array

    # ------------------------------------------------------------ blocks

    def block(self, block: Block, inputs: Sequence[Array]) -> list[Array]:
        block = pruned(block)
        last_use = {
            var: step for step in block.instructions for var in (*step.outputs, *step.inputs())
        }
        last_use = {var: step for var, step in last_use.items() if var not in block.results}
        self.scopes.append(values := dict(zip(block.inputs, inputs, strict=True)))
        for step in block.instructions:
            args, options = filled_in([step.args, step.kwargs], values.__getitem__)
            unused = [var for var in {*step.inputs(), *step.outputs} if last_use.get(var) is step]
            # Release last uses first, so that the op may overwrite them. Control flow keeps its
            # operands, since a loop reads them at each step.
            for var in () if type(step.op) in FLOW else unused:
                values.pop(var, None)
            results = self._instruction(step, block, args, options)
            values.update(
                zip(step.outputs, [results] if isinstance(results, Array) else results, strict=True)
            )
            for var in unused:
                values.pop(var, None)
            del args, options, results  # so that the arena can reuse their memory
        self.scopes.pop()
        return [values[var] for var in block.results]

    def _instruction(self, step: Instruction, block: Block, args: Any, options: Any) -> Any:
        op, types = step.op, block.types_of(step.outputs)
        if type(op) is Literal:
            return ops.constant(self, op.tensor)
        if op is NO_GRAD:
            return args[0]
        if type(op) is View:
            return ops.through_view(op, self, types, *args)
        if type(op) is Expect:
            for index in self.code.grid(args[0].shape):
                self.fail_where(args[0].at(index).compare("ne", op.value))
            return []
        if type(op) is Repeat:
            return self._repeat(loop_for(op, *block.types_of(step.args)), types[0], args)
        if type(op) is Cond:
            return self._cond(op, types, args[0].at(()), args[1:])
        if type(op) in FLOW:
            given = self.outputs if len(self.scopes) == 1 else {}
            pairs = zip(step.outputs, types, strict=True)
            results = [given.get(var) or self.arena.empty(*kind[:2]) for var, kind in pairs]
            (self._loop if type(op) is Loop else self._reverse)(op, args, results)
            return [x if isinstance(x.storage, CallerRows) else self.written(x) for x in results]
        if (rule := rule_for(op)) is not None:
            return rule(self, types, *args, **options)
        inner = decomposition_of(step, block.types)
        assert inner is not None
        return self.block(inner, _arrays_among([*args, *options.values()]))

    # ------------------------------------------------------------ control flow

    @contextlib.contextmanager
    def _only_for(self, flags: Vector, kept: Sequence[Array] = ()) -> Iterator[None]:
        """Run code for some lanes only. The others keep their values in the `kept` arrays."""
        before, self.active = self.active, flags
        self.scopes.append(dict(enumerate(kept)))
        yield
        self.scopes.pop()
        self.active = before

    def _cond(self, op: Cond, types: list[Type], flags: Vector, inputs: list[Array]) -> list[Array]:
        results = [self.arena.empty(kind.shape, kind.dtype) for kind in types]
        for side, lanes in ((op.true, flags), (op.false, ~flags)):
            steps = [*pruned(side).walk()]
            is_long = len(steps) > _LONGEST_UNGUARDED or any(type(s.op) in FLOW for s in steps)
            active = self.active & lanes
            guard = self.code.only_if(active.any()) if is_long else contextlib.nullcontext()
            with guard, self._only_for(active):
                for result, value in zip(results, self.block(side, inputs), strict=True):
                    result.copy_from(value, None if side is op.true else lanes)
        return [*map(self.written, results)]

    def _read(self, carry: Sequence[Array]) -> list[Array]:
        return [*map(self.written, carry)]

    def _assign(self, carry: list[Array], new: Sequence[Array], flags: Vector | None) -> None:
        """Assign all values at once, since a new one may be a view of an old one."""
        storages = [array.storage for array in carry]
        pairs = zip(new, carry, strict=True)
        safe = [
            self.arena.snapshot(x) if x.storage in storages and x != own else x for x, own in pairs
        ]
        for target, value in zip(carry, safe, strict=True):
            target.copy_from(value, flags)

    def _slices(self, xs: Sequence[Array], position: Index) -> list[Array]:
        parts = [x.select(position) for x in xs]
        return [self.arena.snapshot(x) if isinstance(x.storage, CallerRows) else x for x in parts]

    def _length(self, loop: Loop) -> Index:
        return self.steps if loop.steps == ANY_LENGTH else loop.steps or 0

    def _position(self, step: Index, count: Index, reverse: bool) -> Index:
        code = self.code
        return code.plus(code.plus(count, -1), code.times(step, -1)) if reverse else step

    def _loop(
        self,
        loop: Loop,
        operands: list[Array],
        results: Sequence[Array],
        tape: "_Tape | None" = None,
    ) -> None:
        code, (init, xs, captured) = self.code, loop.split(operands)
        carry = [*map(self.arena.copy, init)]
        if loop.steps is None:
            with code.forever() as after:
                self._leave_if_stopped()
                code.go_on_if((going := self.active & carry[0].at(())).any(), after)
                if tape is not None:
                    tape.push(carry)
                with self._only_for(going, carry):
                    self._assign(
                        carry, self.block(loop.body, [*self._read(carry), *captured]), going
                    )
        else:
            with code.counting(count := self._length(loop)) as step:
                self._leave_if_stopped()
                if tape is not None:
                    tape.push(carry)
                position = self._position(step, count, loop.reverse)
                new = self.block(
                    loop.body, [*self._read(carry), *self._slices(xs, position), *captured]
                )
                for ys, y in zip(results[loop.carried :], new[loop.carried :], strict=False):
                    ys.select(position).copy_from(y)
                self._assign(carry, new[: loop.carried], None)
        for result, value in zip(results, carry, strict=False):
            result.copy_from(value)

    def _repeat(self, loop: Loop, kind: Type, operands: list[Array]) -> Array:
        """Run `loop` for one entry at a time, so that each waits only for its own slowest lane."""
        result, flag = self.arena.empty(kind.shape, kind.dtype), self.arena.empty((), torch.bool)
        for index in self.code.grid(kind.shape, 1):
            value, *inputs = (
                Array(x.storage, (), (), x.position(index)) for x in (result, *operands)
            )
            self._loop(loop, inputs, [flag, value])
        return self.written(result)

    def _reverse(self, op: Reverse, operands: list[Array], results: list[Array]) -> None:
        code, loop, size = self.code, op.loop, len(op.loop.body.inputs)
        init, xs, captured = loop.split(operands[:size])
        self.tapes.append(tape := _Tape(self, init))
        self._loop(loop, operands[:size], (), tape)
        carried = sum(index < loop.carried for index in op.wanted)
        end = sum(index < loop.carried + loop.scanned for index in op.wanted)
        seeds, of_ys = (
            [*map(self.arena.copy, operands[size : size + carried])],
            operands[size + carried :],
        )
        zeros = [self.arena.filled(x.shape, code.constant(0, x.dtype)) for x in results[end:]]
        totals = [*map(self.arena.copy, zeros)]
        done = self.arena.copy(self.arena.filled((), code.constant(0, torch.int64)))
        with code.counting(count := tape.length.get()) as step:
            self._leave_if_stopped()
            carry = self._read(tape.entry(self._position(step, count, True)))
            position = self._position(step, count, not loop.reverse)
            going = self.active & carry[0].at(()) if loop.steps is None else None
            inputs = [*carry, *self._slices(xs, position), *captured, *self._read(seeds)]
            with self._only_for(going or self.active, [*carry, *seeds]):
                found = self.block(
                    op.step, [*inputs, *self._slices(of_ys, position), self.written(done)]
                )
            done.put((), done.at(()) + (1 if going is None else going.to(torch.int64)))
            for of_xs, slope in zip(results[carried:end], found[carried:], strict=False):
                of_xs.select(position).copy_from(slope)
            for total, slope in zip(totals, found[end:], strict=True):
                for index in code.grid(total.shape):
                    new = (old := total.at(index)) + slope.at(index)
                    total.put(index, new if going is None else new.where(going, old))
            self._assign(seeds, found[:carried], going)
        for result, value in zip(
            [*results[:carried], *results[end:]], [*seeds, *totals], strict=True
        ):
            result.copy_from(value)


def _arrays_among(values: Sequence[Any]) -> list[Array]:
    parts = [
        [v] if isinstance(v, Array) else _arrays_among(v) if type(v) is list else [] for v in values
    ]
    return functools.reduce(list.__add__, parts, [])


class _Tape:
    """The carries of a loop's steps, for one group of lanes. It grows as needed."""

    def __init__(self, lowering: Lowering, like: Sequence[Array]) -> None:
        self.lowering, self.code, self.like = lowering, lowering.code, like
        self.sizes = [x.numel() * x.dtype.itemsize * self.code.lanes for x in like]
        self.size = max(-(-sum(self.sizes) // 64) * 64, 64)
        self.memory = Variable(self.code, "ptr")
        self.room, self.length = Variable(self.code, "i64"), Variable(self.code, "i64")
        self.code.allocations += [f"store ptr null, ptr {self.memory.address}"]
        self.code.allocations += [f"store i64 0, ptr {self.room.address}"]
        self.code.declarations |= {"declare ptr @realloc(ptr, i64)", "declare void @free(ptr)"}
        self.length.set(0)

    def entry(self, step: Index) -> list[Array]:
        code, start, arrays = self.code, self.code.times(step, self.size), []
        for like, size in zip(self.like, self.sizes, strict=True):
            pointer = code.value(f"getelementptr i8, ptr {self.memory.get()}, i64 {start}")
            arrays.append(dense(Scratch(code, like.dtype, pointer), like.shape))
            start = code.plus(start, size)
        return arrays

    def push(self, carry: Sequence[Array]) -> None:
        code, length = self.code, self.length.get()
        with code.only_if(code.value(f"icmp eq i64 {length}, {self.room.get()}")):
            self.room.set(room := code.plus(code.times(length, 2), 64))
            size = code.times(room, self.size)
            memory = code.value(f"call ptr @realloc(ptr {self.memory.get()}, i64 {size})")
            self.lowering.fail_if(code.value(f"icmp eq ptr {memory}, null"))
            self.memory.set(memory)
        for target, value in zip(self.entry(length), carry, strict=True):
            target.copy_from(value)
        self.length.set(code.plus(length, 1))

    def free(self) -> None:
        self.code.add(f"call void @free(ptr {self.memory.get()})")
