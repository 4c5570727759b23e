"""Finds out if a run meets only torch's default dtypes. The rules for others can then stay off."""

import functools
from collections import OrderedDict
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from treevmap.runtime.lines import is_framework_file
from treevmap.watch.traits import Trait, Traits, traits_in

_ATOMS = frozenset({int, float, bool, str, slice, type(None), BuiltinFunctionType, torch.Size})
_CONTAINERS = frozenset({tuple, list, set, dict, OrderedDict})
_KNOWN = ("torch", "treevmap", "math", "builtins")
# A rule costs about as much for each op as a look at this many objects.
_OBJECTS_PER_OP, _FEWEST_OPS = 4, 8


def has_default_dtypes(traits: Traits, roots: Iterable[object]) -> bool:
    """Whether no tensor or cast that `roots` lead to has another dtype. False at any doubt."""
    if traits.promotions < _FEWEST_OPS or Trait.CASTS in traits.found:
        return False
    usual = (torch.get_default_dtype(), torch.int64, torch.bool)
    pending, seen = [*roots], set()
    for _ in range(len(pending) + traits.promotions * _OBJECTS_PER_OP):
        if not pending:
            return True
        value = pending.pop()
        if isinstance(value, Tensor):
            if value.dtype not in usual:
                return False
        elif type(value) not in _ATOMS and id(value) not in seen:
            seen.add(id(value))
            if (held := _held_by(value)) is None:
                return False
            pending += held
    return False


def _held_by(value: Any) -> Iterable[object] | None:
    """What code can reach through `value`. None if that is unknown, or a cast."""
    cls = type(value)
    if cls is FunctionType:
        return _reached_by(value)
    if cls is ModuleType:
        return () if value.__name__.partition(".")[0] in _KNOWN else None
    if cls is MethodType:
        return value.__func__, value.__self__
    if cls is functools.partial:
        return value.func, value.args, value.keywords
    if cls in _CONTAINERS:
        return [*(value.values() if isinstance(value, dict) else value)]
    if isinstance(value, type):
        if value.__module__.partition(".")[0] in _KNOWN:
            return ()
        own = [v for name, v in vars(value).items() if name[:2] != "__" or name == "__call__"]
        return *own, *value.__bases__
    if cls.__basicsize__ != _Plain.__basicsize__ or not hasattr(value, "__dict__"):
        return None
    # Most attributes of a module are flags and empty tables of hooks.
    held = [v for v in vars(value).values() if type(v) not in _ATOMS]
    return cls, *[v for v in held if type(v) not in _CONTAINERS or v]


class _Plain:
    """Objects of this size have no state but their attributes."""


def _reached_by(function: FunctionType) -> list[object] | None:
    try:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is yet to be assigned
        return None
    if (names := _global_names(function.__code__, function.__code__.co_filename)) is None:
        return None
    held += [function.__globals__[name] for name in names if name in function.__globals__]
    return [*held, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType, filename: str) -> frozenset[str] | None:
    """The names that `code` and the functions within it may look up. None if any of them casts."""
    if is_framework_file(filename):
        return frozenset()
    inner = [_global_names(c, filename) for c in code.co_consts if type(c) is CodeType]
    if None in inner or Trait.CASTS in traits_in(code, filename):
        return None
    return frozenset(code.co_names).union(*filter(None, inner))
