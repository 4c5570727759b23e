"""`while_loop`."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from treevmap.compat.dispatch import no_function_modes
from treevmap.core.frame import current_frame, frame_with
from treevmap.flow import streams
from treevmap.flow.narrowing import Narrowing, innermost_narrowing
from treevmap.flow.numbers import as_number, with_numbers_beside, with_tensors_for_numbers
from treevmap.flow.outcomes import Outcome, joined
from treevmap.flow.paths import (
    FAILED,
    BranchRecord,
    Supervisors,
    check,
    decide,
    enter_flow,
    run_narrowed,
    shared_draws,
    unchanged,
)
from treevmap.flow.promotion import Body
from treevmap.flow.recorded import FlowRecorder
from treevmap.flow.subset import Split
from treevmap.watch.draws import forbid_later_draws
from treevmap.watch.filling import filling

T = TypeVar("T")


def while_loop(cond_fn: Callable[[T], Tensor | bool], body_fn: Callable[[T], T], state: T) -> T:
    """`while cond_fn(state): state = body_fn(state)`, for each example of a map.

    >>> import torch, treevmap
    >>> def halvings(x):
    ...     return treevmap.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))
    >>> treevmap.vmap(halvings)(torch.tensor([8.0, 1.0]))
    (tensor([1., 1.]), tensor([3, 0]))

    A finished example keeps its state while the rest go on. The state is any container, and the
    Python numbers in it become tensors. All examples must end with one structure, shapes and
    dtypes.
    """
    result: T = enter_flow("while_loop", _while_loop, cond_fn, body_fn, state)
    return result


def _while_loop(cond_fn: Any, body_fn: Any, state: Any) -> Any:
    check(None, "", cond_fn=cond_fn, body_fn=body_fn)
    body, recorder = Body(body_fn), current_frame().recorder
    flow = None if recorder is None else FlowRecorder(recorder, cond_fn, body_fn)
    with frame_with(is_in_loop=True):
        if (stream := current_frame().stream) is None:
            return body.finished(_run(flow, cond_fn, body, state))
        cond_fn, body_fn = streams.while_functions(stream, cond_fn, body)
        return body.finished(_run(flow, cond_fn, body_fn, (state, stream.key))[0])


def _run(flow: FlowRecorder | None, cond_fn: Any, body_fn: Any, state: Any) -> Any:
    state = with_tensors_for_numbers(state)
    if flow is not None:
        return flow.while_loop(cond_fn, body_fn, state)
    return _Loop(cond_fn, body_fn).run(state)


class _Loop:
    def __init__(self, cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any]) -> None:
        self.cond_fn, self.body_fn, self.supervisors = cond_fn, body_fn, Supervisors()
        # How the last predicate split the running examples. None if they all agreed.
        self.split: Split | None = None
        self.has_begun = False

    def run(self, state: Any) -> Any:
        outer = innermost_narrowing()
        while True:
            with filling():
                state = self._while_all_agree(state, outer)
            if self.split is None:
                return state
            diverge = functools.partial(self._diverge, self.split, state, outer)
            if (result := self.supervisors.diverging(self.split.true, diverge)) is not FAILED:
                return result

    def _step(self, state: Any) -> Any:
        return with_tensors_for_numbers(self.body_fn(state))

    def _while_all_agree(self, state: Any, within: Narrowing | None) -> Any:
        self.split = None
        while True:
            predicate = self.cond_fn(state)
            with no_function_modes():
                check(predicate, "the result of cond_fn")
            if not self.has_begun:
                state, self.has_begun = with_numbers_beside(state, predicate), True
            if (going := decide(predicate, self.supervisors, within)) is not True:
                self.split = going or None
                return state
            state = self._step(state)
            if current_frame().is_made_up:  # on made-up values, the loop may never end
                return state

    def _diverge(
        self, split: Split, state: Any, outer: Narrowing | None, record: BranchRecord
    ) -> Any:
        """Finish the loop once examples disagree. Whenever some stop, narrow to the rest."""
        active = unchanged(split.true, state)
        paths, draws = [active._replace(subset=split.false)], shared_draws(split.true)
        with draws or contextlib.nullcontext():
            while True:
                go_on = functools.partial(self._go_on, active, record)
                active = run_narrowed(active.subset, outer, record, go_on)
                if self.split is None:
                    break
                paths.append(active.part(self.split.false.positions))
                active = active.part(self.split.true.positions)
        if draws and draws.moved():
            forbid_later_draws(draws)
        return joined([*paths, active], outer, "state")

    def _go_on(self, active: Outcome, record: BranchRecord, narrowing: Narrowing) -> Any:
        pairs = zip(active.leaves, active.with_rows, strict=True)
        wrapped = {id(leaf): narrowing.wrap(leaf) for leaf, has_rows in pairs if has_rows}
        for leaf in itertools.compress(active.leaves, active.are_numbers):
            as_number(wrapped.get(id(leaf), leaf))
        state = active.spec.unflatten([wrapped.get(id(leaf), leaf) for leaf in active.leaves])
        state = self._while_all_agree(self._step(state), narrowing)
        if self.split is not None and self.split.true.levels != (narrowing.level.number,):
            # The predicate now also differs along another map, so nest a new loop in this level.
            state, self.split = self._diverge(self.split, state, narrowing, record), None
        return state
