"""Picks the dtype of a leaf that is a Python number on some paths through the code.

The dtype must not depend on which paths a chunk's examples take. So a path that no example takes
gets a dry run, on made-up tensors and without side effects. If that fails, the path is ignored.
"""

import functools
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.compat.dispatch import (
    FunctionMode,
    function_modes,
    no_function_modes,
    no_transforms,
    without_dispatch_modes,
    without_function_modes,
)
from treevmap.containers.flatten import flatten
from treevmap.containers.search import captured_by, held_by
from treevmap.core.errors import Problem
from treevmap.core.frame import current_frame, frame_with
from treevmap.core.spec import TreeSpec
from treevmap.flow.numbers import NumberTensor, as_number, cast, fits, with_tensors_for_numbers
from treevmap.watch.effects import GiveUp, refusing_side_effects
from treevmap.watch.journal import undone
from treevmap.watch.storages import map_tensors
from treevmap.watch.watcher import KINDS, Kind

# Limits of a dry run, as made-up values could keep a loop or a recursion going forever.
_MOST_CALLS, _MOST_DECISIONS = 2000, 40
_MOST_ENTRIES = 1 << 24  # of a made-up tensor


class LeafType(NamedTuple):
    dtype: torch.dtype
    is_number: bool


class TreeType(NamedTuple):
    spec: TreeSpec
    leaves: list[LeafType]


def promoted(types: Sequence[LeafType]) -> LeafType:
    """The common type of `types`: that of the first tensor, or the widest if all are numbers."""
    if tensors := [one for one in types if not one.is_number]:
        return tensors[0]
    return LeafType(functools.reduce(torch.promote_types, [one.dtype for one in types]), True)


def _typed(tree: Any) -> tuple[list[Tensor], TreeType]:
    with without_function_modes():
        leaves, spec = flatten(tree)
    with no_function_modes():
        return leaves, TreeType(spec, [LeafType(t.dtype, type(t) is NumberTensor) for t in leaves])


def _has_numbers(tree_type: TreeType) -> bool:
    return any(leaf.is_number for leaf in tree_type.leaves)


def converted(leaf: Tensor, own: LeafType, other: LeafType) -> Tensor:
    """Cast `leaf` from type `own` to its common type with `other`, its type on another path.

    Only numbers are cast. One that does not fit is left as it is, and `joined` then refuses it.
    """
    wanted = promoted([own, other])
    if wanted == own or not fits(leaf, wanted.dtype):
        return leaf
    if wanted.dtype is own.dtype:
        return leaf.clone()
    return as_number(cast(leaf, wanted.dtype)) if wanted.is_number else cast(leaf, wanted.dtype)


def _meeting(tree: Any, other: TreeType | None) -> Any:
    """`tree`, with each number promoted against the type of the matching leaf in `other`."""
    leaves, own = _typed(tree)
    if other is None or other == own or not _has_numbers(own):
        return tree
    try:
        places = own.spec.positions_in(other.spec, "")
    except Problem:
        return tree
    new = [converted(t, own.leaves[i], other.leaves[places[i]]) for i, t in enumerate(leaves)]
    if all(a is b for a, b in zip(new, leaves, strict=True)):
        return tree
    with without_function_modes():
        return own.spec.unflatten(new)


def meeting_untaken(result: Any, branch: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Promote the numbers in one branch's `result`, as if some example had taken `branch` too."""
    kinds = {*map(type, result)} if type(result) is tuple else {type(result)}
    if kinds == {Tensor} or not (NumberTensor in kinds or _has_numbers(_typed(result)[1])):
        return result
    return _meeting(result, _inferred(branch, operands))


def meeting_each_other(trees: Sequence[Any]) -> Sequence[Any]:
    """Promote the numbers in the outputs of a scan's steps, so that all steps agree."""
    kinds = [_typed(tree)[1] for tree in trees]
    for kind in {(*kind.leaves,): kind for kind in kinds}.values():
        trees = [_meeting(tree, kind) for tree in trees]
    return trees


class Body:
    """Runs a loop's steps. A number in the new carry is promoted with the old carry's leaf.

    With `has_output`, `function` gives the new carry and an output, as in a scan.
    """

    def __init__(self, function: Callable[..., Any], has_output: bool = False) -> None:
        self.function, self.has_output = function, has_output
        self.is_steady = False  # whether a step has kept all types, so that later ones will too

    def __call__(self, state: Any, *args: Any) -> Any:
        if self.is_steady:
            return self.function(state, *args)
        before = _typed(state)[1]
        result = self.function(state, *args)
        new = result[0] if self.has_output else with_tensors_for_numbers(result)
        self.is_steady = _typed(new)[1] == before
        new = new if self.is_steady else _meeting(new, before)
        return (new, result[1]) if self.has_output else new

    def finished(self, state: Any) -> Any:
        """Promote the numbers in the final `state`, as if some example had taken more steps."""
        while not self.is_steady and _has_numbers(_typed(state)[1]):
            before, state = state, _meeting(state, _inferred(self.function, (state,)))
            self.is_steady = state is before
        return state


# ---------------------------------------------------------------- dry runs


class _DryRun(FunctionMode):
    """Gives each torch call small made-up tensors on the CPU, where a bad index merely raises."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = self.decisions = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if KINDS.get(func) is Kind.METADATA:
            return func(*args, **kwargs or {})
        self.calls += 1
        self.decisions += func is Tensor.__bool__
        if self.calls > _MOST_CALLS or self.decisions > _MOST_DECISIONS:
            raise GiveUp
        kwargs = {key: "cpu" if key == "device" else x for key, x in (kwargs or {}).items()}
        with no_transforms(), torch.no_grad():
            try:
                return func(*map_tensors(_ordinary, args), **map_tensors(_ordinary, kwargs))
            except (RuntimeError, ValueError):
                return func(*map_tensors(_invertible, args), **map_tensors(_invertible, kwargs))


def _ordinary(like: Tensor) -> Tensor:
    """A made-up tensor: ones, which pass most checks, or integer zeros, which are valid indices."""
    with no_function_modes():
        if like.numel() > _MOST_ENTRIES:
            raise GiveUp
        is_one = like.dtype is torch.bool or like.is_floating_point()
        tensor = torch.full(like.shape, is_one, dtype=like.dtype, device="cpu")
    return as_number(tensor) if type(like) is NumberTensor else tensor


def _invertible(like: Tensor) -> Tensor:
    tensor = _ordinary(like).fill_(1)
    return tensor.triu_().tril_() if tensor.dim() > 1 and tensor.is_floating_point() else tensor


def _result_type(function: Callable[..., Any], args: Sequence[Any]) -> TreeType:
    beside = [arg for arg in args if isinstance(arg, Tensor)]
    return _typed(with_tensors_for_numbers(function(*args), beside))[1]


def _run_dry(function: Callable[..., Any], args: Sequence[Any]) -> TreeType | None:
    with (
        without_function_modes(),
        without_dispatch_modes(),
        frame_with(recorder=None, auto_runs=(), is_made_up=True),
        frame_with(stream=None, draw_observers=(), uneven_draws=None),
        undone(),
    ):
        try:
            with _DryRun(), refusing_side_effects():
                return _result_type(function, args)
        except (Exception, GiveUp):
            return None


def _signature(values: Iterable[Any], depth: int = 5) -> Hashable:
    """A cache key of what a result's dtypes are assumed to depend on. It keeps no tensor alive."""

    def of(value: Any) -> Any:
        if isinstance(value, Tensor):
            return type(value), value.dtype, value.dim()
        if isinstance(value, (bool, str, torch.dtype)):
            return value
        code = value.__code__ if type(value) is types.FunctionType else type(value)
        has_items = isinstance(value, (tuple, list, dict, functools.partial))
        held = [*held_by(value)] if has_items else captured_by(value)
        return code, _signature(held, depth - 1) if held and depth else None

    return tuple(map(of, values))


def _inferred(function: Callable[..., Any], args: Sequence[Any]) -> TreeType | None:
    """The result type of `function(*args)` from a dry run, or None. Cached for each map call."""
    if any(type(mode) is _DryRun for mode in function_modes()):  # a branch within a dry run
        return _result_type(function, args)
    frame = current_frame()
    # Autocast would not act on the dry run's CPU tensors.
    if not frame.is_call or torch.is_autocast_enabled():
        return None
    with no_function_modes():
        key = _signature((function, *args, torch.is_autocast_enabled("cpu")))
    known: dict[Hashable, TreeType | None] = frame.inferred_types or {}
    frame.inferred_types = known
    if key not in known:
        known[key] = _run_dry(function, args)
    return known[key]
