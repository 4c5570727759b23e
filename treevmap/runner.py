"""The stages of a call: bind, schedule, execute, collect, rebuild."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from treevmap.auto.executor import Auto, AutoHistory, Strict
from treevmap.compat.tracing import is_jit_tracing
from treevmap.compat.wording import is_refusal_of_vmap
from treevmap.compile.executor import Compiled, CompileHistory, can_compile
from treevmap.core.errors import title_of
from treevmap.core.events import emit, listeners
from treevmap.core.frame import current_frame
from treevmap.core.lines import is_raised_by_user
from treevmap.core.program import Chunk, Executor, Program
from treevmap.core.rows import Rows
from treevmap.options import Options
from treevmap.pipeline.bind.function import bind
from treevmap.pipeline.chunks.job import Job
from treevmap.pipeline.chunks.sizing import Budget, Sizer
from treevmap.pipeline.collect.collector import Collector
from treevmap.pipeline.collect.progress import Deliver, counting_rows
from treevmap.pipeline.execute.blame import blaming
from treevmap.pipeline.execute.checkpoint import Checkpointed
from treevmap.pipeline.execute.empty import on_no_rows
from treevmap.pipeline.execute.loop import loop
from treevmap.pipeline.execute.vectorized import Factoring, vectorized
from treevmap.pipeline.out import Target
from treevmap.rules import general as _  # noqa: F401 - importing it adds the rules to `RULES`
from treevmap.watch.draws import DrawPolicy
from treevmap.watch.fsdp import guard_fsdp
from treevmap.watch.traits import Traits, fingerprint, has_default_dtypes, traits_of
from treevmap.watch.writes import WriteTracker

_LOOP_CHUNK = 256  # examples whose outputs a loop holds before they join the result


class History:
    """What the calls of one mapped function have learned. It holds none of the user's objects."""

    def __init__(self, options: Options) -> None:
        size = options.chunk_size
        # Backward needs the recomputed chunk and its gradients at once.
        self.sizer = Sizer(size, 2 if options.checkpoint else 1) if type(size) is Budget else None
        self.compile = CompileHistory()
        self.auto = AutoHistory()
        self.ragged = AutoHistory()  # for the groups that ragged examples run in
        self.fingerprint: object = None  # of the function's code
        self.traits: Traits | None = None  # of the function, for calls with no callable argument
        # Whether a tensor that all members hold stays unbatched. False once that has failed.
        self.keeps_common = True


class Runner:
    """Runs `func` with `options`. Without `groups_ragged`, auto mode loops over ragged examples."""

    def __init__(
        self,
        func: Callable[..., object],
        options: Options,
        history: History | None = None,
        groups_ragged: bool = True,
    ) -> None:
        self.func, self.options, self.history = func, options, history or History(options)
        self.groups_ragged, mode = groups_ragged, options.binding.mode
        has_extras = options.checkpoint or options.out is not None or options.progress is not False
        self.is_direct = mode == "strict" and not has_extras  # one chunk then needs no collector
        self.is_plain = self.is_direct and options.compiler is None
        saves_memory = options.reduce is not None or type(options.chunk_size) is Budget
        self.keeps_factors = saves_memory and mode != "loop"

    def title(self) -> str:
        return title_of(self.func, self.options.binding.name)

    def bind(self, args: Sequence[object], kwargs: dict[str, object]) -> Program:
        return bind(self.func, args, kwargs, self.options.binding, False, self.history.keeps_common)

    def result(self, program: Program) -> object:
        """Run all rows, and return the result in the caller's containers."""
        if program.stacking_common is None:
            return self._result(program)
        inputs = WriteTracker([t for source in program.sources for t in source.tensors()])
        try:
            return self._result(program)
        except RuntimeError as error:
            # A value computed only from tensors that all members hold is unbatched, so vmap refuses
            # to `+=` a batched one to it. Retry with them stacked, unless an input was written.
            if not is_refusal_of_vmap(error) or is_raised_by_user(error) or inputs.written():
                raise
        result = self._result(program.stacking_common())
        self.history.keeps_common = False
        return result

    def _result(self, program: Program) -> object:
        rows = Rows(0, program.size)
        if self.is_direct and program.whole is not None and self._is_one_chunk(program):
            if listeners:
                emit("chunk", rows.positions())
            execute = self._compiled(program, self._for_mode(program), reuses=False)
            output = blaming(execute, program, Chunk(rows, program.whole))
            for assignment in output.assignments:
                assignment()
            return output.unflatten()
        collector = self.collector(program, rows)
        self.run(program, rows, collector.add)
        program.function.finish(program.size)
        return collector.result()

    def collector(self, program: Program, rows: Rows) -> Collector | Target:
        return Collector(rows) if self.options.out is None else Target(self.options.out, program)

    # ------------------------------------------------------------ schedule

    def run(self, program: Program, rows: Rows, deliver: Deliver) -> None:
        """Cut `rows` into chunks, execute each, and hand its output to `deliver`."""
        guard_fsdp()
        options, sizer = self.options, self.history.sizer
        if rows.count == 0:
            return Job(program, rows, deliver).advance(on_no_rows(options.binding.mode), 1)
        if program.is_lazy:  # one run initializes all rows, and cannot be repeated
            return Job(program, rows, deliver).advance(vectorized, rows.count)
        size = self._chunk_size(rows)
        execute, eager = self._executors(program)
        if options.binding.randomness == "same" and (sizer is not None or size < rows.count):
            draws = DrawPolicy("same")
            execute, eager = partial(draws.call, execute), partial(draws.call, eager)
        with counting_rows(options.progress, rows, deliver) as deliver:
            job = Job(program, rows, deliver)
            return job.advance(execute, size) if sizer is None else sizer.run(job, execute, eager)

    def _is_one_chunk(self, program: Program) -> bool:
        size = self.options.chunk_size
        if size is None or type(size) is int:
            return program.size > 0 and (size is None or program.size <= size)
        return self.history.sizer is not None and self.history.sizer.is_small(program)

    def _chunk_size(self, rows: Rows) -> int:
        options = self.options
        if isinstance(options.chunk_size, int):
            return options.chunk_size
        if options.binding.mode != "loop":
            return rows.count
        is_kept = options.reduce is None and options.out is None and options.progress is False
        return _LOOP_CHUNK if is_kept else 1

    # ------------------------------------------------------------ execute

    def _executors(self, program: Program) -> tuple[Executor, Executor]:
        """The executor of a call, and the same without compilation, for measuring memory."""
        options, eager = self.options, self._for_mode(program)
        checkpoints = options.checkpoint and torch.is_grad_enabled()
        execute = self._compiled(program, eager, reuses=not checkpoints)
        if checkpoints:
            execute, eager = Checkpointed(execute), Checkpointed(eager)
        if options.binding.mode == "strict":  # the other modes' loop names a failing example
            return partial(blaming, execute), partial(blaming, eager)
        return execute, eager

    def _compiled(self, program: Program, eager: Executor, reuses: bool) -> Executor:
        options, history = self.options, self.history.compile
        if options.compiler is None or not can_compile(history, program):
            return eager
        return Compiled(history, options.compiler, eager, options.binding.mode == "auto", reuses)

    def _for_mode(self, program: Program) -> Executor:
        mode = self.options.binding.mode
        if mode == "loop":
            return loop
        execute = self._auto() if mode == "auto" else self._strict(program)
        if not self.keeps_factors:
            return execute
        size = self.options.chunk_size
        return Factoring(execute, min(size, program.size) if type(size) is int else program.size)

    def _strict(self, program: Program) -> Executor:
        traits = self._traits(program)
        size = self.options.chunk_size
        runs = -(-program.size // size) if type(size) is int else 1
        is_default = has_default_dtypes(traits, program.function.roots(program.whole), runs)
        if not is_jit_tracing():  # it traces twice, and both runs must meet the same kernels
            frame = current_frame()
            frame.has_default_dtypes, frame.is_undemanding = is_default, traits.is_undemanding
        if traits.is_plain and not (program.is_uneven or program.has_uneven_gradients):
            return vectorized
        return Strict(vectorized, self._auto(), traits)

    def _traits(self, program: Program) -> Traits:
        history = self.history
        if history.traits is None:
            history.fingerprint = fingerprint(self.func)
            history.traits = traits_of((history.fingerprint,))
        callees = program.function.callees()
        if not callees:
            return history.traits
        return traits_of((history.fingerprint, *map(fingerprint, callees)))

    def _auto(self) -> Auto:
        from treevmap.datasets.ragged import RaggedGroups  # it runs each group with a `Runner`

        in_groups = RaggedGroups(self.options, self.history.ragged) if self.groups_ragged else None
        return Auto(self.history.auto, in_groups)
