"""Finds out if a run meets only torch's default dtypes. The rules for others can then stay off."""

import functools
from collections import OrderedDict
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from treevmap.tree.search import held_by
from treevmap.watch.traits import Trait, Traits, traits_in

_ATOMS = frozenset({int, float, bool, str, slice, type(None), BuiltinFunctionType, torch.Size})
_CONTAINERS = frozenset({tuple, list, set, dict, OrderedDict})
_TRANSPARENT = _CONTAINERS | {FunctionType, MethodType, functools.partial}
_KNOWN = ("torch", "treevmap", "math", "builtins")
# A rule costs about as much for each op as a look at this many objects, or switching it on
# for this many runs.
_RUNS_PER_OP = 4
_OBJECTS_PER_OP, _FEWEST_OPS = 4, 8


def has_default_dtypes(traits: Traits, roots: Iterable[object], runs: int = 1) -> bool:
    """Whether no tensor or cast that `roots` lead to has another dtype. False at any doubt."""
    saved = traits.promotions * runs + runs // _RUNS_PER_OP if traits.is_complete else 0
    if saved < _FEWEST_OPS or Trait.CASTS in traits.found:
        return False
    usual = (torch.get_default_dtype(), torch.int64, torch.bool)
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
    """What code can reach through `value`, classes included. None if that is unknown, or a cast."""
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
    """Objects of this size have no state but their attributes."""


@functools.lru_cache(maxsize=4096)
def _casts(code: CodeType, filename: str) -> bool:
    """Whether `code` or a function within it may do so."""
    inner = [_casts(c, filename) for c in code.co_consts if type(c) is CodeType]
    return any(inner) or Trait.CASTS in traits_in(code, filename)
