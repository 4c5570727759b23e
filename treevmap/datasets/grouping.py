"""Runs a window of examples: those with equal signatures as one batch, the rest in a loop."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor

from treevmap.compat.tensors import storage_key
from treevmap.containers.search import tensors_in
from treevmap.core.errors import (
    LoopDifferenceWarning,
    OrderMatters,
    WriteToAlias,
    name_examples,
    names_examples,
)
from treevmap.core.lines import warn_user
from treevmap.core.output import ChunkOutput, PerRow
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.datasets.windows import Window
from treevmap.members.slots import Examples
from treevmap.options import Options, changed
from treevmap.pipeline.bind.function import bind
from treevmap.runner import History, Runner
from treevmap.watch.draws import DrawPolicy
from treevmap.watch.overlap import overlapping
from treevmap.watch.writes import WriteTracker

# ---------------------------------------------------------------- one group

DeliverNumbered = Callable[[Sequence[int], ChunkOutput], None]  # with the numbers of the examples


def run_part(
    runner: Runner,
    program: Program,
    draws: DrawPolicy,
    deliver: DeliverNumbered,
) -> None:
    numbers, done = program.numbers_of(Rows(0, program.size))[0], 0

    def deliver_chunk(output: ChunkOutput) -> None:
        nonlocal done
        deliver(numbers[done : done + output.rows.count], output)
        done += output.rows.count

    try:
        draws.call_between_reads(runner.run, program, Rows(0, program.size), deliver_chunk)
        program.function.finish(program.size)
    except (OrderMatters, WriteToAlias):
        raise
    except Exception as error:
        if runner.options.binding.name == "map_over" and not names_examples(error):
            name_examples(error, numbers[done:])
        raise


# ---------------------------------------------------------------- grouping


class Grouping:
    """Runs the windows of one call, group by group. Each group runs with `options`."""

    def __init__(self, func: Callable[..., object], options: Options, history: History) -> None:
        self.func, self.mode = func, options.binding.mode
        self.as_one = Runner(func, options, history, groups_ragged=False)
        size = 1 if options.checkpoint else _PLAIN_CHUNK
        plain = changed(options, {"mode": "loop"}, compiler=None, chunk_size=size)
        self.one_by_one = Runner(func, plain)
        self.draws = DrawPolicy(options.binding.randomness)
        self.loops, self.has_grouped = self.mode == "loop", False

    def run(self, window: Window, deliver: DeliverNumbered) -> None:
        groups = [group for group in window.groups.values() if len(group) > 1]
        # Grouping reorders examples, and auto mode cannot check that this is harmless for those
        # that run in the loop. So it groups only if at least half of the examples are in a group.
        if self.mode == "auto" and 2 * sum(map(len, groups)) < len(window.rows):
            groups = []
        left = dict.fromkeys(range(len(window.rows)))
        inputs = WriteTracker(window.signatures.tensors() if groups and not self.loops else ())
        for group in groups:
            if self.loops:
                break
            try:
                self._run(self.as_one, window, group, left, deliver)
            except (OrderMatters, WriteToAlias):
                if self.mode != "auto":
                    raise
                self.loops = True
                if len(left) < len(window.rows):
                    warn_user(LoopDifferenceWarning(f"{self.as_one.title()}: {_OUT_OF_ORDER}"))
        is_reordered = len(left) < len(window.rows) and len(window.groups) > 1
        if left:
            self._run(self.one_by_one, window, [*left], left, deliver)
        if is_reordered and (written := inputs.written()) and _are_shared(written, window):
            warn_user(LoopDifferenceWarning(f"{self.as_one.title()}: {_SHARED_WRITE}"))

    def _run(
        self,
        runner: Runner,
        window: Window,
        positions: list[int],
        left: dict[int, None],
        deliver: DeliverNumbered,
    ) -> None:
        """Run the examples at `positions`, and take each out of `left` once it has an output."""

        def deliver_chunk(numbers: Sequence[int], output: ChunkOutput) -> None:
            deliver(numbers, output)
            for number in numbers:
                del left[number - window.start]

        numbers = [window.start + position for position in positions]
        args = [*map(Examples, zip(*map(window.row, numbers), strict=True))]
        program = bind(self.func, args, {}, runner.options.binding, numbers=numbers)
        if program.is_uneven:  # the signatures missed a difference, so leave them to the loop
            return
        program = dataclasses.replace(program, is_in_order=len(positions) == len(window.rows))
        run_part(runner, program, self.draws, deliver_chunk)
        self.has_grouped = self.has_grouped or runner is self.as_one


def _are_shared(written: list[Tensor], window: Window) -> bool:
    """Whether examples of different groups hold the memory of one of these tensors."""
    keys = {*map(storage_key, written)}
    held = [
        (tensor, group[0])
        for group in window.groups.values()
        for tensor in tensors_in([window.rows[position] for position in group])
        if storage_key(tensor) in keys
    ]
    return any(held[a][1] != held[b][1] for a, b in overlapping([tensor for tensor, _ in held]))


_PLAIN_CHUNK = 64
_OUT_OF_ORDER = (
    "some examples change something that all share, and others had already run out of their turn. "
    'Use mode="loop" if those read it.'
)
_SHARED_WRITE = (
    "it writes to memory that several examples hold, and those ran out of their turn. Give each "
    'example its own, or use mode="loop".'
)


def listed(output: ChunkOutput) -> list[object]:
    """What each example returned, from an output that a `ListReader` read."""
    leaf = output.leaves[0]
    assert isinstance(leaf, PerRow)
    return leaf.objects(output.rows)
