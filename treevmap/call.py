"""One call, from top to bottom: bind, schedule, execute, collect, rebuild."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch.compiler import is_compiling

from treevmap.auto.executor import Auto, AutoHistory
from treevmap.auto.strict import Strict
from treevmap.auto.traced import traced_auto
from treevmap.compat.tracing import break_graph, constant_while_tracing, dynamo_is_waiting
from treevmap.compat.wording import is_refusal_of_vmap
from treevmap.core.errors import Problem
from treevmap.core.events import as_one_call, emit, listeners
from treevmap.core.names import title_of
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, InGroups, Program
from treevmap.core.rows import Rows
from treevmap.options import Options, changed
from treevmap.pipeline.bind.function import bind
from treevmap.pipeline.bind.suspects import warn_of_reduced_constants
from treevmap.pipeline.chunks.job import Job
from treevmap.pipeline.chunks.sizing import Budget, Sizer
from treevmap.pipeline.collect.collector import Collector
from treevmap.pipeline.collect.progress import Deliver, counting_rows
from treevmap.pipeline.execute.blame import blaming
from treevmap.pipeline.execute.checkpoint import Checkpointed
from treevmap.pipeline.execute.compiled import Compiled, Compiler, NotForDynamo, can_run_compiled
from treevmap.pipeline.execute.empty import on_no_rows
from treevmap.pipeline.execute.factoring import Factoring
from treevmap.pipeline.execute.loop import loop
from treevmap.pipeline.execute.vectorized import vectorized
from treevmap.pipeline.out import Target
from treevmap.pipeline.plan import TensorsPlan
from treevmap.rules import general as _  # noqa: F401 - it adds the rules to their row of the table
from treevmap.runtime.frame import current_frame, frame_with, in_new_frame
from treevmap.runtime.installs import RULES
from treevmap.runtime.lines import is_raised_by_user
from treevmap.seeds.binding import as_inner_map
from treevmap.staging.executor import Staged
from treevmap.watch.draws import DrawPolicy
from treevmap.watch.fsdp import guard_fsdp
from treevmap.watch.traits import Traits, fingerprint, traits_of
from treevmap.watch.uniform import has_default_dtypes
from treevmap.watch.writes import WriteTracker

MakeCompiled = Callable[[Compiler, int], Compiled]
Call = Callable[["MappedFunction", Sequence[object], dict[str, object]], object]

DTENSORS = "torch.distributed.tensor"  # until someone imports it, no batch is sharded
_LOOP_CHUNK = 256  # examples whose outputs a loop holds before they join the result


@constant_while_tracing
def _install_while_tracing() -> bool:
    RULES.install()
    return True


class History:
    """What the calls of one mapped function have learned. It holds none of the user's objects."""

    def __init__(self, options: Options, make_compiled: MakeCompiled = Compiled) -> None:
        size, compiler = options.chunk_size, options.compiler
        # Backward needs the recomputed chunk and its gradients at once.
        self.sizer = Sizer(size, 2 if options.checkpoint else 1) if type(size) is Budget else None
        # Dynamo compiles again for sizes 0 and 1, which is not worth it for one leftover row.
        self.compiled = None if compiler is None else make_compiled(compiler, 1 if size == 1 else 2)
        self.not_compiled: set[str] = set()  # the user's lines already warned of
        self.auto = AutoHistory()
        self.ragged = AutoHistory()  # of the groups that examples of different shapes run in
        self.fingerprint: object = None  # of the function's code
        self.keeps_common = True  # whether the function can run on members' common tensors
        self.warned_paths: set[str] = set()  # of numbers that were reduced


class MappedFunction:
    """`make_groups` gives what auto mode runs ragged examples with. Without it, they loop.

    `ranks` takes the place of `call`, to share it among the ranks of a process group. `shards`
    does so where the batch may be a DTensor.
    """

    def __init__(
        self,
        func: Callable[..., object],
        options: Options,
        history: History | None = None,
        make_groups: Callable[[Options, History], InGroups] | None = None,
        ranks: Call | None = None,
        shards: Call | None = None,
    ) -> None:
        self.func, self.options, self.history = func, options, history or History(options)
        self.make_groups, self.ranks, self.shards = make_groups, ranks, shards
        self.plan: TensorsPlan | None = None
        # If so, a batch that fits one chunk has nothing to schedule, wrap or collect.
        has_extras = options.checkpoint or options.out is not None or options.progress is not False
        self.is_plain = (
            options.binding.mode == "strict" and options.compiler is None and not has_extras
        )
        self.factors = options.reduce is not None or type(options.chunk_size) is Budget
        self.on_whole: Executor = Factoring(vectorized) if self.factors else vectorized

    def __reduce__(self) -> tuple[object, ...]:
        """What was learned holds for one machine, and compiled code cannot be pickled."""
        injected = self.make_groups, self.ranks, self.shards
        return MappedFunction, (self.func, self.options, None, *injected)

    def enter(
        self, args: Sequence[object], kwargs: dict[str, object], is_told: bool = False
    ) -> object:
        """The edge to the caller, who may be a compiler."""
        try:  # a graph break in a try block makes Dynamo give up this whole frame
            if is_compiling():
                if self.options.needs_eager:
                    break_graph()
                _install_while_tracing()
                return self.call(args, kwargs, is_traced=True)
            if dynamo_is_waiting():
                return torch.compiler.disable(MappedFunction.enter)(self, args, kwargs)
            RULES.install()
            if listeners and not is_told:
                return as_one_call(self.func, self.title(), partial(self.enter, args, kwargs, True))
            if current_frame().stream is not None and self.ranks is None:
                with as_inner_map(self.options.binding.randomness):
                    return in_new_frame(True, self.call, args, kwargs)
            if (plan := self.plan) is not None and not kwargs and (size := plan.size_of(args)):
                return in_new_frame(True, plan.run, args, size)
            if self.ranks is not None:
                return in_new_frame(True, self.ranks, self, args, kwargs)
            return in_new_frame(True, self.call, args, kwargs)
        except Problem as problem:
            raise problem.public(self.title()) from problem.__cause__

    def title(self) -> str:
        return title_of(self.func, self.options.binding.name)

    def call(
        self, args: Sequence[object], kwargs: dict[str, object], is_traced: bool = False
    ) -> object:
        if not is_traced and self.shards is not None and DTENSORS in sys.modules:
            return self.shards(self, args, kwargs)
        binding, history = self.options.binding, self.history
        program = bind(self.func, args, kwargs, binding, is_traced, history.keeps_common)
        return self.call_bound(program, args, kwargs, is_traced)

    def call_bound(
        self,
        program: Program,
        args: Sequence[object],
        kwargs: dict[str, object],
        is_traced: bool = False,
    ) -> object:
        binding, history = self.options.binding, self.history
        may_plan = self.plan is None and self.is_plain and not (self.factors or is_traced or kwargs)
        if may_plan and TensorsPlan.suits(args, binding) and self._traits(program).is_plain:
            most_rows = cast(int, self.options.chunk_size or sys.maxsize)
            self.plan = TensorsPlan(program, most_rows, self._traits(program))
        if not program.has_common or is_traced:
            return self.complete(program, is_traced)
        inputs = WriteTracker([t for source in program.sources for t in source.tensors()])
        try:
            return self.complete(program)
        except RuntimeError as error:
            # What comes from common tensors alone has no rows, so `+=` cannot add a member's to it.
            if not is_refusal_of_vmap(error) or is_raised_by_user(error) or inputs.written():
                raise
        result = self.complete(bind(self.func, args, kwargs, binding, keeps_common=False))
        history.keeps_common = False
        return result

    def complete(self, program: Program, is_traced: bool = False) -> object:
        rows = Rows(0, program.size)
        if self.is_plain and program.whole is not None and self._is_one_chunk(program):
            if not is_traced and listeners:
                emit("chunk", rows.positions())
            chunk = Chunk(rows, program.whole)
            if is_traced:
                output = vectorized(program, chunk)
            else:
                output = blaming(self._strict(program, self.on_whole), program, chunk)
            for assignment in output.assignments:
                assignment()
        else:
            collector = self.collector(program, rows)
            self.run(program, rows, collector.add, is_traced)
            program.function.finish(program.size)
            if isinstance(collector, Target):
                return collector.result()
            output = collector.output()
        return (
            output.unflatten() if is_traced or self.options.reduce is None else self.rebuild(output)
        )

    def rebuild(self, output: ChunkOutput) -> object:
        """The caller's result, from the output of all rows."""
        warn_of_reduced_constants(
            output, self.options.reduce, self.title(), self.history.warned_paths
        )
        return output.unflatten()

    def collector(self, program: Program, rows: Rows) -> Collector | Target:
        return Collector(rows) if self.options.out is None else Target(self.options.out, program)

    def run(self, program: Program, rows: Rows, deliver: Deliver, is_traced: bool = False) -> None:
        """Cut `rows` into chunks, execute each, and hand its output to `deliver`."""
        if not is_traced:
            guard_fsdp()
        if not is_traced and rows.count == 0:
            Job(program, rows, deliver).advance(on_no_rows(self.options.binding.mode), 1)
            return
        if program.is_lazy:  # one run initializes all rows, and cannot be repeated
            Job(program, rows, deliver).advance(vectorized, rows.count)
            return
        size = self._chunk_size(rows, is_traced)
        is_chunked = self.history.sizer is not None or size < rows.count
        # A write to a member that is also a shared argument is safe only if no op reads that.
        # Compiled code would hide such a read.
        is_eager = is_traced or program.shared_members or program.is_uneven
        compiled = None if is_eager else self.history.compiled
        execute, eager = self._executors(program, compiled, is_chunked, is_traced)
        with counting_rows(self.options.progress, rows, deliver) as deliver:
            job = Job(program, rows, deliver)
            if self.history.sizer is None:
                job.advance(execute, size)
            else:
                self.history.sizer.run(job, execute, eager)

    def _is_one_chunk(self, program: Program) -> bool:
        size = self.options.chunk_size
        if size is None or type(size) is int:
            return program.size > 0 and (size is None or program.size <= size)
        return self.history.sizer is not None and self.history.sizer.is_small(program)

    def _chunk_size(self, rows: Rows, is_traced: bool) -> int:
        options = self.options
        if is_traced and options.binding.randomness == "same":
            return rows.count or 1  # a trace cannot rewind a generator between chunks
        if isinstance(options.chunk_size, int):
            return options.chunk_size
        if options.binding.mode == "loop":
            streams = (
                options.reduce is not None
                or options.out is not None
                or options.progress is not False
            )
            return 1 if streams else _LOOP_CHUNK
        return rows.count or 1

    def _compiling(self, compiled: Compiled, eager: Executor, checkpoints: bool) -> Executor | None:
        """Dynamo traces a strict function without flow, streams or shards. Any other is staged."""
        if compiled.has_factors or not can_run_compiled():
            return None
        is_auto = self.options.binding.mode == "auto"
        staged: Executor = Staged(self.options.compiler, eager, is_auto, self.history.not_compiled)
        staged = Checkpointed(staged) if checkpoints else staged
        traced: Executor = Checkpointed(eager, compiled) if checkpoints else compiled
        eager = Checkpointed(eager) if checkpoints else eager

        has_streams = self.options.binding.seed is not None or current_frame().stream is not None
        is_staged = is_auto or has_streams or current_frame().local is not None

        def execute(program: Program, chunk: Chunk) -> ChunkOutput:
            with frame_with(on_large_gradient=compiled.on_large_gradient):
                if not (is_staged or compiled.has_flow or compiled.has_factors):
                    with contextlib.suppress(NotForDynamo):
                        return traced(program, chunk)
                return (eager if compiled.has_factors else staged)(program, chunk)

        return execute

    def _traits(self, program: Program) -> Traits:
        if self.history.fingerprint is None:
            self.history.fingerprint = fingerprint(self.func)
        return traits_of((self.history.fingerprint, *map(fingerprint, program.function.callees())))

    def _strict(self, program: Program, execute: Executor) -> Executor:
        traits = self._traits(program)
        is_default = has_default_dtypes(traits, program.function.roots(program.whole))
        current_frame().has_default_dtypes = is_default
        if traits.is_plain and not (program.is_uneven or program.has_uneven_gradients):
            return execute
        return Strict(execute, self._auto(), traits)

    def _auto(self) -> Auto:
        options = self.options
        options = options if options.binding.mode == "auto" else changed(options, {"mode": "auto"})
        return Auto(self.history.auto, self.make_groups and self.make_groups(options, self.history))

    def _executors(
        self, program: Program, compiled: Compiled | None, is_chunked: bool, is_traced: bool
    ) -> tuple[Executor, Executor]:
        """The executor of this call, and the same without compilation, for measuring."""
        options = self.options
        eager: Executor = vectorized
        if options.binding.mode == "loop":
            eager = loop
        elif options.binding.mode == "auto" and is_traced:
            eager = traced_auto
        elif options.binding.mode == "auto":
            eager = self._auto()
        elif not is_traced:
            eager = self._strict(program, eager)
        if self.factors and not is_traced and options.binding.mode != "loop":
            eager = Factoring(eager)
        checkpoints = options.checkpoint and torch.is_grad_enabled()
        execute = self._compiling(compiled, eager, checkpoints) if compiled else None
        eager = Checkpointed(eager) if checkpoints else eager
        execute = execute or eager
        if options.binding.mode == "strict" and not is_traced:  # the others end in a loop
            execute, eager = partial(blaming, execute), partial(blaming, eager)
        if options.binding.randomness == "same" and is_chunked:
            draws = DrawPolicy("same")
            return partial(draws.call, execute), partial(draws.call, eager)
        return execute, eager
