"""The state of one vectorized run, and what rules may ask of it."""

from collections.abc import Collection, Sequence
from typing import NoReturn, Protocol

import torch
from torch import Generator, Tensor

from treevmap.auto.aliases import RunAliases
from treevmap.auto.leftovers import Leftovers
from treevmap.auto.level import FirstRowLevel
from treevmap.auto.seeding import Draws, foreign_states
from treevmap.auto.stops import Stop, Stopped, user_line
from treevmap.compat.dispatch import no_function_modes, raw_access
from treevmap.compat.graph import has_hooks
from treevmap.compat.tensors import (
    is_dense,
    is_held_only_by_python,
    requires_grad,
    storage_key,
    take_place,
)
from treevmap.compat.transforms import (
    inside_reverse_mode_transform,
    is_wrapped,
    layers,
    level_of,
    peeled,
)
from treevmap.core.program import Chunk, Program
from treevmap.watch.storages import tensors_among

_SHARED_WRITE = "it writes in place to a tensor that examples share"


class PendingGradients(Protocol):
    sums: list[tuple[Tensor, Tensor]]  # each leaf with its gradient

    def keep_first_row(self) -> bool: ...
    def apply(self) -> None: ...


def _is_hooked(tensor: Tensor) -> bool:
    with no_function_modes():
        return not tensor.is_leaf and (tensor.retains_grad or has_hooks(tensor))


class Context:
    """`careful` are the positions of the calls that earlier runs had to redo.

    `is_in_order`: all examples before the first of this run have run, and none after it.
    """

    def __init__(
        self,
        program: Program,
        chunk: Chunk,
        memory: RunAliases,
        careful: Collection[int],
        trusted: dict[int, Generator],
        is_in_order: bool,
    ) -> None:
        self.program, self.chunk, self.memory, self.careful = program, chunk, memory, careful
        self.trusted, self.is_in_order = trusted, is_in_order
        self.level = FirstRowLevel(chunk.rows.count, program.randomness)
        self.leftovers = Leftovers(self.level)
        self.position = 0  # how many torch calls the function has made
        self.reason: Stop | None = None
        self.is_void = False  # the run differs from the loop's even for its first row
        self.is_redrawn = False  # the loop should draw anew what this run drew for all rows
        self.has_drawn = False  # from Python's or NumPy's generators, which are never rewound
        self.reads_hooked = False  # a backward pass for all rows would call its hooks only once
        self.draws: Draws | None = None
        self.members: Sequence[object] = ()
        self.made_leaves: list[Tensor] = []  # the real tensors that the function made require grad
        self.gradients: list[PendingGradients] = []  # that shared tensors have yet to get
        self.is_under_grad = inside_reverse_mode_transform()
        shares_draws = program.randomness == "same"
        self.foreign_states = list if shares_draws else foreign_states(program.function.captured())

    def begin(self, leaves: Sequence[Tensor], members: Sequence[object]) -> None:
        self.members = members
        for leaf in leaves:
            self.leftovers.add_input(leaf)
            self._set_apart(leaf)

    def _set_apart(self, leaf: Tensor) -> None:
        """A gradient of the example must leave out other paths to the caller's tensor."""
        if level_of(leaf) != self.level.number:
            return
        rows, dim = peeled(leaf)
        if rows.requires_grad and is_dense(rows) and not self.members_of(leaf):
            with self.level.lifted(), no_function_modes(), torch.enable_grad():
                view = rows.view_as(rows)
            take_place(leaf, self.level.wrap([view], [dim or 0])[0])

    def end(self) -> None:
        self.members, self.draws = (), None

    # ------------------------------------------------------------ going on alone

    def go_alone(self, stop: Stop) -> None:
        if self.reason is None:
            self.reason = stop
            self.level.go_alone()
            self.memory.restore_inputs(first_row=1)
            with self.level.lifted(), no_function_modes():
                self.is_void = not all(gradients.keep_first_row() for gradients in self.gradients)

    def stop(self, stop: Stop) -> NoReturn:
        self.go_alone(stop)
        raise Stopped

    def cannot(self, reason: str, remedy: str = "", may_pass: bool = False) -> NoReturn:
        self.stop(Stop(user_line(), reason, remedy, may_pass=may_pass))

    def first_row_for(self, reason: str) -> int:
        """Go on alone, and tell the number of the row."""
        self.go_alone(Stop(user_line(), reason, is_ragged=True))
        return self.chunk.rows.first().start

    def is_careful(self) -> bool:
        return self.position in self.careful

    def members_of(self, tensor: Tensor) -> Sequence[Tensor]:
        """The members' own tensors, if `tensor` stands for them."""
        found = layers(tensor)
        index = self.memory.index_of.get(storage_key(tensor)) if len(found) > 1 else None
        if index is None or found[1] is not self.chunk.tensors[index]:
            return ()
        source = self.program.sources[index]
        return (
            [source.tensors()[row] for row in self.chunk.rows.numbers()] if source.gathers else ()
        )

    # ------------------------------------------------------------ reads and new tensors

    def note_reads(self, value: object, raises: bool = True) -> None:
        """An input that is also read as a whole would show the writes of other rows too soon."""
        chunk = self.memory.chunk
        for tensor in tensors_among((value,)):
            self.reads_hooked = self.reads_hooked or _is_hooked(tensor)
            index = chunk.originals.get(storage_key(tensor))
            if (
                index is not None
                and not self.level.maps(tensor)
                and tensor not in self.level.example_views
            ):
                chunk.peeked.add(index)
                if index in chunk.written:
                    self._conflict()
                    if raises:
                        raise Stopped

    def _conflict(self) -> None:
        self.is_void = self.is_void or self.memory.is_copy
        self.memory.is_tangled = True
        self.go_alone(Stop(user_line(), "it writes to an input that it also reads in another way"))

    def note_new(self, tensor: Tensor, given: Collection[int | None]) -> bool:
        key = storage_key(tensor)
        # from_numpy borrows memory that others may share.
        is_new = key is not None and key not in given and key not in self.memory.index_of
        if is_new := is_new and layers(tensor)[-1].untyped_storage().resizable():
            self.memory.fresh[key] = self.position
        return is_new

    def widened(self, tensor: Tensor) -> Tensor:
        """A copy with a row for each example."""
        with raw_access():
            rows = torch.ones(self.level.size, dtype=torch.bool, device=tensor.device)
            is_leaf = tensor.requires_grad and tensor.is_leaf and not is_wrapped(tensor)
        with torch.enable_grad():  # the tensor keeps its history, even if written under no_grad
            result = torch.where(self.level.wrap([rows], [0])[0], tensor, tensor)
        if is_leaf and self.level.is_innermost():
            result = self.as_made_leaf(result)
        return result

    def as_made_leaf(self, tensor: Tensor) -> Tensor:
        rows, dim = peeled(tensor)
        with self.level.lifted():
            self.made_leaves.append(leaf := rows.detach().requires_grad_())
        return self.level.wrap([leaf], [dim or 0])[0]

    def widen(self, tensor: Tensor) -> None:
        """Give a tensor that this run made a row for each example, in place."""
        position = self.memory.fresh.get(storage_key(tensor))
        if position is None:
            self.cannot(_SHARED_WRITE, may_pass=True)
        if not is_held_only_by_python(tensor):
            self.stop(Stop(user_line(), "it writes to a tensor through a view", redo=(position,)))
        take_place(tensor, self.widened(tensor))
        self.leftovers.add(tensor)

    # ------------------------------------------------------------ writes

    def before_write(self, target: Tensor, given: Sequence[Tensor]) -> None:
        maps, key = self.level.maps, storage_key(target)
        if maps(target):
            is_recorded = torch.is_grad_enabled() and (
                self.is_under_grad or any(map(requires_grad, given))
            )
            self._before_write_to_rows(
                key, is_recorded and (target.is_floating_point() or target.is_complex())
            )
            return
        self._check_frozen(key)
        if key not in self.memory.fresh:
            self.cannot(_SHARED_WRITE, may_pass=True)
        if any(map(maps, given)):
            self.widen(target)

    def before_physical_write(self, tensor: Tensor, mapped: Collection[int | None]) -> None:
        """A write that the dispatcher saw, in a call whose mapped arguments have these storages."""
        if (key := storage_key(tensor)) in mapped:
            self._before_write_to_rows(key, is_recorded=False)
            return
        self._check_frozen(key)
        if key not in self.memory.fresh:
            self.cannot(_SHARED_WRITE, may_pass=True)

    def _check_frozen(self, key: int | None) -> None:
        if copies := self.memory.frozen.pop(key, None):
            was_alone, reason = self.level.is_alone, "it writes to a tensor through a view"
            self.go_alone(Stop(user_line(), reason, redo=tuple(copy.position for copy in copies)))
            self.is_void = True  # mending keeps the run on course, but misses views of copies
            with no_function_modes():
                for copy in copies:
                    copy.mend()
            if not was_alone:
                raise Stopped

    def _before_write_to_rows(self, key: int | None, is_recorded: bool) -> None:
        memory = self.memory
        self._check_frozen(key)
        if (index := memory.index_of.get(key)) is None:
            return
        if not memory.may_write(index):
            self._conflict()
            raise Stopped
        if is_recorded and not self.memory.is_copy:
            self.cannot("autograd records an in-place write to an input", may_pass=True)
        memory.keep_input(index)

    def before_write_alone(self, tensor: Tensor) -> bool:
        """Whether the tensor is the caller's own, so that autograd's record of it would stay."""
        memory, key = self.memory, storage_key(tensor)
        self._check_frozen(key)
        if (index := memory.index_of.get(key)) is not None:
            if not memory.may_write(index):
                self._conflict()
            memory.keep_input(index)
            return not memory.is_copy
        if self.is_made_here(tensor):
            return False
        if key in memory.chunk.originals:
            self._conflict()
        memory.shared_writes.keep(tensor)
        return True

    def is_made_here(self, tensor: Tensor) -> bool:
        """Once alone: whether this run made the memory of `tensor`."""
        key = storage_key(tensor)
        return key in self.memory.fresh or (
            key in self.level.first_row_storages and key not in self.memory.index_of
        )
