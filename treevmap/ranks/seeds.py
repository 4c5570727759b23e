"""Makes the ranks of a call draw the same random numbers, or independent ones."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence

import torch
from torch import Generator, Tensor

from treevmap.compat.devices import accelerator_generators, is_default
from treevmap.compat.dispatch import raw_access
from treevmap.core.errors import OutputMismatchError, Problem
from treevmap.ranks.collectives import Ranks
from treevmap.watch.draws import RngSnapshot, state_of


def states_to_share(ranks: Ranks, randomness: str) -> list[Tensor]:
    """The generator states that this rank sends. Rank 0's become `first_states` of `seeded`."""
    is_source = randomness == "same" and ranks.rank == 0
    return [*map(state_of, _default_generators(ranks))] if is_source else []


@contextlib.contextmanager
def seeded(ranks: Ranks, randomness: str, first_states: list[Tensor]) -> Iterator[list[bytes]]:
    """Make the ranks draw the same numbers or different ones, as `randomness` says.

    Yields a list for `check_generators`. With "same", it gets a digest of each of the function's
    own generators on exit.
    """
    digests: list[bytes] = []
    if randomness == "error":
        yield digests
        return
    after: list[tuple[Generator, Tensor]] = []

    def set_apart(generator: Generator) -> None:
        with raw_access():
            if generator.device.type == "cpu":
                seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
            else:  # a draw would open a context on a device that this rank may never use
                generator.manual_seed(_seed_from(generator.get_state()))
                seed = _seed_from(generator.get_state())
            after.append((generator, generator.get_state()))
        # The CPU generator uses only 32 bits of its seed.
        generator.manual_seed((seed + 0x9E3779B1 * ranks.rank) % 2**32)

    def set_alike(generator: Generator) -> None:
        if not is_default(generator):
            return
        if generator.device.type == "cpu" or len(first_states) > 1:
            generator.set_state(first_states[generator.device.type != "cpu"])
        else:  # the function is only now starting the accelerator, so rank 0 sent no state for it
            generator.manual_seed(_seed_from(first_states[0]))

    draws = RngSnapshot(set_apart if randomness == "different" else set_alike)
    for generator in _default_generators(ranks):  # a rank that draws nothing must stay in step
        draws.note(generator)
    try:
        with draws:
            yield digests
    finally:
        for generator, state in after:  # ranks that were seeded alike stay alike
            generator.set_state(state)
    if randomness == "same":
        digests += [
            _digest(state)
            for generator, state in draws.states.values()
            if not is_default(generator)
        ]


def check_generators(digests: Sequence[list[bytes]]) -> None:
    for rank, digest in enumerate(digests):
        if digest and digests[0] and digest != digests[0]:
            raise Problem(
                f'randomness="same", but the function\'s own generator is in another state on rank '
                f"{rank} than on rank 0. Seed it alike on all ranks.",
                OutputMismatchError,
            )


def _digest(state: Tensor) -> bytes:
    return hashlib.sha256(bytes(state.tolist())).digest()


def _seed_from(state: Tensor) -> int:
    return int.from_bytes(_digest(state)[:4])


def _default_generators(ranks: Ranks) -> list[Generator]:
    return [torch.default_generator, *accelerator_generators(ranks.device)]
