"""How `mode="auto"` handles the torch calls that vmap refuses or gets wrong.

A rule takes the attempt, the function and its arguments. NotImplemented leaves the call to torch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from treevmap import internals
from treevmap.errors import Refused
from treevmap.runners import recurrent
from treevmap.storages import tensors_among


class Context(Protocol):
    """What a rule may ask of the attempt."""

    level: int

    def is_mapped(self, value: Any) -> bool: ...
    def answer(self, tensor: Tensor) -> Any: ...
    def freeze(self, *tensors: Tensor) -> None: ...
    def loop(self, reason: str) -> NoReturn: ...


def _truth(context: Context, func: Any, tensor: Tensor) -> Any:
    if not context.is_mapped(tensor) or tensor.numel() != 1:
        return NotImplemented
    return context.answer(tensor.reshape(()).bool())


def _value(context: Context, func: Any, tensor: Tensor, *args: Any) -> Any:
    """Let torch convert, from a plain tensor with the value on which all rows agree."""
    if not context.is_mapped(tensor):
        return NotImplemented
    value, shape, dtype = context.answer(tensor), tensor.shape, tensor.dtype
    with internals.raw_access():
        return func(torch.tensor(value, dtype=dtype, device="cpu").reshape(shape), *args)


def _int(context: Context, func: Any, tensor: Tensor) -> Any:
    """Rows that round alike agree."""
    is_mapped_float = context.is_mapped(tensor) and tensor.is_floating_point()
    return _value(context, func, tensor.trunc() + 0.0 if is_mapped_float else tensor)


def _comparison(compare: Callable[..., Tensor]) -> Callable[..., Any]:
    def rule(context: Context, func: Any, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (context.is_mapped(a) or context.is_mapped(b)):
            return NotImplemented
        if compare is torch.eq and a.shape != b.shape:
            return False
        return _truth(context, func, compare(a, b, *args, **kwargs).all())

    return rule


def _contains(context: Context, func: Any, tensor: Tensor, item: Any) -> Any:
    return _truth(context, func, (tensor == item).any())


def _from_scalars(context: Context, func: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor([c, -s])`. As outside vmap, the result is detached."""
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
    return tensor.detach() if internals.is_wrapped(tensor) else NotImplemented


def _assign_data(context: Context, func: Any, tensor: Tensor, value: Tensor) -> Any:
    if context.is_mapped(tensor) or context.is_mapped(value):
        raise Refused(
            "vmap: assigning to .data cannot be mapped. Use tensor.copy_(value), under "
            'torch.no_grad() if need be, or mode="loop".'
        )
    context.loop("it assigns to .data")


def _requires_grad(context: Context, func: Any, tensor: Tensor) -> Any:
    return internals.requires_grad_here(tensor)


def _graph_attribute(context: Context, func: Any, tensor: Tensor) -> Any:
    if context.is_mapped(tensor) and internals.requires_grad(tensor):
        return _autograd(context, func)
    return NotImplemented


def _autograd(context: Context, func: Any, *args: Any, **kwargs: Any) -> Any:
    if internals.current_level() == context.level:  # else torch.func is calling
        context.loop("it uses autograd or its hooks directly")
    return NotImplemented


def _index(context: Context, func: Any, tensor: Tensor, index: Any) -> Any:
    """A mapped integer index gives a copy where the loop has a view, so writes would be lost."""
    if not any(_is_mapped_int(context, item) for item in tensors_among([index])):
        return NotImplemented
    result = func(tensor, index)
    context.freeze(tensor, result)
    return result


def _recurrent(run: Callable[..., Any], step: recurrent.Step) -> Callable[..., Any]:
    def rule(context: Context, func: Any, *args: Any) -> Any:
        is_packed = run is recurrent.layers and not isinstance(args[3], bool)
        if is_packed or not any(map(context.is_mapped, tensors_among(args))):
            return NotImplemented
        return run(step, *args)

    return rule


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


_CONVERSIONS = ("item", "tolist", "__float__", "__complex__", "__index__")
RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), _truth),
    **dict.fromkeys([getattr(Tensor, name) for name in _CONVERSIONS], _value),
    **dict.fromkeys((Tensor.__format__, Tensor.__repr__), _value),
    **dict.fromkeys((torch.equal, Tensor.equal), _comparison(torch.eq)),
    **dict.fromkeys((torch.allclose, Tensor.allclose), _comparison(torch.isclose)),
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
    torch.lstm: _recurrent(recurrent.layers, recurrent.lstm_step),
    torch.gru: _recurrent(recurrent.layers, recurrent.gru_step),
    torch.rnn_tanh: _recurrent(recurrent.layers, recurrent.tanh_step),
    torch.rnn_relu: _recurrent(recurrent.layers, recurrent.relu_step),
    torch.lstm_cell: _recurrent(recurrent.cell, recurrent.lstm_step),
    torch.gru_cell: _recurrent(recurrent.cell, recurrent.gru_step),
    torch.rnn_tanh_cell: _recurrent(recurrent.cell, recurrent.tanh_step),
    torch.rnn_relu_cell: _recurrent(recurrent.cell, recurrent.relu_step),
}


def _is_mapped_int(context: Context, value: Any) -> bool:
    if not context.is_mapped(value) or value.dim():
        return False
    return not (value.is_floating_point() or value.is_complex() or value.dtype is torch.bool)


def answer_int_arguments(
    context: Context, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]] | None:
    """Turn mapped integers into Python's, for calls such as `x[:n]` and `torch.zeros(n)`."""
    answered = []

    def convert(value: Any) -> Any:
        if type(value) is slice:
            return slice(*map(convert, (value.start, value.stop, value.step)))
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        if not _is_mapped_int(context, value):
            return value
        answered.append(value)
        return context.answer(value)

    converted = convert(tuple(args)), {name: convert(value) for name, value in kwargs.items()}
    return converted if answered else None


_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = ("__setitem__", *[f"__i{name}__" for name in _AUGMENTED.split()])


@internals.constant_while_tracing
def writes_first_argument(func: Any) -> bool:
    name: str = getattr(func, "__name__", "")
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
