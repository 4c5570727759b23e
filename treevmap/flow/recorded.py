"""Control flow while a run is recorded: each branch and each loop body becomes a block.

Python state can change a body from one step to the next. So steps are recorded until two in a row
agree. The ones before, such as a first step that sets something up, each count for one step.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_function_modes, without_function_modes
from treevmap.compat.tensors import storage_key
from treevmap.compat.transforms import current_level
from treevmap.core.errors import Problem
from treevmap.core.spec import FIRST_LEAF, TreeSpec
from treevmap.flow.numbers import (
    NumberTensor,
    as_number,
    with_numbers_beside,
    with_tensors_for_numbers,
)
from treevmap.flow.operands import OperandCopies, refuse_lost_writes
from treevmap.flow.paths import check
from treevmap.flow.promotion import LeafType, promoted
from treevmap.pipeline.bind.outputs import OutputReader
from treevmap.pipeline.bind.unstacked import Unstacked
from treevmap.runtime.frame import current_frame
from treevmap.runtime.lines import user_line
from treevmap.staging.blocks import Branches, Scan, Variable, While
from treevmap.staging.recorder import Recorder
from treevmap.staging.scopes import Memory, NotRecordable, Value, layout_of
from treevmap.staging.tracking import Record
from treevmap.tree.equality import same_values
from treevmap.tree.flatten import flatten
from treevmap.watch.filling import filling
from treevmap.watch.watcher import watchers

_MOST_RECORDS = 5
_PYTHON_STATE = "its body changes from step to step, as when it depends on Python state"


class _Tree(NamedTuple):
    """A tree whose leaves are real tensors, with the one example along dim 0."""

    spec: TreeSpec
    rows: list[Tensor]
    are_numbers: list[bool]

    def like(self, other: "_Tree") -> "_Tree":
        """With its leaves in the order of `other`, if it has the same keys."""
        try:
            order = None if self.spec == other.spec else other.spec.positions_in(self.spec, "state")
        except Problem:
            return self
        if order is None:
            return self
        return _Tree(
            other.spec, [self.rows[i] for i in order], [self.are_numbers[i] for i in order]
        )

    def has_structure_of(self, other: "_Tree") -> bool:
        return self.spec == other.spec and self.are_numbers == other.are_numbers


class _Step(NamedTuple):
    record: Record
    trees: list[_Tree]  # of its results


class Flow:
    """Records one `cond`, `scan` or `while_loop`."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.level = recorder, recorder.level
        recorder.first_flow = recorder.first_flow or user_line()
        if current_level() != self.level.number:
            raise self._refusal("it has control flow inside a derivative or an inner vmap")
        self._check()

    def _refusal(self, reason: str) -> Exception:
        self.recorder.refuse(reason)
        return NotRecordable(reason)

    def _check(self) -> None:
        """Real control flow might not end for values that only stand in."""
        if self.recorder.refusal is not None:
            raise NotRecordable

    def _flat(self, tree: Any, beside: Sequence[Tensor] = ()) -> _Tree:
        with without_function_modes():
            leaves, spec = flatten(with_tensors_for_numbers(tree, beside))
            rows = [self.level.rows(leaf) for leaf in leaves]
        return _Tree(spec, rows, [type(leaf) is NumberTensor for leaf in leaves])

    def _wrapped(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        leaves = [self.level.wrap(tensor) for tensor in tensors]
        for watcher, leaf in itertools.product(watchers(), leaves):
            watcher.escapes.add(leaf)
        return leaves

    def _built(self, tree: _Tree, rows: Sequence[Tensor]) -> Any:
        pairs = zip(self._wrapped(rows), tree.are_numbers, strict=True)
        return tree.spec.unflatten([as_number(leaf) if number else leaf for leaf, number in pairs])

    def _variables(self, tensors: Sequence[Tensor]) -> list[Variable]:
        with no_function_modes():
            return [*map(self.recorder.variable_of, tensors)]

    def _captured(self, record: Record) -> list[Variable]:
        return [*map(self.recorder.scope.variable_of, record.captured)]

    def _record(
        self, run: Callable[[list[Tensor]], list[_Tree]], samples: Sequence[Tensor], is_branch: bool
    ) -> _Step:
        trees: list[_Tree] = []

        def flat(parameters: list[Tensor]) -> list[Tensor]:
            with filling():
                trees.extend(run(parameters))
            self._check()
            return [tensor for tree in trees for tensor in tree.rows]

        return _Step(self.recorder.record(flat, samples, is_branch), trees)

    # ------------------------------------------------------------ branches

    def cond(
        self, pred: Tensor, functions: Sequence[Any], operands: Any, beside: Sequence[Tensor]
    ) -> Any:
        def branch(function: Any, _: object) -> list[_Tree]:
            with without_function_modes():
                copies = OperandCopies(operands)
            tree = self._flat(function(*copies.values), beside)
            if any(copies.assignments()):
                raise self._refusal("a branch assigns to an entry of an operand")
            return [tree.like(steps[0].trees[0]) if steps else tree]

        predicate = self._predicate(pred)
        steps: list[_Step] = []
        for function in functions:
            steps.append(self._record(functools.partial(branch, function), (), is_branch=True))
        tree = self._joined(predicate.rows[0], steps[0], steps[1], ())
        inputs = {*map(storage_key, current_frame().inputs)}  # a record keeps temporaries alive
        for step in steps:
            for given, copy in zip(step.trees[0].rows, tree.rows, strict=True):
                if storage_key(given) in inputs:
                    refuse_lost_writes(given, copy)
        return self._built(tree, tree.rows)

    def _predicate(self, value: object) -> _Tree:
        if not isinstance(value, Tensor):
            raise self._refusal("its predicate is not a tensor")
        check(value, "the result of cond_fn")
        with without_function_modes():
            return self._flat(value.reshape(()).bool())._replace(are_numbers=[False])

    def _joined(
        self, predicate: Tensor, true: _Step, false: _Step, inputs: Sequence[Tensor]
    ) -> _Tree:
        """The last tree has the spec of the result."""
        first, second = true.trees[-1], false.trees[-1]
        if first.spec != second.spec:
            raise self._refusal("its paths give different structures")
        numbers = [[n for tree in step.trees for n in tree.are_numbers] for step in (true, false)]
        samples, forms = [], []
        for a, b, *rest in zip(
            true.record.samples,
            false.record.samples,
            *numbers,
            true.record.forms(),
            false.record.forms(),
            strict=True,
        ):
            a_is_number, b_is_number, a_form, b_form = rest
            dtype = promoted([LeafType(a.dtype, a_is_number), LeafType(b.dtype, b_is_number)]).dtype
            fit = all(
                t.dtype is dtype or (is_number and _holds(dtype, t.dtype))
                for t, is_number in ((a, a_is_number), (b, b_is_number))
            )
            if not fit or a.shape != b.shape or a.device != b.device:
                raise self._refusal("its paths give tensors of different shapes or dtypes")
            with self.recorder.paused():
                samples.append(a.to(dtype).where(predicate.reshape(()), b.to(dtype)))
            forms.append(a_form if a_form.requires_grad else b_form)
        given = self._variables(inputs)
        args = [
            *self._variables([predicate]),
            *[given + self._captured(step.record) for step in (true, false)],
        ]
        rows = self.recorder.add_flow(
            Branches(true.record.block, false.record.block, tuple(t.dtype for t in samples)),
            args,
            samples,
            forms,
        )
        both = [a and b for a, b in zip(first.are_numbers, second.are_numbers, strict=True)]
        return _Tree(first.spec, rows, both)

    # ------------------------------------------------------------ loops

    def _loop_step(
        self,
        run: Callable[[list[Tensor]], list[_Tree]],
        carry: Sequence[Tensor],
        xs: Sequence[Tensor],
    ) -> tuple[_Step, list[bool]]:
        """A step, and which tensors of the carry it changes in place."""
        given: list[Memory] = []

        def noting(parameters: list[Tensor]) -> list[_Tree]:
            given.extend(self.recorder.memories[storage_key(tensor)] for tensor in parameters)
            return run(parameters)

        self.recorder.has_loops = True
        step = self._record(noting, [*carry, *xs], is_branch=False)
        written = [memory.was_written or memory.is_stale for memory in given]
        keys = [*map(storage_key, step.record.samples)]
        if any(written[len(carry) :]) or (any(written) and len({*keys}) < len(keys)):
            raise self._refusal(
                "a step writes in place to its x, or to a tensor that it gives twice"
            )
        return step, written[: len(carry)]

    def _carry_variables(
        self, carry: Sequence[Tensor], written: Sequence[bool], steps: Sequence[_Step]
    ) -> list[Variable]:
        """The compiled loop writes to copies, so nothing else may read these tensors."""
        variables, memories = self._variables(carry), [*map(self.recorder.memory_of, carry)]
        captured = [value for step in steps for value in step.record.captured]
        for memory in itertools.compress(memories, written):
            values = () if memory is None else (memory.whole, *memory.views.values())
            is_captured = not {*map(id, values)}.isdisjoint(map(id, captured))
            if (
                memory is None
                or memory.scope is not self.recorder.scope
                or memories.count(memory) > 1
                or is_captured
            ):
                raise self._refusal("a step writes in place to a tensor that others can see")
            memory.is_stale = True
            self.recorder.recent.clear()
        return variables

    def _agree(self, a: _Step, b: _Step) -> bool:
        pairs = zip(a.record.captured, b.record.captured, strict=False)
        with self.recorder.paused():
            return (
                a.record.block == b.record.block
                and all(map(_Tree.has_structure_of, a.trees, b.trees))
                and all(itertools.starmap(_is_same, pairs))
            )

    def scan(
        self, step: Callable[[Any, Any], Any], init: Any, xs: Unstacked, reverse: bool
    ) -> tuple[Any, Any]:
        def record(carry: _Tree, position: int) -> tuple[_Step, list[bool]]:
            def run(parameters: list[Tensor]) -> list[_Tree]:
                x = xs.arguments.positional[0].unflatten(
                    self._wrapped(parameters[len(carry.rows) :])
                )
                new, y = step(self._built(carry, parameters[: len(carry.rows)]), x)
                return [self._flat(new).like(carry), self._flat(y)]

            with self.recorder.paused():
                x_rows = [tensor.select(1, position) for tensor in columns]
            return self._loop_step(run, carry.rows, x_rows)

        if xs.arguments.slots:
            raise self._refusal("its xs are a lazy stack")
        columns = self._flat([*xs.tensors]).rows
        remaining, carry = range(xs.size)[:: -1 if reverse else 1], self._flat(init)
        parts: list[_Tree] = []
        current, written = record(carry, remaining[0])
        while remaining:
            if len(parts) + 2 > _MOST_RECORDS:
                raise self._refusal(_PYTHON_STATE)
            following, later_writes = (
                record(current.trees[0], remaining[1]) if len(remaining) > 1 else (current, written)
            )
            is_steady = self._agree(current, following) and written == later_writes
            steps, remaining = (
                (remaining, range(0)) if is_steady else (remaining[:1], remaining[1:])
            )
            new, y = current.trees
            with self.recorder.paused():
                ys = [
                    tensor.unsqueeze(1).expand(1, len(steps), *tensor.shape[1:])
                    for tensor in y.rows
                ]
            variables = self._variables(columns)
            args = [
                self._carry_variables(carry.rows, written, [current]),
                variables,
                self._captured(current.record),
            ]
            op = Scan(current.record.block, steps, len(ys))
            rows = self.recorder.add_flow(op, args, [*new.rows, *ys], current.record.forms())
            carry = new._replace(rows=rows[: len(new.rows)])
            parts.append(y._replace(rows=rows[len(new.rows) :]))
            current, written = following, later_writes
        return self._built(carry, carry.rows), self._concatenated(
            parts[:: -1 if reverse else 1], xs.size
        )

    def _concatenated(self, parts: list[_Tree], count: int) -> Any:
        parts = [part.like(parts[0]) for part in parts]
        kinds = [[(t.shape[2:], t.dtype) for t in part.rows] for part in parts]
        if any(part.spec != parts[0].spec for part in parts) or kinds.count(kinds[0]) < len(kinds):
            raise self._refusal("its y changes from step to step")
        with without_function_modes():
            columns = zip(*[self._wrapped(part.rows) for part in parts], strict=True)
            leaves = [column[0] if len(column) == 1 else torch.cat(column) for column in columns]
            firsts = [leaf[0] for leaf in leaves]
            stacked = dict(zip(map(id, firsts), leaves, strict=True))
            # This spec puts the number of steps into a container's batch shape.
            reader = OutputReader(keeps_rows=False)
            spec = reader.tree(parts[0].spec.unflatten(firsts), 0, "y")
            return spec.unflatten([stacked[id(first)] for first in reader.leaves], count)

    def while_loop(self, cond_fn: Any, body_fn: Any, init: Any) -> Any:
        def record(state: _Tree, rows: list[Tensor]) -> tuple[_Step, list[bool]]:
            def run(parameters: list[Tensor]) -> list[_Tree]:
                new = with_tensors_for_numbers(body_fn(self._built(state, parameters[1:])))
                return [self._predicate(cond_fn(new)), self._flat(new).like(state)]

            return self._loop_step(run, rows, ())

        predicate = cond_fn(init)
        state = self._flat(with_numbers_beside(init, predicate))
        rows = [*self._predicate(predicate).rows, *state.rows]
        current, written = record(state, rows)
        for _ in range(_MOST_RECORDS - 1):
            following, later_writes = record(current.trees[1], current.record.samples)
            if (
                self._agree(current, following)
                and written == later_writes
                and state.has_structure_of(current.trees[1])
            ):
                args = [
                    self._carry_variables(rows, written, [current]),
                    self._captured(current.record),
                ]
                steady = current.record
                rows = self.recorder.add_flow(
                    While(steady.block), args, steady.samples, steady.forms()
                )
                return self._built(state, rows[1:])
            stay = self._record(functools.partial(_unchanged, state), rows, is_branch=False)
            joined = self._joined(rows[0], current, stay, rows)
            self._carry_variables(rows, written, [current])
            rows, state = joined.rows, current.trees[1]
            current, written = following, later_writes
        raise self._refusal(_PYTHON_STATE)


def _unchanged(state: _Tree, rows: list[Tensor]) -> list[_Tree]:
    return [_Tree(FIRST_LEAF, rows[:1], [False]), state._replace(rows=rows[1:])]


def _holds(dtype: torch.dtype, number: torch.dtype) -> bool:
    """Whether any Python number of that kind can become a `dtype`."""
    return torch.can_cast(number, dtype) and (
        dtype.is_floating_point or dtype.is_complex or dtype is torch.int64
    )


def _is_same(a: Value | Tensor, b: Value | Tensor) -> bool:
    if a is b or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return a is b
    is_alias = (storage_key(a), layout_of(a)) == (storage_key(b), layout_of(b))
    if a.requires_grad:  # equal values can still have different histories
        return is_alias and not a.is_leaf
    return is_alias or same_values(a, b)
