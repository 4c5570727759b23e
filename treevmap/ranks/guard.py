"""Refuses writes that the other ranks would miss, and gradients that would have to cross ranks."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence

from torch import Tensor

from treevmap.compat.tensors import has_tangent, requires_grad
from treevmap.containers.search import tensors_in
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput, Listed
from treevmap.core.program import Program, Source
from treevmap.core.rows import Rows
from treevmap.watch.writes import WriteTracker


def refused_write(target: str) -> Problem:
    text = "is changed by the function, which the other ranks would miss."
    return Problem(f"{text} Return the new value instead.", RuntimeError, target)


class _ReadOnly(Source):
    """Hands out only copies, so that a write is refused before it reaches the caller's data."""

    def __init__(self, program: Program, index: int) -> None:
        self.function, self.index, self.source = program.function, index, program.sources[index]
        self.dim, self.gathers = self.source.dim, self.source.gathers

    def tensors(self) -> Sequence[Tensor]:
        return self.source.tensors()

    def must_copy(self, rows: Rows, size: int) -> bool:
        return True

    def copies(self, rows: Rows, size: int) -> Iterator[Tensor]:
        return self.source.copies(rows, size)

    def examples(self, chunk: Tensor, rows: Rows) -> Iterable[Tensor]:
        return self.source.examples(chunk, rows)

    def refuse_write_back(self, aliased: set[int]) -> str | None:
        return None

    def write_back(self, rows: Rows, value: Tensor) -> None:
        raise refused_write(self.function.path_of(self.index))


@contextlib.contextmanager
def read_only(program: Program, held: object, own: Collection[int]) -> Iterator[Program]:
    """Yield `program` with read-only inputs. Raise afterwards if a tensor in `held` has changed.

    The sources at the indices `own` stay writable, as no other rank has their rows.
    """
    sources = [s if i in own else _ReadOnly(program, i) for i, s in enumerate(program.sources)]
    tracker = WriteTracker(tensors := tensors_in(held))
    yield dataclasses.replace(program, sources=sources, whole=None, checks_values=True)
    if tracker.written() or {*map(id, tensors)} - {*map(id, tensors_in(held))}:
        raise refused_write("a module or a shared argument")


def refuse_gradients(output: ChunkOutput, index: int) -> None:
    """Raise if leaf `index`, which is to be sent to the other ranks, needs a derivative."""
    leaf = output.leaves[index]
    tensors = tensors_in(leaf.values) if isinstance(leaf, Listed) else leaf.tensors()
    if any(requires_grad(tensor) or has_tangent(tensor) for tensor in tensors):
        raise Problem(
            "requires grad, and autograd cannot cross ranks. Call under torch.no_grad(), "
            "detach it, or take gradients inside the function with torch.func.grad.",
            RuntimeError,
            output.spec.path_of(index, "output"),
        )
