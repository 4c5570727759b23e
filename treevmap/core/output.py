"""What a chunk returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, Self

import torch
from torch import Tensor

from treevmap.core.errors import Problem
from treevmap.core.rows import Rows
from treevmap.core.spec import FIRST_LEAF, TreeSpec


class OutputLeaf:
    """One leaf of the output, for some rows: `Stacked`, a `Reduced` or a `PerRow`."""

    __slots__ = ()

    def result(self, rows: Rows) -> object:
        """What the caller gets, if these are all the rows."""
        raise NotImplementedError

    def tensors(self) -> Sequence[Tensor]:
        return ()

    def with_tensors(self, tensors: Sequence[Tensor]) -> "OutputLeaf":
        """A leaf like this one, with `tensors` in place of its `tensors()`."""
        return self

    def cloned(self) -> "OutputLeaf":
        """The same leaf, in memory of its own."""
        return self.with_tensors([tensor.clone() for tensor in self.tensors()])

    def renumbered(self, rows: Rows) -> "OutputLeaf":
        """The same leaf as part of a larger batch, in which its rows are `rows`."""
        return self

    def emptied(self) -> "OutputLeaf":
        """The same kind of leaf for no rows."""
        return self

    def describe(self) -> str:
        """Describe, for an error message, what must be equal in this leaf across chunks."""
        raise NotImplementedError


@dataclass(slots=True, eq=False)
class Stacked(OutputLeaf):
    """A tensor with the rows along `dim`."""

    tensor: Final[Tensor]
    dim: Final[int]

    def result(self, rows: Rows) -> Tensor:
        return self.tensor

    def tensors(self) -> Sequence[Tensor]:
        return (self.tensor,)

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Stacked":
        return Stacked(tensors[0], self.dim)

    def emptied(self) -> "Stacked":
        return Stacked(self.tensor.narrow(self.dim, 0, 0), self.dim)

    def describe(self) -> str:
        shape = [size for dim, size in enumerate(self.tensor.shape) if dim != self.dim]
        return describe_tensor(shape, self.tensor.dtype, self.tensor.device)


class AllStacked(Sequence[Stacked]):
    """`Stacked` leaves that are made on access, as an unchunked batch needs only the tensors."""

    __slots__ = ("dims", "tensors")

    def __init__(self, tensors: Sequence[Tensor], dims: Sequence[int]) -> None:
        self.tensors, self.dims = tensors, dims

    def __len__(self) -> int:
        return len(self.tensors)

    def __getitem__(self, index: int) -> Stacked:  # type: ignore[override]
        return Stacked(self.tensors[index], self.dims[index])

    def __iter__(self) -> Iterator[Stacked]:
        return map(Stacked, self.tensors, self.dims)


@dataclass(frozen=True, slots=True)
class TopK:
    """What `treevmap.topk` returns. Other reductions take no arguments, so strings name them."""

    k: int
    largest: bool

    def __repr__(self) -> str:
        return f"topk({self.k}, largest={self.largest})"


class Reduced(OutputLeaf):
    """The state of a reduction over the rows."""

    __slots__ = ()

    def merged(self, other: Self) -> "Reduced":
        """The state for the rows of both."""
        raise NotImplementedError

    def settled(self) -> "Reduced":
        """The same state with deferred work done, so that its chunk's memory can be freed."""
        return self


class PerRow(OutputLeaf):
    """One object for each row, such as strings or the members of a lazy stack."""

    __slots__ = ("join",)

    def __init__(self, join: Callable[[list[object]], object]) -> None:
        self.join = join  # makes the result from the objects of all rows

    def objects(self, rows: Rows) -> list[object]:
        raise NotImplementedError

    def result(self, rows: Rows) -> object:
        return self.join(self.objects(rows))

    def describe(self) -> str:
        return "an entry that is kept row by row"


class Listed(PerRow):
    __slots__ = ("values",)

    def __init__(self, join: Callable[[list[object]], object], values: list[object]) -> None:
        self.join, self.values = join, values

    def objects(self, rows: Rows) -> list[object]:
        return self.values


class Repeated(PerRow):
    """The same tensor-free container in every row. If all chunks agree, `join` is not called."""

    __slots__ = ("spec",)

    def __init__(self, join: Callable[[list[object]], object], spec: TreeSpec) -> None:
        self.join, self.spec = join, spec

    def objects(self, rows: Rows) -> list[object]:
        return [self.spec.unflatten(()) for _ in range(rows.count)]

    def result(self, rows: Rows) -> object:
        return self.spec.unflatten((), rows.count)


# A change that the function made to its example. Calling it applies that to the caller's data.
Assignment = Callable[[], None]


@dataclass(slots=True, eq=False)
class ChunkOutput:
    rows: Final[Rows]
    spec: Final[TreeSpec]
    leaves: Final[Sequence[OutputLeaf]]
    assignments: Final[Sequence[Assignment]] = ()
    # Whether a loop ran on the members themselves. Their stacked copies are then not written back.
    ran_on_members: Final[bool] = False

    def results(self, root: str = "output") -> list[object]:
        if type(self.leaves) is AllStacked:
            return [*self.leaves.tensors]
        found: list[object] = []
        try:
            for leaf in self.leaves:
                found.append(leaf.result(self.rows))
        except Problem as problem:
            raise problem.inside(self.spec.path_of(len(found), root)) from None
        return found

    def unflatten(self) -> object:
        """The tree that the caller gets, if these are all the rows."""
        if self.spec is FIRST_LEAF and type(leaf := self.leaves[0]) is Stacked:
            return leaf.tensor
        return self.spec.unflatten(self.results(), self.rows.count)


def describe_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> str:
    return f"shape {list(shape)}, {dtype}, {device.type}"
