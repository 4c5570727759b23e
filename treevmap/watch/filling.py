"""Lets code write mapped values to a new tensor that has no rows yet.

A branch needs that to change a clone of a shared tensor, and `seed=` for `empty(3).normal_()`.
"""

import contextlib
import functools
import operator
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import FunctionMode
from treevmap.compat.tensors import (
    autograd_forbids_writes,
    has_no_views,
    is_dense,
    is_held_only_by_python,
    storage_key,
)
from treevmap.compat.tracing import never_compiled
from treevmap.compat.transforms import current_level, level_of, running_maps, vmap_levels, wrap_at
from treevmap.compat.wording import is_refusal_of_vmap
from treevmap.core.errors import FILLS_SHARED
from treevmap.runtime.frame import current_frame
from treevmap.watch.kinds import KINDS, Kind, kind_of
from treevmap.watch.lookups import replace_tensor
from treevmap.watch.storages import tensors_among
from treevmap.watch.watcher import watchers

_FAMILIES = "uniform normal log_normal exponential cauchy geometric bernoulli random"
_RANDOM_FILLS = frozenset(getattr(Tensor, f"{name}_") for name in _FAMILIES.split())


def write_or_give_rows(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], fresh: Collection[int | None]
) -> Any:
    """Call an in-place `func`. `fresh` are the storages that the branch or the body has made."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if not (args and is_refusal_of_vmap(error) and _can_take_rows(args[0], fresh)):
            raise
    _give_rows(args[0], _sources(func, args, kwargs))
    return func(*args, **kwargs)


def give_rows_first(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], fresh: Collection[int | None]
) -> None:
    """Before an in-place `func`, since auto mode would take vmap's refusal for its own to mend."""
    if args and _can_take_rows(args[0], fresh):
        sources = _sources(func, args, kwargs)
        if {level for source in sources for level in vmap_levels(source)} - {*vmap_levels(args[0])}:
            _give_rows(args[0], sources)


def _can_take_rows(target: object, fresh: Collection[int | None]) -> bool:
    if not isinstance(target, Tensor) or storage_key(target) not in fresh:
        return False
    is_forbidden = torch.is_grad_enabled() and autograd_forbids_writes(target)
    return not is_forbidden and is_held_only_by_python(target)


def _sources(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands. A random fill counts as having one for each map whose examples draw apart."""
    maps = running_maps() if func in _RANDOM_FILLS else ()
    draws = [wrap_at(torch.empty(size), 0, n) for n, size, kind in maps if kind == "different"]
    return tensors_among((*args[1:], *kwargs.values(), *draws))


def _give_rows(tensor: Tensor, operands: Sequence[Tensor]) -> None:
    with torch.enable_grad():  # the tensor keeps its history, even if written under no_grad
        replace_tensor(tensor, _with_rows(tensor, operands))


def _with_rows(tensor: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """A copy that is mapped wherever one of `operands` is, or the stream."""
    keys = [] if (stream := current_frame().stream) is None else [stream.key]
    ones = [
        t.new_ones((), dtype=torch.bool, device=tensor.device) for t in (tensor, *operands, *keys)
    ]
    return torch.where(functools.reduce(operator.and_, ones), tensor, tensor)


def _drawing(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a `func` that may draw into a tensor of its own making, as attention's dropout does."""
    stream = current_frame().stream
    offset = 0 if stream is None else stream.offset
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if stream is None or str(error) != FILLS_SHARED or not isinstance(args[0], Tensor):
            raise
    stream.offset = offset
    return func(_with_rows(args[0], ()), *args[1:], **kwargs)


class Filling(FunctionMode):
    """For code that all examples run. Where only some do, `Narrowing` does the same."""

    def __init__(self) -> None:
        super().__init__()
        self.fresh: set[int | None] = set()

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (KINDS.get(func) or kind_of(func)) is _IN_PLACE:
            return write_or_give_rows(func, args, kwargs or {}, self.fresh)
        result = _drawing(func, args, kwargs or {})
        if type(result) is Tensor and level_of(result) != current_level() and is_new(result, args):
            self.fresh.add(storage_key(result))
        return result


def is_new(result: Tensor, args: Sequence[object]) -> bool:
    return is_dense(result) and has_no_views(result) and id(result) not in map(id, args)


def filling() -> AbstractContextManager[object]:
    """A watcher sees to such writes itself, and outside a map they need no help."""
    return _NOTHING if current_level() is None or watchers() else Filling()


_IN_PLACE, _NOTHING = Kind.IN_PLACE, contextlib.nullcontext()
