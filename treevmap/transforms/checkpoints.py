"""`torch.utils.checkpoint` under our derivatives, and with `seed=`."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils import checkpoint

from treevmap.compat.replaceable import OTHER_CHECKPOINT, REENTRANT_CHECKPOINT
from treevmap.compat.tensors import requires_grad
from treevmap.runtime.frame import current_frame
from treevmap.runtime.installs import HIDDEN_CALLS
from treevmap.seeds.stream import with_the_same_draws
from treevmap.watch.storages import tensors_among


def _derivative() -> Any:
    return None if is_compiling() else current_frame().derivative


def _reentrant(original: Any) -> Any:
    """Its backward calls `backward()`, which no transform allows. The other kind does the same."""

    def apply(function: Callable[..., Any], keeps_draws: bool, *args: Any) -> Any:
        if _derivative() is None:
            return original.apply(with_the_same_draws(function, skips=1), keeps_draws, *args)
        if any(map(requires_grad, tensors_among(args))):
            return checkpoint.checkpoint(
                function, *args, use_reentrant=False, preserve_rng_state=keeps_draws
            )
        checkpoint.check_backward_validity(args)  # it warns that no gradient will flow
        with torch.no_grad():
            return function(*args)

    return types.SimpleNamespace(apply=apply)


def _where_it_can_recompute(original: Callable[..., Any]) -> Callable[..., Any]:
    def around_function(function: Any, *args: Any, **kwargs: Any) -> Any:
        if (derivative := _derivative()) is None or derivative.can_recompute():
            return original(with_the_same_draws(function), *args, **kwargs)
        return (_ for _ in range(1))  # torch calls the function between this one step and the end

    return around_function


@HIDDEN_CALLS.part
def _replace_names() -> None:
    HIDDEN_CALLS.replace(REENTRANT_CHECKPOINT, _reentrant)
    HIDDEN_CALLS.replace(OTHER_CHECKPOINT, _where_it_can_recompute)
