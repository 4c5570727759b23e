"""What torch knows of a tensor beyond its values: its memory, its views and its writes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _disabled_torch_function_impl, _storage_Use_Count
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch.compiler import is_compiling

from treevmap.compat.dispatch import PlainSubclass, no_dispatch_modes, raw_access
from treevmap.compat.transforms import (
    forward_ad_is_on,
    is_batchedtensor,
    is_wrapped,
    layers,
    physical,
)

storage_address = torch._C._storage_address  # type: ignore[attr-defined]


def requires_grad(tensor: Tensor) -> bool:
    """Unlike the attribute, this looks through batching."""
    return tensor.requires_grad or any(layer.requires_grad for layer in layers(tensor)[1:])


def requires_grad_here(tensor: Tensor) -> bool:
    """What the attribute would say if no vmap were active."""
    return next(layer for layer in layers(tensor) if not is_batchedtensor(layer)).requires_grad


def autograd_forbids_writes(tensor: Tensor) -> bool:
    """Whether `tensor` is a leaf that requires grad, or a view of one."""
    if is_compiling():
        return tensor.requires_grad and tensor.is_leaf
    roots = (layer if layer._base is None else layer._base for layer in layers(tensor))
    with DisableTorchFunction():
        return any(root.requires_grad and root.is_leaf for root in roots)


def as_single_view(view: Tensor) -> Tensor:
    """Mark a view from `split` as an ordinary view, so that autograd follows writes to its base."""
    if is_compiling():
        return view
    view = view[...]
    for layer in layers(view):
        if layer._is_view() and layer.requires_grad:
            _set_creation_meta(layer, CreationMeta.DEFAULT)
    return view


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad_is_on() and (
        is_wrapped(tensor) or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )


def is_free_to_reuse(tensor: Tensor) -> bool:
    """Whether `tensor` can be overwritten without affecting a trace, a transform or a gradient."""
    is_watched = is_compiling() or is_wrapped(tensor) or forward_ad_is_on()
    return not (is_watched or tensor.requires_grad) and is_dense(tensor)


def has_values(tensor: Tensor) -> bool:
    return not (is_compiling() or tensor.is_meta)


def version(tensor: Tensor) -> int | None:
    """torch's count of in-place writes. Inference tensors keep none, and a trace sees none."""
    if is_compiling():
        return None
    tensor = physical(tensor)
    return None if tensor.is_inference() else tensor._version


def write_counter(rows: Tensor) -> Tensor:
    """A tensor without memory, whose `version` is that of `rows`. It works inside a kernel too."""
    with (
        raw_access(),
        no_dispatch_modes(),
        torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False),
    ):
        counter = rows.detach()
        counter.data = rows.new_empty(0)
    return counter


def clone_with_history(tensor: Tensor) -> Tensor:
    """A clone that autograd records, even within a dispatch mode or under `no_grad`."""
    autograd = torch.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        return tensor.clone()


def has_storage(tensor: Tensor) -> bool:
    return not is_wrapped(tensor) and torch._C._has_storage(tensor)


def storage_key(tensor: Tensor) -> int | None:
    """Equal for tensors that share memory. None if there is no plain storage."""
    try:
        key: int = storage_address(physical(tensor) if is_wrapped(tensor) else tensor)
    except (RuntimeError, NotImplementedError):
        return None
    return key


def storage_of(tensor: Tensor) -> object:
    """An object that lives as long as the memory does. None if there is no plain storage."""
    try:
        return physical(tensor).untyped_storage()
    except (RuntimeError, NotImplementedError):
        return None


def has_no_views(tensor: Tensor) -> bool:
    storage = (physical(tensor) if is_wrapped(tensor) else tensor).untyped_storage()
    return bool(_storage_Use_Count(storage._cdata) == 2)  # the tensor and `storage`


def overrides_functions(cls: Any) -> bool:
    """Whether a tensor subclass overrides `__torch_function__` but not `__torch_dispatch__`.

    Such a class acts above vmap, so vmap's wrapper would drop its behavior.
    """
    is_wrapper = cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_plain = cls is Tensor or cls.__torch_function__ is _disabled_torch_function_impl
    return not (is_wrapper or is_plain or issubclass(cls, PlainSubclass))


class _Unwrapped(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Any) -> Tensor:
        inner: Tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        return inner.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to save."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def as_plain_tensor(tensor: Tensor) -> Tensor:
    """Drop a tensor's subclass, be it a wrapper around an inner tensor or an ordinary subclass."""
    if hasattr(tensor, "__tensor_flatten__"):
        return cast(Tensor, _Unwrapped.apply(tensor))  # type: ignore[no-untyped-call]
    with DisableTorchFunction():
        return tensor.as_subclass(Tensor)


def take_place(tensor: Tensor, other: Tensor) -> None:
    """Swap the tensors behind two Python objects, so all references to `tensor` see `other`."""
    torch._C._swap_tensor_impl(tensor, other)


def is_held_only_by_python(tensor: Tensor) -> bool:
    """Whether no view, graph or wrapper refers to it."""
    return has_no_views(tensor) and not is_held_by_graph(tensor)


def is_held_by_graph(tensor: Tensor) -> bool:
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def uncounted_writes(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    """Hide writes to `tensors` in this context from autograd, like writes through `.data`."""
    counted = tuple(
        unwrapped for unwrapped in map(physical, tensors) if not unwrapped.is_inference()
    )
    return torch.autograd._unsafe_preserve_version_counter(counted)  # type: ignore[attr-defined]


def is_differentiated(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and requires_grad(tensor)


def is_true_for_all(flags: Tensor) -> bool:
    """Whether all entries are true in all examples. Unlike `all()`, it can be read under vmap."""
    return bool(torch._is_all_true(flags))


def is_held_only_by_caller(tensor: Tensor) -> bool:
    """In a kernel: whether only Python and the op's list of arguments refer to it."""
    return bool(tensor._use_count() <= 2)  # type: ignore[attr-defined]


reshaped = torch.ops.aten._unsafe_view.default  # a view, but a new tensor in autograd's eyes


def is_view_from_no_grad(tensor: Tensor) -> bool:
    """Whether `tensor` is a view that was made under `no_grad`.

    No gradient flows through such a view, and autograd raises on it once its base is written to.
    """
    with DisableTorchFunction():
        return tensor._is_view() and _get_creation_meta(tensor) == CreationMeta.NO_GRAD_MODE
