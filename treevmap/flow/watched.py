"""Control flow within `mode="auto"`, which cannot look inside a narrowed level.

If the code there needs auto's help, the run is void. The next one makes that `cond` a plain `if`,
or that `while_loop` a plain `while`.
"""

import gc
from collections.abc import Callable
from typing import Any

from torch import Tensor

from treevmap.auto.aliases import Frozen
from treevmap.auto.attempt import Attempt, is_final
from treevmap.auto.context import Context
from treevmap.auto.stops import Stop, first_sentence, user_line
from treevmap.compat.dispatch import function_modes, without_function_modes
from treevmap.compat.tensors import take_place
from treevmap.compat.transforms import peeled
from treevmap.flow.subset import Subset
from treevmap.tree.flatten import flatten

FAILED: Any = object()


class Watchers:
    """The auto runs around one `cond` or `while_loop`, each with the position of that call."""

    def __init__(self) -> None:
        self.runs: list[tuple[Context, int]] = []
        for mode in function_modes():
            if type(mode) is Attempt:
                mode.context.position += 1
                self.runs.append((mode.context, mode.context.position))

    def answer(self, predicate: Tensor) -> Tensor | bool:
        """A bool, or the predicate without the levels that have gone on with one example."""
        for context, position in self.runs:
            if position in context.careful and context.level.maps(predicate):
                return bool(predicate)
            if context.level.is_alone:
                predicate = context.level.first_row(predicate)
        return predicate

    def diverging(self, subset: Subset, run: Callable[["BranchRecord"], Any]) -> Any:
        """What `run` gives, or FAILED if the caller has to go on with one example."""
        runs = [pair for pair in self.runs if pair[0].level.number in subset.levels]
        record, reason = BranchRecord(is_wanted=bool(runs)), ""
        if not runs:
            return run(record)
        try:
            result = run(record)
        except Exception as error:
            if is_final(error):
                raise
            result, reason = FAILED, first_sentence(error)
        if _unbatch(record):
            reason = reason or "Python keeps a tensor that only some examples make"
        for context, position in runs:
            if reason or context.level.is_alone:
                stop = Stop(user_line(), reason or "a branch needs one example", redo=(position,))
                context.go_alone(stop)
                context.reason, context.is_void = stop, True
            tensors = [] if result is FAILED else [*filter(context.level.maps, flatten(result)[0])]
            for tensor in tensors:
                context.leftovers.add(tensor)
            if aliases := [*filter(context.level.maps, record.handed_back)]:
                with without_function_modes():
                    context.memory.freeze([*aliases, *tensors], Frozen(position))
        return result


class BranchRecord:
    """What the narrowed code did that auto mode has to know."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        self.kept: list[Callable[[], Tensor | None]] = []  # weakly
        self.handed_back: list[Tensor] = []  # a loop's result would alias these, and ours is a copy


def _unbatch(record: BranchRecord) -> bool:
    """Turn the tensors that Python kept into their last rows, and tell whether there were any."""
    if any(ref() is not None for ref in record.kept):
        gc.collect()  # what only garbage holds was not kept
    kept = [tensor for ref in record.kept if (tensor := ref()) is not None]
    with without_function_modes():
        for tensor in kept:
            rows, dim = peeled(tensor)
            take_place(tensor, rows.select(dim or 0, -1).clone())
    return bool(kept)
