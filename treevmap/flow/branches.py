"""`cond` and `switch`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_function_modes, without_function_modes
from treevmap.compat.tensors import is_true_for_all
from treevmap.compat.transforms import (
    is_batched,
)
from treevmap.core.errors import Problem
from treevmap.core.frame import current_frame, is_in_call
from treevmap.flow import streams
from treevmap.flow.narrowing import Narrowing, innermost_narrowing
from treevmap.flow.numbers import for_the_caller, with_tensors_for_numbers
from treevmap.flow.operands import OperandCopies, Place, refuse_lost_writes
from treevmap.flow.outcomes import Outcome, joined
from treevmap.flow.paths import (
    FAILED,
    BranchRecord,
    Supervisors,
    as_outcome,
    check,
    decide,
    enter_flow,
    run_narrowed,
    shared_draws,
    unchanged,
)
from treevmap.flow.promotion import meeting_untaken
from treevmap.flow.recorded import FlowRecorder
from treevmap.flow.subset import Split
from treevmap.watch.draws import forbid_later_draws, refuse_uneven_draws
from treevmap.watch.filling import filling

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
    result: T = enter_flow("cond", _cond, pred, true_fn, false_fn, operands)
    return result


def switch(index: Tensor | int, branches: Sequence[Callable[..., T]], *operands: Any) -> T:
    """`branches[index](*operands)`, for each example of a map.

    >>> import torch, treevmap
    >>> def act(kind, x):
    ...     return treevmap.switch(kind, [torch.neg, torch.sqrt, torch.square], x)
    >>> treevmap.vmap(act)(torch.tensor([0, 1, -1]), torch.tensor([4.0, 9.0, 3.0]))
    tensor([-4.,  3.,  9.])

    As with a list, a negative index counts from the end, and one out of range is an IndexError.
    A branch runs only for the examples that take it, under the rules of `cond`.
    """
    if not isinstance(index, Tensor):
        return branches[index](*operands)
    result: T = enter_flow("switch", _switch, index, branches, operands)
    return result


def _switch(index: Tensor, branches: Sequence[Any], operands: tuple[Any, ...]) -> Any:
    check(None, "", **{f"branches[{number}]": branch for number, branch in enumerate(branches)})
    if index.numel() != 1 or index.is_floating_point() or index.is_complex():
        kind = f"{index.dtype} tensor of shape {list(index.shape)}"
        raise Problem(f"index must be one integer for each example, not a {kind}.", TypeError)
    count, index = len(branches), index.reshape(()).long()
    position = torch.where(index < 0, index + count, index)
    if not is_true_for_all((position >= 0) & (position < count)):
        raise Problem(f"an index is out of range for {count} branches. Clamp it.", IndexError)
    return _among(position, branches, 0, count, *operands)


def _among(position: Tensor, branches: Sequence[Any], low: int, high: int, *operands: Any) -> Any:
    if high - low == 1:
        return branches[low](*operands)
    middle, part = (low + high) // 2, functools.partial(_among, position, branches)
    halves = functools.partial(part, low, middle), functools.partial(part, middle, high)
    return _cond(position < middle, *halves, operands)


def _cond(pred: Tensor, true_fn: Any, false_fn: Any, operands: tuple[Any, ...]) -> Any:
    def branch(
        function: Any, record: BranchRecord, assigned: dict[str, Outcome], narrowing: Narrowing
    ) -> Any:
        with without_function_modes():
            copies = OperandCopies(operands)
        result = with_tensors_for_numbers(function(*copies.values), beside)
        for name, place, value in copies.assignments():
            places[name] = place
            assigned[name] = as_outcome(narrowing, with_tensors_for_numbers(value, beside), record)
        return result

    def both(split: Split, record: BranchRecord) -> tuple[Any, dict[str, object]]:
        """The result, and the new values of `places`."""
        draws, assigned = shared_draws(split.true), ({}, {})  # type: ignore[var-annotated]
        run_true = functools.partial(branch, true_fn, record, assigned[0])
        run_false = functools.partial(branch, false_fn, record, assigned[1])
        with draws or contextlib.nullcontext():
            first = run_narrowed(split.true, outer, record, run_true)
            refuse_uneven_draws()
            reached = draws and draws.fork()
            second = run_narrowed(split.false, outer, record, run_false)
        if draws and reached and not draws.has_rejoined(reached):
            if not draws.moved():  # the next call must not draw the same numbers again
                reached.rewind(everything=True)
            forbid_later_draws(draws)
        values: dict[str, object] = {}
        for name, place in places.items():
            true, false = (outcomes.get(name) for outcomes in assigned)
            if true is None or false is None:
                old = with_tensors_for_numbers(place.value(name), beside)
                true, false = (
                    true or unchanged(split.true, old),
                    false or unchanged(split.false, old),
                )
            values[name] = joined([true, false], outer, name)
        # Auto mode handles writes to copied results itself, so it needs no check.
        on_copy = None if record.is_wanted else refuse_lost_writes
        return joined([first, second], outer, "the result", split.predicate, on_copy), values

    with no_function_modes():
        check(pred, "pred", true_fn=true_fn, false_fn=false_fn)
    functions = true_fn, false_fn
    if (stream := current_frame().stream) is not None:
        true_fn, false_fn = streams.branches(stream, true_fn, false_fn)
    if not is_in_call() and not is_batched(pred):
        return true_fn(*operands) if pred else false_fn(*operands)
    beside = [*[operand for operand in operands if isinstance(operand, Tensor)], pred]
    if (recorder := current_frame().recorder) is not None and recorder.has(pred):
        return FlowRecorder(recorder, *functions, operands).cond(
            pred, (true_fn, false_fn), operands, beside
        )
    supervisors, outer = Supervisors(), innermost_narrowing()
    places: dict[str, Place] = {}  # the operands' entries that a branch assigned to
    while isinstance(taken := decide(pred, supervisors, outer), Split):
        found = supervisors.diverging(taken.true, functools.partial(both, taken))
        if found is not FAILED:
            for name, value in found[1].items():
                places[name].assign(for_the_caller(value, stays_weak=True))
            return found[0]
    with filling():
        result = with_tensors_for_numbers((true_fn if taken else false_fn)(*operands), beside)
    return meeting_untaken(result, functions[taken], operands)
