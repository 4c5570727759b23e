"""Runs the examples of a window: those that agree as one, the others as plain calls."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treevmap.bind.function import bind
from treevmap.bind.steps import Examples
from treevmap.bind.uneven import ListReader
from treevmap.call import History, MappedFunction
from treevmap.core.errors import LoopDifferenceWarning, OrderMatters, title_of, warn_user
from treevmap.core.output import ChunkOutput, PerRow
from treevmap.core.rows import Rows
from treevmap.effects.randomness import RngSnapshot
from treevmap.examples.blame import blame
from treevmap.examples.reuse import Row
from treevmap.examples.windows import Window
from treevmap.options import Options, changed
from treevmap.tree.flatten import flatten

Deliver = Callable[[Sequence[int], ChunkOutput], None]  # with the numbers of the examples


class SameStart:
    """With `randomness="same"`, all runs start from one state. Readers in between keep theirs."""

    def __init__(self, randomness: str) -> None:
        self.start = RngSnapshot() if randomness == "same" else None

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        if self.start is None:
            yield
            return
        outside = self.start.now()
        self.start.rewind(everything=True)
        with self.start:
            yield
        outside.rewind(everything=True)


class Grouping:
    """Serves one call. `options` are those of a group's run."""

    def __init__(self, func: Callable[..., object], options: Options, history: History) -> None:
        self.func, self.mode = func, options.binding.mode
        self.as_one = MappedFunction(func, options, history)
        # One at a time, a reduction folds each output at once, and a checkpoint sees it.
        size = 1 if options.reduces or options.checkpoint else _PLAIN_CHUNK
        plain = changed(
            options, {"mode": "loop", "compiles": False}, compiler=None, chunk_size=size
        )
        self.one_by_one = MappedFunction(func, plain)
        self.draws = SameStart(options.binding.randomness)
        self.loops, self.has_grouped = self.mode == "loop", False

    def run(self, window: Window, deliver: Deliver, is_numbered: bool = True) -> None:
        groups = [group for group in window.groups.values() if len(group) > 1]
        # Auto mode cannot watch plain calls, so it parts from the loop's order only for a gain.
        if self.mode == "auto" and 2 * sum(map(len, groups)) < len(window.rows):
            groups = []
        left = dict.fromkeys(range(len(window.rows)))
        for group in groups:
            if self.loops:
                break
            try:
                self._run(self.as_one, window, group, left, deliver, is_numbered)
            except OrderMatters:
                self.loops = True
                if len(left) < len(window.rows):
                    warn_user(LoopDifferenceWarning(f"{self._title()}: {_OUT_OF_ORDER}"))
        if left:
            self._run(self.one_by_one, window, [*left], left, deliver, is_numbered)

    def _title(self) -> str:
        return title_of(self.func, self.as_one.options.binding.name)

    def _run(
        self,
        mapped: MappedFunction,
        window: Window,
        positions: list[int],
        left: dict[int, None],
        deliver: Deliver,
        is_numbered: bool,
    ) -> None:
        """The positions that have run are taken out of `left`."""

        def deliver_chunk(output: ChunkOutput) -> None:
            part = slice(output.rows.start, output.rows.start + output.rows.count)
            deliver(numbers[part], output)
            for position in positions[part]:
                del left[position]

        numbers = [window.start + position for position in positions]
        columns = zip(*[window.rows[position] for position in positions], strict=True)
        args = [Examples(column, numbers if is_numbered else ()) for column in columns]
        program = bind(self.func, args, {}, mapped.options.binding)
        if program.is_uneven:  # they differ in a way that their signatures missed
            return
        program = dataclasses.replace(program, is_in_order=len(positions) == len(window.rows))
        try:
            with self.draws.run():
                mapped.run(program, Rows(0, len(positions)), deliver_chunk)
        except OrderMatters:
            raise
        except Exception as error:
            if is_numbered:
                rest = [window.start + position for position in positions if position in left]
                blame(error, rest, lambda n: self.func(*_in_new_containers(window.row(n))))
            raise
        self.has_grouped = self.has_grouped or mapped is self.as_one


def _in_new_containers(row: Row) -> Any:
    tensors, spec = flatten(row)
    return spec.unflatten(tensors)


_PLAIN_CHUNK = 64
_OUT_OF_ORDER = (
    "some examples change something that all share, and others had already run out of their turn. "
    'Use mode="loop" if those read it.'
)


def listed(output: ChunkOutput) -> list[object]:
    """What a `ListReader` read."""
    leaf = output.leaves[0]
    assert isinstance(leaf, PerRow)
    return leaf.objects(output.rows)


class _Together:
    """The `Together` of one call."""

    def __init__(self, options: Options, history: History) -> None:
        binding = {"in_dims": 0, "out_dims": 0, "batch_size": None, "reader": ListReader}
        self.options = changed(
            options,
            binding,
            chunk_size=None,
            reduces=False,
            checkpoint=False,
            out=None,
            progress=False,
        )
        self.history, self.has_grouped = History(self.options), False
        self.history.auto = history.ragged

    def __call__(self, func: Callable[..., object], examples: list[list[object]]) -> list[object]:
        window, grouping = Window(0), Grouping(func, self.options, self.history)
        for example in examples:
            window.add((example,))
        values: dict[int, object] = {}
        grouping.run(
            window,
            lambda numbers, output: values.update(zip(numbers, listed(output), strict=True)),
            is_numbered=False,
        )
        self.has_grouped = self.has_grouped or grouping.has_grouped
        return [values[number] for number in range(len(examples))]


class WithRaggedGroups(MappedFunction):
    """`vmap` in auto mode: the rows of a ragged batch run in groups."""

    def together(self) -> _Together:
        return _Together(self.options, self.history)
