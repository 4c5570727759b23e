"""Runs code for a subset of the examples: under a vmap level of its own, with a row for each.

A function mode sees the tensors that the code captures, and narrows each on its first use.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.auto.aliases import OpaqueWrites
from treevmap.auto.attempt import Attempt
from treevmap.auto.level import map_tensors
from treevmap.auto.stops import user_line
from treevmap.compat.dispatch import (
    FunctionMode,
    function_modes,
    no_function_modes,
    without_function_modes,
)
from treevmap.compat.interception import Caller
from treevmap.compat.tensors import has_no_views, is_dense, storage_key, take_place
from treevmap.compat.tracing import never_compiled
from treevmap.compat.transforms import (
    UNUSED_LEVEL,
    Level,
    layers,
    level_of,
    only_level_of,
    randomness_at,
    sharing_draws,
    unwrap_at,
    vmap_levels,
    without_dead_wrappers,
    wrap_at,
)
from treevmap.core.errors import Problem
from treevmap.flow.subset import SUBSET_LEVEL, Move, Subset, Take, union
from treevmap.tree.flatten import flatten
from treevmap.watch.kinds import KINDS, Kind, kind_of, targets_of
from treevmap.watch.overlap import overlapping
from treevmap.watch.storages import tensors_among

T = TypeVar("T")
# These concern a tensor's place in the graph, which a narrowed copy does not have.
_AS_GIVEN = frozenset(
    {
        *(Tensor.requires_grad_, torch.autograd.grad),
        *(Tensor.requires_grad.__get__, Tensor.requires_grad.__set__),  # type: ignore[attr-defined]
    }
)
_NO_TENSORS = frozenset({int, float, bool, str, type(None), torch.dtype})


class _Descend(Move):
    """Down to the narrowed level, through the transforms that the code has entered since."""

    __slots__ = ("narrowing", "remaining")

    def __init__(self, narrowing: "Narrowing") -> None:
        self.narrowing, self.remaining = narrowing, (narrowing.level,)

    def size_of(self, level: int) -> int:
        return self.narrowing.subset.count

    def at_vmap(self, level: int, rows: Tensor, dim: int | None) -> tuple[Tensor, int | None]:
        narrowing = self.narrowing
        if level != narrowing.level:
            return self(rows), dim
        if dim is None:
            return narrowing.copy_of(rows), 0
        return Take(narrowing.subset, narrowing.subset.levels, (SUBSET_LEVEL,))(
            rows.movedim(dim, 0)
        ), 0

    def transposed(self, gradient: Tensor) -> Tensor:
        return gradient


class Narrowing(FunctionMode, Caller):
    """`level` is the number of its own vmap level, while it runs a function."""

    def __init__(self, subset: Subset, outer: "Narrowing | None") -> None:
        self.subset, self.outer, self.level = subset, outer, 0
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}  # each captured tensor, and its rows
        self.fresh: set[int | None] = set()  # storages made here, of tensors without rows
        self.written: dict[int, bool] = {}  # of the copies: whether autograd saw a write
        self.made: list[weakref.ref[Tensor]] = []

    def run(self, function: Callable[["Narrowing"], T]) -> T:
        kinds = {*map(randomness_at, self.subset.levels)}
        is_mixed = len(kinds) > 1  # then all rows draw, and the draws are narrowed in turn
        randomness = "same" if is_mixed else kinds.pop()
        with (
            sharing_draws(self.subset.levels) if randomness == "different" else _NOTHING,
            Level(self.subset.count, randomness) as self.level,
            self,
        ):
            try:
                self.listen()
                return function(self)
            finally:
                self.stop_listening()

    # ------------------------------------------------------------ captured tensors

    def _is_captured(self, tensor: Tensor) -> bool:
        """Whether it differs between all examples, or has a gradient that does."""
        has_rows, levels = False, self.subset.levels
        for layer in layers(tensor)[:-1]:
            level = level_of(layer)
            has_rows = has_rows or level == self.level
            if level in levels:
                return True
            if levels[0] < level < self.level and not has_rows and layer.requires_grad:
                return True
        return False

    def narrowed(self, tensor: Tensor) -> Tensor:
        if only_level_of(tensor) in (-1, self.level):
            return tensor
        if self.outer is not None:
            tensor = self.outer.narrowed(tensor)
        if not self._is_captured(tensor):
            return tensor
        with without_function_modes():
            if type(tensor) is Tensor:
                return _Descend(self)(without_dead_wrappers(tensor))
            parts, spec = flatten(tensor)  # a subclass goes around the copy again
            moved = [_Descend(self)(t) if self._is_captured(t) else t for t in parts]
            return spec.unflatten(moved)  # type: ignore[return-value]

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Always the same one, so that it shows what was written to it."""
        if id(tensor) not in self.copies:
            with torch.enable_grad():
                self.copies[id(tensor)] = tensor, self.subset.take(tensor)
        return self.copies[id(tensor)][1]

    def wrap(self, rows: Tensor) -> Tensor:
        self.made.append(weakref.ref(tensor := wrap_at(rows, 0, self.level)))
        return tensor

    def rows(self, tensor: Tensor) -> Tensor | None:
        """Along dim 0. None for a tensor that was only captured, or has no rows."""
        if level_of(tensor) != self.level:
            return None
        rows, dim = unwrap_at(self.narrowed(tensor), self.level)
        return rows.movedim(dim, 0) if dim else rows

    def original_of(self, tensor: Tensor) -> Tensor | None:
        """The captured tensor whose copy `tensor` is, or is a view of."""
        with no_function_modes():
            key, pairs = storage_key(tensor), self.copies.values()
            return next((captured for captured, rows in pairs if storage_key(rows) == key), None)

    # ------------------------------------------------------------ every torch call

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.__torch_function__(func, (), args, kwargs)

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kind = KINDS.get(func) or kind_of(func)
        if kind is _METADATA or func in _AS_GIVEN:
            return func(*args, **kwargs or {})
        narrowed, narrowed_args, ready = self.narrowed, [*args], (-1, self.level)
        for index, arg in enumerate(args):
            if (
                only_level_of(arg) not in ready
                if type(arg) is Tensor
                else type(arg) not in _NO_TENSORS
            ):
                narrowed_args[index] = map_tensors(narrowed, arg)
        if kind is _PURE and not kwargs:
            result = func(*narrowed_args)
        else:
            result = self._with_writes(
                func, kind, narrowed_args, map_tensors(narrowed, kwargs or {})
            )
        if type(result) is Tensor and level_of(result) == self.level:
            if narrowed_args and result is narrowed_args[0]:
                return args[0]
            self.made.append(weakref.ref(result))
            return result
        for tensor in () if type(result) in _NO_TENSORS else tensors_among((result,)):
            if level_of(tensor) == self.level:
                self.made.append(weakref.ref(tensor))
            elif (
                is_dense(tensor)
                and has_no_views(tensor)
                and id(tensor) not in map(id, narrowed_args)
            ):
                self.fresh.add(storage_key(tensor))
        return result

    def _with_writes(self, func: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        if kind is not Kind.OPAQUE:
            for target in targets_of(kind, args, kwargs):
                self._before_write(target, self.level in vmap_levels(target))
            return func(*args, **kwargs)
        given = tensors_among((*args, *kwargs.values()))
        with_rows = {storage_key(t) for t in given if self.level in vmap_levels(t)}
        with OpaqueWrites(lambda t: self._before_write(t, storage_key(t) in with_rows)):
            return func(*args, **kwargs)

    def _before_write(self, target: Tensor, has_rows: bool) -> None:
        captured = self.original_of(target) if has_rows else None
        if captured is not None and {*self.subset.levels} <= {*vmap_levels(captured)}:
            is_recorded = torch.is_grad_enabled() or self.written.get(id(captured), False)
            self.written[id(captured)] = is_recorded
        elif captured is not None or not (has_rows or storage_key(target) in self.fresh):
            raise Problem(
                f"{user_line()} writes in place to a tensor of shape {list(target.shape)} that "
                "examples share, though only some of them get there. Write to a clone and return "
                'it, or use mode="auto".',
                RuntimeError,
            )
        if has_rows:
            self._vouch_for(storage_key(target))

    def _vouch_for(self, key: int | None) -> None:
        """The modes below would take our rows for memory that their examples share."""
        levels = {*self.subset.levels}
        for mode in reversed(function_modes()):
            if type(mode) is Narrowing and mode.level in levels:
                mode.fresh.add(key)
                levels.update(mode.subset.levels)
            elif type(mode) is Attempt and mode.level.number in levels:
                mode.context.memory.fresh.setdefault(key, mode.context.position)

    # ------------------------------------------------------------ afterwards

    def write_back(self) -> None:
        """Give the captured tensors what was written to their copies."""
        if not self.written:
            return
        captured = [tensor for tensor, _ in self.copies.values()]
        with no_function_modes():
            pairs = [*overlapping(captured)]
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

    def kept(self) -> list[Tensor]:
        """The tensors with our rows that Python still holds."""
        return [tensor for ref in self.made if (tensor := ref()) is not None]

    def disable_kept(self) -> None:
        """A later level of the same number would take them for its own. Now any use raises."""
        for tensor in self.kept():
            rows, dim = unwrap_at(tensor, self.level)
            if dim is not None:
                with contextlib.suppress(RuntimeError):  # torch's profiler holds it
                    take_place(tensor, wrap_at(rows, dim, UNUSED_LEVEL))


_METADATA, _PURE = Kind.METADATA, Kind.PURE  # an enum is slow to look up
_NOTHING = contextlib.nullcontext()


def innermost_narrowing() -> Narrowing | None:
    return next((mode for mode in reversed(function_modes()) if type(mode) is Narrowing), None)
