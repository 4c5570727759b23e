"""`group=`: each rank runs its share of the batch, and all get the whole result."""

import copy
import functools
import pickle
from collections.abc import Callable
from typing import Any

import torch

from treevmap.chunks.collect import Collector, Rows
from treevmap.chunks.collectives import Ranks
from treevmap.chunks.job import Job
from treevmap.chunks.reductions import REDUCTIONS, Partial
from treevmap.chunks.share import Share, ShareJob, own_defaults, seeded
from treevmap.errors import OutputMismatchError, Problem
from treevmap.internals import current_level
from treevmap.tree.equality import same
from treevmap.tree.inputs import Batch
from treevmap.tree.layout import Constant, Filling, build
from treevmap.tree.piece import Piece, is_uniform, mismatch
from treevmap.tree.walker import Walker


def run_on_ranks(
    group: Any,
    randomness: str,
    read: Callable[[], tuple[Batch, Collector]],
    run: Callable[[Job], None],
) -> Any:
    """`read` takes the call apart, and `run` works through a job."""
    ranks = Ranks(group)
    state: list[Any] = []

    def begin() -> Any:
        if current_level() is not None:
            raise Problem("group= cannot be used inside another vmap or torch.func transform.")
        state.extend(read())
        is_source = randomness == "same" and ranks.rank == 0
        return state[0].size, [g.get_state() for g in own_defaults()] if is_source else []

    starts = ranks.everyone(begin)
    sizes = [size for size, _ in starts]
    if len(set(sizes)) > 1:
        raise Problem(
            f"the ranks disagree on the batch size: {sizes}, in rank order. Every rank must pass "
            "the whole batch, and treevmap picks its share."
        )
    batch, collector = state
    shares = [ranks.share(batch.size, rank) for rank in range(ranks.count)]
    # A rank without a share repeats the first example, only to learn the output's structure.
    rows = shares[ranks.rank] or shares[0]
    local = Share(len(rows))

    def work() -> Any:
        with seeded(ranks, randomness, starts[0][1]) as digests:
            run(ShareJob(batch, rows, local))
        lists = {i: _portable(local.leaf(i)) for i, s in enumerate(local.sinks) if type(s) is Rows}
        return local.summary(), digests, pickle.dumps(lists)

    reports = ranks.everyone(work)
    _check_agreement(reports)
    whole = Piece(local.first.layout, [None] * len(local.sinks), local.first.dims)
    # Ranks may hold the same keys in different orders, so rank 0 sets the order.
    for path in reports[0][0]:
        if (index := reports[ranks.rank][0][path][1]) is None:
            continue
        if whole.dims[index] is None:
            lists = [pickle.loads(sent)[summary[path][1]] for summary, _, sent in reports]
            whole.leaves[index] = _merge_rows(lists, shares, local.leaf(index))
        else:
            whole.leaves[index] = _merge(ranks, shares, local.leaf(index), whole.dims[index])
    if type(collector) is Collector:
        collector.add(whole, batch.size)
    else:  # out= may be wrong on one rank only
        ranks.everyone(lambda: collector.add(whole, batch.size))
    return collector.result()


def _check_agreement(reports: list[Any]) -> None:
    first, first_digests, _ = reports[0]
    for rank, (summary, digests, _) in enumerate(reports):
        for path in {**first, **summary}:
            ours, theirs = (table.get(path, ("nothing",))[0] for table in (first, summary))
            if ours != theirs:
                raise mismatch(path, f"{ours} (rank 0)", f"{theirs} (rank {rank})")
        if digests and first_digests and digests != first_digests:
            raise Problem(
                f'randomness="same", but the function\'s own generator is in another state on rank '
                f"{rank} than on rank 0. Seed it alike on all ranks.",
                OutputMismatchError,
            )


def _portable(rows: list[Any]) -> list[Any]:
    """The objects of a `Rowwise` leaf. Tensors are cloned, or pickle would send their bases."""
    found = []
    for row in rows:
        walker = Walker()
        layout = walker.root(build(row, Filling([])), 0)
        found.append(build(layout, Filling([leaf.clone() for leaf in walker.leaves])))
    return found


def _merge_rows(lists: list[list[Any]], shares: list[range], own: list[Any]) -> list[Any]:
    if is_uniform(own) and all(same(values, lists[0][:1]) for values in lists):
        return own
    # Copies, as one value may stand for several rows.
    rows = [
        [copy.copy(values[0]) for _ in share] if len(values) == 1 else values
        for values, share in zip(lists, shares, strict=True)
    ]
    return [Constant(value) for values in rows for value in values]


def _merge(ranks: Ranks, shares: list[range], leaf: Any, dim: Any) -> Any:
    if not shares[0]:
        return leaf
    if type(leaf) is not Partial:
        padded = leaf.new_zeros((*leaf.shape[:dim], len(shares[0]), *leaf.shape[dim + 1 :]))
        padded.narrow(dim, 0, leaf.shape[dim]).copy_(leaf)
        pairs = zip(ranks.all_gather(padded), shares, strict=True)
        return torch.cat([part.narrow(dim, 0, len(share)) for part, share in pairs], dim)
    reduction, (value, extra) = REDUCTIONS[dim], leaf.state
    if reduction.adds:
        value = value if shares[ranks.rank] else torch.zeros_like(value)
        return Partial((ranks.all_sum(value), None), leaf.dtype)
    # A backend's max drops NaN, and none has logsumexp, so these states are merged here.
    extras = [None] * ranks.count if extra is None else ranks.all_gather(extra)
    triples = zip(ranks.all_gather(value), extras, shares, strict=True)
    states = [(part, more) for part, more, share in triples if share]
    return Partial(functools.reduce(reduction.merge, states), leaf.dtype)
