"""Gives the examples of a call their streams."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor

from treevmap.core.errors import Problem
from treevmap.core.frame import frame_with
from treevmap.seeds import states as _  # noqa: F401 - it adds its part to the table of installs
from treevmap.seeds.splitmix import GAMMA, TILE, mixed, wrapped
from treevmap.seeds.stream import current_stream, drawing_from
from treevmap.watch.filling import filling

Seed = int | Tensor | None


def check_seed(seed: Any) -> Seed:
    if seed is None or (isinstance(seed, Tensor) and (seed.dtype, seed.dim()) == (torch.int64, 1)):
        return seed
    if not isinstance(seed, Tensor):  # `operator.index` would accept a one-entry int tensor
        with contextlib.suppress(TypeError):
            return operator.index(seed)
    text = f"seed must be an int, or an int64 vector with one for each example, not {seed!r}."
    raise Problem(text, TypeError)


@contextlib.contextmanager
def as_inner_map(randomness: str) -> Iterator[None]:
    """A map within a seeded map advances the outer stream by one step, however it then runs."""
    stream = current_stream()
    if stream is None:
        yield
        return
    may_draw = randomness != "error" or stream.torchs_state is None
    with stream.at(stream.key, stream.split()) if may_draw else frame_with(stream=None):
        yield


@dataclass(slots=True, eq=False)
class Keys:
    """`key` has a row per example and is the leaf at `index`. If `index` is None, all share it."""

    key: Final[Tensor]
    index: Final[int | None]
    torchs_state: Final[Tensor | None]

    def call(self, run: Callable[[Sequence[Any]], object], leaves: Sequence[Any]) -> object:
        key = self.key if self.index is None else leaves[self.index]
        with drawing_from(key, self.torchs_state), filling():
            return run(leaves)


def keys_for(
    seed: Seed, randomness: str, leaves: Sequence[Any], size: int, numbers: Sequence[int] | None
) -> Keys:
    """The examples' keys. `numbers` are their positions, if they are part of a larger batch."""
    stream = current_stream()
    outer = None if stream is None else mixed(stream.key + stream.offset)
    state = None if stream is None or seed is not None else stream.torchs_state
    if seed is None and outer is not None and randomness == "same":
        return Keys(outer, None, state)
    tensors = [leaf if isinstance(leaf, Tensor) else leaf.tensors()[0] for leaf in leaves]
    device = next((t.device for t in tensors if not t.is_cpu), torch.get_default_device())
    if numbers is None:
        positions = torch.arange(0, size, device=device)
    else:
        positions = torch.tensor(numbers[:size], dtype=torch.int64, device=device)
    if isinstance(seed, Tensor):
        if len(seed) != size if numbers is None else len(seed) <= max(numbers[:size], default=-1):
            raise Problem(f"seed has {len(seed)} entries. It needs one for each example.")
        whole = seed.full_tensor() if hasattr(seed, "full_tensor") else seed  # of a DTensor
        seeds = whole.to(device)[positions]
    else:  # seed * 2**32 + number, with the bits that do not fit mixed in
        seeds = positions + wrapped(((seed or 0) << 32) + mixed(wrapped((seed or 0) >> 32)))
    if size > TILE and seeds.is_cpu:
        keys = torch.cat([mixed(part + GAMMA) for part in seeds.split(TILE)])
    else:
        keys = mixed(seeds + GAMMA)
    return Keys(keys if outer is None else mixed(keys + outer.to(device)), len(leaves), state)
