"""Counters, marks and the choice of a device."""

import functools
import os

import pytest
import simulated
import torch

import treevmap

auto = functools.partial(treevmap.vmap, mode="auto")
may_loop = pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")

may_loop_in_torch = pytest.mark.filterwarnings("ignore:There is a performance drop")


def counted(func):
    """`func`, with the number of its calls in `.calls`."""

    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        return func(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


def chunk_length(tensor):
    """How many examples a mapped tensor stands for, inside a vectorized function."""
    functorch = torch._C._functorch
    return functorch.get_unwrapped(tensor).shape[functorch.maybe_get_bdim(tensor)]


def recording(sizes, func):
    """`func`, which appends the number of examples in each run to `sizes`."""

    def wrapper(x, *args):
        sizes.append(chunk_length(x))
        return func(x, *args)

    return wrapper


def identity(value):
    return value


# Some libraries that we test with need it too.
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)

IS_OLD_TORCH = torch.__version__ < "2.13"
DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # the default device of the whole suite
host_only = pytest.mark.skipif(DEVICE != "cpu", reason="it is about tensors on the host")
not_simulated = pytest.mark.skipif(DEVICE == "sim", reason="the simulated device lacks this")


def use_test_device():
    torch.set_num_threads(1)
    if DEVICE == "sim":
        simulated.install()
    if DEVICE != "cpu":
        torch.set_default_device(DEVICE)


def new_generator():
    return torch.Generator(DEVICE)


def stepwise(function):
    """A compiler that changes nothing. With it, a record runs op by op and not as a kernel."""
    return function
