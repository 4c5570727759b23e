"""Autograd inside a function that auto mode runs."""

import copy
import functools

import pytest
import torch
from auto_helpers import check
from oracle import loop
from support import auto, counted, may_loop
from torch import nn
from torch.testing import assert_close

import treevmap
from treevmap import LoopFallbackWarning


def test_requires_grad_reads_as_in_the_loop():
    mapped = auto(lambda x: x * 2 if x.requires_grad else x)
    assert mapped(torch.ones(2, requires_grad=True)).tolist() == [2, 2]
    assert mapped(torch.ones(2)).tolist() == [1, 1]


@may_loop
def test_members_report_their_own_autograd_state():
    members = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
    flags = auto(lambda m: torch.tensor(m.weight.requires_grad))
    with torch.no_grad():
        assert flags(members).tolist() == [True] * 3
        members[1].weight.grad = torch.full((1, 1), 5.0)
        got = auto(lambda m: m.weight * 0 if m.weight.grad is None else m.weight.grad)(members)
    assert got.flatten().tolist() == [0, 5, 0]
    members[0].requires_grad_(False)
    assert flags(members).tolist() == [False, True, True]


def network():
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double()


@pytest.mark.parametrize("start", [torch.clone, torch.detach, lambda x: x])
@pytest.mark.parametrize("branches", [False, True])
def test_a_laplacian_and_its_backward(start, branches):
    net = network()

    def laplacian(x):
        x = start(x).requires_grad_()
        y = net(x).sum()
        (slope,) = torch.autograd.grad(y * y if branches and x[0] > 0 else y, x, create_graph=True)
        return sum(torch.autograd.grad(slope[i], x, create_graph=True)[0][i] for i in range(2))

    x = torch.randn(20, 2).double()
    check(laplacian, x, most=3 if branches else 1, weights=[net[0].weight, net[2].weight])
    assert not x.requires_grad


@pytest.mark.parametrize("branches", [False, True])
def test_backward_and_grad_attributes(branches, chunk_size):
    def descend(net, x):
        x = x.clone().requires_grad_()
        for _ in range(2):
            assert x.is_leaf and x.grad is None
            net(x).sum().backward()
            with torch.no_grad():
                x -= x.grad * (2 if branches and x[0] > 0 else 1)
            x.grad = None
        return x.detach()

    x, twin = torch.randn(9, 2).double(), copy.deepcopy(net := network())
    func = counted(functools.partial(descend, net))
    assert_close(auto(func, chunk_size=chunk_size)(x), loop(functools.partial(descend, twin), x))
    assert_close(*[[p.grad for p in model.parameters()] for model in (net, twin)])
    assert branches or func.calls == -(-9 // (chunk_size or 9))


def test_a_gradient_of_a_tensor_that_the_function_makes():
    def slope(x):
        t = torch.zeros(3, requires_grad=True)
        return torch.autograd.grad(((t + 1) * x).sin().sum(), t)[0]

    check(slope, torch.randn(9, 3), most=2)


def test_a_gradient_of_a_shared_tensor_loops():
    w = torch.randn(3, requires_grad=True)
    with pytest.warns(LoopFallbackWarning, match="gradient of a tensor that examples share"):
        check(lambda x: torch.autograd.grad((w * x).sin().sum(), w)[0], torch.randn(9, 3), most=9)


def test_a_guard_keeps_a_nan_out_of_the_gradient():
    w, xs = torch.ones(3, requires_grad=True), torch.randn(8, 3)
    xs[3] = 0

    def unit(x):
        length = (x * w).square().sum().sqrt()
        return x * w / length if length > 0 else x * w

    assert_close(*[torch.autograd.grad(y[:, 0].sum(), w) for y in (auto(unit)(xs), loop(unit, xs))])


@pytest.mark.parametrize(
    "make", [lambda x: nn.Parameter(x.clone()), lambda x: torch.ones_like(x, requires_grad=True)]
)
@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_a_leaf_that_the_function_makes_gets_its_gradient(make):
    def slope(x):
        leaf = make(x)
        (leaf * x).square().sum().backward()
        return leaf.grad

    xs = torch.randn(5, 3)
    assert_close(auto(slope)(xs), loop(slope, xs))


def test_a_hook_on_a_shared_tensor_sees_each_example():
    w = torch.ones(3, requires_grad=True)
    hidden = w + 1
    hidden.register_hook(lambda grad: grad.clamp(max=1))

    def step(x):
        (hidden * x).sum().backward(retain_graph=True)
        return x

    with pytest.warns(LoopFallbackWarning):
        auto(step)(torch.full((4, 3), 2.0))
    assert w.grad.tolist() == [4, 4, 4]


@may_loop
@pytest.mark.parametrize("writes", [False, True])
def test_data_after_an_extreme(writes):
    @counted
    def func(x):
        y = x * 1
        top = y.max()
        return top + (y.data.add_(1) if writes else y.data).sum()

    x = torch.randn(5, 3, requires_grad=True)
    (got,) = torch.autograd.grad(auto(func)(x).sum(), x)
    assert writes or func.calls == 1
    assert_close(got, torch.autograd.grad(loop(func, x).sum(), x)[0])


@pytest.mark.parametrize("has_gradient", [False, True])
def test_an_inner_map_over_a_weight_stays_vectorized(has_gradient, mode):
    weight, x = torch.randn(4, 3, requires_grad=True), torch.randn(5, 3)
    weight.grad = torch.ones(4, 3) if has_gradient else None
    func = counted(lambda v: treevmap.vmap(lambda row: row @ v, mode=mode)(weight))
    assert_close(auto(func)(x), x @ weight.T)
    assert func.calls == 1


def test_an_update_of_members_under_no_grad(chunk_size):
    ensemble = treevmap.stack([nn.Linear(2, 2) for _ in range(3)])
    want = ensemble.weight.detach() * 2
    with torch.no_grad():
        got = auto(lambda member: member.weight.mul_(2).sum(), chunk_size=chunk_size)(ensemble)
    assert_close((got, ensemble.weight.detach()), (want.sum((1, 2)), want))
