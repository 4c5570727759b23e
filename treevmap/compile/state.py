"""Notices changes to Python objects, which running a record would not repeat."""

import collections
import gc
import inspect
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from treevmap.auto.seeding import foreign_states
from treevmap.containers.registry import ATOMS
from treevmap.containers.search import held_by
from treevmap.core.lines import is_framework_file

_MOST_OBJECTS = 50_000
_MOST_BYTES = 1 << 20  # the values of larger NumPy arrays are not compared
_SEQUENCES = (list, collections.deque, set)
_DEAD_ENDS = (Tensor, types.ModuleType, types.FrameType, types.CodeType)
_MISSING: Any = object()


class _Variables:
    """The variables of a function's closure, and the globals that it names, as a mapping."""

    def __init__(self, function: types.FunctionType) -> None:
        code = function.__code__
        self.cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.globals = function.__globals__
        self.names = () if is_framework_file(code.co_filename) else code.co_names

    def items(self) -> Iterator[tuple[str, object]]:
        for name, cell in self.cells.items():
            yield name, next(iter(gc.get_referents(cell)), _MISSING)
        yield from ((name, self.globals[name]) for name in self.names if name in self.globals)

    def __setitem__(self, name: str, value: object) -> None:
        if name in self.cells:
            self.cells[name].cell_contents = value
        else:
            self.globals[name] = value

    def __delitem__(self, name: str) -> None:
        del self.globals[name]


class _NamedAttributes:
    """Some attributes of a class, a module or an object with slots, as a mapping."""

    def __init__(self, owner: object, names: Iterable[str]) -> None:
        self.owner, self.names = owner, [*names]

    def items(self) -> Iterator[tuple[str, object]]:
        return ((name, inspect.getattr_static(self.owner, name, _MISSING)) for name in self.names)

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self.owner, name, value)


class _Slots(_NamedAttributes):
    def items(self) -> Iterator[tuple[str, object]]:
        return ((name, getattr(self.owner, name, _MISSING)) for name in self.names)


def _position(value: Any) -> object:
    """A value to compare for the state of an iterator or a NumPy array, which is kept in C."""
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        return frame and (frame.f_lasti, [*map(id, frame.f_locals.values())])
    if isinstance(value, Iterator):
        # These only wrap other iterators, whose positions the snapshot checks too.
        is_wrapper = type(value) in (map, zip, filter, enumerate)
        has_position = hasattr(value, "__length_hint__") or type(value) is itertools.count
        return (
            (operator.length_hint(value), repr(value)) if has_position or is_wrapper else object()
        )
    return value.tobytes() if value.nbytes <= _MOST_BYTES else None


def _is_users_module(value: object) -> bool:
    return type(value) is types.ModuleType and not is_framework_file(
        vars(value).get("__file__") or ""
    )


def _is_own(cls: type) -> bool:
    return not cls.__module__.startswith(("treevmap.", "logging", "threading", "_pytest"))


class Snapshot:
    """Saves the contents of the objects reachable from `roots`, to find and undo later changes."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.tables: list[tuple[Any, dict[Any, object], bool]] = []
        self.sequences: list[tuple[Any, list[object]]] = []
        self.positions: list[tuple[object, object]] = []
        seen: dict[int, object] = {}
        pending = [*roots]
        while pending and len(seen) < _MOST_OBJECTS:
            value = pending.pop()
            cls = type(value)
            if cls not in ATOMS and id(value) not in seen and not issubclass(cls, _DEAD_ENDS):
                seen[id(value)] = value
                pending += self._note(value)
        self.read_generators = foreign_states(seen.values())
        self.generators = self.read_generators()

    def _note(self, value: Any) -> Iterable[object]:
        """Save the contents of `value`, and return the objects that it holds."""
        cls = type(value)
        if cls is types.FunctionType:
            variables = self._watch(_Variables(value))
            modules = [held for held in variables.values() if _is_users_module(held)]
            names = value.__code__.co_names
            found = [self._watch(_NamedAttributes(m, vars(m).keys() & names)) for m in modules]
            return [*held_by(value), *[held for table in found for held in table.values()]]
        elif isinstance(value, type):
            is_users = value.__module__.partition(".")[0] not in ("builtins", "torch", "treevmap")
            own = self._watch(_NamedAttributes(value, vars(value))) if is_users else None
            return () if own is None else [*own.values(), *value.__bases__]
        elif isinstance(value, dict):
            self.tables.append((value, dict(value), False))
        elif isinstance(value, _SEQUENCES):
            self.sequences.append((value, [*value]))
        elif cls.__module__ == "numpy" and hasattr(value, "tobytes"):
            self.positions.append((value, _position(value)))
        elif isinstance(value, Iterator) and not cls.__dictoffset__:
            self.positions.append((value, _position(value)))
            return gc.get_referents(value)
        elif not _is_own(cls):
            return [vars(value).get("function")] if cls.__dictoffset__ else ()
        if cls.__dictoffset__ and hasattr(value, "__dict__"):
            # A distribution caches lazy properties, so a new attribute on it is not a change.
            caches = cls.__module__.startswith("torch.distributions")
            self.tables.append((vars(value), dict(vars(value)), caches))
        slots = {}
        if hasattr(cls, "__slots__") and not isinstance(value, tuple):
            members = [item for base in cls.__mro__ for item in vars(base).items()]
            slots = self._watch(
                _Slots(value, [name for name, v in members if inspect.ismemberdescriptor(v)])
            )
        return [cls, *held_by(value), *slots.values()]

    def _watch(self, table: Any) -> dict[Any, object]:
        self.tables.append((table, before := dict(table.items()), False))
        return before

    def new_values(self) -> list[object]:
        """The values that were stored in any watched object since the snapshot was taken."""
        found = [value for table, before, _ in self.tables for _, value in _changes(table, before)]
        for sequence, items in self.sequences:
            known = {*map(id, items)}
            found += [item for item in sequence if id(item) not in known]
        return found

    def restore(self) -> bool:
        """Undo what can be undone. True if anything had changed."""
        has_changed = self.generators != self.read_generators()
        has_changed |= any(_position(value) != before for value, before in self.positions)
        for table, before, is_cache in self.tables:
            for key, _ in _changes(table, before):
                has_changed |= not is_cache or key in before
                if key not in before:
                    del table[key]
                elif before[key] is not _MISSING:
                    table[key] = before[key]
        for sequence, items in self.sequences:
            if len(sequence) != len(items) or any(map(operator.is_not, sequence, items)):
                has_changed = True
                sequence.clear()
                sequence.update(items) if isinstance(sequence, set) else sequence.extend(items)
        return has_changed


def _changes(table: Any, before: dict[Any, object]) -> list[tuple[Any, object]]:
    now = dict(table.items())
    keys = [
        key for key in {**before, **now} if now.get(key, _MISSING) is not before.get(key, _MISSING)
    ]
    return [(key, now.get(key)) for key in keys]
