"""The draws of a run: which values depend on them, and which draws vectorizing would get wrong."""

import random
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Generator, Tensor

from treevmap.compat.generators import identity_of
from treevmap.compat.tensors import storage_of
from treevmap.watch.draws import is_in_state, state_of
from treevmap.watch.escapes import Escapes
from treevmap.watch.kinds import Kind, targets_of
from treevmap.watch.storages import tensors_among

_READ_GRADIENT = Tensor.grad.__get__  # type: ignore[union-attr]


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


class RunDraws:
    """For `randomness="different"`: knows what depends on no draw, and notices seeding.

    It sees torch calls and not single ops, which would be slow. So when in doubt, a value counts
    as random. `on_seeded(may_pass)` is called before a draw that every example might make alike.
    """

    def __init__(
        self, escapes: Escapes, on_seeded: Callable[[bool], None], trusted: dict[int, Generator]
    ) -> None:
        self.escapes, self.on_seeded, self.trusted = escapes, on_seeded, trusted
        self.has_drawn = False
        self.undrawn: weakref.WeakSet[object] = weakref.WeakSet()  # storages, once it has drawn
        self.is_call_undrawn = False  # whether the running call has met nothing random so far
        self.drawing: list[Generator] = []  # the function's own generators in the running call
        self.states: dict[int, Tensor] = {}  # of those, after their latest draw

    def is_random(self, tensor: Tensor) -> bool:
        is_open = self.has_drawn and not self.is_call_undrawn and self.escapes.level.maps(tensor)
        return is_open and storage_of(tensor) not in self.undrawn

    def before_draw(self, generator: Generator, is_default: bool) -> None:
        if not self.has_drawn:
            self.has_drawn = True
            self._note_undrawn(self.escapes.alive())
        self.is_call_undrawn, key = False, identity_of(generator)
        if is_default or key in map(identity_of, self.drawing):
            return
        if key in self.states and not is_in_state(generator, self.states[key]):
            self.on_seeded(False)
        if key not in self.states and _is_unused(generator):
            # It was seeded in this run or just before it. The next run will tell.
            is_new = not self.trusted
            self.trusted[key] = generator
            self.on_seeded(is_new)
        self.drawing.append(generator)

    def before_call(self, func: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> None:
        self.is_call_undrawn = False
        if kind is not Kind.OPAQUE and func != _READ_GRADIENT:  # these have hidden inputs
            given = tensors_among((*args, *kwargs.values()))
            self.is_call_undrawn = not any(map(self.is_random, given))

    def after_call(self, kind: Kind, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if self.is_call_undrawn:
            self._note_undrawn(tensors_among([result]))
        elif kind is Kind.OPAQUE:
            self._note_drawn(tensors_among((*args, *kwargs.values())))
        else:
            self._note_drawn(targets_of(kind, args, kwargs))
        self.is_call_undrawn = False
        while self.drawing:
            generator = self.drawing.pop()
            self.states[identity_of(generator)] = state_of(generator)

    def _note_undrawn(self, tensors: Iterable[Tensor]) -> None:
        self.undrawn.update(storage for storage in map(storage_of, tensors) if storage is not None)

    def _note_drawn(self, tensors: Iterable[Tensor]) -> None:
        for storage in map(storage_of, tensors):
            if storage in self.undrawn:
                self.undrawn.remove(storage)


def _is_unused(generator: Generator) -> bool:
    seeded = Generator(generator.device).manual_seed(generator.initial_seed())
    return is_in_state(generator, state_of(seeded))
