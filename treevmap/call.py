"""The entry point of each call of a mapped function. `runner.py` has the stages of a call."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from treevmap.compat.tracing import dynamo_is_waiting
from treevmap.core.errors import Problem
from treevmap.core.events import as_one_call, listeners
from treevmap.core.frame import current_frame, in_new_frame
from treevmap.core.installs import RULES
from treevmap.options import Options
from treevmap.pipeline.plan import TensorsPlan
from treevmap.ranks.sharded import DTENSORS, on_shards
from treevmap.ranks.shares import OnRanks
from treevmap.runner import Runner
from treevmap.seeds.binding import as_inner_map
from treevmap.traced import call_traced

Args = Sequence[object]
Keywords = dict[str, object]


class MappedFunction:
    def __init__(
        self, func: Callable[..., object], options: Options, ranks: OnRanks | None = None
    ) -> None:
        self.runner, self.ranks = Runner(func, options), ranks
        self.plan: TensorsPlan | None = None
        self.may_plan = self.runner.is_plain and not self.runner.keeps_factors and ranks is None

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the `History`: it is valid only on this machine, and has compiled code."""
        return MappedFunction, (self.runner.func, self.runner.options, self.ranks)

    def enter(self, args: Args, kwargs: Keywords) -> object:
        """Opens a frame for the call, and gives errors their public form."""
        runner = self.runner
        # In a try block, a graph break makes Dynamo give up this whole method and run it eagerly.
        try:
            if is_compiling():
                return call_traced(runner.func, runner.options, args, kwargs)
            if dynamo_is_waiting():
                return torch.compiler.disable(MappedFunction.enter)(self, args, kwargs)
            if not RULES.is_installed:
                RULES.install()
            if listeners:
                call = partial(in_new_frame, True, self._call, args, kwargs)
                return as_one_call(runner.func, runner.title(), call)
            if (plan := self.plan) is not None and not kwargs and (size := plan.size_of(args)):
                return in_new_frame(True, plan.run, args, size)
            return in_new_frame(True, self._call, args, kwargs)
        except Problem as problem:
            raise problem.public(runner.title()) from problem.__cause__

    def _call(self, args: Args, kwargs: Keywords) -> object:
        if self.ranks is not None:
            return self.ranks(self.runner, args, kwargs)
        if current_frame().stream is not None:
            with as_inner_map(self.runner.options.binding.randomness):
                return self._on_this_rank(args, kwargs)
        if self.may_plan and self.plan is None and not kwargs and {*map(type, args)} == {Tensor}:
            self.plan = self._plan_for(args)
        return self._on_this_rank(args, kwargs)

    def _on_this_rank(self, args: Args, kwargs: Keywords) -> object:
        if DTENSORS in sys.modules:
            return on_shards(self.runner, args, kwargs)
        return self.runner.result(self.runner.bind(args, kwargs))

    def _plan_for(self, args: Args) -> TensorsPlan | None:
        """Make a fast path for later calls, once a run has shown that no watcher is needed."""
        runner, options = self.runner, self.runner.options
        traits = runner.history.traits
        if traits is None or not traits.is_plain or not TensorsPlan.suits(args, options.binding):
            return None
        most_rows = cast(int, options.chunk_size or sys.maxsize)
        return TensorsPlan(runner.bind(args, {}), most_rows, traits)
