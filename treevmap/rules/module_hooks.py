"""Makes backward raise for a module's backward hooks, which torch would skip under vmap.

torch skips them because vmap's wrapper hides the graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from treevmap.compat.replaceable import BACKWARD_HOOKS_OF_MODULE, HOOKING_OF_TENSORS
from treevmap.compat.tensors import requires_grad_here
from treevmap.compat.transforms import innermost_vmap, is_batchedtensor, layers
from treevmap.core.errors import Refused
from treevmap.core.frame import current_frame
from treevmap.core.installs import RULES


def _is_in_strict_map() -> bool:
    if is_compiling() or not torch.is_grad_enabled() or innermost_vmap() is None:
        return False
    return current_frame().is_call and not current_frame().auto_runs


def _refuse(module: str, _: Tensor) -> None:
    raise Refused(
        f"vmap: a {module} has backward hooks, which cannot see single examples once the map has "
        'returned. Use mode="auto", or remove the hooks.'
    )


def _guarded(module: nn.Module, value: Any) -> Any:
    if not (isinstance(value, Tensor) and is_batchedtensor(value) and requires_grad_here(value)):
        return value
    view = value.view_as(value)  # hook a view, so that no hook stays on the caller's tensor
    unwrapped = next(layer for layer in layers(view) if not is_batchedtensor(layer))
    unwrapped.register_hook(partial(_refuse, type(module).__name__))
    return view


def _guarding(original: Callable[..., Any]) -> Callable[..., Any]:
    def hook_tensors(hooks: Any, register: Any, values: Any) -> Any:
        if hooks.user_hooks == [_refuse]:
            places = None
        else:
            values, places = original(hooks, register, values)
        is_output = hooks.n_inputs >= 0
        if places is None and is_output and _is_in_strict_map():
            values = getattr(values, "_make", tuple)(_guarded(hooks.module, v) for v in values)
        return values, places

    return hook_tensors


def _with_legacy_hooks(original: Callable[..., Any]) -> Callable[..., Any]:
    """Send a module with hooks from `register_backward_hook` through `_guarding` too."""

    def hooks_of(module: nn.Module) -> Any:
        full, legacy = original(module)
        return ([_refuse] if legacy and not full and _is_in_strict_map() else full), legacy

    return hooks_of


@RULES.part
def _replace_names() -> None:
    RULES.replace(HOOKING_OF_TENSORS, _guarding)
    RULES.replace(BACKWARD_HOOKS_OF_MODULE, _with_legacy_hooks)
