"""A call without trees: a function of flat leaves, and where its leaves come from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Final, Protocol

from torch import Tensor

from treevmap.core.level import Level, Numbers
from treevmap.core.output import ChunkOutput
from treevmap.core.rows import Rows

WRITE_TO_ALIAS = (
    "shares memory with another argument or example, and the function writes to it. Here it had "
    "to be copied, so the other would miss the write. Pass a clone."
)


class Source:
    """One mapped leaf, with its rows along `dim`. `chunks.sources` has the kinds."""

    __slots__ = ()
    dim: int
    gathers = False  # whether its tensors are one for each row, so that a chunk has to stack them
    needs_loop = False  # whether vectorized code would differ from a loop, or fail

    def tensors(self) -> Sequence[Tensor]:
        """The caller's own tensors that hold the rows."""
        raise NotImplementedError

    def must_copy(self, rows: Rows, size: int) -> bool:
        """Whether chunks of `size` of these rows cannot be views."""
        raise NotImplementedError

    def views(self, rows: Rows, size: int) -> Iterator[Tensor]:
        """The rows, `size` at a time."""
        raise NotImplementedError

    def copies(self, rows: Rows, size: int) -> Iterator[Tensor]:
        """Like `views`, but as copies, each made only when it is asked for."""
        raise NotImplementedError

    def write_back(self, rows: Rows, value: Tensor) -> None:
        raise NotImplementedError

    def refuse_write_back(self, aliased: set[int]) -> str | None:
        """Why a copy's changes cannot go back. `aliased`: ids of arguments that overlap others."""
        raise NotImplementedError

    def examples(self, chunk: Tensor, rows: Rows) -> Iterable[Tensor]:
        """The rows of `chunk`, one by one."""
        return chunk.unbind(self.dim)


# Gives a context for the user's function to run in, from its leaves and the examples of members.
# The context may yield a function that takes a reason, drops all examples but the first from the
# run, and returns the position of that example.
Watch = Callable[[Level, Sequence[Tensor], Sequence[object]], AbstractContextManager[Any]]


# Gives the output of some rows, with the tensors that the level unwraps.
ReadOutput = Callable[[Level, Rows], ChunkOutput]


class InGroups(Protocol):
    """Gives `[func(example) for example in examples]`, and runs those that agree as one batch."""

    has_grouped: bool  # whether any examples have run as one batch so far

    def __call__(
        self, func: Callable[..., object], examples: list[list[object]], first_number: int
    ) -> list[object]: ...


class FlatFunction(Protocol):
    """The user's function, from one tensor for each source to a flat output."""

    def on_chunk(
        self,
        leaves: list[Tensor],
        rows: Rows,
        level: Level,
        watch: Watch | None,
    ) -> ChunkOutput:
        """Call it once for all `rows`. `level` batches the leaves."""

    def on_sample(self, leaves: list[Tensor]) -> tuple[list[Tensor], ReadOutput]:
        """Call it for one example that stands for all. Gives what may hold its results too."""

    def has_seed(self) -> bool:
        """Whether its examples draw from streams of their own."""

    def on_examples(
        self, examples: Iterable[Sequence[Tensor]], rows: Rows, in_groups: InGroups | None = None
    ) -> ChunkOutput:
        """Call it once for each of `rows`, with leaves that lack the mapped dim."""

    def finish(self, size: int) -> None:
        """After all `size` rows have run, and their assignments were applied."""

    def numbers_of(self, rows: Rows) -> Sequence[int]:
        """The places of these examples in the whole batch or stream."""

    def is_part_of_stream(self) -> bool:
        """If so, an error has to name its example, since the caller cannot find it otherwise."""

    def title(self) -> str:
        """Its name in messages."""

    def path_of(self, index: int) -> str:
        """The name of a source in messages."""

    def shared_tensors(self) -> list[Tensor]:
        """The tensors among the arguments that are not mapped."""

    def captured(self) -> list[object]:
        """The objects that the function and its shared arguments refer to directly."""

    def callees(self) -> list[object]:
        """The callables among the arguments. A stack counts with its first member."""

    def roots(self, leaves: Sequence[Tensor] | None) -> Iterator[object]:
        """The function, and all that it is given beside `leaves`, which are None if gathered."""

    def settings(self) -> list[object]:
        """The ints and strings among the arguments, which may decide how much work there is."""


@dataclass(slots=True, eq=False, kw_only=True)
class Program:
    function: Final[FlatFunction]
    sources: Final[Sequence[Source]]
    dims: Final[Sequence[int]]  # those of the sources
    size: Final[int]
    randomness: Final[str]
    whole: Final[list[Tensor] | None]  # the chunk of all rows, unless it has to be gathered
    # Examples differ in a way that vectorized code would miss, such as which keys they have.
    is_uneven: Final[bool] = False
    # Members differ in which of their weights require grad, or have a gradient.
    has_uneven_gradients: Final[bool] = False
    # Some leaves are yet to be initialized, which takes one vectorized run of all rows.
    is_lazy: Final[bool] = False
    checks_values: Final[bool] = False  # compare copies by value, to see uncounted writes
    # Binds again with every tensor stacked. Given if all members of a stack hold some tensor.
    stacking_common: Final["Callable[[], Program] | None"] = None
    is_in_order: Final[bool] = True  # False if other examples lie between its rows
    # The storages that hold both a member's tensor and a shared argument.
    shared_members: Final[frozenset[int | None]] = frozenset()

    def numbers_of(self, rows: Rows) -> Numbers:
        return [self.function.numbers_of(rows)]


@dataclass(slots=True, eq=False)
class Chunk:
    """Rows that run together, and their part of each source."""

    rows: Final[Rows]
    tensors: Final[list[Tensor]]


Executor = Callable[[Program, Chunk], ChunkOutput]
