"""Finds the calls whose batch is sharded. Nothing here imports DTensor before the caller has."""

import sys
from collections.abc import Sequence
from typing import Any, cast

from treevmap.call import DTENSORS, MappedFunction
from treevmap.pipeline.bind.function import bind
from treevmap.pipeline.chunks.sources import Sources
from treevmap.runtime.frame import current_frame


def on_shards(mapped: MappedFunction, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Takes the place of `MappedFunction.call` once DTensors can exist."""
    if (local := current_frame().local) is not None:
        return _shards().call_within(local, mapped, args, kwargs)
    binding, keeps_common = mapped.options.binding, mapped.history.keeps_common
    try:
        program = bind(mapped.func, args, kwargs, binding, False, keeps_common)
    except Exception as error:
        _shards().tell_other_ranks(error, (args, kwargs))
        raise
    if sys.modules[DTENSORS].DTensor in map(type, cast(Sources, program.sources).leaves):
        return _shards().call(mapped, program, args, kwargs)
    return mapped.call_bound(program, args, kwargs)


def _shards() -> Any:
    from treevmap.ranks import shards

    return shards
