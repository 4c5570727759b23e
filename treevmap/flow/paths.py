"""What `cond` and `while_loop` share: deciding a predicate, and running code for a subset."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat.dispatch import no_function_modes, without_function_modes
from treevmap.compat.tracing import dynamo_is_waiting
from treevmap.compat.transforms import is_batched, is_wrapped, level_of, randomness_at
from treevmap.containers.flatten import flatten
from treevmap.core.errors import Problem, first_sentence, is_final
from treevmap.core.events import Cause, emit, listeners
from treevmap.core.frame import current_frame, in_new_frame, is_in_call
from treevmap.core.spec import FIRST_LEAF
from treevmap.flow.narrowing import Narrowing
from treevmap.flow.numbers import NumberTensor, for_the_caller
from treevmap.flow.outcomes import Outcome
from treevmap.flow.subset import Split, Subset, split_by
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.escapes import Escapes, still_alive
from treevmap.watch.watcher import watchers

# ---------------------------------------------------------------- supervisors
# An auto-mode run supervises the control flow within it, and runs again if a branch fails.

FAILED: Any = object()


class BranchRecord:
    """What the branches did that a supervisor has to know."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        self.kept: list[weakref.ref[Tensor]] = []
        # Captured tensors that a branch returned. A plain `if` would alias them, but we copy.
        self.handed_back: list[Tensor] = []

    def settle(self, escapes: Escapes) -> None:
        """Call after a branch, to deal with the tensors that escaped from its level.

        A supervisor discards the run if any stays alive. Without one, using them later raises.
        """
        if not self.is_wanted:
            escapes.disable()
        for tensor, _ in escapes.take_escaped() if self.is_wanted else ():
            escapes.keep_row(tensor, -1)
            self.kept.append(weakref.ref(tensor))


class Supervisors:
    """The supervisors of one `cond` or `while_loop`."""

    def __init__(self) -> None:
        self.all = [*filter(None, (watcher.begin_flow() for watcher in watchers()))]
        # Each failure reduces at least one supervisor's run to its first example.
        self.tries_left = len(self.all)

    def decide(self, predicate: Tensor | bool) -> Tensor | bool:
        for supervisor in self.all:
            predicate = supervisor.decide(predicate) if isinstance(predicate, Tensor) else predicate
        return predicate

    def diverging(self, subset: Subset, run: Callable[[BranchRecord], Any]) -> Any:
        """Run the branches. Returns `run`'s result, or FAILED to make the caller decide again.

        After a failure, the supervisors continue with only their first example.
        """
        concerned = [one for one in self.all if one.level.number in subset.levels]
        record, failure = BranchRecord(is_wanted=bool(concerned)), ""
        if not concerned:
            return run(record)
        try:
            result = run(record)
        except Exception as error:
            self.tries_left -= 1
            if is_final(error) or self.tries_left < 0:
                raise
            result, failure = FAILED, first_sentence(error)
        if still_alive(record.kept):
            failure = failure or "Python keeps a tensor that only some examples make"
        results = [] if result is FAILED else flatten(result)[0]
        for supervisor in concerned:
            supervisor.after_branches(failure, results, record.handed_back)
        return result


# ---------------------------------------------------------------- paths

T = TypeVar("T")
_GATHERS = "a branch or a loop gathers the examples that take it"
_SPLIT_IN_LOOP = Cause("", _GATHERS, "compile=True runs the whole loop as one kernel.")
_SPLIT = Cause("", _GATHERS, "If both sides are cheap and safe for all examples, use torch.where.")


def enter_flow(name: str, work: Callable[..., T], *args: object) -> T:
    """Run the `work` of a public control flow function eagerly, and convert its errors."""
    if is_compiling() or dynamo_is_waiting():
        return torch.compiler.disable(_entered)(name, work, *args)  # type: ignore[no-any-return]
    return _entered(name, work, *args, stays_weak=name in ("cond", "switch"))


def _entered(name: str, work: Callable[..., T], *args: object, stays_weak: bool = False) -> T:
    try:
        # Plain torch.vmap opens no frame.
        result = work(*args) if is_in_call() else in_new_frame(False, work, *args)
        return for_the_caller(result, stays_weak)
    except Problem as problem:
        raise problem.public(name) from None


def check(predicate: object, name: str, **functions: object) -> None:
    if isinstance(predicate, Tensor) and predicate.numel() != 1:
        raise Problem(
            f"{name} has shape {list(predicate.shape)}, but each example needs one truth value. "
            "Reduce it with any() or all(), or use torch.where to choose entry by entry.",
            RuntimeError,
        )
    for role, function in functions.items():
        if not callable(function):
            raise Problem(f"{role} must be a function, not a {type(function).__name__}.", TypeError)


def decide(
    predicate: Tensor | bool, supervisors: Supervisors, outer: Narrowing | None
) -> Split | bool:
    if isinstance(predicate, Tensor) and outer is not None:
        predicate = outer.narrowed(predicate)
    predicate = supervisors.decide(predicate)
    if current_frame().is_made_up and isinstance(predicate, Tensor):
        predicate = predicate.clone()  # a dry run makes up the result, and so reads no real value
    elif type(predicate) is Tensor and not is_wrapped(predicate) and not supervisors.all:
        with no_function_modes():  # skip the modes, which cost more than a counting loop's step
            return bool(predicate)
    is_mapped = isinstance(predicate, Tensor) and is_batched(predicate)
    return split_by(predicate) if is_mapped else bool(predicate)  # type: ignore[arg-type]


def run_narrowed(
    subset: Subset, outer: Narrowing | None, record: BranchRecord, run: Callable[[Narrowing], Any]
) -> Outcome:
    """Call `run` for only the examples of `subset`, then copy its in-place writes back."""
    narrowing = Narrowing(subset, outer)
    if listeners:
        emit(
            "split", subset.examples()[0], _SPLIT_IN_LOOP if current_frame().is_in_loop else _SPLIT
        )
    try:
        path = narrowing.run(lambda _: as_outcome(narrowing, run(narrowing), record))
    finally:
        record.settle(narrowing.escapes)
    narrowing.write_back()
    return path


def as_outcome(narrowing: Narrowing, tree: Any, record: BranchRecord) -> Outcome:
    if type(tree) is Tensor and level_of(tree) != narrowing.level.number and not record.is_wanted:
        return Outcome(narrowing.subset, FIRST_LEAF, [tree], with_rows=[False], are_numbers=[False])
    with without_function_modes():
        leaves, spec = flatten(tree)
        by_id = {id(leaf): narrowing.rows(leaf) for leaf in leaves}
        for leaf in leaves if record.is_wanted else ():
            original = leaf if by_id[id(leaf)] is None else narrowing.original_of(leaf)
            record.handed_back += [] if original is None else [original]
    rows = [by_id[id(leaf)] for leaf in leaves]
    return Outcome(
        narrowing.subset,
        spec,
        leaves=[leaf if part is None else part for leaf, part in zip(leaves, rows, strict=True)],
        with_rows=[part is not None for part in rows],
        are_numbers=[type(leaf) is NumberTensor for leaf in leaves],
    )


def shared_draws(subset: Subset) -> RngSnapshot | None:
    """A snapshot to start each path from the same RNG state. None unless `randomness="same"`."""
    return RngSnapshot() if {*map(randomness_at, subset.levels)} == {"same"} else None


def unchanged(subset: Subset, tree: object) -> Outcome:
    with without_function_modes():
        leaves, spec = flatten(tree)
    are_numbers = [type(leaf) is NumberTensor for leaf in leaves]
    return Outcome(subset, spec, leaves, with_rows=[False] * len(leaves), are_numbers=are_numbers)
