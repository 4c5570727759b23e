"""Sees the calls that no mode sees, by replacing names in torch for as long as someone listens."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import function as autograd_function
from torch.nn.modules import module as nn_module

from treevmap.compat.dispatch import dispatch_modes, function_modes
from treevmap.compat.threads import replacing_names

_listeners: set[int] = set()
_APPLY = vars(autograd_function.Function)["apply"]
_NO_SETUP_CONTEXT = inspect.getattr_static(autograd_function.Function, "setup_context")


class Listener:
    """A function mode or a dispatch mode that is told of those calls in its own thread."""

    def on_buffer(self, module: nn.Module, name: str) -> None:
        """Before a buffer is assigned."""

    def on_seed(self) -> None:
        """Before torch.manual_seed."""

    def listen(self) -> None:
        with replacing_names:
            if not _listeners:
                for owner, name, replacement in _REPLACEMENTS:
                    setattr(owner, name, replacement)
            _listeners.add(id(self))

    def stop_listening(self) -> None:
        with replacing_names:
            _listeners.discard(id(self))
            if not _listeners:
                for (owner, name, _), original in zip(_REPLACEMENTS, _ORIGINALS, strict=True):
                    setattr(owner, name, original)


class Caller(Listener):
    """A function mode that also makes the calls of autograd Functions and of TorchScript."""

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def _listening() -> list[Listener]:
    return [mode for mode in (*function_modes(), *dispatch_modes()) if isinstance(mode, Listener)]


def _caller() -> Caller | None:
    """The innermost, if Dynamo is not at work."""
    modes = [] if torch.compiler.is_compiling() else function_modes()
    return next((mode for mode in reversed(modes) if isinstance(mode, Caller)), None)


class without_mode:
    """Takes a function mode off the stack, as torch does while that mode handles a call."""

    def __init__(self, mode: object) -> None:
        self.mode = mode

    def __enter__(self) -> None:
        self.taken = [torch._C._pop_torch_function_stack()]
        while self.taken[-1] is not self.mode:
            self.taken.append(torch._C._pop_torch_function_stack())
        for mode in self.taken[-2::-1]:
            torch._C._push_on_torch_function_stack(mode)

    def __exit__(self, *exception: object) -> None:
        for _ in self.taken[1:]:
            torch._C._pop_torch_function_stack()
        for mode in self.taken[::-1]:
            torch._C._push_on_torch_function_stack(mode)


def _through_caller(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    caller = _caller()
    assert caller is not None
    with without_mode(caller):
        return caller.on_call(func, args, kwargs)


class Apply:
    """`cls.apply`, also where a subclass has replaced that."""

    def __init__(self, cls: type) -> None:
        self.__name__ = f"{cls.__name__}.apply"
        self.apply = _APPLY.__get__(None, cls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply(*args, **kwargs)


class _NoThenYes:
    """Function.apply asks twice for setup_context: to bind arguments, and to admit the call."""

    was_asked = False

    def __bool__(self) -> bool:
        answer, self.was_asked = self.was_asked, True
        return answer


def _has_setup_context(method: Any) -> Any:
    return _ORIGINALS[0](method) or (_caller() is not None and _NoThenYes())


def _function_call(cls: type, *args: Any, **kwargs: Any) -> Any:
    if _caller() is None:
        return _ORIGINALS[1](cls, *args, **kwargs)
    return _through_caller(Apply(cls), args, kwargs)


class _SetupContext:
    """Where Function.apply is C++, it looks for this name, and then binds the arguments."""

    def __get__(self, instance: object, cls: type) -> Any:
        is_ours = torch._C._are_functorch_transforms_active() and _caller() is not None
        return self if is_ours else _NO_SETUP_CONTEXT.__get__(instance, cls)


def _bind_arguments(forward: Any, args: Any, kwargs: Any) -> Any:
    if torch._C._are_functorch_transforms_active() and _caller() is not None:
        return args, kwargs or {}  # the caller applies the Function anew
    return _ORIGINALS[-1](forward, args, kwargs)


def _script_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(script: Any, *args: Any, **kwargs: Any) -> Any:
        if _caller() is None:
            return original(script, *args, **kwargs)
        return _through_caller(script, args, kwargs)

    return call


def _seed_device(seed: int) -> None:
    for listener in _listening():
        listener.on_seed()
    _ORIGINALS[2](seed)


class _BufferHooks(OrderedDict[int, Any]):
    """Stands in for torch's table, since changing that would upset a thread that is reading it."""

    def __setitem__(self, key: int, hook: Any) -> None:
        _ORIGINALS[3][key] = hook

    def __delitem__(self, key: int) -> None:
        del _ORIGINALS[3][key]

    def __contains__(self, key: object) -> bool:
        return key in _ORIGINALS[3]

    def values(self) -> Any:
        return [*_ORIGINALS[3].values(), _tell_of_buffer]


def _tell_of_buffer(module: nn.Module, name: str, value: object) -> None:
    for listener in _listening():
        listener.on_buffer(module, name)


_REPLACEMENTS: list[tuple[Any, str, Any]] = [
    (autograd_function, "_is_setup_context_defined", _has_setup_context),
    (autograd_function, "custom_function_call", _function_call),
    (torch.random, "_seed_custom_device", _seed_device),
    (nn_module, "_global_buffer_registration_hooks", _BufferHooks()),
    *[
        (cls, "__call__", _script_call(cls.__call__))
        for cls in (torch._C.ScriptFunction, torch._C.ScriptMethod)
    ],
]
if not isinstance(_APPLY, classmethod):  # torch 2.16
    _REPLACEMENTS += [
        (autograd_function.Function, "setup_context", _SetupContext()),
        (autograd_function, "_bind_default_args", _bind_arguments),
    ]
_ORIGINALS: list[Any] = [inspect.getattr_static(owner, name) for owner, name, _ in _REPLACEMENTS]
