"""Sees the calls that no mode sees, by replacing names in torch for as long as someone listens."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Generator, nn

from treevmap.compat.containers import buffers_of
from treevmap.compat.dispatch import FunctionMode, dispatch_modes, function_modes, without_mode
from treevmap.compat.replaceable import (
    BIND_ARGUMENTS,
    BUFFER_HOOKS,
    FUNCTION_CALL,
    HAS_SETUP_CONTEXT,
    SCRIPT_CALLS,
)
from treevmap.compat.transforms import current_level
from treevmap.core.frame import current_frame
from treevmap.core.installs import HIDDEN_CALLS

_APPLY = vars(torch.autograd.Function)["apply"]


class Listener:
    """A function or dispatch mode that is told of buffer changes, seeds and Function calls.

    It hears only of those in its own thread.
    """

    def on_buffer(self, module: nn.Module, name: str) -> None:
        """Before a buffer is assigned."""

    def on_seed(self, generator: Generator) -> None:
        """After a generator got a state that would be the same for each example of a loop."""

    def on_function(self, cls: Any) -> None:
        """Before an autograd.Function is applied under a transform."""

    def listen(self) -> None:
        HIDDEN_CALLS.hold(id(self), current_frame())

    def stop_listening(self) -> None:
        HIDDEN_CALLS.release(id(self))


class Caller(FunctionMode, Listener):
    """A function mode that also sees the calls of autograd Functions and of TorchScript."""

    def __enter__(self) -> Self:
        self.listen()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self.stop_listening()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError


def _listening() -> list[Listener]:
    return [mode for mode in (*function_modes(), *dispatch_modes()) if isinstance(mode, Listener)]


def _caller() -> Caller | None:
    """The innermost active `Caller`. None if there is none, or while compiling."""
    modes = [] if torch.compiler.is_compiling() else function_modes()
    return next((mode for mode in reversed(modes) if isinstance(mode, Caller)), None)


class Apply:
    """torch's own `Function.apply` for `cls`, even if `cls` overrides `apply`."""

    def __init__(self, cls: Any) -> None:
        self.__name__ = f"{cls.__name__}.apply"
        self.apply = _APPLY.__get__(None, cls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply(*args, **kwargs)


def applying_in_calls(function: Any, replacement: Callable[..., Any]) -> type:
    """A subclass of torch's autograd `function` that runs `replacement` within treevmap's calls."""

    def apply(cls: Any, *args: Any) -> Any:
        frame = None if torch.compiler.is_compiling() else current_frame()
        if cls is subclass and frame is not None and (frame.is_call or frame.derivative):
            return replacement(*args)
        return function.apply(*args) if cls is subclass else _APPLY.__get__(None, cls)(*args)

    subclass = type(function.__name__, (function,), {"apply": classmethod(apply)})
    return subclass


class _NoThenYes:
    """Function.apply tests this twice, to ask whether a Function has `setup_context`.

    False first, to skip argument binding; then True, so that functorch accepts the Function.
    """

    was_asked = False

    def __bool__(self) -> bool:
        answer, self.was_asked = self.was_asked, True
        return answer


def _has_setup_context(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda method: original(method) or (_is_watched() and _NoThenYes())


def current_derivative() -> Any:
    return None if torch.compiler.is_compiling() else current_frame().derivative


def _is_watched() -> bool:
    return _caller() is not None or current_derivative() is not None


def _function_call(original: Callable[..., Any]) -> Callable[..., Any]:
    """A `Caller` sees the call first, and then one of treevmap's derivatives may adapt it."""

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        derivative = None if kwargs else current_derivative()
        result = NotImplemented if derivative is None else derivative.adapt(function, args)
        return original(function, *args, **kwargs) if result is NotImplemented else result

    return _watched(call, Apply)


def _watched(original: Callable[..., Any], as_func: Callable[[Any], Any]) -> Callable[..., Any]:
    """Wrap `original(callee, ...)`, so that a `Caller` sees it as a call of `as_func(callee)`."""

    def call(callee: Any, *args: Any, **kwargs: Any) -> Any:
        for listener in _listening() if as_func is Apply else ():
            listener.on_function(callee)
        if (caller := _caller()) is None:
            return original(callee, *args, **kwargs)
        with without_mode(caller):
            return caller.__torch_function__(as_func(callee), (), args, kwargs)

    return call


def _is_watched_transform() -> bool:
    return current_level() is not None and _is_watched()


class _SetupContext:
    """Makes every Function seem to have `setup_context` under a watched transform.

    Where `Function.apply` is written in C++, it looks for this name and then binds the arguments.
    """

    def __init__(self, original: Any) -> None:
        self.original = original

    def __get__(self, instance: object, cls: type) -> Any:
        return self if _is_watched_transform() else self.original.__get__(instance, cls)


def _bind_arguments(original: Callable[..., Any]) -> Callable[..., Any]:
    def bind(forward: Any, args: Any, kwargs: Any) -> Any:
        # The `Caller` will apply the Function again, and the arguments are bound then.
        is_put_off = _is_watched_transform() and (_caller() is not None or not kwargs)
        return (args, kwargs or {}) if is_put_off else original(forward, args, kwargs)

    return bind


def tell_of_seed(generator: Generator) -> None:
    for listener in _listening():
        listener.on_seed(generator)


class _BufferHooks(OrderedDict[int, Any]):
    """Stands in for torch's table of buffer hooks, and adds our hook to its values.

    Adding the hook to the table itself would break another thread that is iterating over it.
    """

    def __init__(self, original: dict[int, Any]) -> None:
        self.original = original

    def __setitem__(self, key: int, hook: Any) -> None:
        self.original[key] = hook

    def __delitem__(self, key: int) -> None:
        del self.original[key]

    def __contains__(self, key: object) -> bool:
        return key in self.original

    def values(self) -> Any:
        return [*self.original.values(), _tell_of_buffer]


# A hook's handle refers only weakly to the table that it was put in, so keep ours alive.
_buffer_hooks: dict[int, _BufferHooks] = {}


def _buffer_hooks_for(original: dict[int, Any]) -> _BufferHooks:
    return _buffer_hooks.setdefault(id(original), _BufferHooks(original))


def _tell_of_buffer(module: nn.Module, name: str, value: object) -> None:
    if buffers_of(module).get(name, NotImplemented) is value:
        return
    for listener in _listening():
        listener.on_buffer(module, name)


@HIDDEN_CALLS.part
def _replace_names() -> None:
    replace = HIDDEN_CALLS.replace
    replace(HAS_SETUP_CONTEXT, _has_setup_context)
    replace(FUNCTION_CALL, _function_call)
    replace(BUFFER_HOOKS, _buffer_hooks_for)
    for place in SCRIPT_CALLS:
        replace(place, lambda original: _watched(original, lambda script: script))
    if not isinstance(_APPLY, classmethod):  # torch 2.16
        replace((torch.autograd.Function, "setup_context"), _SetupContext)
        replace(BIND_ARGUMENTS, _bind_arguments)
