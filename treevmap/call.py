"""One call, from top to bottom: bind, schedule, execute, collect, rebuild."""

from collections.abc import Callable, Sequence

import torch
from torch.compiler import is_compiling

from treevmap.auto.executor import Auto, AutoHistory
from treevmap.auto.traced import traced_auto
from treevmap.compat.ambient import ambient_state, restore_ambient_state
from treevmap.compat.draws import stop_observing_draws
from treevmap.compat.kernels import begin_call, end_call, forget_trace, is_in_call, mark_trace
from treevmap.compat.tracing import break_graph, dynamo_is_waiting
from treevmap.compat.wording import is_refusal_of_vmap
from treevmap.core.errors import Problem
from treevmap.core.names import title_of
from treevmap.core.program import Chunk, Executor, Program, Together
from treevmap.core.rows import Rows
from treevmap.options import Options
from treevmap.pipeline.bind.function import bind
from treevmap.pipeline.chunks.job import Job
from treevmap.pipeline.chunks.sizing import Budget, Sizer
from treevmap.pipeline.collect.collector import Collector
from treevmap.pipeline.collect.progress import Deliver, counting_rows
from treevmap.pipeline.execute.checkpoint import Checkpointed
from treevmap.pipeline.execute.compiled import Compiled, Compiler
from treevmap.pipeline.execute.draws import SameDraws
from treevmap.pipeline.execute.empty import on_no_rows
from treevmap.pipeline.execute.factoring import Factoring
from treevmap.pipeline.execute.loop import loop
from treevmap.pipeline.execute.vectorized import vectorized
from treevmap.pipeline.out import Target
from treevmap.rules import install_rules, install_rules_while_tracing
from treevmap.rules.factored.catching import end_factoring
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.writes import WriteTracker

MakeCompiled = Callable[[Compiler, int], Compiled]

_LOOP_CHUNK = 256  # examples whose outputs a loop holds before they join the result


class History:
    """What the calls of one mapped function have learned. It holds none of the user's objects."""

    def __init__(self, options: Options, make_compiled: MakeCompiled = Compiled) -> None:
        size, compiler = options.chunk_size, options.compiler
        # Backward needs the recomputed chunk and its gradients at once.
        self.sizer = Sizer(size, 2 if options.checkpoint else 1) if type(size) is Budget else None
        # Dynamo compiles again for sizes 0 and 1, which is not worth it for one leftover row.
        self.compiled = None if compiler is None else make_compiled(compiler, 1 if size == 1 else 2)
        self.auto = AutoHistory()
        self.ragged = AutoHistory()  # of the groups that examples of different shapes run in
        self.keeps_common = (
            True  # whether the function can run on members' common tensors, unstacked
        )


class MappedFunction:
    def __init__(
        self, func: Callable[..., object], options: Options, history: History | None = None
    ) -> None:
        self.func, self.options, self.history = func, options, history or History(options)
        # If so, a batch that fits one chunk has nothing to schedule, wrap or collect.
        has_extras = options.checkpoint or options.out is not None or options.progress is not False
        self.is_plain = (
            options.binding.mode == "strict" and options.compiler is None and not has_extras
        )
        self.factors = options.reduces or type(options.chunk_size) is Budget
        self.on_whole: Executor = Factoring(vectorized) if self.factors else vectorized

    def __reduce__(self) -> tuple[object, ...]:
        """What was learned holds for one machine, and compiled code cannot be pickled."""
        return type(self), (self.func, self.options)

    def enter(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """The edge to the caller, who may be a compiler."""
        try:  # a graph break in a try block makes Dynamo give up this whole frame
            if is_compiling():
                if self.options.needs_eager:
                    break_graph()
                return self._traced_call(args, kwargs)
            if dynamo_is_waiting():
                forget_trace()
                return torch.compiler.disable(MappedFunction.enter)(self, args, kwargs)
            install_rules()
            found, is_outermost = ambient_state(), not is_in_call()
            try:
                begin_call()
                result = self.call(args, kwargs)
                if is_outermost:
                    end_call()
                return result
            except BaseException as error:  # Ctrl-C can strike between any step and its undoing
                if isinstance(error, KeyboardInterrupt):
                    restore_ambient_state(found, error)
                if is_outermost:
                    end_call()
                    stop_observing_draws()
                    end_factoring()
                raise
        except Problem as problem:
            raise problem.public(
                title_of(self.func, self.options.binding.name)
            ) from problem.__cause__

    def _traced_call(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        install_rules_while_tracing()
        mark_trace(+1)
        result = self.call(args, kwargs, is_traced=True)
        mark_trace(-1)
        return result

    def call(
        self, args: Sequence[object], kwargs: dict[str, object], is_traced: bool = False
    ) -> object:
        program = bind(
            self.func, args, kwargs, self.options.binding, is_traced, self.history.keeps_common
        )
        if not program.has_common or is_traced:
            return self.complete(program, is_traced)
        inputs = WriteTracker([t for source in program.sources for t in source.tensors()])
        try:
            return self.complete(program)
        except RuntimeError as error:
            # What comes from common tensors alone has no rows, so `+=` cannot add a member's to it.
            if not is_refusal_of_vmap(error) or inputs.written():
                raise
        result = self.complete(
            bind(self.func, args, kwargs, self.options.binding, keeps_common=False)
        )
        self.history.keeps_common = False
        return result

    def complete(self, program: Program, is_traced: bool = False) -> object:
        rows = Rows(0, program.size)
        if self.is_plain and program.whole is not None and self._is_one_chunk(program):
            execute = vectorized if is_traced else self.on_whole
            return execute(program, Chunk(rows, program.whole)).unflatten()
        collector = self.collector(program, rows)
        self.run(program, rows, collector.add, is_traced)
        program.function.finish(program.size)
        return collector.result()

    def together(self) -> Together | None:
        """What auto mode does with examples that differ in shape. None loops over them."""
        return None

    def collector(self, program: Program, rows: Rows) -> Collector | Target:
        return Collector(rows) if self.options.out is None else Target(self.options.out, program)

    def run(self, program: Program, rows: Rows, deliver: Deliver, is_traced: bool = False) -> None:
        """Cut `rows` into chunks, execute each, and hand its output to `deliver`."""
        if not is_traced and rows.count == 0:
            Job(program, rows, deliver).advance(on_no_rows(self.options.binding.mode), 1)
            return
        if program.is_lazy:  # one run initializes all rows, and cannot be repeated
            Job(program, rows, deliver).advance(vectorized, rows.count)
            return
        size = self._chunk_size(rows, is_traced)
        execute, eager = self._executors(
            self.history.sizer is not None or size < rows.count, is_traced
        )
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
            streams = options.reduces or options.out is not None or options.progress is not False
            return 1 if streams else _LOOP_CHUNK
        return rows.count or 1

    def _executors(self, is_chunked: bool, is_traced: bool) -> tuple[Executor, Executor]:
        """The executor of this call, and the same without compilation, for measuring."""
        options, compiled = self.options, None if is_traced else self.history.compiled
        eager: Executor = vectorized
        if options.binding.mode == "loop":
            eager = loop
        elif options.binding.mode == "auto":
            eager = traced_auto if is_traced else Auto(self.history.auto, self.together())
        if self.factors and not is_traced and options.binding.mode != "loop":
            eager = Factoring(eager)
        execute = compiled or eager
        if options.checkpoint and torch.is_grad_enabled():
            execute, eager = Checkpointed(eager, compiled), Checkpointed(eager)
        if options.binding.randomness == "same" and is_chunked:
            start = RngSnapshot()
            execute, eager = SameDraws(execute, start), SameDraws(eager, start)
        return execute, eager
