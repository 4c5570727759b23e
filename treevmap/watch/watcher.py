"""The function mode under auto mode and control flow, and what the two ask of each other."""

from collections.abc import Collection
from typing import Protocol

from torch import Tensor

from treevmap.compat.dispatch import function_modes
from treevmap.runtime.level import Level
from treevmap.watch.escapes import Escapes
from treevmap.watch.interception import Caller


class Watcher(Caller):
    """Sees each torch call that the user's code makes at `level`. Subclasses handle the calls."""

    def __init__(self, escapes: Escapes) -> None:
        super().__init__()
        self.level, self.escapes = escapes.level, escapes

    def allow_writes(self, key: int | None) -> Collection[int]:
        """An inner branch has a row for each example in the storage `key`, so it may write there.

        If this watcher runs a branch itself, returns the levels that its examples came from.
        """
        raise NotImplementedError

    def begin_flow(self) -> "Supervisor | None":
        """A `cond` or a `while_loop` begins."""
        return None


class Supervisor(Protocol):
    """A watcher's part in one `cond` or `while_loop`, if it can run the function again."""

    level: Level

    def decide(self, predicate: Tensor) -> Tensor | bool:
        """A bool, to make it a plain `if` or `while`. Else the predicate to go by."""

    def after_branches(self, failure: str, results: list[Tensor], aliased: list[Tensor]) -> None:
        """`failure` is why the branches could not run, or empty if they did.

        A plain `if` would return one of `aliased` itself, where `results` hold a copy.
        """


def watchers() -> list[Watcher]:
    """Those of this thread, outermost first."""
    return [mode for mode in function_modes() if isinstance(mode, Watcher)]
