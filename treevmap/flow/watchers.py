"""Control flow within `mode="auto"`, which runs the function again if a branch fails."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from treevmap.core.errors import first_sentence, is_final
from treevmap.flow.subset import Subset
from treevmap.tree.flatten import flatten
from treevmap.watch.escapes import Escapes, still_alive
from treevmap.watch.watcher import watchers

FAILED: Any = object()


class BranchRecord:
    """What the branches did that a supervisor has to know."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        self.kept: list[weakref.ref[Tensor]] = []
        self.handed_back: list[Tensor] = []  # a loop's result would alias these, and ours is a copy

    def settle(self, escapes: Escapes) -> None:
        """After a branch. The run will not count if Python has kept one of its tensors."""
        if not self.is_wanted:
            escapes.disable()
        for tensor, _ in escapes.take_escaped() if self.is_wanted else ():
            escapes.keep_row(tensor, -1)
            self.kept.append(weakref.ref(tensor))


class Supervisors:
    """Those of one `cond` or `while_loop`."""

    def __init__(self) -> None:
        self.all = [*filter(None, (watcher.begin_flow() for watcher in watchers()))]
        self.tries_left = len(self.all)  # each failure makes at least one of them go on alone

    def decide(self, predicate: Tensor | bool) -> Tensor | bool:
        for supervisor in self.all:
            predicate = supervisor.decide(predicate) if isinstance(predicate, Tensor) else predicate
        return predicate

    def diverging(self, subset: Subset, run: Callable[[BranchRecord], Any]) -> Any:
        """What `run` gives, or FAILED if the caller has to go on with one example."""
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
