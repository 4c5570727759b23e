"""Reads from bytecode whether a function could notice vmap, or meet other than default dtypes."""

import builtins
import contextlib
import dis
import enum
import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from treevmap.containers.search import captured_by, globals_of, held_by
from treevmap.core.lines import is_framework_file, is_library_file

_TORCH_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)
GRAPH_NAMES = frozenset({"requires_grad", "grad_fn", "is_leaf", "register_hook"})
_CASTS = {
    *[name for name, value in vars(torch).items() if isinstance(value, torch.dtype)],
    *[name for name in vars(torch) if name.endswith("Tensor")],
    *("byte", "char", "type", "load", "from_numpy", "getattr", "autocast", "set_default_dtype"),
} - {"Tensor", "bool", "long", "int64"}
_CHANGES = frozenset(
    [
        "add",
        "append",
        "appendleft",
        "clear",
        "extend",
        "insert",
        "next",
        "pop",
        "popleft",
        "remove",
        "send",
        "setattr",
        "update",
    ]
)
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_MOST_PARTS = 32  # a container with more items and keys is taken for data
_SUPPRESS = contextlib.suppress.__exit__.__code__


class Trait(enum.IntFlag):
    CATCHES = enum.auto()  # it may catch one of torch's errors, and go on
    READS_GRAPH = enum.auto()  # it may use one of `GRAPH_NAMES`
    READS_GRAD = enum.auto()
    CASTS = enum.auto()  # it may make a tensor of another dtype than the default ones
    CHANGES_STATE = enum.auto()  # it may change a Python object
    ON_DEMAND = enum.auto()  # it has needed a rule under the `ON_DEMAND` key


@dataclass(slots=True)
class Traits:
    """The traits of all the code that a function has been seen to run."""

    found: Trait
    promotions: int = 0  # how many ops of its first run had a rule for dtypes
    is_complete: bool = False  # whether a whole run was traced
    is_plain: bool = False  # whether its runs need no watching
    is_undemanding: bool = False  # whether the kernels under `ON_DEMAND` can stay off

    def complete(self, promotions: int) -> None:
        self.is_complete, self.promotions = True, max(promotions, self.promotions)
        self.is_plain = not self.found & (Trait.CATCHES | Trait.READS_GRAPH)
        self.is_undemanding = Trait.ON_DEMAND not in self.found


@functools.lru_cache(maxsize=1024)
def traits_of(fingerprint: tuple[object, ...]) -> Traits:
    """The `Traits` that all maps of the same code share, as many programs call `vmap` per batch."""
    return Traits(_traits_within(fingerprint))


def _traits_within(part: object) -> Trait:
    if type(part) is CodeType:
        return traits_in(part, part.co_filename)
    found = Trait(0)
    for inner in part if type(part) is tuple else ():
        found |= _traits_within(inner)
    return found


def fingerprint(callee: Any, depth: int = 4) -> object:
    """Equal for callables that run the same code. It keeps none of the user's objects alive."""
    cls = type(callee)
    if cls is FunctionType:
        if not depth:
            return callee.__code__
        inner = [fingerprint(held, depth - 1) for held in _captured_callables(callee)]
        named = [fingerprint(held, 0) for held in globals_of(callee) if callable(held)]
        return callee.__code__, *inner, *named
    if cls is MethodType:
        return fingerprint(callee.__func__, depth), fingerprint(callee.__self__, depth)
    if cls is functools.partial:
        return tuple(fingerprint(part, depth) for part in held_by(callee) if callable(part))
    # Compare by identity where possible: two modules of one class can hold different layers.
    by_identity: object = object.__hash__
    return weakref.ref(callee) if cls.__hash__ is by_identity and cls.__weakrefoffset__ else cls


def _captured_callables(function: FunctionType) -> Iterator[object]:
    """The callables that `function` captures, also as items or as attributes that it names."""
    code = function.__code__
    # All functions that `vmap` returns share their code and variables. Only `__wrapped__` differs.
    for value in (*captured_by(function), getattr(function, "__wrapped__", None)):
        if callable(value):
            yield value
        elif value is not None and not is_framework_file(code.co_filename):
            parts = [*itertools.islice(held_by(value, code.co_names), _MOST_PARTS + 1)]
            yield from filter(callable, parts if len(parts) <= _MOST_PARTS else ())


def traits_near(code: CodeType, names: dict[str, Any], cls: type = object) -> Trait:
    """The traits of `code`, and of the functions that it defines or names, and so may call.

    `cls` is the class of `self`. The user's own code is followed to any depth.
    """
    found, pending, seen = Trait(0), [(code, names)], {id(code)}
    while pending:
        near, names = pending.pop()
        found |= traits_in(near, near.co_filename)
        is_users = not (is_framework_file(near.co_filename) or is_library_file(near.co_filename))
        if not (is_users or near is code):
            continue
        values: list[Any] = [*map(names.get, near.co_names)]
        if is_users:
            owners = [*cls.__mro__, *[v for v in values if issubclass(type(v), (type, ModuleType))]]
            values += [vars(owner).get(name) for owner in owners for name in near.co_names]
        values = [v.__func__ if type(v) in (staticmethod, classmethod) else v for v in values]
        reached = [(f.__code__, f.__globals__) for f in values if type(f) is FunctionType]
        reached += [(inner, names) for inner in near.co_consts if type(inner) is CodeType]
        pending += [entry for entry in reached if id(entry[0]) not in seen]
        seen.update(id(inner) for inner, _ in reached)
    return found


@functools.lru_cache(maxsize=4096)
def traits_in(code: CodeType, filename: str) -> Trait:
    """Code objects from different files can be equal, so `filename` is part of the key."""
    found = Trait(0)
    if is_framework_file(filename):
        return Trait.CATCHES if code is _SUPPRESS else found
    if code.co_exceptiontable or code.co_name == "__exit__":
        steps = [s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG"]
        if _catches(steps) or (code.co_name == "__exit__" and _may_return_true(steps)):
            found |= Trait.CATCHES
    texts = [c for c in code.co_consts if type(c) is str] if "getattr" in code.co_names else []
    if not GRAPH_NAMES.isdisjoint([*code.co_names, *texts]):
        found |= Trait.READS_GRAPH
    stores = {*code.co_code[::2]} & {*map(dis.opmap.get, _STORES)}
    if stores or not _CHANGES.isdisjoint(code.co_names) or _assigns_nonlocal(code):
        found |= Trait.CHANGES_STATE
    if not _CASTS.isdisjoint(code.co_names):
        found |= Trait.CASTS
    return found | Trait.READS_GRAD if "grad" in code.co_names else found


def _assigns_nonlocal(code: CodeType) -> bool:
    steps = dis.get_instructions(code) if dis.opmap["STORE_DEREF"] in code.co_code[::2] else ()
    return any(step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in steps)


def _catches(steps: list[dis.Instruction]) -> bool:
    pairs = [*itertools.pairwise(step.opname for step in steps)]
    # A handler that does not raise again ends in POP_EXCEPT. So does that of each `with`.
    ends = sum(name == "POP_EXCEPT" and following != "RERAISE" for name, following in pairs)
    if ends <= sum(name == "WITH_EXCEPT_START" for name, _ in pairs):
        return False
    tests = [index for index, step in enumerate(steps) if step.opname == "CHECK_EXC_MATCH"]
    is_bare = not tests or ("PUSH_EXC_INFO", "POP_TOP") in pairs
    return is_bare or not all(_names_other_errors(steps[:index]) for index in tests)


def _names_other_errors(before: list[dis.Instruction]) -> bool:
    """Whether the `except` that ends `before` lists only built-in errors that ops never raise."""
    count = before[-1].argval if before[-1].opname == "BUILD_TUPLE" else 0
    loads = before[-1 - count : -1] if count else before[-1:]
    classes = [vars(builtins).get(s.argval) if s.opname == "LOAD_GLOBAL" else None for s in loads]
    return all(
        isinstance(cls, type)
        and not any(issubclass(cls, error) or issubclass(error, cls) for error in _TORCH_ERRORS)
        for cls in classes
    )


def _may_return_true(steps: list[dis.Instruction]) -> bool:
    returned = [
        step if step.opname == "RETURN_CONST" else before
        for before, step in itertools.pairwise(steps)
        if step.opname in ("RETURN_CONST", "RETURN_VALUE")
    ]
    return any("CONST" not in step.opname or step.argval for step in returned)


# ---------------------------------------------------------------- default dtypes
# Finds out if a run meets only torch's default dtypes. The rules for others can then stay off.

_ATOMS = frozenset({int, float, bool, str, slice, type(None), BuiltinFunctionType, torch.Size})
_CONTAINERS = frozenset({tuple, list, set, dict, OrderedDict})
_TRANSPARENT = _CONTAINERS | {FunctionType, MethodType, functools.partial}
_KNOWN = ("torch", "treevmap", "math", "builtins")
# For each op, a dtype rule costs about as much as inspecting this many objects, or as switching the
# rules on for this many runs.
_RUNS_PER_OP = 4
_OBJECTS_PER_OP, _FEWEST_OPS = 4, 8


def default_dtypes() -> set[torch.dtype]:
    """The dtypes among which no op needs a rule for dtypes."""
    return {torch.get_default_dtype(), torch.int64, torch.bool}


def has_default_dtypes(traits: Traits, roots: Iterable[object], runs: int = 1) -> bool:
    """Whether all tensors and casts reachable from `roots` have default dtypes. False if unsure."""
    saved = traits.promotions * runs + runs // _RUNS_PER_OP if traits.is_complete else 0
    if saved < _FEWEST_OPS or Trait.CASTS in traits.found:
        return False
    usual = default_dtypes()
    pending, seen = [*roots], set()
    for _ in range(len(pending) + saved * _OBJECTS_PER_OP):
        if not pending:
            return True
        value = pending.pop()
        if isinstance(value, Tensor):
            if value.dtype not in usual:
                return False
        elif type(value) not in _ATOMS and id(value) not in seen:
            seen.add(id(value))
            if (held := _reached_through(value)) is None:
                return False
            pending += held
    return False


def _reached_through(value: Any) -> Iterable[object] | None:
    """What code can reach through `value`, classes included. None if unknown, or if it may cast."""
    cls = type(value)
    if cls is FunctionType and _casts(value.__code__, value.__code__.co_filename):
        return None
    if cls in _TRANSPARENT:
        return [held for held in held_by(value) if type(held) is not str]
    if cls is ModuleType:
        return () if value.__name__.partition(".")[0] in _KNOWN else None
    if isinstance(value, type):
        if value.__module__.partition(".")[0] in _KNOWN:
            return ()
        own = [v for name, v in vars(value).items() if name[:2] != "__" or name == "__call__"]
        return *own, *value.__bases__
    if cls.__basicsize__ != _Plain.__basicsize__ or not cls.__dictoffset__:
        return None
    # Most attributes of a module are flags and empty tables of hooks.
    held = [v for v in held_by(value) if type(v) not in _ATOMS]
    return cls, *[v for v in held if type(v) not in _CONTAINERS or v]


class _Plain:
    """Gives the `__basicsize__` of objects whose only state is their attributes."""


@functools.lru_cache(maxsize=4096)
def _casts(code: CodeType, filename: str) -> bool:
    """Whether `code`, or a function within it, may cast a tensor."""
    inner = [_casts(c, filename) for c in code.co_consts if type(c) is CodeType]
    return any(inner) or Trait.CASTS in traits_in(code, filename)
