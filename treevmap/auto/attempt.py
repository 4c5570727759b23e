"""One vectorized run of `mode="auto"`, under a mode that sees each of the function's torch calls.

A run is never cut short, as that would skip the function's own cleanup. Where it cannot stay
batched, it continues for its first example only, and may count as that example's run.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.compiler import is_dynamo_compiling

from treevmap.auto import autograd
from treevmap.auto.context import Context
from treevmap.auto.indexing import answer_int_arguments
from treevmap.auto.level import FirstRowLevel
from treevmap.auto.per_row import call_per_row
from treevmap.auto.rules import CALL_RULES, VIEWS_OR_COPIES, scalars_on_device, with_out_copied
from treevmap.auto.seeding import RunDraws, may_be_new
from treevmap.auto.verdict import Stop, Stopped
from treevmap.compat.devices import is_default
from treevmap.compat.dispatch import no_function_modes, without_function_modes
from treevmap.compat.tensors import requires_grad, storage_key
from treevmap.compat.thread_state import saved_tensor_hooks
from treevmap.compat.tracing import never_compiled
from treevmap.compat.transforms import level_of, peeled, physical
from treevmap.compat.wording import is_refusal_of_vmap
from treevmap.core.errors import Refused, first_sentence, is_final
from treevmap.core.frame import current_frame, frame_with
from treevmap.core.installs import VALUE_READS
from treevmap.core.level import Level
from treevmap.core.lines import is_user_file, user_line
from treevmap.core.switches import DTYPES, switch_on
from treevmap.rules.recurrent import refreshing_rnn_caches
from treevmap.seeds.stream import drawing_from
from treevmap.watch.journal import TensorJournal
from treevmap.watch.random_ops import observing_draws
from treevmap.watch.reseeding import Reseeding
from treevmap.watch.storages import map_tensors, storages_among, tensors_among
from treevmap.watch.traits import default_dtypes
from treevmap.watch.watcher import KINDS, Kind, Supervisor, Watcher, kind_of, targets_of

# ---------------------------------------------------------------- flow


class FlowSupervisor:
    """Supervises a `cond` or a `while_loop` for auto mode, which cannot see into its branches.

    If a branch needs auto mode, the run is discarded. The next run makes that `cond` a plain `if`,
    or that `while_loop` a plain `while`.
    """

    def __init__(self, context: Context) -> None:
        self.context, self.position = context, context.position
        self.level: Level = context.level

    def decide(self, predicate: Tensor) -> Tensor | bool:
        level = self.context.level
        if self.position in self.context.slow_calls and level.maps(predicate):
            return bool(predicate)
        return level.first_row(predicate) if level.is_first_only else predicate

    def after_branches(self, failure: str, results: list[Tensor], aliased: list[Tensor]) -> None:
        context, maps = self.context, self.level.maps
        if failure or context.level.is_first_only:
            stop = Stop(user_line(), failure or "a branch needs one example", redo=(self.position,))
            context.keep_first_only(stop)
            context.findings.stop, context.findings.differs_from_loop = stop, True
        for tensor in (results := [*filter(maps, results)]):
            context.escapes.add(tensor)
        if aliased := [*filter(maps, aliased)]:
            with without_function_modes():
                context.memory.freeze([*aliased, *results], self.position)


# ---------------------------------------------------------------- attempt

_caller = sys._getframe
_NO_KEYWORDS: dict[str, Any] = {}
_SEEDS = "it sets a seed"


class Attempt(Watcher):
    level: FirstRowLevel

    def __init__(self, context: Context) -> None:
        super().__init__(context.escapes)
        self.context = context
        self.hooks = saved_tensor_hooks(True)
        self.usual = default_dtypes()

    @contextlib.contextmanager
    def watch(
        self, level: Level, leaves: Sequence[Tensor], members: Sequence[object]
    ) -> Iterator[Callable[[str], int]]:
        context = self.context
        context.begin(leaves, members)
        foreign = context.foreign_states()
        VALUE_READS.install()
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(refreshing_rnn_caches())
                stack.enter_context(frame_with(auto_runs=(*current_frame().auto_runs, context)))
                if level.randomness == "different":
                    context.draws = RunDraws(context.escapes)
                    stack.enter_context(observing_draws(self._before_draw))
                if context.keys is not None:
                    stack.enter_context(drawing_from(level.wrap(context.keys[0]), context.keys[1]))
                with self:
                    yield context.first_row_for
            if context.refusal is not None:
                raise context.refusal
            if level.reseeding is not None and self.level.is_first_only:
                self._check_generators(level.reseeding)
            if foreign != context.foreign_states():
                stop = Stop(user_line(), "it draws from Python's or NumPy's generators")
                context.keep_first_only(stop)
                context.findings.drew_outside_torch = True
                if context.findings.stop is not None and context.findings.stop.labels is not None:
                    context.findings.stop = stop  # groups would draw out of order
        finally:
            context.end()

    def allow_writes(self, key: int | None) -> Collection[int]:
        self.context.log.made.setdefault(key, self.context.position)
        return ()

    def begin_flow(self) -> Supervisor:
        self.context.position += 1
        return FlowSupervisor(self.context)

    # ------------------------------------------------------------ events other than torch calls

    def on_buffer(self, module: nn.Module, name: str) -> None:
        context = self.context
        if not any(module is member for member in context.members) and not _is_being_made(module):
            reason = f"it assigns to {name}, a buffer that examples share"
            context.keep_first_only(Stop(user_line(), reason, may_pass=True))
            context.log.writes.keep_buffer(module, name)

    def on_seed(self, generator: Generator) -> None:
        # A lazy set-up often seeds a generator of its own, so later rows may get past this.
        if self.level.randomness == "different":
            self.context.keep_first_only(
                Stop(user_line(), _SEEDS, may_pass=not is_default(generator))
            )

    def _before_draw(self, source: Generator | torch.device) -> None:
        if self.context.draws is not None and not self.level.is_first_only:
            self.context.draws.before_draw()
            if isinstance(source, Generator) and may_be_new(source):
                self.context.stop(Stop(user_line(), _SEEDS, may_pass=True))

    def _check_generators(self, reseeding: Reseeding) -> None:
        """Check a first-only run for seeding. The level itself checks a run that stayed batched."""
        found, draws = self.context.findings, self.context.draws
        found.differs_from_loop |= bool(reseeding.has_changed_size and draws and draws.has_drawn)
        if found.stop is not None and found.stop.needs_streams and reseeding.repeats_draws():
            found.stop = Stop(found.stop.place, _SEEDS)  # streams would differ between examples

    # ------------------------------------------------------------ every torch call

    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        if is_dynamo_compiling():  # Dynamo's graph is watched later, when it runs
            return func(*args, **kwargs)
        context, level = self.context, self.level
        kind, number = KINDS.get(func) or kind_of(func), level.number
        if level.is_first_only:
            return self._call_for_first(func, kind, args, kwargs)
        if kind is _METADATA:
            return func(*args, **kwargs)
        context.position += 1
        if context.followers is not None and func not in autograd.VECTORIZED:
            args, kwargs = context.followers.with_leaders_values((args, kwargs))
        if (draws := context.draws) is not None and draws.has_drawn:
            draws.before_call(func, kind, args, kwargs)
        result, stream = None, level.frame.stream
        offset = 0 if stream is None else stream.offset
        try:
            if saved_tensor_hooks(True) != self.hooks and not self._can_recompute():
                context.cannot("it uses activation checkpointing or saved tensor hooks")
            for arg in (*args, *kwargs.values()) if kwargs else args:
                if (cls := type(arg)) is Tensor:
                    if level_of(arg) == number and arg.dtype in self.usual:
                        continue
                elif cls in _NO_TENSORS:
                    continue
                context.note_reads(arg)
                self._check_dtypes(arg)
            rule = CALL_RULES.get(func)
            result = NotImplemented if rule is None else rule(context, func, *args, **kwargs)
            if result is NotImplemented:
                is_plain = kind is _PURE and not kwargs
                result = func(*args) if is_plain else self._vectorized(func, kind, args, kwargs)
        except Exception as error:
            if is_final(error):
                context.refusal = error if isinstance(error, Refused) else context.refusal
                raise
            if stream is not None:  # the call will be retried, and must draw the same numbers
                stream.offset = offset
            result = self._recover(first_sentence(error), func, kind, args, kwargs)
        finally:
            if draws is not None and draws.has_drawn:
                with no_function_modes():
                    draws.after_call(kind, args, kwargs, result)
        if result is _FAILED:  # outside the `except`, or vmap's error would be chained on
            return self._call_for_first(func, kind, args, kwargs)
        if type(result) is Tensor and level_of(result) == number:
            if kwargs and kwargs.get("requires_grad") and not requires_grad(peeled(result)[0]):
                # A factory sets requires_grad only on vmap's wrapper.
                result = context.as_made_leaf(result)
            frame = _caller(1)  # a quicker `escapes.add`, for a call on the user's own line
            if is_user_file((code := frame.f_code).co_filename):
                context.escapes.made.append((weakref.ref(result), code, frame.f_lasti))
            else:
                context.escapes.add(result)
            return result
        return self._made(result, args, kwargs)

    def _check_dtypes(self, value: object) -> None:
        """Switch the dtype rules on once a call meets a dtype other than the default ones."""
        dtypes = (
            {value} if type(value) is torch.dtype else {t.dtype for t in tensors_among([value])}
        )
        if not dtypes <= self.usual:
            switch_on(DTYPES, self.level.switched)

    def _can_recompute(self) -> bool:
        """Whether a checkpoint's backward pass runs within this run, as under `treevmap.grad`."""
        derivative = current_frame().derivative
        if derivative is None:
            return False
        return derivative.level > self.level.number and derivative.can_recompute()

    def _vectorized(self, func: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        context = self.context
        if kind is Kind.OPAQUE:
            return self._opaque(func, args, kwargs)
        if kind is Kind.IN_PLACE or kwargs:
            for target in targets_of(kind, args, kwargs):
                given = tensors_among((*args, *kwargs.values()))
                context.refuse_overlap(target, () if func is Tensor.__setitem__ else given)
                context.before_write(target, given)
        if self.level.maps(kwargs.get("out")):
            return with_out_copied(context, func, args, kwargs)
        return func(*args, **kwargs)

    def _opaque(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        context = self.context
        switch_on(DTYPES, self.level.switched)
        mapped = {
            storage_key(t) for t in tensors_among((*args, *kwargs.values())) if self.level.maps(t)
        }
        watcher = TensorJournal(lambda tensor: context.before_physical_write(tensor, mapped))
        try:
            with watcher:
                return func(*args, **kwargs)
        except Exception:
            watcher.log.writes.undo()  # `func` will be called again, and must not write twice
            raise

    def _recover(
        self, reason: str, func: Any, kind: Kind, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Retry a failed call in another way, so that the user's function never sees the error."""
        if self.level.is_first_only:
            return _FAILED
        context = self.context
        targets = [] if kind is Kind.OPAQUE else targets_of(kind, args, kwargs)
        try:
            if unmapped := [target for target in targets if not self.level.maps(target)]:
                for target in unmapped:  # a random fill needs this even with no mapped operand
                    context.widen(target)
                return self.__torch_function__(func, (), args, kwargs)
            if kind is not Kind.OPAQUE and (
                moved := scalars_on_device(self.level, args, kwargs, targets)
            ):
                return self.__torch_function__(func, (), *moved)
            if kind is not Kind.OPAQUE and (
                answered := answer_int_arguments(context, args, kwargs)
            ):
                return self._vectorized(func, kind, *answered)
        except Exception as error:
            if is_final(error):
                raise
        with contextlib.suppress(Stopped):
            if targets:
                context.cannot(reason)
            if not self.level.is_first_only:
                return call_per_row(context, reason, func, args, kwargs)
        return _FAILED

    def _made(self, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record the new tensors in `result`. The caller handles a single mapped, plain tensor."""
        context, given = self.context, None
        for tensor in tensors_among((result,)):
            if self.level.maps(tensor):
                context.escapes.add(tensor)
                continue
            if given is None:
                given = storages_among((*args, *kwargs.values()))
            if context.note_new(tensor, given) and context.takes_slow_path() and tensor is result:
                result = context.widened(tensor)
                context.escapes.add(result)
        return result

    def _call_for_first(self, func: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the call for the first row, as the loop would."""
        context, level = self.context, self.level
        if (rule := autograd.FIRST_ONLY.get(func)) is not None:
            result = rule(context, func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if saved_tensor_hooks(True) != self.hooks:  # checkpointing has kept its mapped arguments
            context.findings.differs_from_loop = True
        row_args, keywords = map_tensors(level.first_row, (args, kwargs))
        if kind is Kind.METADATA:
            return func(*row_args, **keywords)
        if func in VIEWS_OR_COPIES and args and context.memory.chunk.has_strided_rows:
            # A row of an earlier batched result can be strided where the loop's tensor is dense.
            context.findings.differs_from_loop |= (
                level.maps(args[0]) and not row_args[0].is_contiguous()
            )
        given = tensors_among((*row_args, *keywords.values()))
        watcher: contextlib.AbstractContextManager[object] = (
            TensorJournal(context.before_write_for_first)
            if kind is Kind.OPAQUE
            else contextlib.nullcontext()
        )
        context.note_reads([*args, *kwargs.values()], raises=False)
        targets = [] if kind is Kind.OPAQUE else targets_of(kind, row_args, keywords)
        is_lasting = any([context.before_write_for_first(physical(t)) for t in targets])  # noqa: C419
        found = context.findings
        is_recorded = is_lasting and torch.is_grad_enabled() and any(map(requires_grad, given))
        if is_recorded and not found.wrote_with_history:
            # Autograd cannot undo a recorded write, so only a run that is kept may make one.
            found.differs_from_loop |= not found.is_in_order
            found.wrote_with_history = not found.differs_from_loop
            watcher = torch.no_grad() if found.differs_from_loop else watcher
        try:
            with level.as_one_example(), watcher:
                result = func(*row_args, **keywords)
        except RuntimeError as error:  # the function may catch it, though a loop would not raise
            found.differs_from_loop |= is_refusal_of_vmap(error)
            raise
        if args and result is row_args[0]:
            return args[0]
        keys = {*map(storage_key, given)}
        for tensor in tensors_among((result,)):
            if level.maps(tensor):  # as from a backward pass through the batched part of the run
                context.escapes.add(tensor)
            elif context.note_new(tensor, keys):
                context.made_for_first.append(weakref.ref(tensor))
            elif any(t in level.example_views for t in given[:1]):
                level.example_views[tensor] = True
        return result


_FAILED: Any = object()
_METADATA, _PURE = Kind.METADATA, Kind.PURE  # an enum is slow to look up
_NO_TENSORS = frozenset({int, float, bool, str, slice, type(None)})


def _is_being_made(module: nn.Module) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module:
            return True
        frame = frame.f_back
    return False
