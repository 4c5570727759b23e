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
    """One mapped leaf, with its rows along `dim`. See `pipeline.chunks.sources` for subclasses."""

    __slots__ = ()
    dim: int
    gathers = False  # whether each row is a separate tensor, so that a chunk has to stack them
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
        """The reason why a write to a copy cannot be copied back, or None if it can.

        `aliased` holds the ids of the arguments that share memory with others.
        """
        raise NotImplementedError

    def examples(self, chunk: Tensor, rows: Rows) -> Iterable[Tensor]:
        """The rows of `chunk`, one by one."""
        return chunk.unbind(self.dim)


# Takes the level, the batched leaves and the members' examples, and gives a context manager for the
# user's function to run in. That may yield `keep_first_only(reason)`, which drops all examples but
# the first from the run, and returns the position of that example.
Watch = Callable[[Level, Sequence[Tensor], Sequence[object]], AbstractContextManager[Any]]


# Builds the output for some rows from a finished run. The level unwraps the run's tensors.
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
        """Call it on one example, for `compile=` to record.

        Gives every tensor that may hold a result, and a function that builds the output.
        """

    def has_seed(self) -> bool:
        """Whether its examples draw from streams of their own."""

    def on_examples(
        self, examples: Iterable[Sequence[Tensor]], rows: Rows, in_groups: InGroups | None = None
    ) -> ChunkOutput:
        """Call it once for each of `rows`, with leaves that lack the mapped dim."""

    def finish(self, size: int) -> None:
        """Called after all `size` rows have run, and their assignments were applied."""

    def numbers_of(self, rows: Rows) -> Sequence[int]:
        """The places of these examples in the whole batch or stream."""

    def is_part_of_stream(self) -> bool:
        """Whether the examples come from a stream. An error must then say which one raised it."""

    def title(self) -> str:
        """Its name in messages."""

    def path_of(self, index: int) -> str:
        """The name of a source in messages."""

    def shared_tensors(self) -> list[Tensor]:
        """The tensors among the arguments that are not mapped."""

    def captured(self) -> list[object]:
        """The objects that the function and its shared arguments refer to directly."""

    def callees(self) -> list[object]:
        """The callables among the arguments. Of a stack, only the first member is included."""

    def roots(self, leaves: Sequence[Tensor] | None) -> Iterator[object]:
        """The function and all that it is given. `leaves` is None if they are yet to be stacked."""

    def settings(self) -> list[object]:
        """The ints and strings among the arguments, which may decide how much work there is."""


@dataclass(slots=True, eq=False, kw_only=True)
class Program:
    function: Final[FlatFunction]
    sources: Final[Sequence[Source]]
    dims: Final[Sequence[int]]  # those of the sources
    size: Final[int]
    randomness: Final[str]
    whole: Final[list[Tensor] | None]  # the tensors of all rows. None if members must be stacked
    # Examples differ in a way that vectorized code would miss, such as which keys they have.
    is_uneven: Final[bool] = False
    # Members differ in which of their weights require grad, or have a gradient.
    has_uneven_gradients: Final[bool] = False
    # Some leaves are yet to be initialized, which takes one vectorized run of all rows.
    is_lazy: Final[bool] = False
    # Whether to compare copies by value, to see writes that torch's version counter misses.
    checks_values: Final[bool] = False
    # If all members of a stack hold the same tensor, this binds again with that tensor stacked too.
    stacking_common: Final["Callable[[], Program] | None"] = None
    is_in_order: Final[bool] = True  # False if its rows are not consecutive examples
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
