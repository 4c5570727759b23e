"""`scan`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from treevmap.api import vmap
from treevmap.compat.dispatch import no_function_modes
from treevmap.compat.transforms import is_batched
from treevmap.containers.flatten import flatten
from treevmap.core.errors import Problem, shorten
from treevmap.core.frame import current_frame, frame_with
from treevmap.flow import streams
from treevmap.flow.numbers import NumberTensor, with_tensors_for_numbers
from treevmap.flow.paths import check, enter_flow
from treevmap.flow.promotion import Body, meeting_each_other
from treevmap.flow.recorded import FlowRecorder
from treevmap.options import check_count, check_flag
from treevmap.pipeline.bind.restack import stack_trees
from treevmap.pipeline.bind.unstacked import Unstacked
from treevmap.watch.filling import filling

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")


def scan(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Y]:
    """`carry, y = f(carry, x)` for each `x` along dim 0 of `xs`. Gives the last carry and all `y`.

    >>> import torch, treevmap
    >>> def running_sum(xs):
    ...     return treevmap.scan(lambda total, x: (total + x, total + x), 0, xs)
    >>> treevmap.vmap(running_sum)(torch.tensor([[1, 2, 3], [4, 5, 6]]))[1].tolist()
    [[1, 3, 6], [4, 9, 15]]

    Under `vmap(..., compile=True)`, `f` is compiled once for all steps.

    Args:
        f: One step. The carry, `x` and `y` can be any container, and `y` may be None.
        init: The first carry. Python numbers in it, and in `y`, become tensors.
        xs: A tensor or container with the steps along dim 0. With None, `f` gets None.
        length: The number of steps, if there is no `xs`.
        reverse: Go from the last `x` to the first. Each `y` stays at the position of its `x`.
    """
    result: tuple[Carry, Any] = enter_flow("scan", _scan, f, init, xs, length, reverse)
    return result


def _scan(f: Any, init: Any, xs: Any, length: int | None, reverse: bool) -> tuple[Any, Any]:
    check(None, "", f=f)
    check_flag("reverse", reverse)
    if xs is None and length is None:
        raise Problem("it needs xs, or the number of steps as length.", TypeError)
    steps = Unstacked(
        lambda xs: xs, xs, 0, None if length is None else check_count("length", length, 0)
    )
    carry = with_tensors_for_numbers(init, steps.tensors)

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        result = f(carry, x)
        if type(result) is not tuple or len(result) != 2:
            raise Problem(
                f"f must return a tuple (carry, y), not {shorten(repr(result))}. If a step has no "
                "output, return (carry, None).",
                TypeError,
            )
        carry, y = result
        y = y if y is None else with_tensors_for_numbers(y, steps.tensors)
        return with_tensors_for_numbers(carry), y

    body = Body(step, has_output=True)
    if (stream := current_frame().stream) is None:
        return _run(f, body, carry, xs, steps, reverse)
    (carry, _), ys = _run(
        f, streams.scan_step(stream, body), (carry, stream.key), xs, steps, reverse
    )
    return carry, ys


def _run(
    f: Any, step: Any, carry: Any, xs: Any, steps: Unstacked, reverse: bool
) -> tuple[Any, Any]:
    with frame_with(is_in_loop=True):
        if not steps.size:  # as for an empty batch, a made-up step shows what `y` is like
            ys_of = vmap(lambda x: step(carry, x)[1], randomness="different", batch_size=0)
            return carry, ys_of(xs)
        recorder = current_frame().recorder
        if recorder is not None and steps.size > 1 and steps.has_only_tensors():
            return FlowRecorder(recorder, f).scan(step, carry, steps, reverse)
        order = -1 if reverse else 1
        ys: list[Any] = []
        # `filling` lets a step write batched values in place to an unbatched tensor. It is needed
        # only if the carry has such a tensor.
        lacks_rows = any(
            type(t) is not NumberTensor and not is_batched(t) for t in flatten(carry)[0]
        )
        for x in steps.each()[::order]:
            if lacks_rows and not ys:
                with filling():
                    carry, y = step(carry, x)
            else:
                carry, y = step(carry, x)
            ys.append(y)
        return carry, _stacked(ys[::order])


def _stacked(ys: Sequence[Any]) -> Any:
    """A faster `stack_trees`. Only irregular outputs go to that one, which reads step by step."""
    try:
        return _stacked_columns(ys)
    except _Irregular:
        return stack_trees(meeting_each_other(ys), 0, "y")


class _Irregular(Exception):
    """The steps' outputs are not plain containers of tensors that agree."""


def _stacked_columns(ys: Sequence[Any]) -> Any:
    first, kinds = ys[0], {*map(type, ys)}
    if kinds == {type(None)}:
        return None
    if kinds <= {Tensor, NumberTensor}:
        with no_function_modes():
            are_alike = len({(y.shape, y.dtype) for y in ys}) == 1
        if are_alike:
            return torch.stack([*ys])
    if kinds in ({tuple}, {list}) and len({*map(len, ys)}) == 1:
        return type(first)(map(_stacked_columns, zip(*ys, strict=True)))
    if kinds == {dict} and all(y.keys() == first.keys() for y in ys):
        return {key: _stacked_columns([y[key] for y in ys]) for key in first}
    raise _Irregular
