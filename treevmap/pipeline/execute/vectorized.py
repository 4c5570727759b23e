"""Runs a chunk as one call under a vmap level. `Factoring` also keeps its gradients factored."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat import wording
from treevmap.compat.replaceable import BACKWARD_OF_GRAD
from treevmap.compat.transforms import forward_ad_is_on, is_last_derivative, only_maps_are_running
from treevmap.core.errors import Refused
from treevmap.core.events import emit, listeners, running_examples
from treevmap.core.frame import current_frame, frame_with, is_in_call
from treevmap.core.installs import FACTORS, GRAD_WITHOUT_GRAPH
from treevmap.core.kernels import mark_trace
from treevmap.core.level import Level, TracedLevel
from treevmap.core.lines import is_raised_by_user, line_of
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program, Watch
from treevmap.core.remedies import remedy_for_read
from treevmap.watch.draws import one_stream_of_draws

_AUTO = 'treevmap: torch cannot vectorize this. mode="auto" runs it, and gives the loop\'s answer.'
_KERNEL = (
    "treevmap: this code needs tensors with real storage, or a batching rule. Wrap it in "
    'treevmap.kernel(...), or use mode="auto".'
)
_IRREGULAR = (
    'treevmap: torch vectorizes few ops on sparse and nested tensors. Use mode="auto", or make the '
    "input dense."
)
_ESCAPED = (
    "treevmap: a tensor that Python kept from an earlier run is still mapped. Return it from the "
    'function instead, or use mode="auto", which leaves the last example\'s value.'
)
_RANDOM = 'treevmap: pass randomness="different" for a draw per example, or "same" for one draw.'
_DEVICES = (
    "treevmap: a scalar on the host may meet a device's tensors in a loop, but not once it is "
    'mapped. Move it to the device, or use mode="auto".'
)
_OUR_GRAD = "treevmap: torch.func.grad refuses this in every mode. treevmap.grad takes it."
_FUNCTION = (
    "treevmap: under a derivative, use treevmap.grad, which takes any autograd.Function. "
    'Elsewhere, wrap it in treevmap.kernel(...), or use mode="auto".'
)
_SHARED_STATE = (
    "treevmap: the function updates a tensor that all examples share, as BatchNorm does in "
    'training. mode="auto" with treevmap.grad gives the statistics of a loop, at its speed. To '
    "stay vectorized, call eval() on the layer, or use GroupNorm or track_running_stats=False."
)
# (test, note) pairs. An error from torch gets the note of the first test that it matches.
_NOTES = (
    (wording.has_escaped_tensor, _ESCAPED),
    (wording.forbids_draws, _RANDOM),
    (wording.is_refusal_of_grad, _OUR_GRAD),
    (wording.needs_setup_context, _FUNCTION),
    (wording.writes_to_capture, _SHARED_STATE),
    (wording.needs_storage, _KERNEL),
    (wording.mixes_devices, _DEVICES),
    (wording.is_refusal_of_vmap, _AUTO),
)


def vectorized(
    program: Program,
    chunk: Chunk,
    watch: Watch | None = None,
    level: Level | None = None,
) -> ChunkOutput:
    if level is None and is_compiling():
        level = TracedLevel(chunk.rows.count, program.randomness)
    elif level is None:
        level = Level(chunk.rows.count, program.randomness, lambda: program.numbers_of(chunk.rows))
    try:
        with level.opened() as level.number:
            if is_traced := level.is_traced:
                mark_trace()
            else:
                level.frame.inputs = chunk.tensors
                if program.whole is None and program.sources:
                    pairs = zip(chunk.tensors, program.sources, strict=True)
                    level.gathered = [tensor for tensor, source in pairs if source.gathers]
                if listeners:
                    emit("run", running_examples())
            leaves = level.wrap_all(chunk.tensors, program.dims)
            if program.randomness != "same" or is_traced:
                output = program.function.on_chunk(leaves, chunk.rows, level, watch)
            else:
                with one_stream_of_draws():
                    output = program.function.on_chunk(leaves, chunk.rows, level, watch)
    except RuntimeError as error:
        advise_on(error, chunk.tensors)
        raise
    return output


def advice_on(error: Exception, inputs: Sequence[Tensor]) -> str | None:
    """The advice for the user if vectorizing caused `error`, or else None."""
    if is_raised_by_user(error):
        return None
    note = next((note for applies, note in _NOTES if applies(error)), None)
    if note != _RANDOM and any(t.is_nested or t.layout != torch.strided for t in inputs):
        return _IRREGULAR
    if wording.reads_a_truth_value(error):
        return f"{_AUTO} {remedy_for_read(line_of(error))}"
    return note


def advise_on(error: Exception, inputs: Sequence[Tensor]) -> None:
    note = advice_on(error, inputs)
    is_ours = isinstance(error, Refused) or str(error).startswith("vmap(") or "mode=" in str(error)
    if note is not None and not is_ours and note not in getattr(error, "__notes__", ()):
        error.add_note(note)


# ---------------------------------------------------------------- factoring
# Lets the batching rules keep products factored while a chunk runs.


@GRAD_WITHOUT_GRAPH.part
def _spare_graphs() -> None:
    """Keep `torch.func.grad` from recording its backward pass, which doubles the peak memory."""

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
