"""In auto mode, the function sees the errors of a loop, and no others."""

import contextlib

import pytest
import torch
from oracle import loop
from support import auto, host_only, may_loop
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

from treevmap import vmap


@may_loop
def test_an_argument_that_only_a_loop_refuses(chunk_size):
    def func(v, s):
        try:
            return v.add(v, alpha=s)
        except Exception:
            return v

    v, s = torch.randn(3, 3), torch.rand(3, requires_grad=True) * 1
    assert_close(auto(func, chunk_size=chunk_size)(v, s), loop(func, v, s))


def test_a_refusal_cannot_be_swallowed():
    def func(v):
        with contextlib.suppress(RuntimeError):
            v.data = v * 2
        return v

    with pytest.raises(RuntimeError, match=r"assigning to \.data"):
        auto(func)(torch.ones(3))


@may_loop
@pytest.mark.parametrize(
    "write",
    [
        lambda v: v.sub_(v[0]),
        lambda v: v.sub_(v[v.argmax()]),
        lambda v: v[1:].add_(v[:-1]),
        lambda v: v.__setitem__(slice(1, None), v[:-1]),
    ],
)
def test_a_write_that_overlaps_its_operand_raises_as_in_a_loop(write):
    def func(v):
        write(v := v * 1)
        return v

    for call in (auto(func), lambda x: loop(func, x)):
        with pytest.raises(RuntimeError, match="single memory location"):
            call(torch.randn(4, 3))


def test_a_kept_tensor_under_grad():
    kept = []
    mapped = auto(lambda r: kept.append(r * 0) or r * 3)
    assert torch.func.grad(lambda x: mapped(x).sum())(torch.randn(4)).tolist() == [3] * 4


def scanned(v):
    from torch._higher_order_ops import scan

    return scan(lambda c, x: (c + x, c * 1), v * 1, torch.arange(3.0))[1]


@host_only
@may_loop
@pytest.mark.filterwarnings("ignore:flex_attention")
@pytest.mark.parametrize("mode", ["auto", "loop"])
@pytest.mark.parametrize(
    "func",
    [
        lambda v: torch.while_loop(lambda t: t > 1, lambda t: (t / 3,), (v,))[0],
        lambda v: torch.cond(v > 5, torch.sin, torch.cos, (v,)),
        scanned,
        lambda v: flex_attention(*[v * torch.eye(4)[None, None]] * 3),
    ],
)
def test_higher_order_ops_of_torch(func, mode):
    x = torch.tensor([3.0, 30.0])
    assert_close(vmap(func, mode=mode)(x), loop(func, x))
