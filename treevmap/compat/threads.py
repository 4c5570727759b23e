"""Values in torch's thread state, which follows a backward pass onto a device's thread."""

import functools
from collections.abc import Callable

import torch
from torch._C import _get_obj_in_tls as thread_value
from torch._C import _is_key_in_tls
from torch._C import _stash_obj_in_tls as set_thread_value

__all__ = ["set_thread_value", "thread_value"]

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


def thread_flag(name: str) -> tuple[Callable[[], bool], Callable[[], None], Callable[[], None]]:
    """Test, set and clear."""
    return (
        functools.partial(has_thread_value, name),
        functools.partial(set_thread_value, name, True),
        functools.partial(drop_thread_value, name),
    )
