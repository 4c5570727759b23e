"""Handles the torch calls that would read an example's values without the recorder seeing it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.operators import Op
from treevmap.compat.tracing import never_compiled
from treevmap.compat.transforms import is_wrapped, layers, level_of, physical
from treevmap.compile.ir import DETACH
from treevmap.compile.recorder import Recorder
from treevmap.core.frame import current_frame
from treevmap.core.lines import is_framework_file
from treevmap.rules.function_rules import filled_with, from_scalars
from treevmap.rules.mapped_indices import look_up
from treevmap.watch.interception import Caller
from treevmap.watch.storages import map_tensors, tensors_among
from treevmap.watch.traits import Trait, traits_near

aten = torch.ops.aten
_PASS_A_CLONE = "Pass a clone of it to the inner grad or vmap."


class Captures:
    """Substitutes for the tensors that a body captures from the transforms around it."""

    def __init__(self, depth: int, make: Callable[[Tensor], Tensor]) -> None:
        self.depth, self.make = depth, make
        self.substitutes: dict[int, tuple[Tensor, Tensor]] = {}


class Calls(Caller):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.closures: list[Captures] = []  # one for each body being recorded under a transform

    def listen(self) -> None:
        """Intercept calls only when checking a new record, as patching torch is slow."""
        if current_frame().checks_state:
            super().listen()

    def stop_listening(self) -> None:
        if current_frame().checks_state:
            super().stop_listening()

    def has(self, value: object) -> bool:
        return isinstance(value, Tensor) and self.recorder.has(value)

    def substitute(self, tensor: Tensor) -> Tensor:
        """`tensor`, or its substitute if the innermost body captures it from an outer transform."""
        if not (self.closures and is_wrapped(tensor)):
            return tensor
        closure = self.closures[-1]
        if level_of(tensor) > closure.depth:
            if any(0 <= level_of(layer) <= closure.depth for layer in layers(tensor)):
                self.recorder.refuse("a step transforms a tensor that it captures", _PASS_A_CLONE)
            return tensor
        if id(tensor) not in closure.substitutes:
            closure.substitutes[id(tensor)] = tensor, closure.make(tensor)
        return closure.substitutes[id(tensor)][1]

    def on_function(self, cls: Any) -> None:
        """Refuse a Function's own vmap rule: it gets unwrapped tensors, and may bypass all ops."""
        if self.closures and not cls.__module__.startswith("treevmap."):
            self.recorder.refuse(f"a transform passes {cls.__name__} in a branch or a step")
        if not cls.vmap.__module__.startswith(("torch.", "treevmap.")):
            self.recorder.refuse(f"{cls.__name__} has a vmap rule of its own")

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.closures:
            args, kwargs = map_tensors(self.substitute, (args, kwargs))
        if not kwargs and (direct := _DIRECT.get((func, *map(type, args)))) is not None:
            op, more = direct
            if (result := self.recorder.add_directly(op, func, args, more)) is not None:
                return result
        if (rule := _RULES.get(func)) is not None:
            result = rule(self, func, *args, **kwargs or {})
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs) if kwargs else func(*args)


def _direct_calls() -> Iterator[tuple[tuple[Any, ...], tuple[Op, list[int]]]]:
    """The most common calls that are one op, each with the types of its arguments."""
    yield (Tensor.__getitem__, Tensor, int), (aten.select.int, [0])
    yield (torch.stack, list), (aten.stack.default, [])
    for owner in (torch, Tensor):
        for name in ("abs", "cos", "exp", "log", "neg", "sin", "sqrt", "sum", "tanh"):
            yield (getattr(owner, name), Tensor), (getattr(aten, name).default, [])
        for name in ("add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"):
            packet = getattr(aten, name)
            for other in (Tensor, int, float):
                takes_tensor = other is Tensor or name in ("add", "sub", "mul", "div")
                op = packet.Tensor if takes_tensor else packet.Scalar
                yield (getattr(owner, name), Tensor, other), (op, [])


_DIRECT = dict(_direct_calls())


# ---------------------------------------------------------------- indexing


def _is_scalar(calls: Calls, item: object) -> bool:
    return calls.has(item) and not item.dim() and item.dtype in _INTEGERS  # type: ignore[attr-defined]


_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def _selected(calls: Calls, tensor: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
    """Index `tensor` by the per-example scalars in `index`, which torch would read as Python ints.

    Returns the result and the rest of `index`, or None if there are no such scalars.
    """
    items = index if type(index) is tuple else (index,)
    if not any(_is_scalar(calls, item) for item in items):
        return None
    widths = [_width(item) for item in items]
    scalars: list[Tensor | None] = []
    for item, width in zip(items, widths, strict=True):
        width = tensor.dim() - sum(widths) if item is ... else width
        scalars += [item.long()] if _is_scalar(calls, item) else [None] * width
    rest = tuple(item for item in items if not _is_scalar(calls, item))
    return look_up(tensor, scalars), rest


def _width(item: object) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return 0 if item is None or item is ... or type(item) is bool else 1


def _get_item(calls: Calls, func: Any, tensor: Tensor, index: Any) -> Any:
    found = None if type(index) in (int, slice) else _selected(calls, tensor, index)
    return NotImplemented if found is None else func(*found)


def _set_item(calls: Calls, func: Any, tensor: Tensor, index: Any, value: Any) -> Any:
    if calls.has(index) and index.dtype is torch.bool and not getattr(value, "ndim", 0):
        mask = index.reshape(*index.shape, *[1] * (tensor.dim() - index.dim()))
        tensor.masked_fill_(mask, value)
        return None
    found = None if type(index) in (int, slice) else _selected(calls, tensor, index)
    return NotImplemented if found is None else func(*found, value)


def _detach(calls: Calls, func: Any, input: Tensor) -> Any:
    is_plain = type(input) is Tensor and calls.has(input)
    return calls.recorder.stopping_gradient(DETACH, input) if is_plain else NotImplemented


def _one_hot(calls: Calls, func: Any, tensor: Tensor, num_classes: int = -1) -> Any:
    """`one_hot` as a scatter, since torch's own reads the values to check their bounds."""
    if not calls.has(tensor) or num_classes < 0 or tensor.dtype is not torch.int64:
        return NotImplemented
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor[..., None], 1)


# ---------------------------------------------------------------- what cannot be recorded


def _truth(calls: Calls, func: Any, tensor: Tensor) -> Any:
    return func(tensor.bool()) if calls.has(tensor) else NotImplemented


def _export(calls: Calls, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if calls.has(tensor):
        calls.recorder.refuse(f"it reads a tensor through {func.__name__}", "Keep it in a tensor.")
    elif func.__name__ in _SHARING:
        with no_function_modes():
            calls.recorder.before_change(physical(tensor))
    return NotImplemented


def _refusing(reason: str) -> Callable[..., Any]:
    def rule(calls: Calls, func: Any, *args: Any, **kwargs: Any) -> Any:
        calls.recorder.refuse(reason)
        return NotImplemented

    return rule


def _backward(calls: Calls, func: Any, *args: Any, **kwargs: Any) -> None:
    """Skip `backward()` while recording, since the eager run that follows adds to `.grad`."""
    calls.recorder.refuse("it calls backward()", "Use treevmap.grad.")


def _set_gradient(calls: Calls, func: Any, tensor: Tensor, value: Any) -> Any:
    if not calls.has(tensor) or any(map(calls.has, tensors_among([value]))):
        calls.recorder.shared_writes.keep_gradient(tensor)
    calls.recorder.refuse("it assigns to .grad")
    return NotImplemented


def _set_data(calls: Calls, func: Any, tensor: Tensor, value: Tensor) -> Any:
    calls.recorder.refuse("it assigns to .data")
    return None if calls.has(value) and not calls.has(tensor) else NotImplemented


_SHARING = ("numpy", "__array__", "__dlpack__", "data_ptr")
_READS = ("tolist", "item", "__int__", "__float__", "__complex__", "__index__", "__deepcopy__")
_RULES: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _get_item,
    Tensor.__setitem__: _set_item,
    torch.nn.functional.one_hot: _one_hot,
    **dict.fromkeys(
        (torch.tensor, torch.as_tensor, torch.asarray),
        lambda calls, *args, **kwargs: from_scalars(calls.has, *args, **kwargs),
    ),
    Tensor.new_tensor: lambda calls, func, like, *args, **kwargs: from_scalars(
        calls.has, functools.partial(func, like), *args, **kwargs
    ),
    **dict.fromkeys(
        (torch.full, torch.full_like, Tensor.new_full),
        lambda calls, *args, **kwargs: filled_with(calls.has, *args, **kwargs),
    ),
    **dict.fromkeys((torch.detach, Tensor.detach), _detach),
    Tensor.data.__get__: _detach,  # type: ignore[attr-defined]
    Tensor.__bool__: _truth,
    **{getattr(Tensor, name): _export for name in (*_SHARING, *_READS)},
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), _refusing("it hooks a tensor")),
    **dict.fromkeys((Tensor.backward, torch.autograd.backward), _backward),
    Tensor.grad.__set__: _set_gradient,  # type: ignore[union-attr]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
}
_KNOWN_EXTENSIONS = ("torch", "optree", "tensordict", "torchrl")


@contextlib.contextmanager
def watching_callees(recorder: Recorder) -> Iterator[None]:
    """Refuses C++ extensions, which can read memory unseen. Notes code that may change state."""

    def on_event(frame: FrameType, event: str, callee: Any) -> None:
        if event == "call" and recorder.scope.outer and (code := frame.f_code) not in seen:
            seen.add(code)
            # Go by the module's name too, since a dataclass's generated methods have no file.
            is_ours = frame.f_globals.get("__name__", "").startswith("treevmap.")
            if not (is_ours or is_framework_file(code.co_filename)):
                owner_class = type(frame.f_locals.get("self"))
                found = traits_near(code, frame.f_globals, owner_class)
                recorder.may_change_state |= Trait.CHANGES_STATE in found
        elif event == "c_call" and (owner := type(callee.__self__).__name__) != "module":
            is_pybind = owner == "PyCapsule" or owner.startswith("pybind11")
            package = (callee.__module__ or "torch").partition(".")[0]  # a property has none
            if is_pybind and package not in _KNOWN_EXTENSIONS:
                recorder.refuse(f"it calls {callee.__name__}, which is written in C++")

    seen: set[object] = set()
    if sys.getprofile() is not None:  # leave a running profiler alone: we could not restore it
        recorder.may_change_state = True
        yield
        return
    try:
        sys.setprofile(never_compiled(on_event))
        yield
    finally:
        sys.setprofile(None)
