"""`torch.utils.checkpoint` in a map, under our derivatives, and with `seed=`."""

import contextlib
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils import checkpoint

from treevmap.compat.dispatch import function_modes, only_function_modes
from treevmap.compat.replaceable import (
    CHECKPOINTS_UNDER_TRANSFORMS,
    OTHER_CHECKPOINT,
    REENTRANT_CHECKPOINT,
)
from treevmap.compat.tensors import requires_grad
from treevmap.compat.transforms import current_level, outside_transforms, running_maps
from treevmap.core.frame import current_frame, in_new_frame, is_in_call
from treevmap.core.installs import RULES
from treevmap.core.level import Level
from treevmap.core.switches import with_dtype_rules
from treevmap.seeds.stream import with_the_same_draws
from treevmap.watch.interception import applying_in_calls, current_derivative
from treevmap.watch.storages import tensors_among


def _is_recording() -> bool:
    """Whether `compile=` is recording. A compiled loop recomputes, so needs no checkpoint."""
    return current_frame().recorder is not None


def _is_in_plain_maps() -> bool:
    """Whether backward could reopen the running maps. It cannot for branches and auto mode."""
    is_plain = len(running_maps()) == current_level() and not function_modes()
    return is_plain and CHECKPOINTS_UNDER_TRANSFORMS


def _in_these_maps(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to run in new vmap levels that have the numbers of those running now.

    Its batched tensors stay valid, since one works in any level that has its number.
    """
    maps = running_maps()

    def in_levels(args: Any, kwargs: Any) -> None:
        with outside_transforms(), contextlib.ExitStack() as stack:
            for _, size, randomness in maps:
                stack.enter_context(Level(size, randomness))
            function(*args, **kwargs)

    return lambda *args, **kwargs: in_new_frame(True, in_levels, args, kwargs)


def _reentrant(original: Any) -> Any:
    """Replace a reentrant checkpoint, whose `backward()` transforms forbid, with the other kind."""

    def apply(function: Callable[..., Any], keeps_draws: bool, *args: Any) -> Any:
        if current_derivative() is None and current_level() is None and not _is_recording():
            return original.apply(with_the_same_draws(function, skips=1), keeps_draws, *args)
        if any(map(requires_grad, tensors_among(args))):
            return checkpoint.checkpoint(
                function, *args, use_reentrant=False, preserve_rng_state=keeps_draws
            )
        checkpoint.check_backward_validity(args)  # it warns that no gradient will flow
        with torch.no_grad():
            return function(*args)

    return applying_in_calls(original, apply)


def _where_it_can_recompute(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap torch's checkpoint generator. The function runs between its one `yield` and its end."""

    def around_function(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not ((derivative := current_derivative()) or is_in_call()):
            return original(function, *args, **kwargs)
        if derivative is None and current_level() is None and not _is_recording():
            return original(with_the_same_draws(function), *args, **kwargs)
        can_recompute = _is_in_plain_maps() if derivative is None else derivative.can_recompute()
        if not can_recompute or _is_recording() or _is_in_functional_call():
            return (_ for _ in range(1))
        if derivative is None:
            return original(_in_these_maps(with_the_same_draws(function)), *args, **kwargs)
        modes = function_modes() if derivative.level else []

        def recompute(*args: Any, **kwargs: Any) -> None:
            """Restore the parameters and function modes that forward had. Backward lacks both."""
            with only_function_modes(modes) if modes else contextlib.nullcontext():
                derivative.tree.with_parameters(
                    derivative.inputs, lambda: function(*args, **kwargs)
                )

        steps = original(with_the_same_draws(with_dtype_rules(recompute)), *args, **kwargs)
        return _without_early_stop(steps) if modes else steps

    return around_function


def _without_early_stop(steps: Generator[None, None, None]) -> Iterator[None]:
    """Turn off early stopping, which raises from an op. A mode would take that for a failure."""
    with contextlib.closing(steps):
        with checkpoint.set_checkpoint_early_stop(False):
            next(steps)
        yield
        yield from steps


def _is_in_functional_call() -> bool:
    """Whether `functional_call` is running. It removes its tensors before backward recomputes."""
    code = torch.func.functional_call.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


@RULES.part
def _replace_names() -> None:
    RULES.replace(REENTRANT_CHECKPOINT, _reentrant)
    RULES.replace(OTHER_CHECKPOINT, _where_it_can_recompute)
