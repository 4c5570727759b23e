"""`mode="auto"` inside `torch.compile`: the trace stands only while vmap and a loop agree."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from treevmap.compat.devices import device_types
from treevmap.compat.tracing import break_graph
from treevmap.compat.transforms import is_batchedtensor
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Program
from treevmap.pipeline.execute.vectorized import vectorized
from treevmap.watch.kinds import writes_first_argument

_NEED_RULES = (
    torch.Tensor.register_hook,
    torch.Tensor.retain_grad,
    torch.Tensor.resize_,
)


class _Cautious(TorchFunctionMode):
    """Breaks the graph where torch's vmap would differ in silence. The call then runs eagerly."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        writes_shared = writes_first_argument(func) and not is_batchedtensor(args[0])
        autocasts = any(torch.is_autocast_enabled(device) for device in device_types())
        if writes_shared or autocasts or func in _NEED_RULES:
            break_graph()
        return func(*args, **(kwargs or {}))


def traced_auto(program: Program, chunk: Chunk) -> ChunkOutput:
    return vectorized(program, chunk, lambda *_: _Cautious())
