"""Values in torch's own thread state, which a device's backward thread inherits."""

import ctypes
import sys
from collections.abc import Callable

import torch
from torch._C import _get_obj_in_tls as thread_value
from torch._C import _is_key_in_tls, _stash_obj_in_tls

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
