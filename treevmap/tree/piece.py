"""What one chunk returns, and how the pieces of several chunks line up."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from treevmap.errors import OutputMismatchError, Problem, shorten
from treevmap.protocol import without
from treevmap.tree.layout import Filling, Layout, Node, Part, Rowwise, build, walk

ROOT = "output"


class Piece:
    """A flattened output.

    Where `dims` has an int, the leaf is a tensor with its rows along that dim. Where it has the
    name of a reduction, the rows are along dim 0. Where it has None, the leaf is a list: see
    `Rowwise`. `updates` are assignments to members of a stack, which have yet to be made.
    """

    __slots__ = ("dims", "layout", "leaves", "updates")

    def __init__(self, layout: Layout, leaves: list[Any], dims: list[Any]) -> None:
        self.layout = layout
        self.leaves = leaves
        self.dims = dims
        self.updates: Sequence[Any] = ()

    def build(self, size: int) -> Any:
        return build(self.layout, Filling(self.leaves, size))

    def path_of(self, index: int) -> str:
        return next(path for path, part in walk(self.layout, ROOT) if _index_of(part) == index)


def _index_of(part: Layout) -> int | None:
    return part if isinstance(part, int) else part.index if isinstance(part, Rowwise) else None


def mismatch(path: str, first: str, other: str) -> Problem:
    return Problem(
        f"differs between examples: {shorten(first)} for one, {shorten(other)} for another. "
        "Every example must return the same structure, with tensors of one shape and dtype. "
        "Return whatever varies as a tensor, padded if need be.",
        OutputMismatchError,
        path,
    )


def describe_tensor(shape: Sequence[int], dtype: Any, device: Any) -> str:
    return f"shape {list(shape)}, {dtype}, {device}"


def describe(part: Layout | None) -> str:
    return "nothing" if part is None else part.describe() if isinstance(part, Part) else "a tensor"


def aligned(first: Piece, piece: Piece) -> list[Any]:
    """The leaves of `piece` in the order of `first`. Their structures must agree, by key."""
    if first.layout is piece.layout or first.layout == piece.layout:
        return piece.leaves
    ours, theirs = dict(walk(first.layout, ROOT)), dict(walk(piece.layout, ROOT))
    leaves = [None] * len(first.dims)
    for path in {**ours, **theirs}:
        a, b = ours.get(path), theirs.get(path)
        if a is None or b is None or type(a) is not type(b) or not _matches(a, b):
            raise mismatch(path, describe(a), describe(b))
        if (index := _index_of(a)) is not None and (source := _index_of(b)) is not None:
            leaves[index] = piece.leaves[source]
    return leaves


def _matches(a: Layout, b: Layout) -> bool:
    return not isinstance(a, Part) or a.matches(b)


def check_alike(first: Piece, index: int, tensors: Sequence[Tensor], skip: int | None) -> None:
    """All `tensors` of leaf `index` must agree, apart from their sizes along dim `skip`."""
    expected = None
    for tensor in tensors:
        shape = tensor.shape if skip is None else without(tensor.shape, skip)
        kind = (shape, tensor.dtype, tensor.device)
        if expected is None:
            expected = kind
        elif kind != expected:
            raise mismatch(first.path_of(index), describe_tensor(*expected), describe_tensor(*kind))


def is_uniform(rows: list[Layout]) -> bool:
    """Whether one layout stands for all rows. A row's own object, a `Constant`, never does."""
    return len(rows) == 1 and type(rows[0]) is Node


def join_rowwise(lists: Sequence[list[Layout]], counts: Sequence[int]) -> list[Layout]:
    """Join the leaves of `Rowwise` parts, which stand for `counts` rows each."""
    first = lists[0][0]
    if all(is_uniform(rows) and rows[0] == first for rows in lists):
        return [first]
    pairs = zip(lists, counts, strict=True)
    return [row for rows, count in pairs for row in (rows * count if len(rows) == 1 else rows)]
