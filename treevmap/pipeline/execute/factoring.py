"""Lets the batching rules keep products factored while a chunk runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from treevmap.compat.replaceable import BACKWARD_OF_GRAD
from treevmap.compat.transforms import forward_ad_is_on, is_last_derivative, only_maps_are_running
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.runtime.frame import current_frame, frame_with, is_in_call
from treevmap.runtime.installs import FACTORS, GRAD_WITHOUT_GRAPH


@GRAD_WITHOUT_GRAPH.part
def _spare_graphs() -> None:
    """The graph of a backward pass keeps every activation alive, which doubles the peak memory."""

    def sparing(original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(outputs: Any, inputs: Any, *args: Any, **options: Any) -> Any:
            is_of_grad = not args and options == {"create_graph": True}  # vjp passes more
            if is_of_grad and not is_compiling() and is_in_call() and is_last_derivative():
                options = {"create_graph": False}
            return original(outputs, inputs, *args, **options)

        return backward

    GRAD_WITHOUT_GRAPH.replace(BACKWARD_OF_GRAD, sparing)


class Factoring:
    def __init__(self, execute: Executor, chunk_size: int) -> None:
        self.execute, self.chunk_size = execute, chunk_size

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        if forward_ad_is_on() or not only_maps_are_running():
            return self.execute(program, chunk)
        FACTORS.install()
        with frame_with(is_factoring=True, chunk_size=self.chunk_size):
            if torch.is_grad_enabled():
                return self.execute(program, chunk)
            try:
                GRAD_WITHOUT_GRAPH.hold(id(chunk), current_frame())
                return self.execute(program, chunk)
            finally:
                GRAD_WITHOUT_GRAPH.release(id(chunk))
