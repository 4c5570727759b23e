"""vmap levels, and the wrappers that torch.func's transforms put around tensors."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import (
    CVmapInterpreterPtr,
    RandomnessType,
    TransformType,
    _add_batch_dim,
    _unwrap_batched,
    _vmap_decrement_nesting,
    _vmap_increment_nesting,
    get_interpreter_stack,
    get_unwrapped,
    is_batchedtensor,
    maybe_get_bdim,
    maybe_get_level,
    peek_interpreter_stack,
    pop_dynamic_layer_stack,
    push_dynamic_layer_stack,
)
from torch._C._functorch import is_functorch_wrapped_tensor as is_wrapped
from torch._C._functorch import maybe_current_level as current_level
from torch._functorch import apis, predispatch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_transforms
from torch._functorch.vmap import vmap_increment_nesting
from torch.compiler import is_compiling

__all__ = [
    "current_level",
    "is_batchedtensor",
    "is_wrapped",
    "level_of",
    "outside_transforms",
    "unwrap_at",
    "wrap_at",
]

level_of, unwrap_at, wrap_at = maybe_get_level, _unwrap_batched, _add_batch_dim


class Level:
    """A vmap level of `size` rows. While it is entered, `number` is torch's name for it."""

    __slots__ = ("number", "randomness", "size")
    number: int
    is_traced = False

    def __init__(self, size: int, randomness: str) -> None:
        self.size, self.randomness = size, randomness

    def opened(self) -> AbstractContextManager[int]:
        return self

    def __enter__(self) -> int:
        return _vmap_increment_nesting(self.size, self.randomness)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _vmap_decrement_nesting()

    def wrap(self, tensors: Sequence[Tensor], dims: Sequence[int]) -> list[Tensor]:
        return [*map(_add_batch_dim, tensors, dims, repeat(self.number))]

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The tensor of all rows and their dim, which is None if this level does not batch it."""
        return _unwrap_batched(tensor, self.number)

    def unwrap_all(self, tensors: Sequence[Tensor]) -> Iterable[Sequence[Any]]:
        """`unwrap` of each, as a column of tensors and one of dims."""
        pairs = map(_unwrap_batched, tensors, repeat(self.number))
        return zip(*pairs) if tensors else ((), ())  # noqa: B905

    def batches(self, tensor: Tensor) -> bool:
        return batched_at(tensor, self.number)


class _TracedLevel(Level):
    """Dynamo and export trace only these twins, which cost three times as much.

    A trace cannot read levels, so a tensor of an outer level counts as batched by this one too.
    """

    __slots__ = ()
    is_traced = True

    def opened(self) -> AbstractContextManager[int]:
        predispatch.lazy_load_decompositions()
        return vmap_increment_nesting(self.size, self.randomness)  # unwound on a graph break

    def wrap(self, tensors: Sequence[Tensor], dims: Sequence[int]) -> list[Tensor]:
        return [*map(predispatch._add_batch_dim, tensors, dims, repeat(self.number))]

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        if not is_batchedtensor(tensor):
            return tensor, None
        return predispatch._remove_batch_dim(tensor, self.number, self.size, 0), 0

    def unwrap_all(self, tensors: Sequence[Tensor]) -> Iterable[Sequence[Any]]:
        pairs = [self.unwrap(tensor) for tensor in tensors]
        return [tensor for tensor, _ in pairs], [dim for _, dim in pairs]

    def batches(self, tensor: Tensor) -> bool:
        return is_batchedtensor(tensor)


load_decompositions = predispatch.lazy_load_decompositions


def new_level(size: int, randomness: str) -> Level:
    if is_compiling():
        return _TracedLevel(size, randomness)
    return Level(size, randomness)


def swap_vmap_impl(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Replace the one function behind every torch.vmap, and return the one that was there."""
    found: Callable[..., Any] = apis.vmap_impl  # type: ignore[attr-defined]
    apis.vmap_impl = replacement  # type: ignore[attr-defined]
    return found


def inside_reverse_mode_transform() -> bool:
    return any(layer.key() == TransformType.Grad for layer in get_interpreter_stack() or ())


def draws_are_shared() -> bool:
    """Whether one draw may serve all examples of every active vmap."""
    maps = [layer for layer in get_interpreter_stack() or () if layer.key() == TransformType.Vmap]
    return all(CVmapInterpreterPtr(layer).randomness() == RandomnessType.Same for layer in maps)


def forward_ad_is_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def layers(tensor: Tensor) -> list[Tensor]:
    """`tensor`, and what each transform's wrapper holds. A trace sees only the outermost."""
    found = [tensor]
    while not is_compiling() and is_wrapped(tensor):
        tensor = get_unwrapped(tensor)
        found.append(tensor)
    return found


def physical(tensor: Tensor) -> Tensor:
    while is_wrapped(tensor):
        tensor = get_unwrapped(tensor)
    return tensor


def vmap_levels(tensor: Tensor) -> list[int]:
    """The levels that batch `tensor`, innermost first."""
    return [maybe_get_level(layer) for layer in layers(tensor) if is_batchedtensor(layer)]


def batched_at(tensor: Tensor, level: int) -> bool:
    outermost = maybe_get_level(tensor)
    if outermost <= level:
        return outermost == level
    return level in vmap_levels(tensor)


def is_batched(tensor: Tensor) -> bool:
    """Whether any vmap batches `tensor`."""
    return is_wrapped(tensor) and any(map(is_batchedtensor, layers(tensor)))


def rows_at(tensor: Tensor, level: int) -> Tensor:
    """The values of all examples of `level`, along dim 0, from under any gradient wrappers."""
    while maybe_get_level(tensor) != level:
        tensor = get_unwrapped(tensor)
    rows, dim = get_unwrapped(tensor), maybe_get_bdim(tensor)
    return rows.movedim(dim, 0) if dim else rows


class without_top_level:
    """Takes the innermost transform off the stack, so that code runs as if outside it."""

    def __enter__(self) -> None:
        self.layer = pop_dynamic_layer_stack()

    def __exit__(self, *exception: object) -> None:
        push_dynamic_layer_stack(self.layer)


def is_gradient_wrapper(tensor: Tensor) -> bool:
    return is_wrapped(tensor) and not is_batchedtensor(tensor)


def peeled(tensor: Tensor) -> tuple[Tensor, int | None]:
    """What the outermost wrapper holds, and the dim that it batches, if any."""
    return get_unwrapped(tensor), maybe_get_bdim(tensor) if is_batchedtensor(tensor) else None


UNUSED_LEVEL = 63  # the last that torch allows
DEAD_LEVEL = -2  # that of a wrapper whose transform has ended
_RANDOMNESS = {RandomnessType.Same: "same", RandomnessType.Different: "different"}


def only_level_of(tensor: Tensor) -> int | None:
    """The level of its one wrapper, or -1 for a plain tensor. None if it has several."""
    level = maybe_get_level(tensor)
    return None if level != -1 and is_wrapped(get_unwrapped(tensor)) else level


def without_dead_wrappers(tensor: Tensor) -> Tensor:
    while maybe_get_level(tensor) == DEAD_LEVEL:
        tensor = get_unwrapped(tensor)
    return tensor


def top_transform() -> tuple[int, bool]:
    """The level of the innermost transform, and whether that is a vmap."""
    layer = peek_interpreter_stack()
    return layer.level(), layer.key() == TransformType.Vmap


def randomness_at(level: int) -> str:
    layer = CVmapInterpreterPtr(get_interpreter_stack()[level - 1])
    return _RANDOMNESS.get(layer.randomness(), "error")


def all_rows(tensor: Tensor) -> tuple[dict[int, int], Tensor]:
    """The size of each level that batches `tensor`, and the real tensor with their dims first."""
    if not is_wrapped(real := get_unwrapped(tensor)) and real.dim() == 1:  # the usual case
        return {maybe_get_level(tensor): real.shape[0]}, real
    *wrappers, real = layers(tensor)
    rest, dims = [*range(real.dim())], {}
    for wrapper in filter(is_batchedtensor, reversed(wrappers)):
        dims[maybe_get_level(wrapper)] = rest.pop(maybe_get_bdim(wrapper))
    sizes = {level: real.shape[dim] for level, dim in dims.items()}
    return sizes, real.permute(*dims.values(), *rest)


@contextlib.contextmanager
def sharing_draws(levels: Collection[int]) -> Iterator[None]:
    """These vmap levels act as if they had `randomness="same"`."""
    stack = get_interpreter_stack()[min(levels) - 1 :]
    sizes = [CVmapInterpreterPtr(x).batchSize() if x.level() in levels else None for x in stack]
    found = [pop_dynamic_layer_stack() for _ in sizes][::-1]
    for layer, size in zip(found, sizes, strict=True):
        push_dynamic_layer_stack(layer) if size is None else _vmap_increment_nesting(size, "same")
    try:
        yield
    finally:
        for _ in found:
            pop_dynamic_layer_stack()
        for layer in found:
            push_dynamic_layer_stack(layer)
