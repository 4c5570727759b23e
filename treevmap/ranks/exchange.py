"""Joins the outputs of all ranks' shares."""

import copy
import dataclasses
import functools
import io
import pickle
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from treevmap.containers.equality import same
from treevmap.containers.flatten import flatten
from treevmap.containers.registry import ATOMS
from treevmap.containers.search import tensors_in
from treevmap.containers.spec import Constant, Node
from treevmap.core.errors import mismatch
from treevmap.core.output import ChunkOutput, Listed, OutputLeaf, PerRow, Repeated, Stacked
from treevmap.core.rows import Rows
from treevmap.core.spec import Leaf, TreeSpec, describe
from treevmap.pipeline.collect.numbers import ReducedNumber
from treevmap.pipeline.collect.reductions import Max, Reduction
from treevmap.ranks.collectives import Ranks

# ---------------------------------------------------------------- outlines
# What a rank tells the others of its output, so that their leaves can be matched.


@dataclasses.dataclass(slots=True, eq=False)
class Outline(TreeSpec):
    """A spec that can always be pickled: text replaces its classes, keys and values."""

    kind: str  # all ranks must agree on it
    parts: dict[str, "Outline"] = dataclasses.field(default_factory=dict)  # by accessor
    leaf: int | None = None
    objects: bytes = b""  # the pickled value of a `PerRow` or `ReducedNumber` leaf
    requires_grad: bool = False
    is_container = True

    def children(self) -> Iterator[tuple[object, TreeSpec]]:
        return iter(self.parts.items())

    def accessor(self, key: object) -> str:
        return str(key)

    def describe(self) -> str:
        return self.kind


def outline_of(output: ChunkOutput) -> Outline:
    def outline(spec: TreeSpec) -> Outline:
        if isinstance(spec := spec.bare(), Leaf):
            leaf = output.leaves[spec.index]
            kind = leaf.describe() + (f", by {leaf.dim}" if isinstance(leaf, Stacked) else "")
            is_live = torch.is_grad_enabled() and any(t.requires_grad for t in leaf.tensors())
            return Outline(kind, {}, spec.index, _pickled(leaf, output.rows), is_live)
        if isinstance(spec, Constant):
            return Outline(_fingerprint(spec.value))
        parts = {spec.accessor(key): outline(child) for key, child in spec.children()}
        # A node's description has its metadata, which may name this rank's device.
        return Outline(spec.cls.__name__ if isinstance(spec, Node) else spec.describe(), parts)

    return outline(output.spec)


def _pickled(leaf: OutputLeaf, rows: Rows) -> bytes:
    if not isinstance(leaf, PerRow):
        return pickle.dumps(leaf) if isinstance(leaf, ReducedNumber) else b""
    flats = map(flatten, leaf.objects(Rows(0, 1) if isinstance(leaf, Repeated) else rows))
    # Tensors are cloned, or pickle would send their bases.
    objects = [spec.unflatten([t.clone() for t in tensors]) for tensors, spec in flats]
    torch.save(objects, buffer := io.BytesIO())
    return buffer.getvalue()


def _fingerprint(value: object) -> str:
    """A text for comparing `value` across ranks without sending it. Unequal ones may match."""
    if type(value) in ATOMS or isinstance(value, Number):
        return repr(value)
    sums = [f"{list(t.shape)} summing to {t.sum().item()}" for t in tensors_in(value)]
    return " ".join([type(value).__name__, *sorted(sums)])


class MatchedLeaf(NamedTuple):
    """One leaf of the output, as all ranks have it."""

    position: int  # among this rank's leaves
    objects: list[bytes]  # by rank
    requires_grad: bool  # on any rank


def matched_leaves(outlines: Sequence[Outline], own_rank: int) -> list[MatchedLeaf]:
    """Match the ranks' output leaves by path, and raise if their structures differ.

    The result is in rank 0's order: dict order may differ, but that of collectives must not.
    """
    by_rank: list[list[Outline]] = []
    for rank, outline in enumerate(outlines):
        by_rank.append([])
        for path, first, other in outlines[0].match(outline, "output"):
            if describe(first) != describe(other):
                ours, theirs = f"{describe(first)} (rank 0)", f"{describe(other)} (rank {rank})"
                raise mismatch(ours, theirs, path)
            if isinstance(other, Outline) and other.leaf is not None:
                by_rank[rank].append(other)
    return [
        MatchedLeaf(
            position=cast(int, alike[own_rank].leaf),
            objects=[outline.objects for outline in alike],
            requires_grad=any(outline.requires_grad for outline in alike),
        )
        for alike in zip(*by_rank, strict=True)
    ]


# ---------------------------------------------------------------- exchange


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
                # All ranks need a count of ties in their state. A rank with none uses 1.
                ties = torch.ones_like(leaf.state[0], dtype=torch.int64)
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
    """Merge the ranks' states. Backward sends nothing: each rank has the gradient of the result."""
    if leaf.adds:
        state = leaf.state if shares[ranks.rank].count else map(torch.zeros_like, leaf.state)
        # `all_sum` works in place, so clone the tensors that autograd may have saved.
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
    """Return `value`, but send its gradient to `part`."""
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
