"""The state of one vectorized run, and what rules may ask of it."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from treevmap.auto.aliases import RunAliases
from treevmap.auto.level import FirstRowLevel
from treevmap.auto.seeding import RunDraws, foreign_states
from treevmap.auto.verdict import Findings, Stop, Stopped, stop_at_read
from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.graph import has_hooks
from treevmap.compat.tensors import (
    is_dense,
    is_held_only_by_python,
    is_view_from_no_grad,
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
from treevmap.core.lines import user_line
from treevmap.core.program import Chunk, Program
from treevmap.watch.escapes import Escapes
from treevmap.watch.filling import mapped_flag, widened
from treevmap.watch.logs import RunLog
from treevmap.watch.lookups import replace_tensor, with_aliases
from treevmap.watch.overlap import overlaps_in_part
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
    """The state of one run. `slow_calls` are the torch calls, by number, whose fast path failed."""

    def __init__(
        self,
        program: Program,
        chunk: Chunk,
        memory: RunAliases,
        slow_calls: Collection[int],
        findings: Findings,
    ) -> None:
        self.program, self.chunk, self.memory, self.slow_calls = program, chunk, memory, slow_calls
        self.findings, self.log = findings, RunLog()
        self.level = FirstRowLevel(program, chunk.rows)
        self.escapes = Escapes(self.level)
        # The tensors made since the run dropped to its first row.
        self.made_for_first: list[weakref.ref[Tensor]] = []
        self.position = 0  # how many torch calls the function has made
        self.refusal: Exception | None = None  # raised after the run, if the function caught it
        self.reads_hooked = False  # it read a tensor with hooks, which must run for each example
        self.draws: RunDraws | None = None
        self.keys: tuple[Tensor, Tensor] | None = None  # the rows' keys, from `implicit_keys`
        self.followers: Any = None  # the `Followers`, once some rows follow the first row's path
        self.inputs: Sequence[Tensor] = ()
        self.members: Sequence[object] = ()
        self.saved_for_extremes: set[int | None] = set()  # storages that max() or min() has read
        self.has_kept = False  # whether Python still holds a mapped tensor after the run
        self.uses_input_gradients = False
        self.made_leaves: list[Tensor] = []  # unwrapped leaves that this run set to require grad
        self.gradients: list[PendingGradients] = []  # yet to be added to shared tensors' `.grad`
        self.is_under_grad = inside_reverse_mode_transform()
        shares_draws = program.randomness == "same"
        self.foreign_states = list if shares_draws else foreign_states(program.function.captured())

    def begin(self, leaves: Sequence[Tensor], members: Sequence[object]) -> None:
        self.inputs, self.members = leaves, members
        for leaf in leaves:
            self.escapes.add_without_place(leaf)
            self._set_apart(leaf)

    def _set_apart(self, leaf: Tensor) -> None:
        """Make `leaf` a view, so that its gradient leaves out other uses of the caller's tensor."""
        if level_of(leaf) != self.level.number:
            return
        rows, dim = peeled(leaf)
        has_graph = rows.requires_grad and not is_view_from_no_grad(rows)
        if has_graph and is_dense(rows) and not self.members_of(leaf):
            with self.level.lifted(), no_function_modes(), torch.enable_grad():
                view = rows.view_as(rows)
            take_place(leaf, self.level.wrap(view, dim or 0))

    def end(self) -> None:
        self.inputs, self.members, self.draws = (), (), None

    # ------------------------------------------------------------ dropping rows

    def keep_first_only(self, stop: Stop) -> None:
        if self.findings.stop is None:
            self.findings.stop = stop
            self.level.keep_first_only()
            self.memory.restore_later_rows()
            with self.level.lifted(), no_function_modes():
                self.findings.differs_from_loop |= not all(
                    gradients.keep_first_row() for gradients in self.gradients
                )

    def stop(self, stop: Stop) -> NoReturn:
        self.keep_first_only(stop)
        raise Stopped

    def cannot(self, reason: str, remedy: str = "", may_pass: bool = False) -> NoReturn:
        self.stop(Stop(user_line(), reason, remedy, may_pass=may_pass))

    def refuse_draw(self) -> NoReturn:
        """Stop because Python reads a random value.

        Splitting on it would make groups draw again until they agree, which biases the samples.
        """
        self.findings.read_a_draw = True
        reason = "it reads a value that depends on a random draw"
        self.stop(stop_at_read(reason, needs_streams=self.keys is None))

    def first_row_for(self, reason: str) -> int:
        """Continue for the first example only, and return that example's position."""
        self.keep_first_only(Stop(user_line(), reason, is_ragged=True))
        return self.chunk.rows.first().start

    def takes_slow_path(self) -> bool:
        return self.position in self.slow_calls

    def members_of(self, tensor: Tensor) -> Sequence[Tensor]:
        """The members' own tensors, if `tensor` is the input that was stacked from them."""
        found = layers(tensor)
        index = self.memory.index_of.get(storage_key(tensor)) if len(found) > 1 else None
        if index is None or found[1] is not self.chunk.tensors[index]:
            return ()
        source = self.program.sources[index]
        return (
            [source.tensors()[row] for row in self.chunk.rows.positions()] if source.gathers else ()
        )

    # ------------------------------------------------------------ reads and new tensors

    def note_reads(self, value: object, raises: bool = True) -> None:
        """Note unbatched reads of an input, as via a closure. They would see writes too early."""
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
        self.findings.differs_from_loop |= self.memory.is_copy  # the alias missed writes to a copy
        self.findings.wrote_alias = True
        self.keep_first_only(
            Stop(user_line(), "it writes to an input that it also reads in another way")
        )

    def note_new(self, tensor: Tensor, given: Collection[int | None]) -> bool:
        is_input = storage_key(tensor) in self.memory.index_of
        return not is_input and self.log.note_result(tensor, given, self.position)

    def widened(self, tensor: Tensor) -> Tensor:
        """A copy with a row for each example."""
        with no_function_modes():
            is_leaf = tensor.requires_grad and tensor.is_leaf and not is_wrapped(tensor)
        flag = mapped_flag(self.level.number, self.level.size, tensor.device)
        with torch.enable_grad():  # the tensor keeps its history, even if written under no_grad
            copy = widened(tensor, [flag])
        return self.as_made_leaf(copy) if is_leaf and self.level.is_innermost() else copy

    def as_made_leaf(self, tensor: Tensor) -> Tensor:
        rows, dim = peeled(tensor)
        with self.level.lifted():
            self.made_leaves.append(leaf := rows.detach().requires_grad_())
        return self.level.wrap(leaf, dim or 0)

    def widen(self, tensor: Tensor) -> None:
        """Give a tensor that this run made a row for each example, in place."""
        position = self.log.made.get(storage_key(tensor))
        if position is None:
            self.cannot(_SHARED_WRITE, may_pass=True)
        if not is_held_only_by_python(tensor):
            self.stop(Stop(user_line(), "it writes to a tensor through a view", redo=(position,)))
        replace_tensor(tensor, self.widened(tensor))
        self.escapes.add(tensor)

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
        self._before_write_to_unmapped(key)
        if any(map(maps, given)):
            self.widen(target)

    def refuse_overlap(self, target: Tensor, operands: Sequence[Tensor]) -> None:
        """Stop at a write like `v -= v[0]`, which torch refuses in a loop but misses in a batch."""
        aliases = with_aliases([target]) if operands and target is operands[0] else []
        parts = {storage_key(alias) for alias in aliases if alias.numel() < target.numel()}
        for operand in operands:
            if storage_key(operand) in parts:  # it is `target[i]`
                self.findings.differs_from_loop = True  # it holds a copy, where a loop has a view
                self.cannot("it writes to a tensor while it reads a part of it")
            is_view = operand is not target and storage_key(operand) == storage_key(target)
            if is_view and self.level.maps(operand) and overlaps_in_part(target, operand):
                self.cannot("it writes to a tensor while it reads a part of it")

    def before_physical_write(self, tensor: Tensor, mapped: Collection[int | None]) -> None:
        """Check a write that the dispatcher saw. `mapped` are the mapped arguments' storages."""
        if (key := storage_key(tensor)) in mapped:
            self._before_write_to_rows(key, is_recorded=False)
        else:
            self._before_write_to_unmapped(key)

    def _before_write_to_unmapped(self, key: int | None) -> None:
        self._check_frozen(key)
        if key not in self.log.made:
            self.cannot(_SHARED_WRITE, may_pass=True)

    def _check_frozen(self, key: int | None) -> None:
        if positions := self.memory.frozen.pop(key, None):
            was_first_only = self.level.is_first_only
            reason = "it writes to a tensor through a view"
            self.keep_first_only(Stop(user_line(), reason, redo=tuple(positions)))
            self.findings.differs_from_loop = True
            if not was_first_only:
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

    def before_write_for_first(self, tensor: Tensor) -> bool:
        """Make a write undoable.

        Returns True if `tensor` is the caller's, as undoing would not take the write off its graph.
        """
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
        self.log.writes.keep(tensor)
        return True

    def is_made_here(self, tensor: Tensor) -> bool:
        """In a first-only run: whether the run itself allocated the memory of `tensor`."""
        key = storage_key(tensor)
        return key in self.log.made or (
            key in self.level.first_row_storages and key not in self.memory.index_of
        )
