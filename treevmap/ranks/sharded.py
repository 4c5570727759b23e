"""Finds the calls whose batch is sharded. Nothing here imports DTensor before the caller has."""

import sys
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from treevmap.compat.dtensors import is_dtensor
from treevmap.compat.transforms import current_level, physical
from treevmap.pipeline.bind.function import bind
from treevmap.pipeline.chunks.sources import Sources
from treevmap.runner import Runner
from treevmap.runtime.frame import current_frame
from treevmap.watch.fsdp import guard_fsdp

DTENSORS = "torch.distributed.tensor"  # until someone imports it, no batch is sharded


def on_shards(mapped: Runner, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """A call, once DTensors can exist."""
    guard_fsdp()
    if (local := current_frame().local) is not None:
        return _shards().call_within(local, mapped, args, kwargs)
    binding, keeps_common = mapped.options.binding, mapped.history.keeps_common
    try:
        program = bind(mapped.func, args, kwargs, binding, False, keeps_common)
    except Exception as error:
        _shards().tell_other_ranks(error, (args, kwargs))
        raise
    leaves = cast(Sources, program.sources).leaves
    if sys.modules[DTENSORS].DTensor in map(type, leaves):
        return _shards().call(mapped, program, args, kwargs)
    if current_level() is not None and any(map(_hides_dtensor, leaves)):
        return _shards().call_under_transform(mapped, program, args, kwargs)
    return mapped.result(program)


def _hides_dtensor(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and is_dtensor(physical(leaf))


def _shards() -> Any:
    from treevmap.ranks import shards

    return shards
