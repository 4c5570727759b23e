"""A check and a program that the tests of mode="auto" share."""

import torch
from oracle import loop
from support import auto, counted
from torch.testing import assert_close


def check(func, *batches, most=1, weights=(), **tolerances):
    func = counted(func)
    got = auto(func)(*batches)
    assert func.calls <= most, f"{func.calls} runs, but at most {most} are allowed"
    want = loop(func, *batches)
    assert_close(got, want, **tolerances)
    if weights:
        assert_close(*[torch.autograd.grad(y.square().sum(), weights) for y in (got, want)])


def through_views(x):
    m = torch.zeros(2, 3)
    row = m[0]
    m[0] += x
    m[1][2] = x[0] ** 2
    return m + row
