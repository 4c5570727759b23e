"""`cond` and `while_loop`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat.dispatch import no_function_modes, without_function_modes
from treevmap.compat.tensors import version
from treevmap.compat.tracing import dynamo_is_waiting
from treevmap.compat.transforms import (
    is_batched,
    level_of,
    randomness_at,
)
from treevmap.core.errors import Problem
from treevmap.core.events import emit, listeners
from treevmap.core.spec import FIRST_LEAF
from treevmap.flow.narrowing import Narrowing, innermost_narrowing
from treevmap.flow.operands import OperandCopies, Place
from treevmap.flow.subset import Split, Subset, split_by
from treevmap.flow.values import (
    Outcome,
    copy_of_number,
    joined,
    was_number,
    with_numbers_beside,
    with_tensors_for_numbers,
)
from treevmap.flow.watchers import FAILED, BranchRecord, Supervisors
from treevmap.runtime.frame import current_frame, in_new_frame, is_in_call
from treevmap.tree.flatten import flatten
from treevmap.watch.draws import RngSnapshot, forbid_later_draws

T = TypeVar("T")


def cond(
    pred: Tensor | bool, true_fn: Callable[..., T], false_fn: Callable[..., T], *operands: Any
) -> T:
    """`true_fn(*operands) if pred else false_fn(*operands)`, for each example of a map.

    >>> import torch, treevmap
    >>> def root(x):
    ...     return treevmap.cond(x > 0, torch.sqrt, torch.neg, x)
    >>> treevmap.vmap(root)(torch.tensor([9.0, -2.0]))
    tensor([3., 2.])

    A branch runs only for the examples that take it, and may capture mapped tensors. Both must
    return the same structure, shapes and dtypes. In a map, the numbers among them become tensors.
    """
    if not isinstance(pred, Tensor):
        return true_fn(*operands) if pred else false_fn(*operands)
    if is_compiling() or dynamo_is_waiting():  # the number of rows in a branch depends on values
        return torch.compiler.disable(cond)(pred, true_fn, false_fn, *operands)  # type: ignore[no-any-return]
    try:
        _check(pred, "pred", true_fn=true_fn, false_fn=false_fn)
        if not is_in_call() and not is_batched(pred):
            return true_fn(*operands) if pred else false_fn(*operands)
        result: T = _in_a_frame(_cond, pred, true_fn, false_fn, operands)
        return result
    except Problem as problem:
        raise problem.public("cond") from None


def while_loop(cond_fn: Callable[[T], Tensor | bool], body_fn: Callable[[T], T], state: T) -> T:
    """`while cond_fn(state): state = body_fn(state)`, for each example of a map.

    >>> import torch, treevmap
    >>> def halvings(x):
    ...     return treevmap.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))
    >>> treevmap.vmap(halvings)(torch.tensor([8.0, 1.0]))
    (tensor([1., 1.]), tensor([3, 0]))

    An example that has finished costs no more work. The state is any container, and the Python
    numbers in it become tensors. All examples must end with one structure, shapes and dtypes.
    """
    if is_compiling() or dynamo_is_waiting():
        return torch.compiler.disable(while_loop)(cond_fn, body_fn, state)  # type: ignore[no-any-return]
    try:
        _check(None, "", cond_fn=cond_fn, body_fn=body_fn)
        result: T = _in_a_frame(_Loop(cond_fn, body_fn).run, with_tensors_for_numbers(state))
        return result
    except Problem as problem:
        raise problem.public("while_loop") from None


def _in_a_frame(work: Callable[..., T], *args: object) -> T:
    """Plain torch.vmap opens none."""
    return work(*args) if is_in_call() else in_new_frame(False, work, *args)


def _check(predicate: object, name: str, **functions: object) -> None:
    if isinstance(predicate, Tensor) and predicate.numel() != 1:
        raise Problem(
            f"{name} has shape {list(predicate.shape)}, but each example needs one truth value. "
            "Reduce it with any() or all(), or use torch.where to choose entry by entry.",
            RuntimeError,
        )
    for role, function in functions.items():
        if not callable(function):
            raise Problem(f"{role} must be a function, not a {type(function).__name__}.", TypeError)


def _decide(
    predicate: Tensor | bool, supervisors: Supervisors, outer: Narrowing | None
) -> Split | bool:
    if isinstance(predicate, Tensor) and outer is not None:
        predicate = outer.narrowed(predicate)
    predicate = supervisors.decide(predicate)
    is_mapped = isinstance(predicate, Tensor) and is_batched(predicate)
    return split_by(predicate) if is_mapped else bool(predicate)  # type: ignore[arg-type]


def _narrowed(
    subset: Subset, outer: Narrowing | None, record: BranchRecord, run: Callable[[Narrowing], Any]
) -> Outcome:
    """What `run` returns for the examples of `subset`."""
    narrowing = Narrowing(subset, outer)
    if listeners:
        emit("split", subset.examples()[0], "a branch")
    try:
        path = narrowing.run(lambda _: _as_outcome(narrowing, run(narrowing), record))
    finally:
        record.settle(narrowing.escapes)
    narrowing.write_back()
    return path


def _as_outcome(narrowing: Narrowing, tree: Any, record: BranchRecord) -> Outcome:
    if type(tree) is Tensor and level_of(tree) != narrowing.level.number and not record.is_wanted:
        return Outcome(narrowing.subset, FIRST_LEAF, [tree], [False])
    with without_function_modes():
        leaves, spec = flatten(tree)
        by_id = {id(leaf): narrowing.rows(leaf) for leaf in leaves}
        for leaf in leaves if record.is_wanted else ():
            original = leaf if by_id[id(leaf)] is None else narrowing.original_of(leaf)
            record.handed_back += [] if original is None else [original]
    rows = [by_id[id(leaf)] for leaf in leaves]
    leaves = [leaf if part is None else part for leaf, part in zip(leaves, rows, strict=True)]
    return Outcome(narrowing.subset, spec, leaves, [part is not None for part in rows])


def _shared_draws(subset: Subset) -> RngSnapshot | None:
    """With `randomness="same"`, a loop starts each example from one state of the generators."""
    return RngSnapshot() if {*map(randomness_at, subset.levels)} == {"same"} else None


def _cond(pred: Tensor, true_fn: Any, false_fn: Any, operands: tuple[Any, ...]) -> Any:
    def branch(
        function: Any, record: BranchRecord, assigned: dict[str, Outcome], narrowing: Narrowing
    ) -> Any:
        with without_function_modes():
            copies = OperandCopies(operands)
        result = with_tensors_for_numbers(function(*copies.values), beside)
        for name, place, value in copies.assignments():
            places[name] = place
            assigned[name] = _as_outcome(narrowing, with_tensors_for_numbers(value, beside), record)
        return result

    def both(split: Split, record: BranchRecord) -> tuple[Any, dict[str, object]]:
        """The result, and the new values of `places`."""
        draws, assigned = _shared_draws(split.true), ({}, {})  # type: ignore[var-annotated]
        run_true = functools.partial(branch, true_fn, record, assigned[0])
        run_false = functools.partial(branch, false_fn, record, assigned[1])
        with draws or contextlib.nullcontext():
            first = _narrowed(split.true, outer, record, run_true)
            reached = draws and draws.fork()
            second = _narrowed(split.false, outer, record, run_false)
        if draws and reached and not draws.has_rejoined(reached):
            forbid_later_draws(draws)
        values: dict[str, object] = {}
        for name, place in places.items():
            old = with_tensors_for_numbers(place.value(), beside)
            true, false = (outcomes.get(name) for outcomes in assigned)
            paths = true or _unchanged(split.true, old), false or _unchanged(split.false, old)
            values[name] = joined(paths, outer, name)
        return joined([first, second], outer, "the result", split.predicate), values

    supervisors, outer = Supervisors(), innermost_narrowing()
    beside = [*[operand for operand in operands if isinstance(operand, Tensor)], pred]
    places: dict[str, Place] = {}  # within the operands, that a branch assigned to
    while isinstance(taken := _decide(pred, supervisors, outer), Split):
        if (
            found := supervisors.diverging(taken.true, functools.partial(both, taken))
        ) is not FAILED:
            for name, value in found[1].items():
                places[name].assign(value)
            return found[0]
    return with_tensors_for_numbers((true_fn if taken else false_fn)(*operands), beside)


def _unchanged(subset: Subset, tree: object) -> Outcome:
    with without_function_modes():
        leaves, spec = flatten(tree)
    return Outcome(subset, spec, leaves, [False] * len(leaves))


class _Loop:
    def __init__(self, cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any]) -> None:
        self.cond_fn, self.body_fn, self.supervisors = cond_fn, body_fn, Supervisors()
        self.split: Split | None = None  # of the examples that took the last step, if some go on
        self.has_begun = False

    def run(self, state: Any) -> Any:
        outer = innermost_narrowing()
        while True:
            state = self._while_all_agree(state, outer)
            if self.split is None:
                return state
            diverge = functools.partial(self._diverge, self.split, state, outer)
            if (result := self.supervisors.diverging(self.split.true, diverge)) is not FAILED:
                return result

    def _step(self, state: Any) -> Any:
        return with_tensors_for_numbers(self.body_fn(state))

    def _while_all_agree(self, state: Any, within: Narrowing | None) -> Any:
        self.split = None
        while True:
            predicate = self.cond_fn(state)
            with no_function_modes():
                _check(predicate, "the result of cond_fn")
            if not self.has_begun:
                state, self.has_begun = with_numbers_beside(state, predicate), True
            if (going := _decide(predicate, self.supervisors, within)) is not True:
                self.split = going or None
                return state
            state = self._step(state)
            if current_frame().is_made_up:  # for such values the loop may never end
                return state

    def _diverge(
        self, split: Split, state: Any, outer: Narrowing | None, record: BranchRecord
    ) -> Any:
        """Narrow the level each time that examples finish."""
        active = _unchanged(split.true, state)
        paths, draws = [active._replace(subset=split.false)], _shared_draws(split.true)
        with draws or contextlib.nullcontext():
            while True:
                go_on = functools.partial(self._go_on, active, record)
                active = _narrowed(active.subset, outer, record, go_on)
                if self.split is None:
                    break
                paths.append(active.part(self.split.false.positions))
                active = active.part(self.split.true.positions)
        if draws and draws.moved():
            forbid_later_draws(draws)
        return joined([*paths, active], outer, "state")

    def _go_on(self, active: Outcome, record: BranchRecord, narrowing: Narrowing) -> Any:
        pairs = zip(active.leaves, active.with_rows, strict=True)
        wrapped = {id(leaf): narrowing.wrap(leaf) for leaf, has_rows in pairs if has_rows}
        # `n += 1` must work on what was a Python number, so these examples get their own.
        numbers = {
            id(leaf): (leaf, copy_of_number(leaf)) for leaf in active.leaves if was_number(leaf)
        }
        wrapped |= {key: copy for key, (_, copy) in numbers.items()}
        state = active.spec.unflatten([wrapped.get(id(leaf), leaf) for leaf in active.leaves])
        state = self._while_all_agree(self._step(state), narrowing)
        if self.split is not None and self.split.true.levels != (narrowing.level.number,):
            # Now it also differs along another map, so the rest is a loop within this level.
            state, self.split = self._diverge(self.split, state, narrowing, record), None
        if idle := {id(copy): leaf for leaf, copy in numbers.values() if version(copy) == 0}:
            leaves, spec = flatten(state)
            state = spec.unflatten([idle.get(id(leaf), leaf) for leaf in leaves])
        return state
