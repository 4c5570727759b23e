"""Joins the outputs of all ranks' shares."""

import copy
import functools
import io
import pickle
from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treevmap.containers.registry import ATOMS
from treevmap.core.errors import mismatch
from treevmap.core.output import ChunkOutput, Listed, OutputLeaf, PerRow, Repeated, Stacked
from treevmap.core.rows import Rows
from treevmap.core.spec import Leaf
from treevmap.pipeline.collect.numbers import ReducedNumber
from treevmap.pipeline.collect.reductions import Max, Reduction
from treevmap.ranks.collectives import Ranks
from treevmap.tree.equality import same
from treevmap.tree.flatten import flatten
from treevmap.tree.search import tensors_in
from treevmap.tree.spec import Constant, Node


class Entry(NamedTuple):
    """What a rank tells the others of one path of its output."""

    kind: str  # all ranks must agree on it
    leaf: int | None = None
    objects: bytes = b""  # pickled, for a leaf that holds no tensor of all rows
    requires_grad: bool = False


def summary(output: ChunkOutput) -> dict[str, Entry]:
    found = {}
    for path, spec in output.spec.walk("output"):
        if isinstance(spec, Leaf):
            leaf = output.leaves[spec.index]
            kind = leaf.describe() + (f", by {leaf.dim}" if isinstance(leaf, Stacked) else "")
            is_live = torch.is_grad_enabled() and any(t.requires_grad for t in leaf.tensors())
            found[path] = Entry(kind, spec.index, _pickled(leaf, output.rows), is_live)
        elif isinstance(spec, Constant):
            found[path] = Entry(_fingerprint(spec.value))
        elif isinstance(spec, Node):
            found[path] = Entry(spec.cls.__name__)
    return found


def _pickled(leaf: OutputLeaf, rows: Rows) -> bytes:
    if not isinstance(leaf, PerRow):
        return pickle.dumps(leaf) if isinstance(leaf, ReducedNumber) else b""
    flats = map(flatten, leaf.objects(Rows(0, 1) if isinstance(leaf, Repeated) else rows))
    # Tensors are cloned, or pickle would send their bases.
    objects = [spec.unflatten([t.clone() for t in tensors]) for tensors, spec in flats]
    torch.save(objects, buffer := io.BytesIO())
    return buffer.getvalue()


def _rows_from(entry: Entry, ranks: Ranks) -> list[object]:
    """Unpickle a rank's rows. Tensors of its accelerator are loaded onto this rank's instead."""

    def place(storage: Any, location: str) -> Any:
        device = ranks.device or torch.device(location.partition(":")[0])
        return storage if location == "cpu" else storage.to(device=device)

    rows: list[object] = torch.load(io.BytesIO(entry.objects), place, weights_only=False)
    return rows


def _fingerprint(value: object) -> str:
    """Equal on ranks whose values are equal, as far as that can be told without sending them."""
    if type(value) in ATOMS or isinstance(value, Number):
        return repr(value)
    sums = [f"{list(t.shape)} summing to {t.sum().item()}" for t in tensors_in(value)]
    return " ".join([type(value).__name__, *sorted(sums)])


def exchange(
    ranks: Ranks,
    shares: list[Rows],
    local: ChunkOutput,
    summaries: Sequence[dict[str, Entry]],
    gathers: bool = True,
) -> ChunkOutput:
    """Without `gathers`, stacked leaves keep only this rank's rows."""
    first = summaries[0]
    for rank, other in enumerate(summaries):
        for path in first | other:
            ours, theirs = (table.get(path, Entry("nothing")).kind for table in (first, other))
            if ours != theirs:
                raise mismatch(f"{ours} (rank 0)", f"{theirs} (rank {rank})", path)
    leaves = list(local.leaves)
    # Ranks may hold the same keys in different orders, so rank 0 sets the order.
    for path in first if shares[0].count else ():
        if (index := summaries[ranks.rank][path].leaf) is None:
            continue
        leaf = leaves[index]
        if isinstance(leaf, Stacked):
            leaves[index] = _gathered(ranks, shares, leaf) if gathers else leaf
        elif isinstance(leaf, Reduction):
            if isinstance(leaf, Max) and any(table[path].requires_grad for table in summaries):
                ties = torch.ones_like(leaf.state[0], dtype=torch.int64)  # if none were counted
                leaf = leaf.with_tensors([*leaf.state, ties][:2])
            leaves[index] = _reduced(ranks, shares, leaf)
        elif isinstance(leaf, PerRow):
            leaves[index] = _listed(shares, leaf, [_rows_from(t[path], ranks) for t in summaries])
        else:
            pairs = zip(summaries, shares, strict=True)
            sent = [pickle.loads(table[path].objects) for table, share in pairs if share.count]
            leaves[index] = functools.reduce(ReducedNumber.merged, sent)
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
