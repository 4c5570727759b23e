"""The plain loop that the tests compare against. It shares no code with treevmap."""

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
