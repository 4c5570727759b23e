"""`mode="auto"`: stay vectorized, else split the rows into groups that agree, else loop."""

from treevmap.auto.groups import Groups
from treevmap.auto.stops import Stop
from treevmap.auto.values import TOO_FEW
from treevmap.core.errors import LoopDifferenceWarning, LoopFallbackWarning, OrderMatters
from treevmap.core.lines import warn_user
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Program, Together
from treevmap.pipeline.execute.loop import loop

_LONGEST_PAUSE = 64  # calls
_REMEMBERED_SETTINGS = 64


class AutoHistory:
    """What the calls of one mapped function have shown."""

    def __init__(self) -> None:
        self.looped: set[str] = set()  # the lines that were warned of
        self.kept: set[str] = set()
        # By the settings of a call: how many more loop without trying, and how many did last time.
        self.pauses: dict[tuple[object, ...], tuple[int, int]] = {}

    def skips_trying(self, settings: tuple[object, ...]) -> bool:
        left, length = self.pauses.get(settings, (0, 0))
        if left:
            self.pauses[settings] = left - 1, length
        return left > 0

    def note_hopeless(self, settings: tuple[object, ...]) -> None:
        length = min(_LONGEST_PAUSE, 2 * self.pauses.get(settings, (0, 2))[1])
        if len(self.pauses) >= _REMEMBERED_SETTINGS:
            self.pauses.clear()
        self.pauses[settings] = length, length


class Auto:
    """The executor of one call. Its choices depend only on the rows, so a chunk can be replayed."""

    def __init__(self, history: AutoHistory, together: Together | None) -> None:
        self.history, self.together = history, together
        self.loops_after: int | None = None  # the first row of the chunk that fell back
        self.is_first, self.is_ragged = True, False

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        history, start, together = self.history, chunk.rows.start, self.together
        if self.is_first and history.pauses:
            self.loops_after = -1 if history.skips_trying(_settings(program)) else None
        self.is_first = False
        if program.is_uneven or (self.loops_after is not None and start > self.loops_after):
            return loop(program, chunk, together if program.is_uneven or self.is_ragged else None)
        groups = Groups(program, chunk, history.kept, together)
        try:
            output = groups.run()
        except OrderMatters as order:
            self._fell_back(program, order.args[0], is_replay=False)
            raise
        for line in groups.kept - history.kept:
            history.kept.add(line)
            warn_user(_kept(program, line))
        if groups.stop is not None:
            self.is_ragged = groups.is_ragged()
            if not (self.is_ragged and together is not None and together.has_grouped):
                self._fell_back(program, groups.stop, is_replay=self.loops_after == start)
            self.loops_after = start
        return output

    def _fell_back(self, program: Program, stop: Stop, is_replay: bool) -> None:
        if stop.reason == TOO_FEW and not is_replay:  # finding that out again would take many runs
            self.history.note_hopeless(_settings(program))
        if stop.place not in self.history.looped:
            self.history.looped.add(stop.place)
            warn_user(
                LoopFallbackWarning(
                    f"{program.function.title()} runs as a Python loop, because of {stop.place}: "
                    f"{stop.reason}. The result is right, but slower. "
                    f'{stop.remedy}{" " * bool(stop.remedy)}mode="loop" silences this.'
                )
            )


def _settings(program: Program) -> tuple[object, ...]:
    return tuple(program.function.settings())


def _kept(program: Program, line: str) -> LoopDifferenceWarning:
    return LoopDifferenceWarning(
        f"{program.function.title()}: Python keeps a tensor from {line} that differs between "
        "examples. It now has the last example's value, as after a loop. But the function ran once "
        "for many examples, so a list has fewer entries than after a loop, and no example saw what "
        'another kept. Return the tensor instead, or use mode="loop".'
    )
