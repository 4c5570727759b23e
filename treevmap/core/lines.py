"""Tells the user's lines from ours and torch's."""

import contextlib
import dis
import functools
import os
import sys
import traceback
import warnings
from types import CodeType, FrameType, TracebackType

import torch

_RAISE = dis.opmap["RAISE_VARARGS"]
_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_CODE = os.path.dirname(torch.__file__) + os.sep
_STANDARD_CODE = os.path.dirname(contextlib.__file__) + os.sep


@functools.cache
def is_user_file(filename: str) -> bool:
    return not filename.startswith((_OWN_CODE, _TORCH_CODE, contextlib.__file__))


def is_library_file(filename: str) -> bool:
    return any(folder in filename for folder in ("site-packages", "dist-packages"))


def is_framework_file(filename: str) -> bool:
    """Whether it belongs to Python, torch, tensordict or treevmap, which all know about vmap."""
    if filename.startswith((_OWN_CODE, _TORCH_CODE, "<frozen ")):
        return True
    if is_library_file(filename):
        return f"-packages{os.sep}tensordict{os.sep}" in filename
    return filename.startswith(_STANDARD_CODE)


def is_raised_by_user(error: BaseException) -> bool:
    """Whether `error` comes from a `raise` in the user's code, and not from an op that it calls."""
    return error.__traceback__ is not None and is_user_raise(error.__traceback__)


def is_user_raise(path: TracebackType) -> bool:
    while path.tb_next is not None:
        path = path.tb_next
    code = path.tb_frame.f_code
    return is_user_file(code.co_filename) and code.co_code[path.tb_lasti] == _RAISE


def is_unconditional(error: BaseException) -> bool:
    """Whether the user's code reached its `raise` without a branch, so any example would raise."""
    steps: list[tuple[CodeType, int]] = []
    step = error.__traceback__
    while step is not None:
        if steps or is_user_file(step.tb_frame.f_code.co_filename):
            steps.append((step.tb_frame.f_code, step.tb_lasti))
        step = step.tb_next
    return is_raised_by_user(error) and all(
        is_user_file(code.co_filename)
        and not code.co_exceptiontable
        and {*code.co_code[:last:2]}.isdisjoint(dis.hasjrel)
        for code, last in steps
    )


def warn_user(warning: Warning) -> None:
    """Warn at the line that called the mapped function."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        level, frame = level + 1, frame.f_back
    warnings.warn(warning, stacklevel=level)


def user_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return "?" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def line_of(error: BaseException) -> str:
    """The last line of the user's code that `error` has passed."""
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    found = [f"{name}:{line}" for name, line in frames if is_user_file(name)]
    return found[-1] if found else user_line()
