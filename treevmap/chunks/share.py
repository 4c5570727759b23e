"""One rank's share of a call: what it may do, and how it draws."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Generator, Tensor

from treevmap.chunks.collect import Collector, Fold, Gather
from treevmap.chunks.collectives import Ranks
from treevmap.chunks.job import Job
from treevmap.chunks.reductions import Partial
from treevmap.chunks.split import Loan
from treevmap.errors import Problem
from treevmap.internals import has_tangent, raw_access, requires_grad, version
from treevmap.protocol import without
from treevmap.randomness import Draws
from treevmap.tree.layout import Constant, Node, Rowwise, walk
from treevmap.tree.lookup import ATOMS
from treevmap.tree.piece import ROOT, Piece, describe_tensor
from treevmap.tree.scan import tensors_in

_WRITE = (
    "is changed by the function, which the other ranks would miss. Return the new value instead, "
    "or leave out group=."
)


class ShareJob(Job):
    """Hands the function copies, so a write is refused before it reaches the caller's data."""

    def advance(self, run: Any, size: int, count: int | None = None, private: Any = None) -> None:
        # Shared arguments, and the members that a loop runs, are not copied.
        batch = self.batch
        members = [stack.members[row] for stack in batch.stacks for row in self.rows]
        watched = (batch.func, batch.shared, batch.kwargs, members)
        before = {(id(tensor), version(tensor)) for tensor in tensors_in(watched)}
        super().advance(run, size, count, private=lambda view: True)
        if before - {(id(tensor), version(tensor)) for tensor in tensors_in(watched)}:
            raise Problem(_WRITE, RuntimeError, "a module or a shared argument")

    def lend(self, loans: Sequence[Loan]) -> None:
        for loan in loans:
            loan.watch_values()

    def write_back(self, loans: Sequence[Loan], piece: Piece) -> None:
        for loan in loans:
            if loan.was_written():
                raise Problem(_WRITE, RuntimeError, self.batch.path_of(loan.index))
        if piece.updates:
            raise Problem(_WRITE, RuntimeError, self.batch.stacks[0].path)


class Share(Collector):
    def add(self, piece: Piece, count: int) -> None:
        for index, leaf in enumerate(piece.leaves):
            if any(requires_grad(t) or has_tangent(t) for t in tensors_in(leaf)):
                raise Problem(
                    "requires grad, and autograd cannot cross ranks. Call under torch.no_grad(), "
                    "detach it, or take gradients inside the function with torch.func.grad.",
                    RuntimeError,
                    piece.path_of(index),
                )
        super().add(piece, count)

    def summary(self) -> dict[str, tuple[str, int | None]]:
        """What all ranks must agree on, by path, with the index of each leaf."""
        found: dict[str, tuple[str, int | None]] = {}
        for path, part in walk(self.first.layout, ROOT):
            if isinstance(part, int):
                found[path] = (f"{self._describe(part)}, by {self.first.dims[part]!r}", part)
            elif isinstance(part, Rowwise):
                found[path] = (part.describe(), part.index)
            elif isinstance(part, Constant):
                found[path] = (_fingerprint(part.value), None)
            elif isinstance(part, Node):
                found[path] = (part.cls.__name__, None)
        return found

    def _describe(self, index: int) -> str:
        leaf, dim = self.leaf(index), self.first.dims[index]
        if type(leaf) is Partial:
            return describe_tensor(leaf.state[0].shape, leaf.dtype, leaf.state[0].device.type)
        shape = leaf.shape if type(dim) is str else without(leaf.shape, dim)
        return describe_tensor(shape, leaf.dtype, leaf.device.type)

    def leaf(self, index: int) -> Any:
        sink = self.sinks[index]
        if isinstance(sink, Gather) and len(sink.kept) > 1:
            sink.kept = [sink.result()]
        return sink.partial if isinstance(sink, Fold) else sink.result()


def _fingerprint(value: Any) -> str:
    """Equal on ranks whose values are equal, as far as that can be told without sending them."""
    if type(value) in ATOMS or isinstance(value, Number):
        return repr(value)
    sums = [f"{list(t.shape)} summing to {t.sum().item()}" for t in tensors_in(value)]
    return " ".join([type(value).__name__, *sorted(sums)])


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
    draws = Draws(reseed if randomness == "different" else None)
    try:
        with draws:
            yield digests
    finally:
        for generator, state in after:  # ranks that were seeded alike stay alike
            generator.set_state(state)
    if randomness == "same":
        own = [
            state for generator, state in draws.states.items() if generator not in draws.defaults
        ]
        digests += [hashlib.sha256(bytes(state.tolist())).digest() for state in own]


def own_defaults() -> list[Generator]:
    on_gpu = torch.cuda.is_initialized()
    gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if on_gpu else []
    return [torch.default_generator, *gpu]
