"""Records `cond`, `scan` and `while_loop`. Each branch and each loop body runs once, as a block."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.dispatch import function_modes, no_function_modes, without_function_modes
from treevmap.compat.tensors import storage_key
from treevmap.compat.transforms import current_level, layers, peeled, transforms_hidden
from treevmap.compile.calls import Calls, Captures
from treevmap.compile.derivatives import apply
from treevmap.compile.ir import Block, Cond, Expect, Instruction, Loop, Type, Var, type_of
from treevmap.compile.recorder import Recorder, Scope
from treevmap.compile.state import Snapshot
from treevmap.containers.flatten import flatten
from treevmap.core.errors import Problem, first_sentence, is_final
from treevmap.core.events import Cause
from treevmap.core.frame import current_frame, frame_with
from treevmap.core.lines import line_of
from treevmap.core.spec import FIRST_LEAF, TreeSpec
from treevmap.flow.numbers import (
    NumberTensor,
    as_number,
    with_numbers_beside,
    with_tensors_for_numbers,
)
from treevmap.flow.operands import OperandCopies
from treevmap.flow.paths import check
from treevmap.flow.promotion import LeafType, converted, promoted
from treevmap.pipeline.bind.outputs import OutputReader
from treevmap.pipeline.bind.unstacked import Unstacked

aten = torch.ops.aten
_MOST_TRIES = 4  # recordings of a step, to find carry types that it leaves unchanged
_INTO_THE_CARRY = "Keep what changes in the carry, and return what you want to keep."


class _Tree(NamedTuple):
    spec: TreeSpec
    leaves: list[Tensor]

    @staticmethod
    def of(value: Any, beside: Sequence[Tensor] = ()) -> "_Tree":
        if type(value) is Tensor:
            return _Tree(FIRST_LEAF, [value])
        with without_function_modes():
            leaves, spec = flatten(with_tensors_for_numbers(value, beside))
        return _Tree(spec, leaves)

    def like(self, other: "_Tree") -> "_Tree":
        """This tree with its leaves in the order of `other`. Unchanged if their keys differ."""
        if self.spec is not other.spec and self.spec != other.spec:
            with contextlib.suppress(Problem):
                order = other.spec.positions_in(self.spec, "")
                return _Tree(other.spec, [self.leaves[index] for index in order])
        return self

    def kinds(self) -> list[tuple[Type, bool]]:
        """The type of each leaf, and whether it stands for a number."""
        with no_function_modes():
            return [(type_of(leaf), type(leaf) is NumberTensor) for leaf in self.leaves]

    def around(self, tensors: Sequence[Tensor]) -> Any:
        """This tree's structure with `tensors` as leaves. Leaves that were numbers stay numbers."""
        pairs = zip(tensors, self.leaves, strict=True)
        leaves = [as_number(new) if type(old) is NumberTensor else new for new, old in pairs]
        with without_function_modes():
            return self.spec.unflatten(leaves)


class _Body(NamedTuple):
    """A recorded branch or step."""

    scope: Scope
    block: Block
    trees: list[_Tree]  # of its results
    parameters: list[Tensor]
    captured: list[Tensor]  # the rest of its inputs
    has_gradients: list[bool]  # for each result

    def results(self) -> list[Tensor]:
        return [leaf for tree in self.trees for leaf in tree.leaves]


def _sample(tensor: Tensor) -> Tensor:
    """The values of one row, without the wrappers of transforms."""
    *wrappers, sample = layers(tensor)
    for wrapper in reversed(wrappers):
        sample = sample if (dim := peeled(wrapper)[1]) is None else sample.select(dim, 0)
    return sample


class FlowRecorder:
    """Records one `cond`, `scan` or `while_loop`. `functions` are the user's."""

    def __init__(self, recorder: Recorder, *functions: object) -> None:
        self.recorder, self.functions = recorder, functions
        self.calls = [mode for mode in function_modes() if type(mode) is Calls][-1]
        self.is_transformed = current_level() is not None
        recorder.has_flow = True

    def _record(
        self,
        run: Callable[[list[Tensor]], list[_Tree]],
        like: Sequence[Tensor] = (),
        requires_grad: bool = False,
    ) -> _Body:
        """Record `run` as a block. It is called with a new parameter for each tensor in `like`."""
        recorder, frame, level = self.recorder, current_frame(), current_frame().level
        assert level is not None
        samples = like and recorder.unrecorded(lambda: [*map(_sample, like)])
        requires_grad = torch.is_grad_enabled() and (requires_grad or self.is_transformed)
        snapshot = Snapshot(self.functions) if frame.checks_state else None
        scope, closure = recorder.open_scope(), Captures(current_level() or 0, self._substitute)
        lookups, level.lookups = level.lookups, None  # a body cannot write to what is outside it
        try:
            with self._untransformed(closure) if self.is_transformed else contextlib.nullcontext():
                parameters = [recorder.parameter(sample, requires_grad) for sample in samples]
                trees = run(parameters)
                if self.calls.closures:
                    trees = [
                        t._replace(leaves=[*map(self.calls.substitute, t.leaves)]) for t in trees
                    ]
                with no_function_modes():
                    values = [recorder.value_of(leaf) for tree in trees for leaf in tree.leaves]
        finally:
            level.lookups = lookups
            recorder.close_scope()
            self._refuse_effects(snapshot)
        wrapped = [tensor for tensor, _ in closure.substitutes.values()]
        block = scope.block([value.var for value in values])
        captured = [*map(self.calls.substitute, wrapped), *scope.captured.values()]
        return _Body(
            scope, block, trees, parameters, captured, [value.has_grad for value in values]
        )

    def _substitute(self, tensor: Tensor) -> Tensor:
        sample = self.recorder.unrecorded(_sample, tensor)
        made = self.recorder.parameter(sample, self.recorder.scope.may_differentiate)
        return as_number(made) if type(tensor) is NumberTensor else made

    @contextlib.contextmanager
    def _untransformed(self, closure: Captures) -> Iterator[None]:
        """Hide the running transforms from a body. `apply` shows them only a single op."""
        self.calls.closures.append(closure)
        try:
            with transforms_hidden(), frame_with(derivative=None):
                yield
        finally:
            self.calls.closures.pop()

    def _refuse_effects(self, snapshot: Snapshot | None) -> None:
        if snapshot is not None and snapshot.restore():
            self.recorder.refuse("a branch or a step changes Python state", _INTO_THE_CARRY)

    def _note_failure(self, error: Exception) -> None:
        """Note a body's error, but hide it from the function: no example may ever run that body."""
        if is_final(error):
            raise error
        reason = f"a branch or a step raises {first_sentence(error)}"
        self.recorder.refusal = self.recorder.refusal or Cause(line_of(error), reason)

    def _apply(
        self,
        op: Cond | Loop,
        operands: list[Tensor],
        bodies: Sequence[_Body],
        samples: list[Tensor],
    ) -> list[Tensor]:
        operands = [*map(self.calls.substitute, operands)] if self.calls.closures else operands
        with without_function_modes():
            results = [*apply(op, operands, samples)]
            for body in bodies:
                given = dict(zip(map(storage_key, body.parameters), operands, strict=False))
                given.update(zip(map(storage_key, body.captured), body.captured, strict=True))
                self._note_aliases(results, body, given)
        return results

    def _note_aliases(self, results: list[Tensor], body: _Body, given: dict[Any, Tensor]) -> None:
        """Link each result to the input that the body returned for it.

        Eager code would alias the two, but the record has separate tensors, so it tracks writes.
        """
        memories = self.recorder.memories
        for result, inner in zip(results, body.results(), strict=True):
            # A body may also return one tensor twice. The later result then aliases the earlier.
            outer = given.setdefault(storage_key(inner), result)
            if (
                outer is not result
                and type(inner) is not NumberTensor
                and result.shape == inner.shape
            ):
                memories[storage_key(result)].twins += (outer,)
                if (memory := memories.get(storage_key(outer))) is not None:
                    memory.twins += (result,)

    def _predicate(self, value: object, name: str) -> Tensor:
        with no_function_modes():
            if type(value) is Tensor and value.dtype is torch.bool and not value.dim():
                return value
        check(value, name)
        return torch.as_tensor(value).reshape(()).bool()

    # ------------------------------------------------------------ branches

    def cond(
        self, pred: Tensor, functions: Sequence[Any], operands: Any, beside: Sequence[Tensor]
    ) -> Any:
        def branch(function: Any, _: object) -> list[_Tree]:
            with without_function_modes():
                copies = OperandCopies(operands)
            tree = _Tree.of(function(*copies.values), beside)
            if any(copies.assignments()):
                self.recorder.refuse("a branch assigns to an entry of an operand")
            return [tree.like(sides[0].trees[0]) if sides else tree]

        predicate = self._predicate(pred, "pred")
        sides: list[_Body] = []
        for function in functions:
            try:
                sides.append(self._record(functools.partial(branch, function)))
            except Exception as error:
                if function is functions[-1] and not sides:
                    raise
                self._note_failure(error)
        kinds = _joined([side.trees[0] for side in sides]) if len(sides) == 2 else None
        if kinds is None:
            self.recorder.refuse("its branches give different structures, shapes or dtypes")
            return sides[0].trees[0].spec.unflatten(sides[0].results())
        captured = [*{id(t): t for side in sides for t in side.captured}.values()]
        true, false = (_for_cond(side, captured, kinds) for side in sides)

        def of_the_taken_side() -> list[Tensor]:
            taken = sides[not _sample(predicate)].results()
            pairs = zip(taken, kinds, strict=True)
            return [t if t.dtype is kind.dtype else t.to(kind.dtype) for t, (kind, _) in pairs]

        samples = self.recorder.unrecorded(of_the_taken_side)
        results = self._apply(Cond(true, false), [predicate, *captured], sides, samples)
        pairs = zip(results, kinds, strict=True)
        leaves = [as_number(result) if is_number else result for result, (_, is_number) in pairs]
        return sides[0].trees[0].spec.unflatten(leaves)

    # ------------------------------------------------------------ loops

    def _steady(
        self, run: Callable[[_Tree, list[Tensor]], list[_Tree]], carry: _Tree, xs: Sequence[Tensor]
    ) -> tuple[_Tree, _Body | None]:
        """Promote `carry` until a step leaves its types unchanged, and record that step.

        Returns the promoted carry and the step, which is None if the types never settle.
        """
        requires_grad = any(tensor.requires_grad for tensor in (*carry.leaves, *xs))
        for _ in range(_MOST_TRIES):
            body = self._record(functools.partial(run, carry), [*carry.leaves, *xs], requires_grad)
            new = body.trees[0]
            if new.spec == carry.spec and new.kinds() == carry.kinds():
                if requires_grad or not any(body.has_gradients[: len(new.leaves)]):
                    return carry, body
                requires_grad = True
                continue
            if (kinds := _joined([carry, new])) is None or kinds != new.kinds():
                break
            pairs = zip(carry.leaves, carry.kinds(), kinds, strict=True)
            leaves = [converted(t, _leaf_type(old), _leaf_type(kind)) for t, old, kind in pairs]
            carry = carry._replace(leaves=leaves)
        return carry, None

    def _loop(self, op: Loop, operands: list[Tensor], body: _Body) -> list[Tensor]:
        recorder, results = self.recorder, body.results()
        ys = results[op.carried :]
        ys = recorder.unrecorded(lambda: [y.expand(op.steps or 0, *y.shape) for y in ys])
        outputs = self._apply(op, operands, [body], [*results[: op.carried], *ys])
        keys = [*map(storage_key, [*operands, *results])]
        for index, parameter in enumerate(body.parameters):
            if not recorder.memories[storage_key(parameter)].writes:
                continue
            is_aliased = keys.count(keys[index]) > 1 or keys.count(storage_key(parameter)) > 1
            if index >= op.carried or is_aliased or not self._keeps_apart(op, body):
                recorder.refuse("a step writes in place to its x, or to a tensor that it has twice")
            with no_function_modes():
                recorder.make_stale(layers(operands[index])[-1])
            recorder.memories[storage_key(outputs[min(index, op.carried - 1)])].twins = ()
        return outputs

    def _keeps_apart(self, op: Loop, body: _Body) -> bool:
        """Whether each new carry leaf is its own old tensor, or else aliases no other tensor."""
        keys = [*map(storage_key, body.results())]
        given = [*map(storage_key, [*body.parameters, *body.captured])]
        return all(
            keys.count(key) == 1 and (key == given[index] or key not in given)
            for index, key in enumerate(keys[: op.carried])
        )

    def scan(
        self, step: Callable[[Any, Any], Any], init: Any, xs: Unstacked, reverse: bool
    ) -> tuple[Any, Any]:
        def run(carry: _Tree, parameters: list[Tensor]) -> list[_Tree]:
            count = len(carry.leaves)
            new, y = step(carry.around(parameters[:count]), xs.example(parameters[count:]))
            return [_Tree.of(new).like(carry), _Tree.of(y)]

        carry, columns, steps = _Tree.of(init), xs.tensors, xs.size
        parts: list[_Tree] = []  # of `ys`
        for _ in range(min(steps, _MOST_TRIES)):
            firsts = [column[-1 if reverse else 0] for column in columns]
            start, body = self._steady(run, carry, firsts)
            if body is not None:
                op = Loop(body.block, len(start.leaves), len(columns), steps, reverse)
                results = self._loop(op, [*start.leaves, *columns, *body.captured], body)
                parts.append(body.trees[1]._replace(leaves=results[op.carried :]))
                return start.around(results[: op.carried]), self._ys(parts, xs.size, reverse)
            # The first step changes the carry's shape, dtype or structure, so it runs on its own.
            new, y = step(carry.spec.unflatten(carry.leaves), xs.example(firsts))
            carry, tree, steps = _Tree.of(new), _Tree.of(y), steps - 1
            parts.append(tree._replace(leaves=[leaf[None] for leaf in tree.leaves]))
            columns = [column[:-1] if reverse else column[1:] for column in columns]
        if steps:
            self.recorder.refuse("the shape or the dtype of its carry changes at each step")
            last = parts[-1]
            parts.append(last._replace(leaves=[t.expand(steps, *t.shape[1:]) for t in last.leaves]))
        return carry.spec.unflatten(carry.leaves), self._ys(parts, xs.size, reverse)

    def _ys(self, parts: list[_Tree], count: int, reverse: bool) -> Any:
        parts = [part.like(parts[-1]) for part in parts][:: -1 if reverse else 1]
        kinds = [[(kind.shape[1:], kind.dtype) for kind, _ in part.kinds()] for part in parts]
        if any(part.spec != parts[0].spec for part in parts) or kinds.count(kinds[0]) < len(kinds):
            raise Problem("its y changes from step to step.")
        columns = zip(*[part.leaves for part in parts], strict=True)
        leaves = [column[0] if len(column) == 1 else torch.cat(column) for column in columns]
        with without_function_modes():
            firsts = [leaf[0] for leaf in leaves]
            stacked = dict(zip(map(id, firsts), leaves, strict=True))
            # This spec puts the number of steps into a container's batch shape.
            reader = OutputReader(keeps_rows=False)
            spec = reader.tree(parts[0].spec.unflatten(firsts), 0, "y")
            return spec.unflatten([stacked[id(first)] for first in reader.leaves], count)

    def while_loop(self, cond_fn: Any, body_fn: Any, init: Any) -> Any:
        def run(carry: _Tree, parameters: list[Tensor]) -> list[_Tree]:
            new = with_tensors_for_numbers(body_fn(carry.around(parameters)[1]))
            return [_Tree.of((self._predicate(cond_fn(new), name), new)).like(carry)]

        name = "the result of cond_fn"
        snapshot = Snapshot(self.functions) if current_frame().checks_state else None
        predicate = cond_fn(init)
        self._refuse_effects(snapshot)
        first = _Tree.of((self._predicate(predicate, name), with_numbers_beside(init, predicate)))
        try:
            carry, body = self._steady(run, first, ())
        except Exception as error:
            self._note_failure(error)
            return init
        if body is None:
            self.recorder.refuse("a step changes the shape or the dtype of its state")
            return init
        op = Loop(body.block, len(carry.leaves))
        return carry.around(self._loop(op, [*carry.leaves, *body.captured], body))[1]


def _leaf_type(kind: tuple[Type, bool]) -> LeafType:
    return LeafType(kind[0].dtype, kind[1])


def _joined(trees: Sequence[_Tree]) -> list[tuple[Type, bool]] | None:
    """The common type of each leaf of two trees, or None. Only numbers may be promoted."""
    if trees[0].spec is not trees[1].spec and trees[0].spec != trees[1].spec:
        return None
    first, second = (tree.kinds() for tree in trees)
    if first == second:
        return first
    kinds = []
    for pair in zip(first, second, strict=True):
        dtype, is_number = promoted([*map(_leaf_type, pair)])
        kind = pair[0][0]._replace(dtype=dtype)
        for own, may_change in pair:
            is_cast = may_change and torch.can_cast(own.dtype, dtype)
            if own._replace(dtype=dtype if is_cast else own.dtype) != kind:
                return None
        kinds.append((kind, is_number))
    return kinds


def _for_cond(side: _Body, captured: list[Tensor], kinds: list[tuple[Type, bool]]) -> Block:
    """A branch's block, changed so that both branches have the same inputs and result types."""
    block, scope = side.block, side.scope
    own = dict(zip(map(id, side.captured), block.inputs, strict=True))
    with no_function_modes():
        inputs = [own.get(id(tensor)) or scope.new(type_of(tensor)) for tensor in captured]
    pairs = zip(block.results, kinds, strict=True)
    results = [_cast(scope, var, kind) for var, (kind, _) in pairs]
    return Block(inputs, scope.instructions, results, scope.types)


def _cast(scope: Scope, number: Var, kind: Type) -> Var:
    """Record a cast of `number`. If an int does not fit, a check fails and the eager run raises."""
    if (own := scope.types[number]) == kind:
        return number
    var = scope.add(aten.to.dtype, [number, kind.dtype], kind, False).var
    if not kind.is_inexact():
        back = scope.add(aten.to.dtype, [var, own.dtype], own, False).var
        flag = scope.add(aten.eq.Tensor, [back, number], own._replace(dtype=torch.bool), False)
        scope.instructions.append(Instruction(Expect(True), [flag.var], {}, []))
    return var
