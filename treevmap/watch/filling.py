"""Lets code write mapped values to a new, unbatched tensor, by making that tensor batched.

A branch needs this to change a clone of a shared tensor, and `seed=` for `empty(3).normal_()`.
"""

import contextlib
import traceback
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import FunctionMode, raw_access
from treevmap.compat.tensors import autograd_forbids_writes, is_held_only_by_python
from treevmap.compat.tracing import never_compiled
from treevmap.compat.transforms import (
    batched_at,
    current_level,
    level_of,
    running_maps,
    vmap_levels,
    wrap_at,
)
from treevmap.compat.wording import is_refusal_of_vmap
from treevmap.core.errors import FILLS_SHARED
from treevmap.core.frame import current_frame
from treevmap.watch.logs import RunLog
from treevmap.watch.lookups import replace_tensor
from treevmap.watch.storages import storages_among, tensors_among
from treevmap.watch.watcher import KINDS, Kind, kind_of, watchers

_FAMILIES = "uniform normal log_normal exponential cauchy geometric bernoulli random"
_RANDOM_FILLS = frozenset(getattr(Tensor, f"{name}_") for name in _FAMILIES.split())


def mapped_flag(level: int, size: int, device: torch.device) -> Tensor:
    """A bool scalar that only the map at `level` batches."""
    with raw_access():
        rows = torch.ones(size, dtype=torch.bool, device=device)
    return wrap_at(rows, 0, level)


def widened(tensor: Tensor, flags: Iterable[Tensor]) -> Tensor:
    """A copy with a row for each example of the maps that batch `flags`, which are bool scalars."""
    for flag in flags:
        tensor = torch.where(flag, tensor, tensor)
    return tensor


def _widened_like(tensor: Tensor, others: Iterable[Tensor]) -> Tensor:
    wider = [other for other in others if _adds_rows(other, tensor)]
    return widened(tensor, [t.new_ones((), dtype=torch.bool, device=tensor.device) for t in wider])


def _adds_rows(like: Tensor, tensor: Tensor) -> bool:
    return not all(batched_at(tensor, level) for level in vmap_levels(like))


def write_or_widen(func: Any, args: Sequence[Any], kwargs: dict[str, Any], log: RunLog) -> Any:
    """Call an in-place `func`. If vmap refuses, make the target batched and call it again."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if not (args and is_refusal_of_vmap(error)):
            raise
        # The frames of a Python kernel may hold a view of the target, which would block widening.
        traceback.clear_frames(error.__traceback__)
        if not _can_take_rows(args[0], log):
            raise
    _widen_in_place(args[0], _sources(func, args, kwargs))
    return func(*args, **kwargs)


def widen_first(func: Any, args: Sequence[Any], kwargs: dict[str, Any], log: RunLog) -> None:
    """Make the target batched before an in-place `func`, so that auto mode sees no vmap error."""
    if args and _can_take_rows(args[0], log):
        sources = _sources(func, args, kwargs)
        if any(_adds_rows(source, args[0]) for source in sources):
            _widen_in_place(args[0], sources)


def _can_take_rows(target: object, log: RunLog) -> bool:
    if not isinstance(target, Tensor) or not log.has_made(target):
        return False
    is_forbidden = torch.is_grad_enabled() and autograd_forbids_writes(target)
    return not is_forbidden and is_held_only_by_python(target)


def _sources(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands of a write. A random fill adds a flag for each map whose draws differ by row."""
    maps = running_maps() if func in _RANDOM_FILLS else ()
    draws = [mapped_flag(n, size, args[0].device) for n, size, kind in maps if kind == "different"]
    return tensors_among((*args[1:], *kwargs.values(), *draws))


def _widen_in_place(tensor: Tensor, sources: Sequence[Tensor]) -> None:
    keys = [] if (stream := current_frame().stream) is None else [stream.key]
    with torch.enable_grad():  # the tensor keeps its history, even if written under no_grad
        if (copy := _widened_like(tensor, [*sources, *keys])) is not tensor:
            replace_tensor(tensor, copy)


def _drawing(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `func`, and retry with a batched first argument if it draws into an unbatched tensor.

    Attention's dropout, for one, draws into a tensor that it makes itself.
    """
    stream = current_frame().stream
    offset = 0 if stream is None else stream.offset
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if stream is None or str(error) != FILLS_SHARED or not isinstance(args[0], Tensor):
            raise
    stream.offset = offset
    return func(_widened_like(args[0], [stream.key]), *args[1:], **kwargs)


class Filling(FunctionMode):
    """Widens the targets of writes in code that all examples run. `Narrowing` covers branches."""

    def __init__(self) -> None:
        super().__init__()
        self.log = RunLog()

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (KINDS.get(func) or kind_of(func)) is _IN_PLACE:
            return write_or_widen(func, args, kwargs or {}, self.log)
        result = _drawing(func, args, kwargs or {})
        if type(result) is Tensor and level_of(result) != current_level():
            self.log.note_result(result, storages_among(args))
        return result


def filling() -> AbstractContextManager[object]:
    """A `Filling`, unless a watcher handles such writes already or no map is running."""
    return _NOTHING if current_level() is None or watchers() else Filling()


_IN_PLACE, _NOTHING = Kind.IN_PLACE, contextlib.nullcontext()
