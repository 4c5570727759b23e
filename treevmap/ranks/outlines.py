"""What a rank tells the others of its output, so that their leaves can be matched."""

import dataclasses
import io
import pickle
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import NamedTuple, cast

import torch

from treevmap.containers.registry import ATOMS
from treevmap.core.errors import mismatch
from treevmap.core.output import ChunkOutput, OutputLeaf, PerRow, Repeated, Stacked
from treevmap.core.rows import Rows
from treevmap.core.spec import Leaf, TreeSpec, describe
from treevmap.pipeline.collect.numbers import ReducedNumber
from treevmap.tree.flatten import flatten
from treevmap.tree.search import tensors_in
from treevmap.tree.spec import Constant, Node


@dataclasses.dataclass(slots=True, eq=False)
class Outline(TreeSpec):
    """A spec with text in place of its classes, keys and values, which pickle may not take."""

    kind: str  # all ranks must agree on it
    parts: dict[str, "Outline"] = dataclasses.field(default_factory=dict)  # by accessor
    leaf: int | None = None
    objects: bytes = b""  # pickled, for a leaf that holds no tensor of all rows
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
    """Equal on ranks whose values are equal, as far as that can be told without sending them."""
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
    """In the order of rank 0, as keys may be in any order, but collectives have to be in one."""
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
