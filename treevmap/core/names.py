"""What errors call a function and its arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch


def name_of(func: Callable[..., Any]) -> str:
    while isinstance(func, functools.partial):
        func = func.func
    return getattr(func, "__name__", type(func).__name__)


def title_of(func: Callable[..., Any], wrapper: str = "vmap") -> str:
    return f"{wrapper}({name_of(func)})"


def parameters_of(func: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """The parameters of `func`, or None if it has no signature to read."""
    try:
        target = func.forward if isinstance(func, torch.nn.Module) else func
        return list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return None


def argument_name(func: Callable[..., Any], key: int | str) -> str:
    if isinstance(key, str):
        return key
    for position, parameter in enumerate(parameters_of(func) or ()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return f"{parameter.name}[{key - position}]"
        if position == key:
            return parameter.name
    return f"args[{key}]"
