"""One call on several ranks: agree on the batch, run a share each, and join the outputs."""

import abc
import contextlib
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.pipeline.collect.collector import Collector
from treevmap.ranks.collectives import Ranks
from treevmap.ranks.exchange import MatchedLeaf, exchange, matched_leaves, outline_of
from treevmap.ranks.guard import read_only, refused_write
from treevmap.ranks.seeds import check_generators, seeded, states_to_share
from treevmap.runner import Runner


class BatchPlacement(abc.ABC):
    """How a call's batch and result are spread over the ranks. Methods are in calling order."""

    gathers_rows: ClassVar[bool]  # whether each rank gets all rows of a stacked result
    size_remedy: ClassVar[str]  # ends the error for ranks that disagree on the batch size
    own_sources: Collection[int] = ()  # the writable sources, whose rows only this rank has

    def __init__(
        self, ranks: Ranks, runner: Runner, args: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        self.ranks, self.runner, self.args, self.kwargs = ranks, runner, args, kwargs
        self.held = (runner.func, args, kwargs)

    @abc.abstractmethod
    def checked_program(self) -> Program:
        """The program of the whole batch. It may raise on one rank only."""

    @abc.abstractmethod
    def shares(self, size: int) -> list[Rows]:
        """The rows of each rank. No share is larger than an earlier one."""

    def local_program(self, program: Program) -> Program:
        """`program` on the tensors that this rank has. All ranks get here, and may communicate."""
        return program

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the run of this rank's share."""
        return contextlib.nullcontext()

    def check_chunk(self, output: ChunkOutput) -> None:
        """Refuse an output before the next chunk runs."""
        return None

    def report(self, part: ChunkOutput) -> object:
        """What `result` needs to know of each rank's output. It may raise on one rank only."""
        return None

    @abc.abstractmethod
    def result(
        self, whole: ChunkOutput, leaves: Sequence[MatchedLeaf], reports: Sequence[Any]
    ) -> object:
        """What the caller gets."""


def call_on_ranks(placement: BatchPlacement) -> object:
    """Run the call. Steps that may fail on one rank only run in `ranks.round()`, so all raise."""
    ranks, binding = placement.ranks, placement.runner.options.binding
    # With seed=, no draw comes from torch's generators.
    randomness = binding.randomness if binding.seed is None else "error"

    with ranks.round() as start:
        program = placement.checked_program()
        start.send((program.size, states_to_share(ranks, randomness)))
    sizes, states = zip(*start.received, strict=True)
    if len(set(sizes)) > 1:
        raise Problem(
            f"the ranks disagree on the batch size: {[*sizes]}, in rank order. "
            + placement.size_remedy
        )

    shares = placement.shares(program.size)
    rows = shares[ranks.rank]
    if rows.count == 0 < program.size:
        rows = Rows(0, 1)  # an idle rank runs the first example, to learn the output's structure
    program = placement.local_program(program)
    with ranks.round() as work:
        with seeded(ranks, randomness, states[0]) as digests:
            part = _run_share(placement, program, rows)
        report = placement.report(part)
        work.send((digests, outline_of(part), report))
    all_digests, outlines, reports = zip(*work.received, strict=True)
    check_generators(all_digests)

    leaves = matched_leaves(outlines, ranks.rank)
    whole = exchange(ranks, shares, part, leaves, placement.gathers_rows)
    return placement.result(whole, leaves, reports)


def _run_share(placement: BatchPlacement, program: Program, rows: Rows) -> ChunkOutput:
    collector = Collector(rows)

    def deliver(output: ChunkOutput) -> None:
        if output.assignments:
            raise refused_write("a member of a stack, or a .grad,")
        placement.check_chunk(output)
        collector.add(output)

    with placement.running(), read_only(program, placement.held, placement.own_sources) as guarded:
        placement.runner.run(guarded, rows, deliver)
    return collector.output()
