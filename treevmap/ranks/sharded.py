"""Chooses how to run a call that may have DTensors, without importing DTensor's module early."""

import sys
from collections.abc import Sequence
from typing import cast

from torch import Tensor

from treevmap.compat.dtensors import is_dtensor
from treevmap.compat.transforms import current_level, physical
from treevmap.core.frame import current_frame
from treevmap.pipeline.chunks.sources import Sources
from treevmap.runner import Runner
from treevmap.watch.fsdp import guard_fsdp

DTENSORS = "torch.distributed.tensor"  # until someone imports it, no batch is sharded
_REMEDY = "Shard the batch along the mapped dim of one 1-D mesh, and replicate the other DTensors."


def on_shards(runner: Runner, args: Sequence[object], kwargs: dict[str, object]) -> object:
    guard_fsdp()
    if (local := current_frame().local) is not None:
        from treevmap.ranks.shards import call_within_shard

        return call_within_shard(local, runner, args, kwargs)
    try:
        program = runner.bind(args, kwargs)
    except Exception as error:
        from treevmap.ranks.shards import tell_other_ranks

        tell_other_ranks(error, (args, kwargs))
        raise
    if not _has_dtensors(cast(Sources, program.sources).leaves):
        return runner.result(program)

    from treevmap.ranks.driver import call_on_ranks
    from treevmap.ranks.fallback import call_on_dtensors
    from treevmap.ranks.shards import ShardedBatch, obstacle_to_shards

    if (reason := obstacle_to_shards(program)) is None:
        return call_on_ranks(ShardedBatch(runner, program, args, kwargs))
    try:
        return call_on_dtensors(runner, program)
    except Exception as error:
        error.add_note(f"treevmap: this did not run shard by shard, as {reason}. {_REMEDY}")
        raise


def _has_dtensors(leaves: Sequence[object]) -> bool:
    if current_level() is None:
        return sys.modules[DTENSORS].DTensor in map(type, leaves)
    return any(isinstance(leaf, Tensor) and is_dtensor(physical(leaf)) for leaf in leaves)
