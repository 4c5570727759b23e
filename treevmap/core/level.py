"""A vmap level: which examples it runs, and how to get from its tensors to their rows and back."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import repeat
from typing import TYPE_CHECKING, Any

from torch import Tensor

from treevmap.compat.devices import autocast_is_on, cpu_state
from treevmap.compat.operators import set_key_included
from treevmap.compat.transforms import (
    batched_at,
    close_level,
    current_level,
    is_batchedtensor,
    load_decompositions,
    open_level,
    traced_level,
    traced_unwrap,
    traced_wrap,
    unwrap_at,
    wrap_at,
)
from treevmap.core.autocast import cast_before_vmap
from treevmap.core.frame import current_frame
from treevmap.core.installs import GENERATORS
from treevmap.core.switches import DTYPES, ON_DEMAND, switch_on

if TYPE_CHECKING:
    from treevmap.watch.lookups import Lookups
    from treevmap.watch.reseeding import Reseeding

# Each row's index in the whole batch, with one sequence for each map that the rows come from. There
# are several only if a branch has picked its examples from nested maps.
Numbers = Sequence[Sequence[int]]


class Level:
    """A vmap level of `size` rows. While it is entered, `number` is torch's id of the level.

    `examples()` gives the numbers of its examples. A batching rule gets a `Level` for the innermost
    vmap, even if plain `torch.vmap` opened that.
    """

    # Few runs set these, so they are class attributes, which cost nothing to create.
    lookups: "Lookups | None" = None  # see `watch.lookups`
    reseeding: "Reseeding | None" = None  # see `watch.reseeding`
    gathered: Sequence[Tensor] = ()  # the inputs that were stacked from members
    at_exit: tuple[Callable[[], None], ...] = ()  # see `after_the_run`
    is_traced = False

    def __init__(
        self,
        size: int,
        randomness: str = "",
        examples: Callable[[], Numbers] | None = None,
        number: int = 0,
    ) -> None:
        self.size, self.randomness, self.find, self.number = size, randomness, examples, number

    def examples(self) -> Numbers:
        return [range(self.size)] if self.find is None else self.find()

    def opened(self) -> AbstractContextManager[int]:
        return self

    def finished(self, rows: Any) -> Any:
        """Called after the function returns. Gives the subset of `rows` whose results are kept."""
        return rows

    def remaining(self, tensor: Tensor) -> Tensor:
        """`tensor` for the examples that are still in the run."""
        return tensor

    def __enter__(self) -> int:
        self.frame = frame = current_frame()
        self.outer, frame.level = frame.level, self
        self.outer_inputs = frame.inputs
        self.switched: list[str] = []  # see `core.switches`
        if not frame.has_default_dtypes:
            switch_on(DTYPES, self.switched)
        if not frame.is_undemanding:
            switch_on(ON_DEMAND, self.switched)
        if autocast_is_on():
            cast_before_vmap(self.switched)
        if self.randomness == "different":
            GENERATORS.install()
            self.cpu_state = cpu_state()
        self.number = open_level(self.size, self.randomness)
        return self.number

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        is_refused = self.reseeding is not None and kind is None and self.reseeding.is_refused()
        self.frame.level, self.frame.inputs = self.outer, self.outer_inputs
        if self.lookups is not None:
            del self.lookups
        for key in self.switched:
            set_key_included(key, False)
        if kind is None or current_level() == self.number:  # Ctrl-C may have left it popped
            close_level()
        if is_refused and self.reseeding is not None:
            self.reseeding.refuse()
        for action in self.at_exit if kind is None else ():
            action()

    def maps(self, value: object) -> bool:
        """Whether `value` is a tensor with a row for each example of this level."""
        return isinstance(value, Tensor) and batched_at(value, self.number)

    def rows(self, tensor: Tensor) -> Tensor:
        """The tensors of all examples along dim 0. A shared one is expanded."""
        rows, dim = unwrap_at(tensor, self.number)
        if dim is None:
            return rows.expand(self.size, *rows.shape)
        return rows.movedim(dim, 0) if dim else rows

    def wrap(self, rows: Tensor, dim: int = 0) -> Tensor:
        return wrap_at(rows, dim % rows.dim(), self.number)

    def wrap_all(self, tensors: Sequence[Tensor], dims: Sequence[int]) -> list[Tensor]:
        return [*map(wrap_at, tensors, dims, repeat(self.number))]

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The unwrapped tensor and its batch dim, which is None if this level does not map it."""
        return unwrap_at(tensor, self.number)

    def unwrap_all(self, tensors: Sequence[Tensor]) -> Iterable[Sequence[Any]]:
        """`unwrap` each tensor. Gives a sequence of tensors and a sequence of batch dims."""
        pairs = map(unwrap_at, tensors, repeat(self.number))
        return zip(*pairs) if tensors else ((), ())  # noqa: B905

    def fold(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Concatenate the tensors of all examples along `dim`. `unfold` is the inverse."""
        dim %= tensor.dim()
        return self.rows(tensor).movedim(0, dim).flatten(dim, dim + 1)

    def unfold(self, folded: Tensor, dim: int = 0) -> Tensor:
        dim %= folded.dim()
        return self.wrap(folded.unflatten(dim, (self.size, folded.shape[dim] // self.size)), dim)


class PlainLevel(Level):
    """For a run on one example's plain tensors, for which torch opens no level."""

    def __enter__(self) -> int:
        self.frame = frame = current_frame()
        self.outer, frame.level, self.outer_inputs = frame.level, self, frame.inputs
        self.switched = []
        return self.number

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.frame.level, self.lookups = self.outer, None
        for key in self.switched:
            set_key_included(key, False)
        for action in self.at_exit if kind is None else ():
            action()


class TracedLevel(Level):
    """A level for Dynamo and export, which trace only slower variants of the primitives.

    A trace cannot read levels, so a tensor of an outer level counts as mapped by this one too.
    """

    is_traced = True

    def opened(self) -> AbstractContextManager[int]:
        load_decompositions()
        return traced_level(self.size, self.randomness)  # Dynamo unwinds it on a graph break

    def maps(self, value: object) -> bool:
        return isinstance(value, Tensor) and is_batchedtensor(value)

    def wrap_all(self, tensors: Sequence[Tensor], dims: Sequence[int]) -> list[Tensor]:
        return [*map(traced_wrap, tensors, dims, repeat(self.number))]

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        if not is_batchedtensor(tensor):
            return tensor, None
        return traced_unwrap(tensor, self.number, self.size, 0), 0

    def unwrap_all(self, tensors: Sequence[Tensor]) -> Iterable[Sequence[Any]]:
        pairs = [self.unwrap(tensor) for tensor in tensors]
        return [tensor for tensor, _ in pairs], [dim for _, dim in pairs]


def after_the_run(action: Callable[[], None]) -> None:
    """Call `action` once the function of the outermost running map has returned."""
    level = current_frame().level
    while level is not None and level.outer is not None:
        level = level.outer
    if level is not None:
        level.at_exit += (action,)


def level_numbered(number: int) -> Level | None:
    """The running level of that number, unless plain torch.vmap has opened it."""
    level: Level | None = current_frame().level
    while level is not None and level.number != number:
        level = level.outer
    return level
