"""How `mode="auto"` handles the torch calls that vmap refuses or gets wrong.

A rule takes the context of the run, the function and its arguments. NotImplemented leaves the call
to torch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treevmap.auto.autograd import VECTORIZED, getter
from treevmap.auto.context import Context
from treevmap.auto.indexing import INDEXING
from treevmap.auto.level import FirstRowLevel
from treevmap.auto.values import DYNAMIC, answer
from treevmap.auto.verdict import KERNEL
from treevmap.compat.dispatch import raw_access
from treevmap.compat.operators import CHECKS_OF_ALL_ROWS
from treevmap.compat.tensors import requires_grad, storage_key
from treevmap.compat.transforms import is_batchedtensor, is_wrapped, level_of, peeled
from treevmap.containers.equality import same_memory
from treevmap.core.errors import Refused
from treevmap.rules.function_rules import (
    FORMATTING,
    filled_with,
    from_scalars,
    in_format,
)
from treevmap.watch.storages import map_tensors, tensors_among


def _truth(context: Context, func: Any, tensor: Tensor) -> Any:
    if not context.level.maps(tensor) or tensor.numel() != 1:
        return NotImplemented
    return answer(context, tensor.reshape(()) if tensor.dim() else tensor, Tensor.bool)


def _value(context: Context, func: Any, tensor: Tensor, *args: Any) -> Any:
    """Call a conversion such as `item` on a plain tensor with the value that all rows agree on."""
    if not context.level.maps(tensor):
        return NotImplemented
    value, shape, dtype = answer(context, tensor), tensor.shape, tensor.dtype
    with raw_access():
        return func(torch.tensor(value, dtype=dtype, device="cpu").reshape(shape), *args)


def _int(context: Context, func: Any, tensor: Tensor) -> Any:
    """Truncate first, so that rows with different floats but the same `int` stay together."""
    is_mapped_float = context.level.maps(tensor) and tensor.is_floating_point()
    return _value(context, func, tensor.trunc() + 0.0 if is_mapped_float else tensor)


def _all_close(compare: Callable[..., Tensor]) -> Callable[..., Any]:
    def rule(context: Context, func: Any, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (context.level.maps(a) or context.level.maps(b)):
            return NotImplemented
        if compare is torch.eq and a.shape != b.shape:
            return False
        return _truth(context, func, compare(a, b, *args, **kwargs).all())

    return rule


def _check_of_all_rows(context: Context, func: Any, flags: Tensor) -> Any:
    """Handle the call that validates a distribution's parameters, which only some rows may fail."""
    if not context.level.maps(flags):
        return NotImplemented
    if bool(found := func(flags)) is (passes := CHECKS_OF_ALL_ROWS[func]):
        return found
    return found.new_full((), _truth(context, func, flags.all() if passes else flags.any()))


def _contains(context: Context, func: Any, tensor: Tensor, item: Any) -> Any:
    return _truth(context, func, torch.eq(tensor, item).any())


def _from_scalars(context: Context, *args: Any, **kwargs: Any) -> Any:
    return from_scalars(context.level.maps, *args, **kwargs)


def _new_from_scalars(context: Context, func: Any, like: Tensor, data: Any, **kwargs: Any) -> Any:
    return _from_scalars(context, functools.partial(func, like), data, **kwargs)


def _extreme(context: Context, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Note what `max` or `min` reads: a write through `.data` would make its gradient NaN."""
    if len(args) == 1 and not kwargs and torch.is_grad_enabled() and requires_grad(args[0]):
        context.saved_for_extremes.add(storage_key(args[0]))
    return NotImplemented


def _read_data(context: Context, func: Any, tensor: Tensor) -> Any:
    if storage_key(tensor) in context.saved_for_extremes:
        if context.takes_slow_path():
            context.cannot("it writes through .data after max() or min()")
        context.memory.freeze([tensor], context.position)
    if is_batchedtensor(tensor) and level_of(tensor) == context.level.number:
        rows, dim = peeled(tensor)
        if not is_wrapped(rows):  # not detach: autograd must not count writes through .data
            with context.level.lifted():
                rows = rows.data
            return context.level.wrap(rows, dim or 0)
    return tensor.detach() if is_wrapped(tensor) else NotImplemented


def _assign_data(context: Context, func: Any, tensor: Tensor, value: Tensor) -> Any:
    if same_memory(tensor, value):  # the end of `x.data += y`
        return None
    if context.level.maps(tensor) or context.level.maps(value):
        raise Refused(
            "vmap: assigning to .data cannot be mapped. Use tensor.copy_(value), under "
            'torch.no_grad() if need be, or mode="loop".'
        )
    context.cannot("it assigns to .data")


def _view_or_copy(context: Context, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Guard a call like `reshape`, which may copy a strided batch but not a single example."""
    result = in_format(func, *args, **kwargs) if func in FORMATTING else NotImplemented
    if not args or not context.memory.chunk.has_strided_rows or not context.level.maps(args[0]):
        return result
    if context.takes_slow_path():
        context.cannot("it writes to a reshaped tensor, and an input is not contiguous")
    result = func(*args, **kwargs) if result is NotImplemented else result
    context.memory.freeze([args[0], result], context.position)
    return result


def _full(context: Context, *args: Any, **kwargs: Any) -> Any:
    return filled_with(context.level.maps, *args, **kwargs)


def _one_hot(context: Context, func: Any, indices: Tensor, num_classes: int = -1) -> Any:
    if context.level.maps(indices) and num_classes == -1:
        return func(indices, answer(context, indices.max()) + 1)
    return NotImplemented


def _as_strided(context: Context, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stop if an input is strided: a group runs on a dense copy, whose strides would differ."""
    if context.level.maps(tensor) and context.memory.chunk.has_strided_rows:
        context.cannot("it calls as_strided, and an input is not contiguous")
    return NotImplemented


def _export(context: Context, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    context.cannot(f"it reaches a tensor's memory through {func.__name__}", KERNEL)


def _detach_in_place(context: Context, func: Any, tensor: Tensor) -> Any:
    """In a loop this detaches only one example's view of an input, so drop to the first example."""
    is_input = storage_key(tensor) in context.memory.index_of
    return context.cannot("it calls detach_ on an input") if is_input else NotImplemented


def scalars_on_device(level: FirstRowLevel, args: Any, kwargs: Any, targets: Any) -> Any:
    """The arguments with mapped CPU scalars moved to the others' device, or None if none moved.

    torch lets a CPU scalar mix with tensors on any device, but not a batch of such scalars.
    """
    tensors = tensors_among((*args, *kwargs.values()))
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    scalars = {id(t) for t in tensors if t.is_cpu and not t.dim() and level.maps(t)}
    scalars -= {*map(id, targets)}
    if device is None or not scalars:
        return None
    return map_tensors(lambda t: t.to(device) if id(t) in scalars else t, (args, kwargs))


def with_out_copied(context: Context, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """vmap refuses `out=`, so call `func` without it and copy the result there."""
    out, kwargs = kwargs["out"], {name: v for name, v in kwargs.items() if name != "out"}
    result = func(*args, **kwargs)
    if (result.shape, result.dtype) != (out.shape, out.dtype) or requires_grad(result):
        context.cannot("it passes out=")
    return out.copy_(result)


VIEWS_OR_COPIES = frozenset(
    {torch.reshape, torch.flatten, torch.ravel, Tensor.reshape_as}
    | {Tensor.reshape, Tensor.flatten, Tensor.ravel, Tensor.contiguous}
)
_CONVERSIONS = ("item", "tolist", "__float__", "__complex__", "__index__")
_EXPORTS = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
CALL_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), _truth),
    **dict.fromkeys([getattr(Tensor, name) for name in _CONVERSIONS], _value),
    **dict.fromkeys((Tensor.__format__, Tensor.__repr__), _value),
    **dict.fromkeys((torch.equal, Tensor.equal), _all_close(torch.eq)),
    **dict.fromkeys((torch.allclose, Tensor.allclose), _all_close(torch.isclose)),
    **dict.fromkeys(CHECKS_OF_ALL_ROWS, _check_of_all_rows),
    Tensor.__int__: _int,
    Tensor.__contains__: _contains,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _from_scalars),
    Tensor.new_tensor: _new_from_scalars,
    **dict.fromkeys((torch.max, torch.min, Tensor.max, Tensor.min), _extreme),
    getter("data"): _read_data,
    Tensor.data.__set__: _assign_data,  # type: ignore[attr-defined]
    **VECTORIZED,
    **DYNAMIC,
    **INDEXING,
    **dict.fromkeys((torch.full, torch.full_like, Tensor.new_full), _full),
    **dict.fromkeys(FORMATTING, lambda _, *args, **kwargs: in_format(*args, **kwargs)),
    **dict.fromkeys(VIEWS_OR_COPIES, _view_or_copy),
    torch.nn.functional.one_hot: _one_hot,
    **dict.fromkeys((torch.as_strided, Tensor.as_strided), _as_strided),
    **dict.fromkeys(_EXPORTS, _export),
    Tensor.detach_: _detach_in_place,
}
