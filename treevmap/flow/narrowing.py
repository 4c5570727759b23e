"""Runs code for a subset of the examples, under a new vmap level with a row for each of them.

A function mode sees the tensors that the code captures. On its first use, each is narrowed:
replaced by a copy of the subset's rows, batched at the new level.
"""

import contextlib
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.compat.dispatch import (
    function_modes,
    no_function_modes,
    without_function_modes,
)
from treevmap.compat.tensors import has_no_views, is_dense, storage_key
from treevmap.compat.tracing import never_compiled
from treevmap.compat.transforms import (
    layers,
    level_of,
    only_level_of,
    randomness_at,
    sharing_draws,
    vmap_levels,
    without_dead_wrappers,
)
from treevmap.containers.flatten import flatten
from treevmap.core.errors import Problem
from treevmap.core.level import Level
from treevmap.core.lines import user_line
from treevmap.flow.numbers import NumberTensor, as_number
from treevmap.flow.subset import SUBSET_LEVEL, Move, Subset, Take, union
from treevmap.watch.escapes import Escapes
from treevmap.watch.filling import widen_first, write_or_widen
from treevmap.watch.journal import TensorJournal
from treevmap.watch.logs import RunLog
from treevmap.watch.lookups import with_aliases
from treevmap.watch.overlap import overlapping
from treevmap.watch.storages import map_tensors, storages_among, tensors_among
from treevmap.watch.watcher import KINDS, Kind, Watcher, kind_of, targets_of, watchers

T = TypeVar("T")
# These get their arguments unnarrowed. They need a tensor's own place in the autograd graph,
# which a narrowed copy does not have.
_AS_GIVEN = frozenset(
    {
        *(Tensor.requires_grad_, torch.autograd.grad, Tensor.grad.__get__),  # type: ignore[union-attr]
        *(Tensor.requires_grad.__get__, Tensor.requires_grad.__set__),  # type: ignore[attr-defined]
    }
)
_SET_GRADIENT = Tensor.grad.__set__  # type: ignore[union-attr]
_NO_TENSORS = frozenset({int, float, bool, str, type(None), torch.dtype})


class _Descend(Move):
    """Moves a tensor down to the narrowed level, through the transforms entered since."""

    __slots__ = ("narrowing", "remaining")

    def __init__(self, narrowing: "Narrowing") -> None:
        self.narrowing, self.remaining = narrowing, (narrowing.level.number,)

    def size_of(self, level: int) -> int:
        return self.narrowing.subset.count

    def at_vmap(self, level: int, rows: Tensor, dim: int | None) -> tuple[Tensor, int | None]:
        narrowing = self.narrowing
        if level != narrowing.level.number:
            return self(rows), dim
        if dim is None:
            return narrowing.copy_of(rows), 0
        return Take(narrowing.subset, narrowing.subset.levels, (SUBSET_LEVEL,))(
            rows.movedim(dim, 0)
        ), 0

    def transposed(self, gradient: Tensor) -> Tensor:
        return gradient


class Narrowing(Watcher):
    def __init__(self, subset: Subset, outer: "Narrowing | None") -> None:
        kinds = {*map(randomness_at, subset.levels)}
        # If the levels differ in `randomness`, draw for all their rows, then narrow the draws.
        is_mixed = len(kinds) > 1
        randomness = "same" if is_mixed else kinds.pop()
        super().__init__(Escapes(Level(subset.count, randomness, subset.examples)))
        self.subset, self.outer = subset, outer
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}  # each captured tensor, and its rows
        self.log = RunLog()
        # By the id of each captured tensor whose copy was written to: whether autograd saw a write.
        self.written: dict[int, bool] = {}

    def run(self, function: Callable[["Narrowing"], T]) -> T:
        level = self.level
        draws_apart = level.randomness == "different"
        with sharing_draws(self.subset.levels) if draws_apart else _NOTHING, level, self:
            return function(self)

    # ------------------------------------------------------------ captured tensors

    def _is_captured(self, tensor: Tensor) -> bool:
        """Whether `tensor` needs narrowing: it, or its gradient, is batched at a subset's level."""
        has_rows, levels = False, self.subset.levels
        for layer in layers(tensor)[:-1]:
            level = level_of(layer)
            has_rows = has_rows or level == self.level.number
            if level in levels:
                return True
            if levels[0] < level < self.level.number and not has_rows and layer.requires_grad:
                return True
        return False

    def narrowed(self, tensor: Tensor) -> Tensor:
        if only_level_of(tensor) in (-1, self.level.number):
            return tensor
        if self.outer is not None:
            tensor = self.outer.narrowed(tensor)
        if not self._is_captured(tensor):
            return tensor
        with without_function_modes():
            if type(tensor) in (Tensor, NumberTensor):
                rows = _Descend(self)(without_dead_wrappers(tensor))
                return rows if type(tensor) is Tensor else as_number(rows)
            parts, spec = flatten(tensor)  # narrow a subclass's inner tensors, then rebuild it
            moved = [_Descend(self)(t) if self._is_captured(t) else t for t in parts]
            return spec.unflatten(moved)  # type: ignore[return-value]

    def copy_of(self, tensor: Tensor) -> Tensor:
        """The narrowed copy of a captured tensor. It is cached, so reads see earlier writes."""
        if id(tensor) not in self.copies:
            with torch.enable_grad():
                self.copies[id(tensor)] = tensor, self.subset.take(tensor)
        return self.copies[id(tensor)][1]

    def wrap(self, rows: Tensor) -> Tensor:
        self.escapes.add_without_place(tensor := self.level.wrap(rows))
        return tensor

    def rows(self, tensor: Tensor) -> Tensor | None:
        """The subset's rows of `tensor`, along dim 0. None if it is only captured, or unbatched."""
        if level_of(tensor) != self.level.number:
            return None
        return self.level.rows(self.narrowed(tensor))

    def original_of(self, tensor: Tensor) -> Tensor | None:
        """The captured tensor whose copy `tensor` is, or is a view of."""
        with no_function_modes():
            key, pairs = storage_key(tensor), self.copies.values()
            return next((captured for captured, rows in pairs if storage_key(rows) == key), None)

    # ------------------------------------------------------------ every torch call

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kind = KINDS.get(func) or kind_of(func)
        if kind is _METADATA or func in _AS_GIVEN:
            return func(*args, **kwargs or {})
        narrowed, narrowed_args, ready = self.narrowed, [*args], (-1, self.level.number)
        for index, arg in enumerate(args):
            if (
                only_level_of(arg) not in ready
                if type(arg) is Tensor
                else type(arg) not in _NO_TENSORS
            ):
                narrowed_args[index] = map_tensors(narrowed, arg)
        if kind is _PURE and not kwargs and func != _SET_GRADIENT:
            result = func(*narrowed_args)
        else:
            result = self._with_writes(
                func, kind, narrowed_args, map_tensors(narrowed, kwargs or {})
            )
        if type(result) is Tensor and level_of(result) == self.level.number:
            if narrowed_args and result is narrowed_args[0]:
                return args[0]
            self.escapes.add_without_place(result)
            return result
        for tensor in () if type(result) in _NO_TENSORS else tensors_among((result,)):
            if level_of(tensor) == self.level.number:
                self.escapes.add_without_place(tensor)
            elif kind is not Kind.OPAQUE or (is_dense(tensor) and has_no_views(tensor)):
                # An opaque call can also return a view of a tensor that it was not given.
                self.log.note_result(
                    tensor, storages_among((narrowed_args, *(kwargs or {}).values()))
                )
        return result

    def _with_writes(self, func: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        if func == _SET_GRADIENT and self.original_of(args[0]) is not None:
            raise Problem(
                f'{user_line()} assigns to .grad in a branch. Use mode="auto".', RuntimeError
            )
        if self.log.made and kind is Kind.IN_PLACE and self.level.frame.auto_runs:
            widen_first(func, args, kwargs, self.log)
        if kind is not Kind.OPAQUE:
            for target in targets_of(kind, args, kwargs):
                self._before_write(target, self.level.number in vmap_levels(target))
            return write_or_widen(func, args, kwargs, self.log)
        given = tensors_among((*args, *kwargs.values()))
        with_rows = {storage_key(t) for t in given if self.level.number in vmap_levels(t)}
        with TensorJournal(lambda t: self._before_write(t, storage_key(t) in with_rows)):
            return func(*args, **kwargs)

    def _before_write(self, target: Tensor, has_rows: bool) -> None:
        captured = self.original_of(target) if has_rows else None
        if captured is not None and {*self.subset.levels} <= {*vmap_levels(captured)}:
            is_recorded = torch.is_grad_enabled() or self.written.get(id(captured), False)
            self.written[id(captured)] = is_recorded
        elif captured is not None or not (has_rows or self.log.has_made(target)):
            raise Problem(
                f"{user_line()} writes in place to a tensor of shape {list(target.shape)} that "
                "examples share, though only some of them get there. Write to a clone and return "
                'it, or use mode="auto".',
                RuntimeError,
            )
        # Outer watchers would mistake this for a write to shared memory, so tell them it is safe.
        levels = {*self.subset.levels}
        for watcher in reversed(watchers()) if has_rows else ():
            if watcher.level.number in levels:
                levels.update(watcher.allow_writes(storage_key(target)))

    def allow_writes(self, key: int | None) -> Collection[int]:
        self.log.made.setdefault(key, 0)
        return self.subset.levels

    # ------------------------------------------------------------ afterwards

    def write_back(self) -> None:
        """Give the captured tensors what was written to their copies."""
        if not self.written:
            return
        captured = [tensor for tensor, _ in self.copies.values()]
        with no_function_modes():
            pairs = [*overlapping(captured)]
            keys = [*map(storage_key, captured)]
            for position, tensor in enumerate(captured):
                aliases = {*map(storage_key, with_aliases([tensor])[1:])}
                pairs += [(position, other) for other, key in enumerate(keys) if key in aliases]
        for pair in pairs:
            if any(id(captured[position]) in self.written for position in pair):
                raise Problem(
                    "it writes in place to a tensor that it also captures through another view. "
                    'Take the view inside, write to a clone, or use mode="auto".',
                    RuntimeError,
                )
        others = self.subset.others()
        for key, is_recorded in self.written.items():
            tensor, rows = self.copies[key]
            with torch.set_grad_enabled(is_recorded):
                with without_function_modes():
                    whole = union([self.subset, others]).put(torch.cat([rows, others.take(tensor)]))
                tensor.copy_(whole)


_METADATA, _PURE = Kind.METADATA, Kind.PURE  # an enum is slow to look up
_NOTHING = contextlib.nullcontext()


def innermost_narrowing() -> Narrowing | None:
    return next((mode for mode in reversed(function_modes()) if type(mode) is Narrowing), None)
