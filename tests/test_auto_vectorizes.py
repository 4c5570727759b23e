"""What `mode="auto"` keeps vectorized."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from oracle import counted, loop
from torch import nn
from torch.testing import assert_close

from treevmap import LoopFallbackWarning, vmap

auto = functools.partial(vmap, mode="auto")


def check(func, *batches, most=1, weights=(), **tolerances):
    func = counted(func)
    got = auto(func)(*batches)
    assert func.calls <= most
    want = loop(func, *batches)
    assert_close(got, want, **tolerances)
    if weights:
        assert_close(*[torch.autograd.grad(y.square().sum(), weights) for y in (got, want)])


def test_whatever_strict_mode_runs():
    pull = torch.func.vjp(lambda x: x.tanh().cumsum(0), torch.randn(9))[1]
    check(lambda v: pull(v)[0], torch.eye(9))
    y = (x := torch.randn(9, requires_grad=True)).sin().cumsum(0)
    check(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0], torch.eye(9))
    check(lambda r: torch.cond(r.sum() > 0, torch.sin, torch.cos, (r,)), torch.randn(9, 3))
    check(lambda r: torch.func.vjp(torch.sin, r)[1](r)[0], torch.randn(9, 3))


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


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale=1):
        ctx.save_for_backward(x)
        return torch.as_tensor(x.detach().cpu().numpy() ** 3 * scale)

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2, None


cube = Cube.apply  # bound before any call, as in a library


def test_one_call_loops_alone():
    net, x = network(), torch.randn(20, 2).double()
    check(lambda r: net(cube(r.sin(), 1)) * cube(net[2].bias, 1), x, weights=[*net.parameters()])
    check(lambda r: torch.add(r, 1, alpha=r[0]) + r.histogram(2).hist, x)
    check(lambda r: nn.functional.gaussian_nll_loss(r, r * 2, r.exp()), x)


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


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("name", ["mixed", "gpt2", "bert"])
def test_autocast(name, where):
    if name == "mixed":
        net, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)), torch.randn(5, 4)

        def run(r):
            return net(r), r @ r, torch.mv(net[0].weight, r), nn.functional.mse_loss(net(r), r)
    else:
        sizes = {
            "vocab_size": 9,
            "hidden_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = transformers.AutoConfig.for_model(name, **sizes, use_cache=False)
        net, x = transformers.AutoModel.from_config(config).eval(), torch.randint(9, (5, 1, 6))

        def run(r):
            return net(r).last_hidden_state

    def func(r):
        with torch.autocast("cpu", torch.bfloat16, enabled=True):
            return run(r)

    with torch.autocast("cpu", torch.bfloat16, enabled=where == "outside"):
        check(run if where == "outside" else func, x, rtol=0.05, atol=0.05)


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


@pytest.mark.parametrize("mode", ["auto", "loop"])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_contiguous_copies_a_strided_example(mode, requires_grad):
    def func(x):
        kept = x.contiguous()
        x.mul_(2)
        return kept

    xs = torch.randn(3, 4, requires_grad=requires_grad)
    assert_close(vmap(func, 1, mode=mode)(xs * 1), xs.T)
