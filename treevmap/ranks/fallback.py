"""Runs a call on the DTensors themselves, where their placements rule out a run by shards."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import cast

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from treevmap.compat.dtensors import is_sharded_along
from treevmap.compat.tensors import has_tangent, requires_grad
from treevmap.compat.transforms import current_level, physical, physical_dim
from treevmap.containers.search import tensors_in
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput, Listed
from treevmap.core.program import Program, Source
from treevmap.core.rows import Rows
from treevmap.pipeline.chunks.sources import Sources
from treevmap.ranks.local import with_leaves
from treevmap.runner import Runner
from treevmap.watch.writes import WriteTracker, countable


def call_on_dtensors(runner: Runner, program: Program) -> object:
    """A slice of a sharded dim is a gathered copy, so writes to chunks must be copied back."""
    size = runner.options.chunk_size or program.size
    is_chunked = not isinstance(size, int) or size < program.size
    if not is_chunked and runner.options.binding.mode == "strict":
        return runner.result(program)
    if current_level() is not None:  # under a transform, a sharded dim cannot be gathered first
        with _refusing_writes(program):
            return runner.result(program)
    with _gathered(program) as gathered:
        return runner.result(gathered)


@contextlib.contextmanager
def _refusing_writes(program: Program) -> Iterator[None]:
    sources = cast(Sources, program.sources)
    trackers = {
        index: WriteTracker([leaf])
        for index, (leaf, dim) in enumerate(zip(sources.leaves, sources.dims, strict=True))
        if isinstance(leaf, Tensor) and is_sharded_along(physical(leaf), physical_dim(leaf, dim))
    }
    yield
    for index, tracker in trackers.items():
        if tracker.written():
            raise Problem(
                "is sharded along the dim of an inner map, which loses writes to it unless it runs "
                "in strict mode and in one chunk. Return the new value instead.",
                RuntimeError,
                program.function.path_of(index),
            )


@contextlib.contextmanager
def _gathered(program: Program) -> Iterator[Program]:
    """Gathers each sharded dim once, and copies back what was written."""
    sources = cast(Sources, program.sources)
    shards = {
        id(leaf): leaf
        for leaf, dim in zip(sources.leaves, sources.dims, strict=True)
        if type(leaf) is DTensor and is_sharded_along(leaf, dim)
    }
    wholes = {
        key: countable(partial(shard.redistribute, None, [Replicate()] * shard.device_mesh.ndim))
        for key, shard in shards.items()
    }
    writes = WriteTracker([*wholes.values()])
    leaves = [wholes.get(id(leaf), leaf) for leaf in sources.leaves]
    yield with_leaves(program, leaves)
    for position, (key, shard) in enumerate(shards.items()):
        if writes.was_written(position):
            shard.copy_(wholes[key])


# ---------------------------------------------------------------- guard
# What one rank may not do: write where the others would miss it, or record gradients.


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
    """`program` with inputs that cannot be written to. Nor may the other tensors in `held` be.

    The sources at the indices `own` are exempt, as no other rank has their rows.
    """
    sources = [s if i in own else _ReadOnly(program, i) for i, s in enumerate(program.sources)]
    tracker = WriteTracker(tensors := tensors_in(held))
    yield dataclasses.replace(program, sources=sources, whole=None, checks_values=True)
    if tracker.written() or {*map(id, tensors)} - {*map(id, tensors_in(held))}:
        raise refused_write("a module or a shared argument")


def refuse_gradients(output: ChunkOutput, index: int) -> None:
    """For a leaf that is sent to the other ranks."""
    leaf = output.leaves[index]
    tensors = tensors_in(leaf.values) if isinstance(leaf, Listed) else leaf.tensors()
    if any(requires_grad(tensor) or has_tangent(tensor) for tensor in tensors):
        raise Problem(
            "requires grad, and autograd cannot cross ranks. Call under torch.no_grad(), "
            "detach it, or take gradients inside the function with torch.func.grad.",
            RuntimeError,
            output.spec.path_of(index, "output"),
        )
