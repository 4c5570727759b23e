"""Makes the ranks of a call draw random numbers alike, or apart."""

import contextlib
import hashlib
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from treevmap.compat.dispatch import raw_access
from treevmap.compat.generators import accelerator_generators, is_default
from treevmap.effects.randomness import RngSnapshot
from treevmap.ranks.collectives import Ranks


@contextlib.contextmanager
def seeded(ranks: Ranks, randomness: str, first_states: list[Tensor]) -> Iterator[list[bytes]]:
    """Make the ranks draw alike or apart. Yields what must be equal on all ranks afterwards."""
    digests: list[bytes] = []
    if randomness == "error":
        yield digests
        return
    after: list[tuple[Generator, Tensor]] = []

    def reseed(generator: Generator) -> None:
        with raw_access():
            seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
            after.append((generator, generator.get_state()))
        # The CPU generator uses only 32 bits of its seed.
        generator.manual_seed((seed + 0x9E3779B1 * ranks.rank) % 2**32)

    if randomness == "same":
        for generator, state in zip(own_defaults(), first_states, strict=False):
            generator.set_state(state)
    draws = RngSnapshot(reseed if randomness == "different" else None)
    for generator in own_defaults():  # a rank that draws nothing must stay in step
        draws.note(generator)
    try:
        with draws:
            yield digests
    finally:
        for generator, state in after:  # ranks that were seeded alike stay alike
            generator.set_state(state)
    if randomness == "same":
        own = [state for generator, state in draws.states.values() if not is_default(generator)]
        digests += [hashlib.sha256(bytes(state.tolist())).digest() for state in own]


def own_defaults() -> list[Generator]:
    return [torch.default_generator, *accelerator_generators()]
