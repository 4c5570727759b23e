"""The state that torch keeps for each thread."""

from torch._C import _is_any_autocast_enabled as autocast_is_on
from torch._C._autograd import _top_saved_tensors_default_hooks

__all__ = ["autocast_is_on"]


def saved_tensor_hooks() -> object:
    return _top_saved_tensors_default_hooks(True)
