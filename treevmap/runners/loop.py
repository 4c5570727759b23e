"""Runs a chunk one example at a time."""

from collections.abc import Sequence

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

    def run(row: int, views: Sequence[Tensor]) -> Piece:
        filling = Filling([*views], None, row)
        # Watching for the user's own generators slows every op, so "error" watches one example.
        if randomness == "same" or (randomness == "error" and row == rows[0]):
            draws.rewind()
            with draws:
                value = batch.call(filling)
            if randomness == "error":
                draws.forbid()
        else:
            value = batch.call(filling)
        return Output(batch, None, options.keeps_rows).read(value, options.out_dims)

    piece = join(
        (run(*pair) for pair in zip(rows, all_views, strict=True)), [1] * len(rows), torch.stack
    )
    if randomness == "error":
        draws.forbid()
    give_back(batch, loans)
    return piece
