"""Why a vectorized run went on with its first example alone."""

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Final

from torch import Tensor

from treevmap.core.lines import is_user_file

KERNEL = "Wrap that code in treevmap.kernel(...) to loop over it alone."
FLOW = "An if or a while stays vectorized as treevmap.cond or treevmap.while_loop."


@dataclass(slots=True, eq=False)
class Stop:
    place: Final[str]  # the user's line
    reason: Final[str]
    remedy: Final[str] = ""
    labels: Final[Tensor | None] = None  # one for each row: those with equal ones can run together
    redo: Final[tuple[int, ...]] = ()  # the positions of calls that must be made with more care
    may_pass: Final[bool] = False  # whether later rows may get past it, as after a lazy set-up
    is_ragged: Final[bool] = False  # it read an entry that differs in shape, or a string


class Stopped(Exception):
    """Leaves the handling of one torch call, which is then made again for one example."""


def user_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return "?" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def first_sentence(error: BaseException) -> str:
    text = " ".join(str(error).split()).split(". ")[0]
    return f"{type(error).__name__}: {text.rstrip('.')}"
