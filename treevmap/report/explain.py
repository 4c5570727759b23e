"""Listens to the calls in a `with` block, and sees what no event tells of."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import BATCHED, Op, key_named, ops_without_rule
from treevmap.compat.replaceable import TEXT_OF_WRAPPER
from treevmap.compat.transforms import current_level, is_batchedtensor, level_of
from treevmap.core.errors import span_of
from treevmap.core.events import Cause, listening, timed
from treevmap.report.table import Report
from treevmap.runtime.installs import EXPLAIN, RULES
from treevmap.runtime.level import level_numbered
from treevmap.watch.storages import tensors_among

_ADD_A_RULE = "Use other ops, or give it one with torch.library.register_vmap."


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Record this thread's maps. Printed, the report names the slow lines and their remedies.

    >>> import torch, treevmap
    >>> def fold(x):
    ...     return x if x > 0 else -x
    >>> with treevmap.explain() as report:
    ...     _ = treevmap.vmap(fold, mode="auto")(torch.tensor([1.0, -2, 3, -4]))
    >>> print(report)  # doctest: +ELLIPSIS
    vmap(fold) at ...
    ...split...examples disagree on a value that Python reads...
    """
    report = Report()
    RULES.install()  # first, so that the ops which it has rules for get no timer
    try:
        EXPLAIN.hold(report)
        with listening(report.add):
            yield report
    finally:
        EXPLAIN.release(report)


def _time_hidden_loop(op: Op) -> None:
    loop = torch.library.get_kernel(op, key_named(BATCHED))
    cause = Cause("", f"{op.name()} has no batching rule", _ADD_A_RULE)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_among((*args, *kwargs.values()))
        is_mapped = any(level_of(tensor) == current_level() for tensor in tensors)
        with timed("hidden loop", cause) if is_mapped else contextlib.nullcontext():
            return loop.call_boxed(keys, *args, **kwargs)

    EXPLAIN.add_kernel(op, BATCHED, kernel)


def _with_examples(original: Callable[..., str]) -> Callable[..., str]:
    def text_of(tensor: Tensor, **options: Any) -> str:
        level = level_numbered(level_of(tensor)) if is_batchedtensor(tensor) else None
        text = original(tensor, **options)
        return text if level is None else f"examples {span_of(level.examples()[0])}: {text}"

    return text_of


@EXPLAIN.part
def _install() -> None:
    EXPLAIN.replace(TEXT_OF_WRAPPER, _with_examples)
    for op in [*ops_without_rule(prefix="")]:
        _time_hidden_loop(op)
