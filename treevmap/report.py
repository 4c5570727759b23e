"""`explain`: listens to the calls in a `with` block, and reports where their time went."""

import collections
import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.operators import BATCHED, Op, key_named, ops_without_rule
from treevmap.compat.replaceable import TEXT_OF_WRAPPER
from treevmap.compat.transforms import current_level, is_batchedtensor, level_of
from treevmap.core.errors import shorten, span_of
from treevmap.core.events import Call, Cause, Event, listening, timed
from treevmap.core.installs import EXPLAIN, RULES
from treevmap.core.level import level_numbered
from treevmap.core.lines import is_user_file
from treevmap.watch.storages import tensors_among

# ---------------------------------------------------------------- table
# Adds up events by function and by line, and prints them.

_MOST_SHOWN = 8  # the report shows this many functions, and this many lines for each


@dataclass
class _Total:
    cause: Cause  # that of the slowest event, since one line can run several ops
    count: int = 0
    examples: int = 0
    seconds: float | None = None
    slowest: float = 0

    def add(self, event: Event) -> None:
        self.count += 1
        self.examples += len(event.examples)
        if event.seconds is not None:
            self.seconds = (self.seconds or 0) + event.seconds
            if event.seconds > self.slowest:
                self.cause, self.slowest = event.cause, event.seconds


@dataclass
class _Function:
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    seconds: float = 0
    lines: dict[tuple[str, str], _Total] = field(default_factory=dict)  # by kind and place

    def rows(self) -> Iterator[str]:
        counts = self.counts
        summary = [_count(counts[word], word) for word in ("call", "example", "chunk", "run")]
        if counts["compiled"]:
            summary.append(f"{_count(counts['compiled'], 'chunk')} compiled")
        yield f"  {', '.join(summary)}, {_duration(self.seconds)}"
        lines = sorted(self.lines.items(), key=lambda item: -(item[1].seconds or 0))
        places = {key: _short(key[1]) for key, _ in lines[:_MOST_SHOWN]}
        width = max(map(len, places.values()), default=0)
        if lines:
            yield f"  {'line':{width}}  {'what':14}  {'times':>7}  {'examples':>10}  {'time':>8}"
        for key, total in lines[:_MOST_SHOWN]:
            time = "" if total.seconds is None else _duration(total.seconds)
            figures = f"{total.count:7,}  {total.examples:10,}  {time:>8}"
            yield f"  {places[key]:{width}}  {key[0]:14}  {figures}".rstrip()
            yield f"      {shorten(total.cause.reason)}. {total.cause.remedy}".rstrip()
        if len(lines) > _MOST_SHOWN:
            yield f"  and {_count(len(lines) - _MOST_SHOWN, 'more line')}"


class Report:
    """What `explain` yields, for printing. It grows with functions and lines, not with calls."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._functions: dict[str, _Function] = collections.defaultdict(_Function)
        # For each running call, the range of example numbers that its chunks have covered so far.
        self._spans: dict[Call, tuple[int, int]] = {}

    def add(self, event: Event) -> None:
        call, kind, numbers = event.call, event.kind, event.examples
        if call is None or call.thread != self._thread:
            return
        where = ", inside another map" * call.is_inner  # the outer map's time includes this one's
        function = self._functions[f"{call.title}{_defined_at(call.func)}{where}"]
        function.counts[kind] += 1
        # Count by range: a ragged example is in two chunks, the call's and its group's.
        if kind == "chunk" and numbers:
            first, end = self._spans.get(call, (numbers[0], 0))
            self._spans[call] = min(first, numbers[0]), max(end, numbers[-1] + 1)
        elif kind == "call":
            first, end = self._spans.pop(call, (0, 0))
            function.counts["example"] += end - first
            function.seconds += event.seconds or 0
        elif event.cause.reason:
            function.counts["run"] += len(numbers) if kind == "loop" else 0
            function.lines.setdefault((kind, event.cause.place), _Total(event.cause)).add(event)

    def __repr__(self) -> str:
        functions = sorted(self._functions.items(), key=lambda item: -item[1].seconds)
        parts = ["\n".join([title, *found.rows()]) for title, found in functions[:_MOST_SHOWN]]
        if len(functions) > _MOST_SHOWN:
            parts.append(f"and {_count(len(functions) - _MOST_SHOWN, 'faster function')}")
        return "\n\n".join(parts) or "No mapped function was called."


def _defined_at(func: object) -> str:
    while isinstance(func, functools.partial):
        func = func.func
    code = getattr(inspect.unwrap(func), "__code__", None)  # type: ignore[arg-type]
    if code is None or not is_user_file(code.co_filename):
        return ""
    return f" at {_short(code.co_filename)}:{code.co_firstlineno}"


def _short(place: str) -> str:
    """The file's name, and that of its folder."""
    return os.sep.join(place.split(os.sep)[-2:])


def _count(number: int, word: str) -> str:
    return f"{number:,} {word}{'s' * (number != 1)}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


# ---------------------------------------------------------------- explain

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
    RULES.install()  # first, so that ops with a treevmap rule are not timed as hidden loops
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
