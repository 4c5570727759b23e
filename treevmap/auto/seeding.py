"""Random numbers that vectorizing would get wrong: Python's, NumPy's, and those of a new seed."""

import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Generator, Tensor

from treevmap.compat.generators import identity_of
from treevmap.watch.draws import is_in_state, state_of
from treevmap.watch.storages import StorageWatcher


def foreign_states(held: Iterable[object]) -> Callable[[], list[object]]:
    """Reads the global generators of Python and NumPy, and those among `held`."""
    readers: list[Callable[[], object]] = [random.getstate]
    numpy: Any = sys.modules.get("numpy.random")
    if numpy is not None:
        readers.append(lambda: _comparable(numpy.get_state(legacy=False)))
    for value in held:
        if isinstance(value, random.SystemRandom):
            readers.append(object)  # it has no state to compare, so it always counts as used
        elif isinstance(value, random.Random):
            readers.append(value.getstate)
        elif numpy is not None and isinstance(value, numpy.RandomState):
            readers.append(lambda generator=value: _comparable(generator.get_state(legacy=False)))  # type: ignore[misc]
        elif numpy is not None and isinstance(value, numpy.Generator):
            readers.append(lambda generator=value: _comparable(generator.bit_generator.state))  # type: ignore[misc]
    return lambda: [read() for read in readers]


def _comparable(state: Any) -> object:
    if isinstance(state, dict):
        return [*map(_comparable, state.values())]
    return state.tobytes() if hasattr(state, "tobytes") else state


class Seeding(StorageWatcher):
    """For `randomness="different"`: marks what derives from a draw, and notices seeding.

    `on_seeded(may_pass)` is called before a draw that every example might make alike.
    """

    def __init__(self, on_seeded: Callable[[bool], None], trusted: dict[int, Generator]) -> None:
        super().__init__()
        self.on_seeded, self.trusted = on_seeded, trusted
        self.drawing: list[Generator] = []
        self.states: dict[int, Tensor] = {}  # after the latest draw

    def is_idle(self) -> bool:
        return not self.marked and not self.drawing

    def before_draw(self, generator: Generator, is_default: bool) -> None:
        key = identity_of(generator)
        if key in self.states and not is_default and not is_in_state(generator, self.states[key]):
            self.on_seeded(False)
        if key not in self.states and not is_default and _is_unused(generator):
            # It was seeded in this run or just before it. The next run will tell.
            is_new = not self.trusted
            self.trusted[key] = generator
            self.on_seeded(is_new)
        self.drawing.append(generator)

    def marks(self, op: Any) -> bool:
        if not self.drawing or torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return False
        self.states |= {identity_of(generator): state_of(generator) for generator in self.drawing}
        self.drawing.clear()
        return True


def _is_unused(generator: Generator) -> bool:
    seeded = Generator(generator.device).manual_seed(generator.initial_seed())
    return is_in_state(generator, state_of(seeded))
