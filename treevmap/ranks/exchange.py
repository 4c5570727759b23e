"""Joins the outputs of all ranks' shares."""

import copy
import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.core.output import ChunkOutput, Listed, PerRow, Repeated, Stacked
from treevmap.core.rows import Rows
from treevmap.pipeline.collect.numbers import ReducedNumber
from treevmap.pipeline.collect.reductions import Max, Reduction
from treevmap.ranks.collectives import Ranks
from treevmap.ranks.outlines import MatchedLeaf
from treevmap.tree.equality import same


def _rows_from(pickled: bytes, ranks: Ranks) -> list[object]:
    """Unpickle a rank's rows. Tensors of its accelerator are loaded onto this rank's instead."""

    def place(storage: Any, location: str) -> Any:
        device = ranks.device or torch.device(location.partition(":")[0])
        return storage if location == "cpu" else storage.to(device=device)

    rows: list[object] = torch.load(io.BytesIO(pickled), place, weights_only=False)
    return rows


def exchange(
    ranks: Ranks,
    shares: list[Rows],
    local: ChunkOutput,
    matched: Sequence[MatchedLeaf],
    gathers_rows: bool,
) -> ChunkOutput:
    """The output for all shares. Without `gathers_rows`, stacked leaves keep this rank's rows."""
    leaves = list(local.leaves)
    for index, objects, requires_grad in matched if shares[0].count else ():
        leaf = leaves[index]
        if isinstance(leaf, Stacked):
            leaves[index] = _gathered(ranks, shares, leaf) if gathers_rows else leaf
        elif isinstance(leaf, Reduction):
            if isinstance(leaf, Max) and requires_grad:
                ties = torch.ones_like(leaf.state[0], dtype=torch.int64)  # if none were counted
                leaf = leaf.with_tensors([*leaf.state, ties][:2])
            leaves[index] = _reduced(ranks, shares, leaf)
        elif isinstance(leaf, PerRow):
            leaves[index] = _listed(shares, leaf, [_rows_from(sent, ranks) for sent in objects])
        else:
            pairs = zip(objects, shares, strict=True)
            numbers = [pickle.loads(sent) for sent, share in pairs if share.count]
            leaves[index] = functools.reduce(ReducedNumber.merged, numbers)
    return ChunkOutput(Rows(0, sum(share.count for share in shares)), local.spec, leaves)


def _gathered(ranks: Ranks, shares: list[Rows], leaf: Stacked) -> Stacked:
    tensor, dim = leaf.tensor, leaf.dim
    padded = tensor.new_zeros((*tensor.shape[:dim], shares[0].count, *tensor.shape[dim + 1 :]))
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    pairs = zip(ranks.all_gather(padded), shares, strict=True)
    return Stacked(torch.cat([part.narrow(dim, 0, share.count) for part, share in pairs], dim), dim)


def _reduced(ranks: Ranks, shares: list[Rows], leaf: Reduction) -> Reduction:
    """Gradients flow to this rank's part. Each rank has those of the result, so none are sent."""
    if leaf.adds:
        state = leaf.state if shares[ranks.rank].count else map(torch.zeros_like, leaf.state)
        # The sum is taken in place, and autograd may have saved a part.
        sums = [
            _in_place_of(t, ranks.all_sum(t.detach().clone() if t.requires_grad else t))
            for t in state
        ]
        return leaf.with_tensors(sums)
    # A backend's max drops NaN, and none has logsumexp, so these states are merged here.
    own = leaf.widened()
    states = [*zip(*[ranks.all_gather(tensor.detach()) for tensor in own], strict=True)]
    states[ranks.rank] = tuple(map(_in_place_of, own, states[ranks.rank]))
    parts = [leaf.with_tensors(s) for s, share in zip(states, shares, strict=True) if share.count]
    return functools.reduce(Reduction.merged, parts)


class _InPlaceOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled() and grad.requires_grad:
            (grad := grad.clone()).register_hook(_refuse_second_derivative)
        return grad, None


def _in_place_of(part: Tensor, value: Tensor) -> Tensor:
    """`value`, whose gradient goes to `part`."""
    return _InPlaceOf.apply(part, value) if part.requires_grad else value  # type: ignore[no-untyped-call]


def _refuse_second_derivative(_: Tensor) -> None:
    raise RuntimeError(
        "vmap: a second derivative through reduce= would miss the terms that join two shards. "
        "Leave out reduce=, and reduce the sharded result."
    )


def _listed(shares: list[Rows], leaf: PerRow, lists: list[list[object]]) -> PerRow:
    if isinstance(leaf, Repeated) and all(same(values, lists[0][:1]) for values in lists):
        return leaf
    # Copies, as one value may stand for several rows.
    rows = [
        [copy.copy(values[0]) for _ in range(share.count)] if len(values) == 1 else values
        for values, share in zip(lists, shares, strict=True)
    ]
    return Listed(leaf.join, [value for values in rows for value in values])
