"""Stops the user's Python code before it changes something that outlives the run."""

import collections
import contextlib
import dis
import functools
import itertools
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from treevmap.compat.transforms import physical
from treevmap.runtime.lines import is_user_file

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_METHODS = {"append", "extend", "insert", "pop", "popleft", "remove", "clear", "update", "put"}
_METHODS |= {"appendleft", "setdefault", "discard"}
_COLLECTIONS, _CHANGING = (list, dict, set, collections.deque), {*_METHODS, "add"}
_FETCHES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "BINARY_SUBSCR", "FOR_ITER")
_PADDING = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")
_JOINED = re.compile("(.+)_((?:LOAD|STORE)_FAST.*)")
_BUILTINS = {"print", "write", "input", "random", "getrandbits"}


class SideEffect(BaseException):
    """It is no `Exception`, so that the user's code does not catch it."""


class _Change(NamedTuple):
    """An assignment into `name`, or a call of a changing method of it."""

    name: str | None  # None if the code changes a part of something, as in `a.b[c] = d`
    is_attribute: bool = False


class _Reading(NamedTuple):
    changes: list[_Change]  # of what the code has not made itself
    settled: set[int]  # the offsets of calls on what it has made, or that `changes` covers


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _steps_of(code: CodeType) -> Iterator[dis.Instruction]:
    """Python 3.13 joins two steps on locals into one, which has only the first's position."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    loads = {_start(step) for step in steps if step.opname.startswith("LOAD_")}
    for index, step in enumerate(steps):
        if not (joined := _JOINED.fullmatch(step.opname)):
            yield step
            continue
        # The second is the name that a later step starts at, if no other load starts there.
        later = (s for s in steps[index:] if "ATTR" in s.opname or s.opname in _STORES)
        user = next(later, step)
        positions = None if _start(user) in loads else user.positions
        yield step._replace(opname=joined[1], argval=step.argval[0])
        yield step._replace(opname=joined[2], argval=step.argval[1], positions=positions)


def _own_names(code: CodeType, steps: list[dis.Instruction]) -> set[str]:
    """Its locals, but for parameters and for those that it binds to an existing object."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parameters = parameters[code.co_name in ("__init__", "__post_init__") :]  # `self` is new there
    aliases = {
        step.argval
        for before, step in itertools.pairwise(steps)
        if step.opname in ("STORE_FAST", "STORE_DEREF") and before.opname.startswith(_FETCHES)
    }
    return {*code.co_varnames, *code.co_cellvars} - {*parameters} - aliases


@functools.lru_cache(1024)
def _read(code: CodeType) -> _Reading | None:
    """None for the code of a library."""
    if not is_user_file(code.co_filename) or code.co_filename.startswith((*_LIBRARIES, "<frozen")):
        return None
    steps = [*_steps_of(code)]
    own, reading = _own_names(code, steps), _Reading([], set())
    # The steps of `a.b[c]` or `a.b(c)` all start at the same place in the source as the name `a`.
    chains: dict[object, list[dis.Instruction]] = collections.defaultdict(list)
    for before, step in itertools.pairwise(steps):
        kind, chain = step.opname, chains[_start(step)]
        root = str(chain[0].argval) if chain else None
        is_method = kind in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _METHODS
        if kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and step.argval in code.co_freevars):
            reading.changes.append(_Change(None))
        elif root in own or (kind == "CALL" and len(chain) == 2 and chain[1].argval in _METHODS):
            reading.settled.add(step.offset)
        elif is_method or kind in _STORES:
            reading.changes.append(_Change(root if len(chain) == 1 else None, "ATTR" in kind))
        elif kind == "CALL" and len(chain) == 1:
            advances = root == "next" and before.opname != "CALL"  # `next(f())` has a new iterator
            if advances or root == "setattr":
                reading.changes.append(_Change(None))
        if chain or kind.startswith("LOAD_"):
            chain.append(step)
    return reading


def _is_harmless(change: _Change, frame: FrameType, inputs: Sequence[Tensor]) -> bool:
    """Whether it writes to a tensor, which the journal sees, or to a container of the example."""
    target = change.name and frame.f_locals.get(change.name, frame.f_globals.get(change.name))
    if isinstance(target, Tensor):
        return not change.is_attribute
    return _holds_any(target, inputs, depth=3)


def _holds_any(tree: object, inputs: Sequence[Tensor], depth: int) -> bool:
    if isinstance(tree, Tensor):
        return any(physical(tree) is tensor for tensor in inputs)
    if isinstance(tree, Mapping):
        children = [*tree.values()]
    elif is_dataclass(tree):
        children = [getattr(tree, field.name, None) for field in fields(tree)]
    else:
        return False
    return depth > 0 and any(_holds_any(child, inputs, depth - 1) for child in children)


def _before_each_call(inputs: Sequence[Tensor], frame: FrameType, event: str, called: Any) -> None:
    if event == "c_call" and called.__name__ in _BUILTINS:
        raise SideEffect
    if (reading := _read(frame.f_code)) is None:
        return
    if event == "call" and not all(_is_harmless(c, frame, inputs) for c in reading.changes):
        raise SideEffect
    # Only the running call tells a set's `add` from a tensor's, or shows a stored `log.append`.
    is_open = event == "c_call" and frame.f_lasti not in reading.settled
    if is_open and isinstance(called.__self__, _COLLECTIONS) and called.__name__ in _CHANGING:
        raise SideEffect


@contextlib.contextmanager
def refusing_side_effects(inputs: Sequence[Tensor]) -> Iterator[None]:
    """Raises `SideEffect` in place of calling such code. It errs on the side of raising.

    `inputs` are the run's own views of its rows, so a container that holds one ends with the run.
    """
    before = sys.getprofile()
    if before is not None and getattr(before, "func", None) is not _before_each_call:
        raise SideEffect  # a profiler that is replaced cannot be put back
    try:
        sys.setprofile(functools.partial(_before_each_call, inputs))
        yield
    finally:
        sys.setprofile(before)
