"""The plain loop that the tests compare against. It shares no code with treevmap."""

import os

import pytest
import simulated
import torch
from torch.testing import assert_close


def take(tree, dim, row):
    if dim is None:
        return tree
    if isinstance(tree, dict):
        dims = dim if isinstance(dim, dict) else dict.fromkeys(tree, dim)
        return {key: take(value, dims[key], row) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        dims = dim if isinstance(dim, (list, tuple)) else [dim] * len(tree)
        return type(tree)(take(v, d, row) for v, d in zip(tree, dims, strict=True))
    return tree.select(dim, row) if isinstance(tree, torch.Tensor) else tree


def stack(rows, dim=0):
    first = rows[0]
    if isinstance(first, dict):
        return {key: stack([row[key] for row in rows], dim) for key in first}
    if isinstance(first, (list, tuple)):
        return type(first)(stack(column, dim) for column in zip(*rows, strict=True))
    return torch.stack(list(rows), dim) if isinstance(first, torch.Tensor) else first


def loop(func, *args, in_dims=0, out_dims=0, size=None):
    dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
    if size is None:
        size = next(a.shape[d] for a, d in zip(args, dims, strict=True) if d is not None)
    return stack([func(*take(args, dims, row)) for row in range(size)], out_dims)


def assert_same(got, want, **tolerances):
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
        for key in want:
            assert_same(got[key], want[key], **tolerances)
    elif isinstance(want, (list, tuple)):
        for ours, theirs in zip(got, want, strict=True):
            assert_same(ours, theirs, **tolerances)
    elif isinstance(want, torch.Tensor):
        assert_close(got, want, **tolerances)
    else:
        assert got == want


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
