"""vmap levels, and the wrappers that torch.func's transforms put around tensors."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor
from torch._C._functorch import (  # type: ignore[attr-defined]
    CGradInterpreterPtr,
    CVmapInterpreterPtr,
    RandomnessType,
    TransformType,
    _add_batch_dim,
    _unwrap_batched,
    _unwrap_for_grad,
    _vmap_decrement_nesting,
    _vmap_increment_nesting,
    _wrap_for_grad,
    get_interpreter_stack,
    get_unwrapped,
    is_batchedtensor,
    is_dead_tensor_wrapper,
    maybe_get_bdim,
    maybe_get_level,
    peek_interpreter_stack,
    pop_dynamic_layer_stack,
    push_dynamic_layer_stack,
)
from torch._C._functorch import is_functorch_wrapped_tensor as is_wrapped
from torch._C._functorch import maybe_current_level as current_level
from torch._functorch import predispatch
from torch._functorch.eager_transforms import enable_inplace_requires_grad, grad_increment_nesting
from torch._functorch.predispatch import _add_batch_dim as traced_wrap
from torch._functorch.predispatch import _remove_batch_dim as traced_unwrap
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_transforms
from torch._functorch.vmap import vmap_increment_nesting as traced_level
from torch.compiler import is_compiling

__all__ = [
    "close_level",
    "current_level",
    "is_batchedtensor",
    "is_wrapped",
    "level_of",
    "open_level",
    "outside_transforms",
    "traced_level",
    "traced_unwrap",
    "traced_wrap",
    "unwrap_at",
    "wrap_at",
]

level_of, unwrap_at, wrap_at = maybe_get_level, _unwrap_batched, _add_batch_dim
open_level, close_level = _vmap_increment_nesting, _vmap_decrement_nesting
_MODES = {TransformType.Grad: "r", TransformType.Jvp: "f"}
_BATCHED = torch.DispatchKey.FuncTorchBatched
_ANY_TENSOR = torch.empty(0, device="cpu")


wrap_for_grad, unwrap_for_grad = _wrap_for_grad, _unwrap_for_grad


@contextlib.contextmanager
def gradient_level() -> Iterator[int]:
    """A level as `torch.func.grad` opens it, but one that allows `requires_grad_()`."""
    with (
        outside_inference_mode(),
        grad_increment_nesting() as n,
        enable_inplace_requires_grad(True),
    ):
        yield n


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Leave inference mode, where torch before 2.13 gives zero derivatives. Keeps the grad mode."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    is_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_enabled):
        yield


def derivative_modes() -> str:
    """A letter for each running transform, outermost first: "r" for reverse, "f" for forward."""
    modes = "".join(_MODES.get(layer.key(), "") for layer in get_interpreter_stack() or ())
    return "f" + modes if forward_ad_is_on() and "f" not in modes else modes  # plain dual tensors


def only_maps_are_running() -> bool:
    return all(layer.key() == TransformType.Vmap for layer in get_interpreter_stack() or ())


def is_any_map_running() -> bool:
    return any(layer.key() == TransformType.Vmap for layer in get_interpreter_stack() or ())


load_decompositions = predispatch.lazy_load_decompositions


def inside_reverse_mode_transform() -> bool:
    return any(layer.key() == TransformType.Grad for layer in get_interpreter_stack() or ())


def draws_are_shared() -> bool:
    """Whether one draw may serve all examples of every active vmap."""
    maps = [layer for layer in get_interpreter_stack() or () if layer.key() == TransformType.Vmap]
    return all(CVmapInterpreterPtr(layer).randomness() == RandomnessType.Same for layer in maps)


def forward_ad_is_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_recording() -> bool:
    """Whether either mode of autograd would follow an op."""
    return torch.is_grad_enabled() or (forward_ad_is_on() and torch._C._is_fwd_grad_enabled())


@contextlib.contextmanager
def not_recording() -> Iterator[None]:
    with torch.no_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(False):
        yield


def tangents_enabled() -> contextlib.AbstractContextManager[None]:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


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


def physical_dim(tensor: Tensor, dim: int) -> int:
    """Which dim of `physical(tensor)` is `dim` of `tensor`."""
    for wrapper in filter(is_batchedtensor, layers(tensor)):
        dim += dim >= maybe_get_bdim(wrapper)
    return dim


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


class without_top_level:
    """Takes the innermost transform off the stack, so that code runs as if outside it."""

    def __enter__(self) -> None:
        self.layer = pop_dynamic_layer_stack()

    def __exit__(self, *exception: object) -> None:
        push_dynamic_layer_stack(self.layer)


@contextlib.contextmanager
def transforms_hidden() -> Iterator[None]:
    """Replace the running transforms with idle vmap levels, so that new levels get new numbers."""
    hidden = [pop_dynamic_layer_stack() for _ in get_interpreter_stack()]
    try:
        for _ in hidden:
            open_level(1, "same")
        yield
    finally:
        while current_level() is not None:
            close_level()
        for layer in reversed(hidden):
            push_dynamic_layer_stack(layer)


def is_gradient_wrapper(tensor: Tensor) -> bool:
    return is_wrapped(tensor) and not is_batchedtensor(tensor)


def peeled(tensor: Tensor) -> tuple[Tensor, int | None]:
    """What the outermost wrapper holds, and the dim that it batches, if any."""
    return get_unwrapped(tensor), maybe_get_bdim(tensor) if is_batchedtensor(tensor) else None


UNUSED_LEVEL = 63  # the last that torch allows
DEAD_LEVEL = -2  # the level of a wrapper whose transform has ended
_RANDOMNESS = {RandomnessType.Same: "same", RandomnessType.Different: "different"}


def only_level_of(tensor: Tensor) -> int | None:
    """The level of the one wrapper of `tensor`, -1 if it has none, or None if it has several."""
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
    layer = get_interpreter_stack()[level - 1]
    return _RANDOMNESS.get(CVmapInterpreterPtr(layer).randomness(), "error")


def running_maps() -> list[tuple[int, int, str]]:
    """The level, the size and the randomness of each vmap."""
    stack = get_interpreter_stack() or ()  # the pointers below do not keep it alive
    maps = [CVmapInterpreterPtr(layer) for layer in stack if layer.key() == VMAP]
    return [(x.level(), x.batchSize(), _RANDOMNESS.get(x.randomness(), "error")) for x in maps]


def all_rows(tensor: Tensor) -> tuple[dict[int, int], Tensor]:
    """The size of each level that batches `tensor`, and its unwrapped form, batch dims first."""
    if (
        not is_wrapped(unwrapped := get_unwrapped(tensor)) and unwrapped.dim() == 1
    ):  # the usual case
        return {maybe_get_level(tensor): unwrapped.shape[0]}, unwrapped
    *wrappers, unwrapped = layers(tensor)
    rest, dims = [*range(unwrapped.dim())], {}
    for wrapper in filter(is_batchedtensor, reversed(wrappers)):
        dims[maybe_get_level(wrapper)] = rest.pop(maybe_get_bdim(wrapper))
    sizes = {level: unwrapped.shape[dim] for level, dim in dims.items()}
    return sizes, unwrapped.permute(*dims.values(), *rest)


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


def innermost_vmap() -> tuple[int, int] | None:
    """The level and size of the innermost transform, if that is a vmap."""
    layer = peek_interpreter_stack()
    if layer is None or layer.key() != TransformType.Vmap:
        return None
    return layer.level(), CVmapInterpreterPtr(layer).batchSize()


def is_in_batching_rule() -> bool:
    """Whether one of torch's own rules is running, and so calls ops on the tensors of all rows."""
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(_BATCHED)
    return is_excluded and innermost_vmap() is not None


def watch_top_level() -> Callable[[], bool]:
    """A function that tells if the current innermost transform still runs, however it ends."""
    wrapper = _wrap_for_grad(_ANY_TENSOR, peek_interpreter_stack().level())
    return lambda: not is_dead_tensor_wrapper(wrapper)


def is_last_derivative() -> bool:
    """Whether the running `grad` was called under no_grad, with only vmaps around it."""
    *outer, innermost = get_interpreter_stack()
    return (
        innermost.key() == TransformType.Grad
        and not CGradInterpreterPtr(innermost).prevGradMode()
        and all(layer.key() == TransformType.Vmap for layer in outer)
    )


VMAP = TransformType.Vmap
