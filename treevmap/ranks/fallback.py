"""Runs a call on the DTensors themselves, where their placements rule out a run by shards."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import cast

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from treevmap.compat.dtensors import is_sharded_along
from treevmap.compat.transforms import current_level, physical, physical_dim
from treevmap.core.errors import Problem
from treevmap.core.program import Program
from treevmap.pipeline.chunks.sources import Sources
from treevmap.ranks.local import with_leaves
from treevmap.runner import Runner
from treevmap.watch.writes import WriteTracker, countable


def call_on_dtensors(runner: Runner, program: Program) -> object:
    """Run on the DTensors. A slice of a sharded dim is a gathered copy, so copy writes back."""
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
