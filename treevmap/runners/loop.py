"""Runs a chunk one example at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treevmap.chunks.split import examples, give_back
from treevmap.options import Options
from treevmap.randomness import Draws
from treevmap.runners.vectorized import vectorize
from treevmap.tree.inputs import Batch
from treevmap.tree.joining import join
from treevmap.tree.layout import Filling
from treevmap.tree.outputs import Output
from treevmap.tree.piece import Piece


def loop(options: Options, batch: Batch, tensors: list[Tensor], rows: Sequence[int]) -> Piece:
    if not rows:  # no example can show the output's structure, but vmap can
        return vectorize(options, batch, tensors, 0)
    randomness, draws = options.randomness, Draws()
    all_views, loans = examples(batch, tensors, len(rows))

    def pieces() -> Iterator[Piece]:
        read, out_dims = Output(batch, None, options.keeps_rows).read, options.out_dims
        # Watching for the user's own generators slows every op, so "error" watches one example.
        is_watched = randomness != "different"
        for row, views in zip(rows, all_views, strict=True):
            filling = Filling([*views], None, row)
            if not is_watched:
                yield read(batch.call(filling), out_dims)
                continue
            draws.rewind()
            with draws:
                value = batch.call(filling)
            if randomness == "error":
                draws.forbid()
                is_watched = False
            yield read(value, out_dims)

    piece = join(pieces(), [1] * len(rows), torch.stack)
    if randomness == "error":
        draws.forbid()
    give_back(batch, loans)
    return piece
