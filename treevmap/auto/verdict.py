"""What a run of auto mode saw, why it stopped being batched, and what follows from that."""

import enum
from dataclasses import dataclass
from typing import Final

from torch import Tensor

from treevmap.core.events import Cause
from treevmap.core.lines import user_line
from treevmap.core.remedies import remedy_for_read

# ---------------------------------------------------------------- stops
# Why a vectorized run continued for its first example only.

KERNEL = "Wrap that code in treevmap.kernel(...) to loop over it alone."


@dataclass(slots=True, eq=False)
class Stop(Cause):
    labels: Final[Tensor | None] = None  # rows with equal labels can run together
    redo: Final[tuple[int, ...]] = ()  # the numbers of the torch calls that must take a slow path
    may_pass: Final[bool] = False  # later rows might get past this line, as after a lazy set-up
    is_ragged: Final[bool] = False  # it read an entry that differs in shape, or a string
    needs_streams: Final[bool] = False  # with per-example streams, a rerun sees the same draws

    def has_plan(self) -> bool:
        """Whether this stop says how the same rows could still run vectorized."""
        return self.labels is not None or bool(self.redo) or self.needs_streams


def stop_at_read(reason: str, labels: Tensor | None = None, needs_streams: bool = False) -> Stop:
    """A `Stop` at the running line, which reads a value that differs between examples."""
    place = user_line()
    return Stop(place, reason, remedy_for_read(place), labels, needs_streams=needs_streams)


class Stopped(Exception):
    """Aborts the batched handling of a torch call, which is then made for the first row only."""


# ---------------------------------------------------------------- verdict


@dataclass(slots=True, kw_only=True)
class Findings:
    """What one run saw. While it runs, a flag only ever goes from False to True."""

    is_in_order: bool = False  # all earlier examples have run, and no later ones
    is_second_try: bool = False  # it repeats a run that wrote to shared tensors
    stop: Stop | None = None  # why it could not stay batched
    raised: bool = False
    differs_from_loop: bool = False  # not even the first example's result can be trusted
    read_a_draw: bool = False  # Python read a random value, so a loop has to draw it anew
    drew_outside_torch: bool = False  # Python's and NumPy's generators are never rewound
    wrote_shared: bool = False  # to a tensor, a buffer or a gradient that other examples see
    wrote_alias: bool = False  # to an input that the function also reaches in another way
    wrote_with_history: bool = False  # autograd recorded a write to the caller's tensor
    has_graph: bool = False  # its results or gradients have a graph that spans all rows

    @property
    def order_matters(self) -> bool:
        return self.wrote_shared or self.wrote_alias


class Verdict(enum.Enum):
    ALL_ROWS = enum.auto()  # keep the results of all its examples
    FIRST_ROW = enum.auto()  # keep the first example's result, and regroup the others
    TRY_AGAIN = enum.auto()  # discard it, and run again to see which writes recur
    REGROUP = enum.auto()  # discard it. Other groups or a slow path may work
    LOOP = enum.auto()


def verdict(run: Findings) -> Verdict:
    if run.raised:  # the loop shows whether that was the function's own error
        return Verdict.LOOP
    if run.stop is None:
        return Verdict.ALL_ROWS
    if _first_row_counts(run, run.stop):
        return Verdict.FIRST_ROW
    # Python flags such as `initialized` cannot be rolled back. So the function runs again, and the
    # writes that do not recur are kept.
    if run.wrote_shared and not run.is_second_try:
        return Verdict.TRY_AGAIN
    return Verdict.REGROUP if run.stop.has_plan() and not run.order_matters else Verdict.LOOP


def _first_row_counts(run: Findings, stop: Stop) -> bool:
    if run.differs_from_loop and not run.wrote_with_history:
        return False
    if run.order_matters:
        return run.is_in_order
    if run.read_a_draw:
        return False
    # The graph holds the other rows too, and their zero gradients may turn into NaN. So such a run
    # is kept only if it has had effects that a new run would repeat.
    has_effects = stop.may_pass or run.drew_outside_torch or run.wrote_with_history
    return has_effects or not run.has_graph
