"""What a distribution had found when its check of values failed."""

import traceback
from typing import NamedTuple

from torch import Tensor
from torch.distributions import Distribution

_CHECKS = (Distribution.__init__.__code__, Distribution._validate_sample.__code__)


class FailedCheck(NamedTuple):
    subject: str  # such as "the parameter loc of Normal"
    constraint: object
    value: Tensor
    valid: Tensor


def failed_check(error: BaseException) -> FailedCheck | None:
    """The check that raised `error`, or whose message could not be made, from its variables."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for check, callee in zip(frames, [*frames[1:], None], strict=True):
        if check.f_code not in _CHECKS or "valid" not in (found := check.f_locals):
            continue
        # Only the message turns objects into text.
        if callee is None or callee.f_code.co_name in ("__format__", "__repr__"):
            subject = f"the parameter {found['param']}" if "param" in found else "a sample"
            constraint = found.get("constraint", found.get("support"))
            owner = type(found["self"]).__name__
            return FailedCheck(f"{subject} of {owner}", constraint, found["value"], found["valid"])
    return None
