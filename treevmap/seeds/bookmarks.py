"""A stream's position, appended to a generator's state so that it survives a copy of that state."""

from typing import NamedTuple

import torch
from torch import Tensor

from treevmap.compat.dispatch import no_dispatch_modes, raw_access
from treevmap.compat.transforms import physical

_SIGNATURE = int.from_bytes(b"treevmap")  # the last word of a state that has a bookmark
_WORD = 8  # bytes


class Bookmark(NamedTuple):
    serial: int  # of the stream
    offset: int
    level: int
    is_unasked: bool
    sizes: dict[int, int]  # of each vmap level that has its own keys
    keys: Tensor  # the real ones, with a dim for each of those levels


def with_bookmark(state: Tensor, bookmark: Bookmark) -> Tensor:
    """The state, then as int64: the keys, the levels, their sizes, and seven single numbers."""
    serial, offset, level, is_unasked, sizes, keys = bookmark
    numbers = [*sizes, *sizes.values(), serial, offset, level, is_unasked, len(sizes), len(state)]
    with raw_access(), no_dispatch_modes():
        keys = torch.zeros_like(keys, device="cpu") if keys.is_meta else keys.cpu()
        words = torch.cat([keys.flatten(), torch.tensor([*numbers, _SIGNATURE], device="cpu")])
        return torch.cat([state, words.view(torch.uint8)])


def split_off_bookmark(state: object) -> tuple[object, Bookmark | None]:
    if not isinstance(state, Tensor):  # torch will refuse it
        return state, None
    with raw_access(), no_dispatch_modes():
        real = physical(state)
        if (real.dtype, real.dim(), real.is_cpu) != (torch.uint8, 1, True) or len(real) < 8 * _WORD:
            return state, None
        *numbers, signature = _words(real[-7 * _WORD :]).tolist()
        if signature != _SIGNATURE:
            return state, None
        serial, offset, level, is_unasked, depth, length = numbers
        words = _words(real[length : -7 * _WORD])
        keys, levels, sizes = words.split([len(words) - 2 * depth, depth, depth])
        by_level = dict(zip(levels.tolist(), sizes.tolist(), strict=True))
        keys = keys.view(sizes.tolist())
        return real[:length], Bookmark(serial, offset, level, bool(is_unasked), by_level, keys)


def _words(part: Tensor) -> Tensor:
    return part.clone().view(torch.int64)  # the copy is aligned
