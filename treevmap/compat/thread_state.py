"""The state that torch keeps for each thread."""

import contextlib
import ctypes
import sys
import traceback
from collections.abc import Callable, Sequence

import torch
from torch._C import (
    DisableTorchFunction,
    _dispatch_tls_local_exclude_set,
    _dispatch_tls_local_include_set,
    _is_key_in_tls,
    _is_torch_function_all_disabled,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    _pop_torch_dispatch_stack,
    _pop_torch_function_stack,
    _set_grad_enabled,
    _stash_obj_in_tls,
)
from torch._C import _get_obj_in_tls as thread_value
from torch._C._autograd import _pop_saved_tensors_default_hooks, _top_saved_tensors_default_hooks
from torch._C._functorch import (
    TransformType,
    _func_decrement_nesting,
    _grad_decrement_nesting,
    _jvp_decrement_nesting,
    _vmap_decrement_nesting,
    get_dynamic_layer_stack_depth,
    peek_interpreter_stack,
)
from torch.overrides import _get_current_function_mode_stack

# ---------------------------------------------------------------- saving and restoring

# Returns the active hooks. Pass True to get them even while Dynamo traces.
saved_tensor_hooks = _top_saved_tensors_default_hooks

# The grad mode, the depth of the transform stack, the function modes, the depth of the dispatch
# modes, the saved tensor hooks, whether overrides of torch's functions are off, and the dispatch
# keys that are excluded.
AmbientState = tuple[bool, int, Sequence[object], int, object, bool, torch.DispatchKeySet]

# torch's own version of `leave_transforms`. In 2.11 it pops two levels at a time, and then fails.
TORCH_LEAVE = (torch._C._functorch, "pop_dynamic_layer_stack_and_undo_to_depth")
TORCH_LEAVE_WORKS = torch.__version__ >= "2.13"
_LEAVE = {
    TransformType.Vmap: _vmap_decrement_nesting,
    TransformType.Grad: _grad_decrement_nesting,
    TransformType.Jvp: _jvp_decrement_nesting,
    TransformType.Functionalize: _func_decrement_nesting,
}
_TRANSFORM_KEYS = [
    torch._C._dispatch_key_parse(f"FuncTorchDynamicLayer{side}Mode") for side in ("Front", "Back")
]

# torch has no setter that switches overrides back on. Leaving this guard a second time does that.
with (_overrides_on := DisableTorchFunction()):
    pass


def ambient_state() -> AmbientState:
    return (
        torch.is_grad_enabled(),
        get_dynamic_layer_stack_depth(),
        _get_current_function_mode_stack() if _len_torch_function_stack() else (),
        _len_torch_dispatch_stack(),
        saved_tensor_hooks(True),
        _is_torch_function_all_disabled(),
        _dispatch_tls_local_exclude_set(),
    )


def leave_transforms(depth: int) -> None:
    """End the innermost transforms until `depth` are left."""
    while get_dynamic_layer_stack_depth() > depth:
        _LEAVE[peek_interpreter_stack().key()]()


def restore_ambient_state(state: AmbientState, *errors: BaseException) -> None:
    # Clear the tracebacks' frames now. An interrupted context that they hold would otherwise undo
    # its change later, when it is freed.
    frames = [frame for error in errors for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        if frame.f_globals.get("__name__", "").split(".")[0] in ("contextlib", "torch", "treevmap"):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
    is_grad_enabled, transforms, function_modes, dispatch_modes, hooks, overrides_off, excluded = (
        state
    )
    if _is_torch_function_all_disabled() and not overrides_off:
        _overrides_on.__exit__(None, None, None)
    leave_transforms(transforms)
    for key in _TRANSFORM_KEYS:  # a guard freed by `frame.clear()` may have turned them back on
        torch._C._dispatch_tls_set_dispatch_key_included(key, transforms > 0)
    while _len_torch_function_stack():
        _pop_torch_function_stack()
    for mode in function_modes:  # the interrupt may have come while torch had one off the stack
        torch._C._push_on_torch_function_stack(mode)
    while _len_torch_dispatch_stack() > dispatch_modes:
        _pop_torch_dispatch_stack(None)
    while saved_tensor_hooks(True) not in (hooks, None):
        _pop_saved_tensors_default_hooks()
    _set_grad_enabled(is_grad_enabled)
    if _dispatch_tls_local_exclude_set() != excluded:
        guard = torch._C._ForceDispatchKeyGuard(_dispatch_tls_local_include_set(), excluded)
        guard.__enter__()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(guard))  # leak it: freeing resets the keys


# ---------------------------------------------------------------- stored values
# Values in torch's own thread state, which a device's backward thread inherits.

__all__ = ["thread_value"]


def _set_with_a_reference(name: str, value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _stash_obj_in_tls(name, value)


def _takes_the_callers_reference() -> bool:
    """Whether storing a value steals a reference to it, as it does in torch 2.11."""
    probe = object()
    before = sys.getrefcount(probe)
    _set_with_a_reference("treevmap.probe", probe)
    return sys.getrefcount(probe) == before + 1


set_thread_value: Callable[[str, object], None] = (
    _set_with_a_reference if _takes_the_callers_reference() else _stash_obj_in_tls
)
has_thread_value: Callable[[str], bool] = _is_key_in_tls
drop_thread_value: Callable[[str], None]
if hasattr(torch._C, "_remove_obj_from_tls"):
    drop_thread_value = torch._C._remove_obj_from_tls
else:  # torch 2.11 can only overwrite one

    def has_thread_value(name: str) -> bool:
        return _is_key_in_tls(name) and thread_value(name) is not None

    def drop_thread_value(name: str) -> None:
        if _is_key_in_tls(name):
            set_thread_value(name, None)


drop_thread_value("treevmap.probe")
