"""How `mode="auto"` handles the torch calls that vmap refuses or gets wrong.

A rule takes the attempt, the function and its arguments. NotImplemented leaves the call to torch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from treevmap.compat.dispatch import raw_access
from treevmap.compat.tensors import requires_grad, requires_grad_here
from treevmap.compat.tracing import constant_while_tracing
from treevmap.compat.transforms import current_level, is_wrapped
from treevmap.core.errors import Refused
from treevmap.effects.storages import tensors_among
from treevmap.rules.watched import FORMATTING, SCALING, in_format, scale_in_full_precision
from treevmap.tree.equality import same_memory


class Context(Protocol):
    """What a rule may ask of the attempt."""

    level: int

    def is_mapped(self, value: Any) -> bool: ...
    def answer(self, tensor: Tensor, convert: Callable[[Tensor], Tensor] = ...) -> Any: ...
    def freeze(self, *tensors: Tensor) -> None: ...
    def members_of(self, tensor: Tensor) -> Sequence[Tensor]: ...
    def is_careful(self) -> bool: ...
    def loop(self, reason: str) -> NoReturn: ...


def _truth(context: Context, func: Any, tensor: Tensor) -> Any:
    if not context.is_mapped(tensor) or tensor.numel() != 1:
        return NotImplemented
    return context.answer(tensor.reshape(()) if tensor.dim() else tensor, Tensor.bool)


def _value(context: Context, func: Any, tensor: Tensor, *args: Any) -> Any:
    """Let torch convert, from a plain tensor with the value on which all rows agree."""
    if not context.is_mapped(tensor):
        return NotImplemented
    value, shape, dtype = context.answer(tensor), tensor.shape, tensor.dtype
    with raw_access():
        return func(torch.tensor(value, dtype=dtype, device="cpu").reshape(shape), *args)


def _int(context: Context, func: Any, tensor: Tensor) -> Any:
    """Rows that round alike agree."""
    is_mapped_float = context.is_mapped(tensor) and tensor.is_floating_point()
    return _value(context, func, tensor.trunc() + 0.0 if is_mapped_float else tensor)


def _all_close(compare: Callable[..., Tensor]) -> Callable[..., Any]:
    def rule(context: Context, func: Any, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (context.is_mapped(a) or context.is_mapped(b)):
            return NotImplemented
        if compare is torch.eq and a.shape != b.shape:
            return False
        return _truth(context, func, compare(a, b, *args, **kwargs).all())

    return rule


def _contains(context: Context, func: Any, tensor: Tensor, item: Any) -> Any:
    return _truth(context, func, torch.eq(tensor, item).any())


def _from_scalars(context: Context, func: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor([c, -s])`. As outside vmap, the result is detached."""
    if func is torch.tensor and context.is_mapped(data) and set(kwargs) <= {"dtype", "device"}:
        return data.detach().to(**kwargs, copy=True)
    if not isinstance(data, (list, tuple)) or not any(map(context.is_mapped, tensors_among(data))):
        return NotImplemented

    def convert(value: Any, leaf: Callable[[Any], Any], join: Callable[[Any], Any]) -> Any:
        is_nested = isinstance(value, (list, tuple))
        return join([convert(item, leaf, join) for item in value]) if is_nested else leaf(value)

    def blank(value: Any) -> Any:
        is_tensor = isinstance(value, Tensor)
        return (
            torch.zeros(value.shape, dtype=value.dtype, device=value.device) if is_tensor else value
        )

    if kwargs.get("requires_grad"):
        context.loop("it makes a tensor that requires grad")
    model = func(convert(data, blank, list), *args, **kwargs)  # torch infers dtype and device

    def scalar(value: Any) -> Tensor:
        return torch.as_tensor(value, dtype=model.dtype, device=model.device).detach().reshape(())

    return convert(data, scalar, torch.stack)


def _new_from_scalars(context: Context, func: Any, like: Tensor, data: Any, **kwargs: Any) -> Any:
    return _from_scalars(context, functools.partial(func, like), data, **kwargs)


def _read_data(context: Context, func: Any, tensor: Tensor) -> Any:
    return tensor.detach() if is_wrapped(tensor) else NotImplemented


def _assign_data(context: Context, func: Any, tensor: Tensor, value: Tensor) -> Any:
    if same_memory(tensor, value):  # the end of `x.data += y`
        return None
    if context.is_mapped(tensor) or context.is_mapped(value):
        raise Refused(
            "vmap: assigning to .data cannot be mapped. Use tensor.copy_(value), under "
            'torch.no_grad() if need be, or mode="loop".'
        )
    context.loop("it assigns to .data")


def _requires_grad(context: Context, func: Any, tensor: Tensor) -> Any:
    flags = {member.requires_grad for member in context.members_of(tensor)}
    if len(flags) > 1:
        context.loop("it reads requires_grad, in which the members differ")
    return flags.pop() if flags else requires_grad_here(tensor)


def _graph_attribute(context: Context, func: Any, tensor: Tensor) -> Any:
    if any(member.requires_grad for member in context.members_of(tensor)):
        context.loop("it reads the gradient state of a member's tensor")
    if (context.is_mapped(tensor) or func == _getter("grad_fn")) and requires_grad(tensor):
        return _autograd(context, func)
    return NotImplemented


def _autograd(context: Context, func: Any, *args: Any, **kwargs: Any) -> Any:
    if current_level() == context.level:  # else torch.func is calling
        context.loop("it uses autograd or its hooks directly")
    return NotImplemented


def _would_transpose(context: Context, index: Any) -> bool:
    """vmap treats a mapped integer as an array index, and separated array indices move first."""
    if type(index) is not tuple or not any(_is_mapped_int(context, item) for item in index):
        return False
    places = [i for i, item in enumerate(index) if isinstance(item, (Tensor, Sequence))]
    has_array = any(getattr(index[i], "ndim", 1) > 0 for i in places)
    return has_array and places[-1] - places[0] >= len(places)


def _index(context: Context, func: Any, tensor: Tensor, index: Any) -> Any:
    """A mapped integer index gives a copy where the loop has a view, so writes would be lost."""
    if not any(_is_mapped_int(context, item) for item in tensors_among([index])):
        return NotImplemented
    if context.is_careful() or _would_transpose(context, index):
        return func(tensor, _answered(context, index, []))
    result = func(tensor, index)
    context.freeze(tensor, result)
    return result


def _assign_item(context: Context, func: Any, tensor: Tensor, index: Any, value: Any) -> Any:
    if _would_transpose(context, index):
        return func(tensor, _answered(context, index, []), value)
    # `y[y < 0] = 0` has no dynamic shape.
    is_mask = context.is_mapped(index) and index.dtype is torch.bool and index.shape == tensor.shape
    if not (is_mask and context.is_mapped(tensor) and isinstance(value, (int, float))):
        return NotImplemented
    tensor.masked_fill_(index, value)
    return None


def _full(context: Context, func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 or not context.is_mapped(value := args[-1]) or value.dim():
        return NotImplemented
    model = func(*args[:-1], torch.zeros((), dtype=value.dtype), **kwargs)
    return torch.where(torch.ones_like(model, dtype=torch.bool), value.detach().to(model), model)


def _one_hot(context: Context, func: Any, indices: Tensor, num_classes: int = -1) -> Any:
    if context.is_mapped(indices) and num_classes == -1:
        return func(indices, context.answer(indices.max()) + 1)
    return NotImplemented


def _scaled(context: Context, func: Any, *args: Any, **kwargs: Any) -> Any:
    return scale_in_full_precision(func, *args, **kwargs)


def _as_strided(context: Context, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _raw_memory(context, func, tensor) if context.is_mapped(tensor) else NotImplemented


def _raw_memory(context: Context, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    context.loop(f"it reaches a tensor's memory through {func.__name__}")


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


_CONVERSIONS = ("item", "tolist", "__float__", "__complex__", "__index__")
RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), _truth),
    **dict.fromkeys([getattr(Tensor, name) for name in _CONVERSIONS], _value),
    **dict.fromkeys((Tensor.__format__, Tensor.__repr__), _value),
    **dict.fromkeys((torch.equal, Tensor.equal), _all_close(torch.eq)),
    **dict.fromkeys((torch.allclose, Tensor.allclose), _all_close(torch.isclose)),
    Tensor.__int__: _int,
    Tensor.__contains__: _contains,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _from_scalars),
    Tensor.new_tensor: _new_from_scalars,
    _getter("data"): _read_data,
    Tensor.data.__set__: _assign_data,  # type: ignore[attr-defined]
    _getter("requires_grad"): _requires_grad,
    **dict.fromkeys(map(_getter, ("grad", "grad_fn", "is_leaf")), _graph_attribute),
    **dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), _autograd),
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), _autograd),
    Tensor.__getitem__: _index,
    Tensor.__setitem__: _assign_item,
    **dict.fromkeys((torch.full, torch.full_like, Tensor.new_full), _full),
    **dict.fromkeys(SCALING, _scaled),
    **dict.fromkeys(FORMATTING, lambda _, *args, **kwargs: in_format(*args, **kwargs)),
    torch.nn.functional.one_hot: _one_hot,
    **dict.fromkeys((torch.as_strided, Tensor.as_strided), _as_strided),
    **dict.fromkeys(
        (Tensor.numpy, Tensor.__array__, Tensor.resize_, Tensor.resize_as_), _raw_memory
    ),
}


def _is_mapped_int(context: Context, value: Any) -> bool:
    if not context.is_mapped(value) or value.dim():
        return False
    return not (value.is_floating_point() or value.is_complex() or value.dtype is torch.bool)


def _answered(context: Context, value: Any, found: list[Tensor]) -> Any:
    if type(value) is slice:
        return slice(*_answered(context, (value.start, value.stop, value.step), found))
    if type(value) in (list, tuple):
        return type(value)(_answered(context, item, found) for item in value)
    if not _is_mapped_int(context, value):
        return value
    found.append(value)
    return context.answer(value)


def answer_int_arguments(
    context: Context, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]] | None:
    """Turn mapped integers into Python's, for calls such as `x[:n]` and `torch.zeros(n)`."""
    found: list[Tensor] = []
    args, values = _answered(context, (tuple(args), list(kwargs.values())), found)
    return (args, dict(zip(kwargs, values, strict=True))) if found else None


_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = ("__setitem__", *[f"__i{name}__" for name in _AUGMENTED.split()])


@constant_while_tracing
def writes_first_argument(func: Any) -> bool:
    name: str = getattr(func, "__name__", "")
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
