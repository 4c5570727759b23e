"""Notices a function that makes the examples of a loop repeat each other's draws.

That happens if it seeds a generator, or restores the state in which the example found it. In a
batch under `randomness="different"`, the examples would still get different numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Generator

from treevmap.compat.devices import identity_of
from treevmap.compat.transforms import running_maps
from treevmap.core.errors import Problem
from treevmap.core.frame import current_frame
from treevmap.core.level import Level
from treevmap.watch.draws import bytes_of, is_unused, state_of

_REPEATS_DRAWS = (
    "it seeds a generator or sets one back, so in a loop the examples would repeat each other's "
    'draws. Under randomness="different" they would not. Use mode="auto" for the loop\'s numbers, '
    'randomness="same" for one shared draw, or seed the generator before the map.'
)


@dataclass(slots=True)
class _History:
    """What one run has done to one generator. States are given as their bytes."""

    generator: Generator
    first: bytes  # its state when the run began, or else when the run first touched that state
    may_have_drawn: bool = False  # whether it may have been drawn from before `first`
    has_drawn: bool = False
    # The states that the run has saved, which in a loop would differ between examples. Each maps to
    # the level's size when it was saved.
    saved: dict[bytes, int] = field(default_factory=dict)
    seeded: bytes | None = None  # the state last set, if all examples of a loop would set the same


class Reseeding:
    """Follows the generators whose state one run reads or sets."""

    def __init__(self, level: Level) -> None:
        cpu, self.level = torch.default_generator, level
        self.histories = {identity_of(cpu): _History(cpu, bytes_of(level.cpu_state))}
        self.random_seeds: set[int] = set()  # from `Generator.seed`, so they differ by example
        self.drew_from_seed = False
        # Whether the level changed size between saving and restoring a state, so the draws differ.
        self.has_changed_size = False

    def look_at(self, generator: Generator) -> tuple[_History, bytes]:
        """Note whether the generator has been drawn from. Call this before its state is set."""
        now, key = bytes_of(state_of(generator)), identity_of(generator)
        if key not in self.histories:
            self.histories[key] = _History(generator, now, not is_unused(generator))
        history = self.histories[key]
        if history.seeded is None:
            history.has_drawn |= now != history.first
        else:
            self.drew_from_seed |= now != history.seeded
        return history, now

    def note_saving(self, generator: Generator) -> None:
        history, now = self.look_at(generator)
        if history.seeded is None:
            history.saved.setdefault(now, self.level.size)

    def note_setting(self, generator: Generator, seed: int | None) -> bool:
        """Note the state just set, and return whether all examples of a loop would set it too."""
        now = bytes_of(state_of(generator))
        history = self.histories.setdefault(identity_of(generator), _History(generator, now))
        is_own = now in history.saved if seed is None else seed in self.random_seeds
        self.has_changed_size |= history.saved.get(now, self.level.size) != self.level.size
        history.seeded = None if is_own else now
        return not is_own

    def repeats_draws(self) -> bool:
        """Whether a loop's examples would repeat each other's draws. Ask after the run."""
        for generator in [history.generator for history in self.histories.values()]:
            history, now = self.look_at(generator)
            # Later examples all start where the seed leaves them, so their first draws are equal.
            if history.seeded is not None and (history.has_drawn or history.may_have_drawn):
                return True
            if history.has_drawn and now == history.first:
                return True
        return self.drew_from_seed

    def is_refused(self) -> bool:
        """Whether to refuse the run. A run of a single example matches the loop, so it passes."""
        return any(level.size > 1 for level in _running_levels()) and self.repeats_draws()

    def refuse(self) -> NoReturn:
        raise Problem(_REPEATS_DRAWS, RuntimeError)


def _running_levels() -> Iterator[Level]:
    """The running levels, innermost first.

    A level is skipped while code runs for each of its examples in turn, as in `treevmap.kernel`.
    """
    level, numbers = current_frame().level, {number for number, _, _ in running_maps()}
    while level is not None:
        if level.number in numbers:
            numbers = {number for number in numbers if number < level.number}
            yield level
        level = level.outer


def reseedings() -> list[Reseeding]:
    """One for each running level whose examples draw different numbers."""
    levels = [level for level in _running_levels() if level.randomness == "different"]
    for level in levels:
        level.reseeding = level.reseeding or Reseeding(level)
    return [level.reseeding for level in levels if level.reseeding]
