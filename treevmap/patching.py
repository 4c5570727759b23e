"""`patch()`: routes `torch.vmap` through treevmap."""

import threading
from collections.abc import Callable
from typing import Any

from treevmap.api import vmap
from treevmap.compat.transforms import swap_vmap_impl

_lock = threading.Lock()
_active: list["Patch"] = []


def _vmap_impl(
    func: Callable[..., Any],
    in_dims: Any,
    out_dims: Any,
    randomness: Any,
    chunk_size: int | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return vmap(func, in_dims, out_dims, randomness, chunk_size=chunk_size)(*args, **kwargs)


class Patch:
    """In force from its creation until `undo()`, or until the end of its `with` block."""

    def __init__(self) -> None:
        with _lock:
            self._found = swap_vmap_impl(_vmap_impl)
            _active.append(self)

    def undo(self) -> None:
        with _lock:
            if self not in _active:
                return
            position = _active.index(self)
            del _active[position]
            if position == len(_active):
                swap_vmap_impl(self._found)
            else:  # a later patch is still in force, and will restore this in its turn
                _active[position]._found = self._found

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Route every `torch.vmap` in the process through treevmap, even if imported earlier.

    >>> import torch, treevmap, types
    >>> with treevmap.patch():
    ...     torch.vmap(lambda p: p.x + 1)(types.SimpleNamespace(x=torch.zeros(2)))
    tensor([1., 1.])

    Without `with`, it stays on until `.undo()` is called on the result.
    """
    return Patch()
