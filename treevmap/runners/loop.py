"""Runs a chunk one example at a time."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from treevmap.chunks.split import chunks, give_back
from treevmap.options import Options
from treevmap.randomness import Draws
from treevmap.runners.vectorized import vectorize
from treevmap.tree.inputs import Batch
from treevmap.tree.layout import Filling
from treevmap.tree.outputs import Output, join
from treevmap.tree.piece import Piece

_UNWATCHED = contextlib.nullcontext()


def loop(options: Options, batch: Batch, tensors: list[Tensor], rows: Sequence[int]) -> Piece:
    if not rows:  # no example can show the output's structure, but vmap can
        return vectorize(options, batch, tensors, 0)
    randomness, out_dims, dims = options.randomness, options.out_dims, batch.dims
    draws = Draws()
    pieces: list[Piece] = []
    for (position,), views, loans in chunks(batch, tensors, range(len(rows)), 1):
        filling = Filling([v.squeeze(dim) for v, dim in zip(views, dims)], row=rows[position])  # noqa: B905
        # Watching for the user's own generators slows every op, so "error" watches one example.
        is_watched = randomness == "same" or (randomness == "error" and position == 0)
        if randomness == "same":
            draws.rewind()
        with draws if is_watched else _UNWATCHED:
            value = batch.call(filling)
        if randomness == "error" and position in (0, len(rows) - 1):
            draws.forbid()
        if loans:
            give_back(batch, loans)
        piece = Output(batch, None, options.keeps_rows).read(value, out_dims)
        pieces.append(piece)
    return join(pieces, [1] * len(pieces), torch.stack)
