"""The draws of a run: which values depend on them, and which come from outside torch."""

import random
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Generator, Tensor

from treevmap.compat.tensors import storage_of
from treevmap.watch.draws import is_unused
from treevmap.watch.escapes import Escapes
from treevmap.watch.storages import tensors_among
from treevmap.watch.watcher import Kind, targets_of

_READ_GRADIENT = Tensor.grad.__get__  # type: ignore[union-attr]
_DEFAULT_SEED = Generator("cpu").initial_seed()


def foreign_states(held: Iterable[object]) -> Callable[[], list[object]]:
    """Reads the global generators of Python and NumPy, and those among `held`."""
    readers: list[Callable[[], object]] = [random.getstate]
    numpy: Any = sys.modules.get("numpy.random")
    if numpy is not None:
        readers.append(lambda: _comparable(numpy.get_state(legacy=False)))
    for value in held:
        if isinstance(value, random.SystemRandom):
            readers.append(object)  # it has no state to compare, so assume that it was used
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
    """For `randomness="different"`: tracks which tensors depend on no random draw.

    It sees torch calls and not single ops, which would be slow. So when in doubt, a value counts as
    random.
    """

    def __init__(self, escapes: Escapes) -> None:
        self.escapes = escapes
        self.has_drawn = False
        # The storages that depend on no draw. Filled from the first draw on.
        self.undrawn: weakref.WeakSet[object] = weakref.WeakSet()
        self.is_call_undrawn = False  # whether the running call has met nothing random so far

    def is_random(self, tensor: Tensor) -> bool:
        is_open = self.has_drawn and not self.is_call_undrawn and self.escapes.level.maps(tensor)
        return is_open and storage_of(tensor) not in self.undrawn

    def before_draw(self) -> None:
        if not self.has_drawn:
            self.has_drawn = True
            self._note_undrawn(self.escapes.alive())
        self.is_call_undrawn = False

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

    def _note_undrawn(self, tensors: Iterable[Tensor]) -> None:
        self.undrawn.update(storage for storage in map(storage_of, tensors) if storage is not None)

    def _note_drawn(self, tensors: Iterable[Tensor]) -> None:
        for storage in map(storage_of, tensors):
            if storage in self.undrawn:
                self.undrawn.remove(storage)


def may_be_new(generator: Generator) -> bool:
    """Whether the function may have just made `generator`. We see seeding, but not construction."""
    return generator.initial_seed() == _DEFAULT_SEED and is_unused(generator)
