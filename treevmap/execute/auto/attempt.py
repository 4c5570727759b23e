"""One vectorized attempt of `mode="auto"`: it watches the function, and stops it when it must."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from treevmap.compat.ambient import autocast_is_on, saved_tensor_hooks
from treevmap.compat.dispatch import (
    FunctionMode,
    function_modes,
    no_dispatch_modes,
    raw_access,
    updates_statistics,
)
from treevmap.compat.tensors import has_no_views, storage_key
from treevmap.compat.transforms import (
    Level,
    batched_at,
    inside_reverse_mode_transform,
    layers,
    physical,
    rows_at,
    vmap_levels,
)
from treevmap.compat.wording import forbids_draws, is_out_of_memory
from treevmap.containers.protocol import as_is
from treevmap.core.errors import Refused, is_user_file
from treevmap.effects.journal import Journal
from treevmap.effects.randomness import RngSnapshot, generator_in
from treevmap.effects.storages import tensors_among
from treevmap.execute.auto.rules import RULES, answer_int_arguments, writes_first_argument


class Stop(BaseException):
    """Ends an attempt. It is no Exception, so the function's own handlers let it pass."""


class Split(Stop):
    """Python asked for a value on which the rows disagree."""

    def __init__(self, labels: Tensor, place: str) -> None:
        self.labels, self.place = labels, place  # equal labels mark rows that agree


class Redo(Stop):
    """A write showed that an earlier call, at `place`, should have been made with more care."""

    def __init__(self, place: str) -> None:
        self.place = place


class Loop(Stop):
    def __init__(self, reason: str, place: str) -> None:
        self.reason, self.place = reason, place


def user_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return "?" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class _Active(threading.local):
    def __init__(self) -> None:
        self.attempts: list[Attempt] = []


_active = _Active()


class _Guard(Journal):
    """Allows only the writes that mean the same for a batch as for a loop. Marks random values."""

    def __init__(self, attempt: "Attempt") -> None:
        super().__init__()
        self.attempt = attempt

    def marks(self, op: Any) -> bool:
        attempt = self.attempt
        is_random = attempt.draws_differ and torch.Tag.nondeterministic_seeded in getattr(
            op, "tags", ()
        )
        return is_random and attempt.draws.moved()  # attention has the tag even without dropout

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        for tensor in written:
            if (place := self.attempt.frozen.get(storage_key(tensor))) is not None:
                self.attempt.end(Redo(place))
        if written:
            super().before(op, inputs, written)

    def allocated(self, tensor: Tensor, is_marked: bool) -> None:
        if self.attempt.frozen:  # it may have the address of a dead storage
            self.attempt.frozen.pop(storage_key(tensor), None)

    def writing(self, op: Any, tensor: Tensor, inputs: list[Tensor]) -> None:
        attempt = self.attempt
        if storage_key(tensor) not in attempt.writable or torch.Tag.inplace_view in op.tags:
            attempt.loop("it writes in place to a tensor that examples share")
        may_record = torch.is_grad_enabled() and not updates_statistics(op)
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        if (
            may_record
            and is_inexact
            and (attempt.under_grad or any(t.requires_grad for t in inputs))
        ):
            attempt.loop("autograd records an in-place write to an input, which cannot be undone")
        self.keep(tensor)

    def rebinding(self, module: nn.Module, name: str, value: Any) -> None:
        if not self.attempt.owns(module):
            self.attempt.loop(f"it assigns to {name}, a buffer that examples share")


class Attempt(FunctionMode):
    """`writable` are the storages of inputs in which each row has memory of its own.

    `careful` are the places of earlier `Redo`s.
    """

    def __init__(
        self,
        size: int,
        writable: set[Any],
        draws: RngSnapshot,
        draws_differ: bool,
        careful: set[str],
    ) -> None:
        super().__init__()
        self.size, self.writable, self.careful = size, writable, careful
        self.draws, self.draws_differ = draws, draws_differ
        self.journal = _Guard(self)
        self.stop: Stop | None = None
        self.peeked: set[Any] = set()  # storages read as a whole, not row by row
        self.origins: dict[Any, str] = {}  # where each new, unbatched storage was made
        self.columns: dict[int, Sequence[Tensor]] = {}  # by the id of their stack
        self.frozen: dict[Any, str] = {}
        self.under_grad = inside_reverse_mode_transform()
        self.hooks = saved_tensor_hooks()

    @contextlib.contextmanager
    def watch(self, level: Level, members: Sequence[object]) -> Iterator[None]:
        self.level, self.members = level.number, members
        everyone = torch.ones(self.size, dtype=torch.bool, device="cpu")
        self.everyone = level.wrap([everyone], [0])[0]
        outer = [mode for mode in function_modes() if isinstance(mode, Attempt)]
        _active.attempts = [*outer, self]
        try:
            with self.journal, self:
                yield
        finally:
            _active.attempts = outer
            del self.journal.attempt, self.members
        if self.stop is not None:  # the function caught it
            raise self.stop

    def owns(self, module: nn.Module) -> bool:
        """Whether `module` is the example of an ensemble, or is still being constructed."""
        if any(module is example for example in self.members):
            return True
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module:
                return True
            frame = frame.f_back
        return False

    def end(self, stop: Stop) -> NoReturn:
        self.stop = self.stop or stop
        raise self.stop

    def loop(self, reason: str) -> NoReturn:
        self.end(Loop(reason, user_line()))

    def is_mapped(self, value: Any) -> bool:
        return isinstance(value, Tensor) and batched_at(value, self.level)

    # ------------------------------------------------------------ values

    def answer(self, tensor: Tensor, convert: Callable[[Tensor], Tensor] = as_is) -> Any:
        """`convert(tensor).tolist()`, if it is the same for all rows. `convert` is elementwise."""
        if vmap_levels(tensor)[0] != self.level:
            self.loop("it reads a value inside an inner vmap")
        if storage_key(tensor) in self.journal.marked:
            # Running groups again would redraw until they agree, which biases the draws.
            self.loop("it reads a value that depends on a random draw")
        if not self.size:
            self.loop("it reads a value, and the batch is empty")
        with no_dispatch_modes():
            rows = convert(rows_at(tensor, self.level))
        # If an outer map batches the values too, its attempt answers in turn.
        answered = rows.tolist() if vmap_levels(rows) else None
        with raw_access(), no_dispatch_modes():
            if answered is None:
                rows = physical(rows).cpu()
            else:
                rows = torch.tensor(answered, dtype=rows.dtype, device="cpu")
            labels = _labels(rows)
            if labels is None:
                return rows[0].tolist()
        # Announce the labels, so that a checkpoint does not take them for the user's data.
        with raw_access():
            torch.ops.aten.lift_fresh(labels)
        self.end(Split(labels, user_line()))

    def freeze(self, *tensors: Tensor) -> None:
        """From now on, a write to these tensors means that this call must be redone."""
        self.frozen.update(dict.fromkeys(map(storage_key, tensors), user_line()))

    def members_of(self, tensor: Tensor) -> Sequence[Tensor]:
        """The members' own tensors, if `tensor` stands for them."""
        found = layers(tensor)
        return self.columns.get(id(found[1]), ()) if len(found) > 1 else ()

    def is_careful(self) -> bool:
        return bool(self.careful) and user_line() in self.careful

    # ------------------------------------------------------------ new tensors

    def _is_new(self, value: Any) -> bool:
        return isinstance(value, Tensor) and storage_key(value) in self.journal.fresh

    def _widened(self, tensor: Tensor) -> Tensor:
        """A copy with a row for each example, of this map and of the attempts around it."""
        with torch.enable_grad():  # the tensor keeps its history, even if written under no_grad
            for attempt in _active.attempts:
                tensor = torch.where(attempt.everyone.to(tensor.device), tensor, tensor)
        return tensor

    def _widen_in_place(self, tensor: Tensor) -> None:
        if has_no_views(tensor):
            with contextlib.suppress(RuntimeError):
                torch.utils.swap_tensors(tensor, old := self._widened(tensor))
                vars(tensor).update(vars(old))
                return
        self.end(Redo(self.origins.get(storage_key(tensor), "")))

    def _is_narrow(self, tensor: Tensor) -> bool:
        levels = vmap_levels(tensor)
        return any(attempt.level not in levels for attempt in _active.attempts)

    # ------------------------------------------------------------ every torch call

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (generator := generator_in(args, kwargs)) is not None:
            self.draws.note(generator)
        if autocast_is_on():
            self.loop("autocast picks other dtypes under vmap")
        is_innermost = _active.attempts[-1:] in ([self], [])
        if is_innermost and saved_tensor_hooks() != self.hooks:
            self.loop("it uses activation checkpointing or saved tensor hooks")
        tensors = tensors_among((*args, *kwargs.values()))
        narrow = [storage_key(tensor) for tensor in tensors if not self.is_mapped(tensor)]
        self.peeked.update(narrow)
        try:
            rule = RULES.get(func)
            result = NotImplemented if rule is None else rule(self, func, *args, **kwargs)
            if result is NotImplemented:
                result = func(*args, **kwargs)
        except Exception as error:
            if not is_innermost:
                raise
            result = self._recover(error, func, args, kwargs)
        may_be_narrow = len(narrow) == len(tensors) or len(_active.attempts) > 1
        if may_be_narrow and self._is_new(result) and self._is_narrow(result):
            return self._made(result, tensors)
        return result

    def _made(self, result: Tensor, inputs: list[Tensor]) -> Tensor:
        key = storage_key(result)
        if any(key == storage_key(tensor) for tensor in inputs):  # a view
            return result
        self.origins[key] = place = user_line()
        return self._widened(result) if place in self.careful else result

    def _recover(self, error: Exception, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Make a call that vmap refused possible, or else give up on vectorizing."""
        if is_final(error):
            raise error
        try:
            if writes_first_argument(func) and self._is_new(args[0]) and self._is_narrow(args[0]):
                self._widen_in_place(args[0])
                return func(*args, **kwargs)
            if (answered := answer_int_arguments(self, args, kwargs)) is not None:
                return func(*answered[0], **answered[1])
        except Exception as second_error:
            if is_final(second_error):
                raise
        # Not raised as it is: the function might catch it, and take one path for all rows.
        self.loop(first_sentence(error))


def _labels(rows: Tensor) -> Tensor | None:
    """A number for each row, equal where the bits are equal. None if all are."""
    if rows.dtype is torch.bool and rows.dim() == 1:
        return rows if 0 < int(rows.count_nonzero()) < len(rows) else None
    bits = rows.resolve_conj().contiguous().view(len(rows), -1).view(torch.uint8)
    if bits.equal(bits[:1].expand_as(bits)):
        return None
    width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(bits.shape[1])
    return bits.unique(dim=0, return_inverse=True)[1] if width is None else bits.view(width)[:, 0]


def is_final(error: BaseException) -> bool:
    """Whether a loop must not be tried."""
    return forbids_draws(error) or isinstance(error, Refused) or is_out_of_memory(error)


def first_sentence(error: BaseException) -> str:
    text = " ".join(str(error).split()).split(". ")[0]
    return f"{type(error).__name__}: {text.rstrip('.')}"
