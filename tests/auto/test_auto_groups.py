"""Rows that disagree run in groups, or as a loop when there are too many."""

import contextlib

import numpy as np
import pytest
import torch
from auto_helpers import check
from oracle import loop
from support import auto, counted, may_loop
from torch import nn
from torch.func import grad
from torch.testing import assert_close

from treevmap import LoopFallbackWarning, OutputMismatchError, vmap

BIAS = torch.tensor([1.0, 2.0, 3.0])


def test_assigning_data_is_a_clear_error():
    def func(x):
        x.data = x * 2

    with pytest.raises(RuntimeError, match=r"assigning to \.data"):
        auto(func)(torch.ones(2))


def newton(a):
    x = a
    while (x * x - a).abs() > 1e-3 * a:
        x = (x + a / x) / 2
    return x


SPLITS = {
    "if": lambda v: v.sqrt() if v > 20 else -v,
    "while": newton,
    "int": lambda v: v * [1, 5, 7][int(v % 3)],
    "index": lambda v: v * [1, 5, 7][v.long() % 3],
    "item": lambda v: v * (v > 9).item(),
    "tolist": lambda v: v * sum((v > BIAS * 9).tolist()),
    "slice": lambda v: v * BIAS[: v.long() % 3].sum(),
    "size": lambda v: v * torch.ones(v.long() % 3).sum(),
    "equal": lambda v: v if torch.equal(v > 9, torch.tensor(True)) else v**2,
    "bare except": lambda v: swallow(lambda: v if v > 9 else v**2),
}


def swallow(func):
    with contextlib.suppress(BaseException):
        return func()
    return torch.zeros(())


@pytest.mark.parametrize("name", SPLITS)
def test_splits(name):
    func, x = counted(SPLITS[name]), (torch.rand(200) * 40 + 1).requires_grad_()
    got = auto(func)(x)
    assert 3 <= func.calls <= 14
    want = loop(func, x)
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in (got, want)])
    x = x.detach()
    assert_close(auto(grad(func))(x), loop(grad(func), x))
    assert_close(grad(auto(func, reduce="sum"))(x), loop(grad(func), x))


@may_loop
@pytest.mark.parametrize("shape", [(2, 9), (30, 3)])
def test_splits_under_nested_maps(shape):
    def inner(a, b):
        return (a + b if a > 0 else a * b) if b > 0 else (a if a > b else b)

    x, y = torch.randn(shape), torch.randn(shape[0])
    want = loop(lambda row, b: loop(lambda a: inner(a, b), row), x, y)
    assert_close(auto(auto(inner, (0, None)))(x, y), want)
    outer_only = auto(vmap(lambda a, b: a if b > 0 else -a, (0, None)))
    assert_close(outer_only(x, y), x * y.sign()[:, None])


def test_wasted_runs_are_bounded():
    @counted
    def func(n):
        steps = 0
        while n > steps:
            steps += 1
        return n * steps

    x = torch.arange(100)
    with pytest.warns(LoopFallbackWarning, match="too few examples"):
        assert_close(auto(func)(x), x * x)
    assert func.calls <= 120


def tensor_hook(x):
    y = x * 2
    y.register_hook(lambda g: g / g.norm())
    return y


def hooked_module(x):
    net = nn.Tanh()
    net.register_full_backward_hook(lambda module, grad_in, grad_out: (grad_in[0] / 2,))
    return net(x)


LOOPS = {
    "item": lambda x: x - x.min().item(),
    "numpy": lambda x: x * torch.as_tensor(np.sort(x.detach().cpu().numpy())),
    "tensor hook": tensor_hook,
    "module hook": hooked_module,
    "resize": lambda x: x.detach().clone().resize_(4)[:2] * x[0],
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops_warns_once_and_remembers(name):
    func, x = counted(LOOPS[name]), torch.randn(24, 3, requires_grad=True)
    mapped = auto(func, chunk_size=8)
    with pytest.warns(LoopFallbackWarning, match=r"test_auto_groups\.py:\d+: \w+") as warned:
        got = mapped(x)
        # The run that gave up does not count, as its graph holds the other rows too.
        assert func.calls == 25
        mapped(x)
    assert sum(w.category is LoopFallbackWarning for w in warned) == 1
    want = loop(func, x)
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in (got, want)])


def test_errors_are_not_hidden():
    def checked(x):
        if x > 2:
            raise KeyError("mine")
        return x

    x = torch.arange(5.0)
    with pytest.raises(KeyError, match="mine"):
        auto(checked)(x)
    with pytest.raises(RuntimeError, match="randomness"):
        auto(lambda v: torch.as_tensor(v.cpu().numpy()) + torch.rand(()))(x)
    with pytest.raises(RuntimeError, match="randomness"):
        auto(lambda v: torch.as_tensor(v.cpu().numpy()) + (torch.rand(()) if v == 2 else 0))(x)


@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_outputs_that_differ_name_the_path_and_both_shapes(mode):
    x = torch.tensor([[1.0, -1.0], [1.0, 1.0]])
    for func in (lambda r: {"y": r[r > 0]}, lambda r: {"y": r if r[1] > 0 else r[:1]}):
        with pytest.raises(OutputMismatchError, match=r"output\['y'\].*shape \[1\].*shape \[2\]"):
            vmap(func, mode=mode)(x)
    with pytest.raises(OutputMismatchError, match="output differs"):
        vmap(lambda r: r.sum().item(), mode=mode)(x)
    with pytest.raises(ValueError, match="output d"):
        vmap(torch.sum, out_dims=None, mode=mode)(x)


@pytest.mark.parametrize(
    "func",
    [
        lambda x: x[x > 0].exp().sum(),
        lambda x: x[x[:, 0] > 0].sum(0) + x[:, x[0] > 0].sum(),
        lambda x: (x > 0).nonzero().sum(0) + torch.where(x > 0)[1].sum(),
        lambda x: x.masked_select(x[0] > 0).cumsum(0).sum(),
        lambda x: x.detach().sign().unique().sum(),
        lambda x: sum(t.cumsum(0).sum() for t in (x > 0).long().unique(True, True, True)),
        lambda x: (x > 0).long().unique_consecutive(return_counts=True)[1].max(),
        lambda x: (y := x.clone(), y.__setitem__(y > 0, y[y > 0].flip(0)))[0],
    ],
)
def test_dynamic_shapes_group_the_rows(func):
    check(func, torch.randn(300, 2, 2), most=14)


def test_the_warning_names_the_remedy():
    with pytest.warns(LoopFallbackWarning, match=r"treevmap\.kernel"):
        auto(lambda x: torch.as_tensor(np.sort(x.cpu().numpy())))(torch.randn(4, 3))


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_a_hopeless_function_is_tried_only_now_and_then():
    def func(n):
        is_mapped.append(torch._C._functorch.is_batchedtensor(n))
        while n > 0:
            n = n - 1
        return n

    mapped, wasted = auto(func), []
    for _ in range(16):
        is_mapped = []
        mapped(torch.arange(60))
        wasted.append(any(is_mapped))
    assert wasted == [True, *[False] * 4, True, *[False] * 8, True, False]
