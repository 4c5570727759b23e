"""Ctrl-C at any moment leaves torch as the call found it."""

import functools
import gc
import itertools
import sys
import threading

import pytest
import torch
from support import DEVICE

from treevmap import cond, vmap
from treevmap.core.frame import current_frame


def ambient():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._C._functorch.maybe_current_level(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._is_torch_function_all_disabled(),
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch.autograd.function.custom_function_call,
        torch._functorch.eager_transforms._autograd_grad,
        current_frame(),
    )


def interrupted_at(moment, run):
    """Whether `run` got as far as its line number `moment`, where it is interrupted."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if frame.f_globals is vars(functools):  # cached_property has a lock that we cannot reach
            return None
        if event == "line" and next(lines) == moment:
            raise KeyboardInterrupt
        return trace

    found = ambient()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        assert ambient() == found, moment
    finally:
        sys.settrace(None)
    assert ambient() == found, moment
    return next(lines) > moment


def branch(r):
    with torch.no_grad():
        r.add_(0)
    return r.sin() if r > 0 else r.cos()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
@pytest.mark.parametrize(
    ("func", "options", "stride"),
    [
        (torch.sin, {}, 1),
        (torch.sin, {"chunk_size": 2, "randomness": "same", "checkpoint": True}, 1),
        (torch.sin, {"chunk_size": "auto", "reduce": "sum"}, 1),
        (branch, {"mode": "loop"}, 1),
        (branch, {"mode": "auto"}, 3),
        (lambda r: cond(r > 0, torch.sin, torch.cos, r), {"mode": "auto"}, 3),
    ],
)
def test_every_moment(func, options, stride):
    x = torch.tensor([1.0, -1.0, 2.0], requires_grad=True)
    want = vmap(func, **options)(x)
    gc.disable()
    try:
        for moment in itertools.count(0, stride):
            if not interrupted_at(moment, lambda mapped=vmap(func, **options): mapped(x)):  # noqa: B008
                break
    finally:
        gc.enable()
    assert moment > 50
    results = []  # from another thread, which a lock that was left held would stop
    thread = threading.Thread(target=lambda: results.append(vmap(func, **options)(x)), daemon=True)
    thread.start()
    thread.join(60)
    torch.testing.assert_close(results, [want])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_default_device_survives():
    with torch.device(DEVICE):
        test_every_moment(torch.sin, {"chunk_size": 2, "checkpoint": True}, 3)
