"""A call that `torch.compile` or `torch.export` traces. It has no `Frame` and no watchers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from treevmap.compat.devices import device_types
from treevmap.compat.tracing import break_graph, constant_while_tracing
from treevmap.compat.transforms import is_batchedtensor
from treevmap.core.installs import RULES
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Program
from treevmap.core.rows import Rows
from treevmap.options import Options
from treevmap.pipeline.bind.function import bind
from treevmap.pipeline.chunks.job import Job
from treevmap.pipeline.collect.collector import Collector
from treevmap.pipeline.execute.vectorized import vectorized
from treevmap.watch.watcher import writes_first_argument

_NEED_AUTO_MODE = (torch.Tensor.register_hook, torch.Tensor.retain_grad, torch.Tensor.resize_)


def call_traced(
    func: Callable[..., object], options: Options, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    if options.needs_eager:
        break_graph()
    _install_rules()
    binding, size = options.binding, options.chunk_size
    program = bind(func, args, kwargs, binding, is_traced=True)
    rows, execute = Rows(0, program.size), _as_auto if binding.mode == "auto" else vectorized
    # A trace cannot rewind a generator between chunks, so randomness="same" runs as one chunk.
    if not isinstance(size, int) or binding.randomness == "same" or program.is_lazy:
        size = rows.count or 1
    if program.whole is not None and rows.count <= size:
        output = execute(program, Chunk(rows, program.whole))
        for assignment in output.assignments:
            assignment()
        return output.unflatten()
    collector = Collector(rows)
    Job(program, rows, collector.add).advance(execute, size)
    program.function.finish(program.size)
    return collector.result()


@constant_while_tracing
def _install_rules() -> bool:
    RULES.install()
    return True


def _as_auto(program: Program, chunk: Chunk) -> ChunkOutput:
    return vectorized(program, chunk, lambda *_: _BreaksGraph())


class _BreaksGraph(TorchFunctionMode):
    """Breaks the graph where torch's vmap would silently be wrong. The call then runs eagerly."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        writes_shared = writes_first_argument(func) and not is_batchedtensor(args[0])
        autocasts = any(torch.is_autocast_enabled(device) for device in device_types())
        if writes_shared or autocasts or func in _NEED_AUTO_MODE:
            break_graph()
        return func(*args, **(kwargs or {}))
