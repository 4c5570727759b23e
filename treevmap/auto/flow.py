"""Auto mode's part in a `cond` or a `while_loop`."""

from torch import Tensor

from treevmap.auto.context import Context
from treevmap.auto.stops import Stop
from treevmap.compat.dispatch import without_function_modes
from treevmap.runtime.level import Level
from treevmap.runtime.lines import user_line


class FlowSupervisor:
    """Auto mode cannot look inside a branch.

    If the code there needs its help, the run does not count. The next one makes that `cond` a
    plain `if`, or that `while_loop` a plain `while`.
    """

    def __init__(self, context: Context) -> None:
        self.context, self.position = context, context.position
        self.level: Level = context.level

    def decide(self, predicate: Tensor) -> Tensor | bool:
        level = self.context.level
        if self.position in self.context.careful and level.maps(predicate):
            return bool(predicate)
        return level.first_row(predicate) if level.is_alone else predicate

    def after_branches(self, failure: str, results: list[Tensor], aliased: list[Tensor]) -> None:
        context, maps = self.context, self.level.maps
        if failure or context.level.is_alone:
            stop = Stop(user_line(), failure or "a branch needs one example", redo=(self.position,))
            context.go_alone(stop)
            context.findings.stop, context.findings.differs_from_loop = stop, True
        for tensor in (results := [*filter(maps, results)]):
            context.escapes.add(tensor)
        if aliased := [*filter(maps, aliased)]:
            with without_function_modes():
                context.memory.freeze([*aliased, *results], self.position)
