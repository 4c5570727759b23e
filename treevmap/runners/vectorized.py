"""Runs a chunk as one call under a vmap level."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.errors import Problem
from treevmap.internals import forbids_draws, primitives
from treevmap.options import Options
from treevmap.tree.equality import same
from treevmap.tree.inputs import Batch
from treevmap.tree.joining import place_rows, plain_tensor
from treevmap.tree.layout import Constant, Filling
from treevmap.tree.outputs import Output, Unsplit
from treevmap.tree.piece import Piece

_AUTO = 'treevmap: torch cannot vectorize this. mode="auto" runs it, and gives the loop\'s answer.'
_KERNEL = (
    "treevmap: this code needs tensors with real storage, or a batching rule. Wrap it in "
    'treevmap.kernel(...), or use mode="auto".'
)
_RANDOM = 'treevmap: pass randomness="different" for a draw per example, or "same" for one draw.'
# The first phrase found in torch's message picks the note.
_NOTES = (
    ("have storage", _KERNEL),
    ("autograd.Function", _KERNEL),
    ("Batching rule not implemented", _KERNEL),
    ("vmap", _AUTO),
    ("functorch", _AUTO),
    ("batched tensor", _AUTO),
    ("BatchedTensor", _AUTO),
    ("doesn't match the broadcast shape", _AUTO),
)


def _advise(error: Exception) -> None:
    text = str(error)
    note = next((note for phrase, note in _NOTES if phrase in text), None)
    note = _RANDOM if forbids_draws(error) else note
    is_ours = text.startswith("vmap(") or "mode=" in text
    if note is not None and not is_ours and note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def vectorize(
    options: Options, batch: Batch, tensors: list[Any], size: int, watch: Any = None
) -> Piece:
    """Call the function once for `size` rows. `watch` gives a context to call it in."""
    ops = primitives()
    try:
        with ops.level(size, options.randomness) as level:
            filling = Filling([*map(ops.wrap, tensors, batch.dims, repeat(level))])
            if watch is None:
                value = batch.call(filling)
            else:
                with watch(level, filling.members):
                    value = batch.call(filling)
            output = Output(batch, level, options.keeps_rows)
            piece = output.read(value, options.out_dims)
            if filling.members:
                piece.updates = _assignments(output, filling)
            leaves, unwrap, misplaced = piece.leaves, ops.unwrap, []
            for index, dim in enumerate(piece.dims):
                if dim is not None:
                    leaves[index], found = unwrap(leaves[index], level)
                    if found != dim or type(leaves[index]) is not Tensor:
                        misplaced.append((index, found))
            for unsplit in output.unsplit:
                unsplit.leaves = [unwrap(leaf, level) for leaf in unsplit.leaves]
    except RuntimeError as error:
        _advise(error)
        raise
    for index, found in misplaced:
        tensor = leaves[index]
        place = place_rows(piece, index, tensor.dim() + (found is None))
        may_be_view = found is None and (
            type(piece.dims[index]) is str or _is_shared(batch, tensor)
        )
        leaves[index] = _move_rows(tensor, found, place, size, may_be_view)
    for unsplit in output.unsplit:
        unsplit.leaves = [_move_rows(t, found, 0, size, False) for t, found in unsplit.leaves]
    return piece


def _is_shared(batch: Batch, tensor: Tensor) -> bool:
    return not is_compiling() and id(tensor) in batch.shared_ids()


def _move_rows(tensor: Tensor, found: int | None, dim: int, size: int, may_be_view: bool) -> Tensor:
    """Put the rows on `dim`. A tensor that ignored the mapped inputs gets rows of its own."""
    tensor = plain_tensor(tensor)
    if found is not None:
        return tensor if found == dim else tensor.movedim(found, dim)
    view = tensor.expand(size, *tensor.shape).movedim(0, dim)
    return view if may_be_view else view.clone(memory_format=torch.contiguous_format)


def _assignments(output: Output, filling: Filling) -> list[Any]:
    """What the function assigned to the examples of members, such as rebound buffers."""
    found = []
    for node, example, before, meta in filling.members.values():
        after, new_meta = node.contents(example)
        if any(key not in after for key in before) or not (is_compiling() or same(meta, new_meta)):
            raise Problem(
                f"the function removes something from a member's {node.cls.__name__}, or registers "
                'a buffer, parameter or hook on it. That cannot be written back: use mode="auto".'
            )
        changed = {k: v for k, v in after.items() if k not in before or before[k] is not v}
        if changed and node.container.update is None:
            raise Problem(
                f"the function changes a member's {node.cls.__name__}, which cannot be written "
                'back. Use mode="auto".'
            )
        if changed:
            found.append((node, output.set_aside(changed)))
    return found


def split_rows(piece: Piece, rows: Sequence[int]) -> Piece:
    """Finish the parts of a vectorized piece that need one Python object for each row."""
    for index, leaf in enumerate(piece.leaves):
        if type(leaf) is Unsplit:
            piece.leaves[index] = [Constant(value) for value in leaf.split(rows)]
    updates = []
    for node, unsplit in piece.updates:
        if len({id(member) for member in node.members}) < len(node.members):
            raise Problem(
                f"one {node.cls.__name__} is part of several members, and the function assigns "
                'to it. Give each member its own, or use mode="loop".'
            )
        for row, changed in zip(rows, unsplit.split(rows, copy=True), strict=True):
            updates.append((node.container.update, node.members[row], changed))
    piece.updates = updates
    return piece
