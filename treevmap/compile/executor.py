"""The executor of `compile=`. Each call records its first example, and runs that record for all.

Compiled code is looked up by the record, so a function that runs other ops gets other code.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.auto.seeding import foreign_states
from treevmap.compat.dispatch import no_autocast, without_dispatch_modes, without_function_modes
from treevmap.compat.tensors import storage_key
from treevmap.compat.tracing import is_jit_tracing
from treevmap.compat.transforms import current_level, forward_ad_is_on
from treevmap.compat.wording import is_out_of_memory
from treevmap.compile.batched import Batched, Compiler
from treevmap.compile.calls import Calls, watching_callees
from treevmap.compile.ir import Block, pruned
from treevmap.compile.recorder import Recorder, is_plain_tensor, layout_of
from treevmap.compile.replay import NotRecordable, Unexpected
from treevmap.compile.runner import BlockRunner
from treevmap.compile.state import Snapshot
from treevmap.containers.search import tensors_in
from treevmap.core.errors import LoopFallbackWarning, first_sentence
from treevmap.core.events import Cause, emit, listeners
from treevmap.core.frame import current_frame, frame_with, interrupt_behind
from treevmap.core.level import Level, PlainLevel
from treevmap.core.lines import line_of, user_line, warn_user
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.core.remedies import remedy_for_read
from treevmap.seeds.stream import drawing_from, implicit_keys
from treevmap.watch.draws import state_of

T = TypeVar("T")
_MOST_CHECKED = 64


class CompileHistory:
    """What earlier calls of one mapped function found out about compiling it."""

    def __init__(self) -> None:
        self.warned: set[str] = set()  # the user's lines that a fallback warning has named
        self.checked: dict[Block, Block] = {}  # the records whose run changed no Python state
        self.may_change_state = False  # if so, each call checks its branches and steps
        self.has_factors = False  # if so, it runs eagerly: compiled gradients would be dense


def can_compile(history: CompileHistory, program: Program) -> bool:
    """Whether the call can be compiled.

    Only eager runs track a member's tensor whose storage is also that of a shared argument.
    """
    if program.shared_members or program.is_uneven or history.has_factors:
        return False
    is_transformed = current_level() is not None or forward_ad_is_on() or is_jit_tracing()
    return not is_transformed and current_frame().recorder is None


class Compiled:
    """The executor of one call. It falls back to `eager`, and then warns once for each line.

    With `reuses`, the first chunk's record serves all chunks. A checkpoint turns that off, because
    it has to see what the function reads in each chunk.
    """

    def __init__(
        self,
        history: CompileHistory,
        compiler: Compiler,
        eager: Executor,
        is_auto: bool,
        reuses: bool,
    ) -> None:
        self.history, self.compiler, self.eager = history, compiler, eager
        self.is_auto, self.reuses = is_auto, reuses
        self.record: _Record | None = None
        self.refused_at: int | None = None  # the first row of the chunk that fell back

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        if self.refused_at is not None and chunk.rows.start > self.refused_at:
            return self.eager(program, chunk)
        record = self.record or self._recorded(program, chunk)
        output = None if record.recorder.refusal else record.run(self.compiler, chunk)
        if output is not None:
            self.record = record if self.reuses else None
            if listeners:
                emit("compiled", program.numbers_of(chunk.rows)[0])
            return output
        self.record, self.refused_at, cause = None, chunk.rows.start, record.recorder.refusal
        assert cause is not None
        self.history.has_factors = record.recorder.has_factors
        del record
        output = self.eager(program, chunk)  # if the function itself is at fault, this raises
        if listeners:
            emit("not compiled", program.numbers_of(chunk.rows)[0], cause)
        if cause.place not in self.history.warned and not self.history.has_factors:
            self.history.warned.add(cause.place)
            warn_user(
                LoopFallbackWarning(
                    f"{program.function.title()} is not compiled, because of {cause.place}: "
                    f"{cause.reason}. The result is right, but slower. "
                    f"{cause.remedy}{' ' * bool(cause.remedy)}compile=False silences this."
                )
            )
        return output

    def _recorded(self, program: Program, chunk: Chunk) -> "_Record":
        """Record the chunk's first example. Only a new record gets the slow Python state checks."""
        checked = self.history.checked
        record = _Record(program, chunk, self.is_auto, not checked, self.history.may_change_state)
        if checked and record.recorder.refusal is None and record.block not in checked:
            record = _Record(program, chunk, self.is_auto, is_new=True)
        self.history.may_change_state |= record.recorder.may_change_state
        if record.recorder.refusal is None:
            if len(checked) > _MOST_CHECKED:
                checked.clear()
            record.block = checked.setdefault(record.block, record.block)  # quicker to look up
        elif writes := record.recorder.shared_writes:
            # Record again, and undo only the writes that recur. The others were a lazy set-up,
            # which the eager run would not redo, because its flag in Python is already set.
            again = _Record(program, chunk, self.is_auto, is_new=True).recorder.shared_writes
            again.undo()
            writes.undo(again.storages().__contains__)
        return record


class _Record:
    """The run of a chunk's first example. It is of no use if its recorder has a refusal."""

    block: Block

    def __init__(
        self,
        program: Program,
        chunk: Chunk,
        is_auto: bool,
        is_new: bool,
        checks_state: bool = False,
    ) -> None:
        self.program, self.recorder = program, Recorder()
        # Draws without `seed=` come from streams too, whose keys torch's generator gives.
        self.needs_keys = program.randomness == "different" and not program.function.has_seed()
        if not all(map(is_plain_tensor, chunk.tensors)):
            self.recorder.refuse("it maps a tensor subclass or a sparse tensor")
            return
        try:
            with self._checking_state(is_auto) if is_new else contextlib.nullcontext():
                self._record(chunk, is_new or checks_state)
        except Exception as error:
            self._note_failure(error)
        self.recorder.scope.close()
        if self.recorder.draws is not None:
            self.recorder.draws.rewind()

    def _note_failure(self, error: Exception) -> None:
        """Turn `error` into a refusal. If the function is at fault, the eager run raises again."""
        recorder = self.recorder
        if is_out_of_memory(error) or interrupt_behind(error) is not None:
            raise error
        if type(error) is Unexpected:
            reason = "Python reads a value that differs between examples, or a check fails"
            place = recorder.first_read or user_line()
            recorder.refusal = Cause(place, reason, remedy_for_read(place))
        else:
            reason = str(error) if type(error) is NotRecordable else first_sentence(error)
            recorder.refusal = recorder.refusal or Cause(line_of(error), reason)

    @contextlib.contextmanager
    def _checking_state(self, is_auto: bool) -> Iterator[None]:
        recorder, captured = self.recorder, self.program.function.captured()
        snapshot, generators = Snapshot(captured), foreign_states(captured)
        before = generators()
        with watching_callees(recorder):
            yield
        if any(map(recorder.has, tensors_in(snapshot.new_values()))):
            recorder.refuse("Python keeps a tensor that differs between examples", "Return it.")
            if not recorder.shared_writes:
                snapshot.restore()
        if is_auto and generators() != before:
            recorder.refuse("it draws from Python's or NumPy's generators")

    def _record(self, chunk: Chunk, checks_state: bool) -> None:
        recorder, is_enabled = self.recorder, torch.is_grad_enabled()
        made: dict[tuple[int, int], Tensor] = {}  # tied inputs stay tied
        leaves, self.positions = [], []
        for position, (rows, dim) in enumerate(zip(chunk.tensors, self.program.dims, strict=True)):
            if (key := (id(rows), dim)) not in made:
                made[key] = recorder.parameter(
                    rows.select(dim, 0), is_enabled and rows.requires_grad
                )
                self.positions.append(position)
            leaves.append(made[key])
        draws: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if self.needs_keys:
            first = recorder.parameter(torch.zeros((), dtype=torch.int64, device="cpu"), False)
            draws = drawing_from(first, state_of(torch.default_generator))
        with (
            PlainLevel(1),
            frame_with(recorder=recorder, inputs=leaves, checks_state=checks_state),
            draws,
            recorder,
            Calls(recorder),
        ):
            held, self.read = self.program.function.on_sample(leaves)
        if any(recorder.memories[storage_key(leaf)].writes for leaf in leaves):
            recorder.refuse("it writes in place to an input", "Return the new value.")
        with without_function_modes():
            results = {_place_of(tensor): tensor for tensor in held if recorder.has(tensor)}
            self.places, scope = [*results], recorder.scope
            self.block = scope.block(
                [recorder.value_of(t, is_enabled).var for t in results.values()]
            )
        if self.needs_keys:
            used = [var for step in pruned(self.block).instructions for var in step.inputs()]
            self.draws = scope.parameters[-1] in used
            # Refuse up front. Rerunning only when examples disagree on the value would bias draws.
            if self.draws and recorder.first_read:
                recorder.refusal = Cause(recorder.first_read, "it draws, and Python reads a value")

    def run(self, compiler: Compiler, chunk: Chunk) -> ChunkOutput | None:
        """Run the record for all rows. None if that fails, and the recorder then says why."""
        count, dims = chunk.rows.count, self.program.dims
        pairs = [(chunk.tensors[index], dims[index]) for index in self.positions]
        tensors = [tensor.movedim(dim, 0) if dim else tensor for tensor, dim in pairs]
        if self.needs_keys:
            tensors.append(
                implicit_keys(count)[0]
                if self.draws
                else torch.zeros(count, dtype=torch.int64, device="cpu")
            )
        inputs = [Batched(tensor, True) for tensor in tensors]
        inputs += [Batched(tensor, False) for tensor in self.recorder.scope.captured.values()]
        try:
            # The record already holds autocast's casts, and makes no write that a mode must see.
            with without_function_modes(), without_dispatch_modes(), no_autocast():
                results = BlockRunner(compiler, not self.recorder.has_flow).run(
                    self.block, inputs, count
                )
            # Tell a checkpoint's mode that the results are new, since it did not see them made.
            for result in results if self.recorder.is_watched else ():
                if not any(result.tensor is given.tensor for given in inputs):
                    torch.ops.aten.lift_fresh(result.tensor)
            level = _AllRows(self.recorder, count, dict(zip(self.places, results, strict=True)))
            return self.read(level, chunk.rows)
        except Exception as error:
            self._note_failure(error)
            return None


def _place_of(tensor: Tensor) -> tuple[object, ...]:
    """A key that is equal for a tensor and for its alias of another class."""
    return storage_key(tensor), *layout_of(tensor), tensor.requires_grad


class _AllRows(Level):
    """Unwraps each tensor that the recorded example returned to the result for all examples."""

    def __init__(self, recorder: Recorder, size: int, results: dict[Any, Batched]) -> None:
        super().__init__(size)
        self.recorder, self.results = recorder, results

    def maps(self, value: object) -> bool:
        return isinstance(value, Tensor) and self.unwrap(value)[1] is not None

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        if not self.recorder.has(tensor):
            return tensor, None
        if (result := self.results.get(_place_of(tensor))) is None:
            raise NotRecordable("it returns an object that computes its tensors on demand")
        return result.tensor, 0 if result.has_rows else None

    def unwrap_all(self, tensors: Sequence[Tensor]) -> Iterable[Sequence[Any]]:
        return zip(*map(self.unwrap, tensors), strict=True) if tensors else ((), ())
