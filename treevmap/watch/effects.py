"""Stops the user's Python code before it changes something that outlives the run."""

import contextlib
import dis
import functools
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from treevmap.runtime.lines import is_user_file

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_METHODS = {"append", "extend", "insert", "pop", "popleft", "remove", "clear", "update", "put"}
_METHODS |= {"add", "setdefault"}
_BUILTINS = {"print", "write", "input", "random", "getrandbits"}


class SideEffect(BaseException):
    """It is no `Exception`, so that the user's code does not catch it."""


@functools.lru_cache(1024)
def _may_have_effects(code: CodeType) -> bool:
    """Whether it assigns to, or calls a changing method of, what is not one of its own locals."""
    if not is_user_file(code.co_filename) or code.co_filename.startswith((*_LIBRARIES, "<frozen")):
        return False
    steps = [*dis.get_instructions(code)]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parameters = parameters[code.co_name in ("__init__", "__post_init__") :]  # `self` is new there
    own = {*code.co_varnames, *code.co_cellvars} - {*parameters}

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    # `a.b[c]` starts at the same place in the source as the name `a`.
    of_own = {start(s) for s in steps if s.opname.startswith("LOAD_") and str(s.argval) in own}
    for step in steps:
        name = step.opname
        if name == "STORE_GLOBAL" or (name == "STORE_DEREF" and step.argval in code.co_freevars):
            return True
        is_method = name in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _METHODS
        if (is_method or name in _STORES) and start(step) not in of_own:
            return True
    return "next" in code.co_names or "setattr" in code.co_names


def _before_each_call(frame: FrameType, event: str, called: Any) -> None:
    if event == "call" and _may_have_effects(frame.f_code):
        raise SideEffect
    if event == "c_call" and called.__name__ in _BUILTINS:
        raise SideEffect


@contextlib.contextmanager
def refusing_side_effects() -> Iterator[None]:
    """Raises `SideEffect` in place of calling such code. It errs on the side of raising."""
    if (before := sys.getprofile()) not in (None, _before_each_call):
        raise SideEffect  # a profiler that is replaced cannot be put back
    try:
        sys.setprofile(_before_each_call)
        yield
    finally:
        sys.setprofile(before)
