"""Runs a chunk as one call under a vmap level."""

import torch

from treevmap.compat import wording
from treevmap.compat.transforms import Level, new_level
from treevmap.core.errors import is_raised_by_user
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Program, Watch
from treevmap.effects.randomness import one_stream_of_draws

_AUTO = 'treevmap: torch cannot vectorize this. mode="auto" runs it, and gives the loop\'s answer.'
_FLOW = f"{_AUTO} For an if or a while, treevmap.cond and treevmap.while_loop are faster."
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
# The first test that torch's error passes picks the note.
_NOTES = (
    (wording.has_escaped_tensor, _ESCAPED),
    (wording.forbids_draws, _RANDOM),
    (wording.needs_storage, _KERNEL),
    (wording.reads_a_truth_value, _FLOW),
    (wording.is_refusal_of_vmap, _AUTO),
)


def vectorized(
    program: Program, chunk: Chunk, watch: Watch | None = None, level: Level | None = None
) -> ChunkOutput:
    level = level or new_level(chunk.rows.count, program.randomness)
    try:
        with level.opened() as level.number:
            leaves = level.wrap(chunk.tensors, program.dims)
            if program.randomness != "same" or torch.compiler.is_compiling():
                return program.function.on_chunk(leaves, chunk.rows, level, watch)
            with one_stream_of_draws():
                return program.function.on_chunk(leaves, chunk.rows, level, watch)
    except RuntimeError as error:
        if not is_raised_by_user(error):
            _advise(error, chunk)
        raise


def _advise(error: Exception, chunk: Chunk) -> None:
    note = next((note for applies, note in _NOTES if applies(error)), None)
    if note != _RANDOM and any(t.is_nested or t.layout != torch.strided for t in chunk.tensors):
        note = _IRREGULAR
    is_ours = str(error).startswith("vmap(") or "mode=" in str(error)
    if note is not None and not is_ours and note not in getattr(error, "__notes__", ()):
        error.add_note(note)
