"""Derivatives of compiled control flow, against autograd on Python's own."""

from functools import partial

import pytest
import torch
from flow_programs import OURS, PYTHON, by_autograd
from oracle import loop
from support import IS_OLD_TORCH, host_only, stepwise
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treevmap
from treevmap import LoopFallbackWarning, scan, vmap
from treevmap.compile import runner

both_compilers = pytest.mark.parametrize("compiler", [True, stepwise], ids=["native", "stepwise"])


def model(flow, w, x):
    """The root is NaN in the branch that is not taken, and after an example has finished."""

    def shrink(s):
        return flow.cond(s[1] > 0, lambda: s * s[1].sqrt().tanh() * w[0], lambda: s / 2) - 0.1

    def step(c, t):
        c = flow.while_loop(lambda s: s[0] > 0.2, lambda s: shrink(s) * s[0].sqrt().tanh(), c + t)
        return c * w, c.sum()

    last, ys = flow.scan(step, x, torch.stack([x.abs(), x.cos(), x * x]), reverse=True)
    return last + ys[:2]


def inputs():
    return torch.tensor([0.7, -0.4]).double(), torch.randn(11, 2).double()


@both_compilers
@pytest.mark.parametrize("argnum", [0, 1])
@pytest.mark.parametrize("name", ["jacrev", "jacfwd", "torch.jacrev", "torch.jacfwd"])
def test_jacobians_inside_the_map(compiler, argnum, name):
    transform = getattr(torch.func if "." in name else treevmap, name.removeprefix("torch."))
    w, xs = inputs()

    def by_loop(x):
        of = [lambda w: model(PYTHON, w, x), lambda x: model(PYTHON, w, x)][argnum]
        return by_autograd(of)((w, x)[argnum]).detach()

    got = vmap(transform(partial(model, OURS), argnum), (None, 0), compile=compiler)(w, xs)
    assert_close(got, loop(by_loop, xs))


@both_compilers
def test_vjp_and_jvp_inside_the_map(compiler):
    def both(x):
        f = partial(model, OURS, w)
        return treevmap.vjp(f, x)[1](x)[0], treevmap.jvp(f, (x,), (x,))[1]

    w, xs = inputs()
    slopes = loop(by_autograd(partial(model, PYTHON, w)), xs).detach()
    want = (xs[:, None] @ slopes)[:, 0], (slopes @ xs[..., None])[..., 0]
    assert_close(vmap(both, compile=compiler)(xs), want)


@both_compilers
@pytest.mark.parametrize("keeps_steps", [True, False])
def test_backward_outside_the_map_and_its_derivative(compiler, keeps_steps, monkeypatch):
    monkeypatch.setattr(runner, "_MOST_KEPT", keeps_steps << 30)
    w, xs = leaves = [tensor.requires_grad_() for tensor in inputs()]
    found = []
    for y in (
        vmap(partial(model, OURS, w), compile=compiler)(xs),
        loop(partial(model, PYTHON, w), xs),
    ):
        first = torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)
        (slope,) = torch.autograd.grad(y.sin().sum(), w, create_graph=True)
        found.append((first, torch.autograd.grad(slope.square().sum(), leaves)))
    assert_close(*found)


def test_a_second_derivative_inside_the_map_runs_eagerly():
    w, xs = inputs()
    twice = treevmap.jacfwd(treevmap.grad(lambda x: model(OURS, w, x).sum()))
    with pytest.warns(LoopFallbackWarning, match="second derivative"):
        got = vmap(twice, compile=True)(xs)
    want = loop(by_autograd(by_autograd(lambda x: model(PYTHON, w, x).sum())), xs)
    assert_close(got, want.detach())


@both_compilers
def test_per_example_gradients_of_a_recurrent_module(compiler):
    cell, xs = nn.GRUCell(2, 3), torch.randn(5, 7, 2)

    def loss(flow, cell, x):
        return flow.scan(lambda h, x: (cell(x, h), None), torch.zeros(3), x)[0].sum()

    got = vmap(treevmap.grad(partial(loss, OURS)), (None, 0), compile=compiler)(cell, xs)
    want = loop(lambda x: torch.autograd.grad(loss(PYTHON, cell, x), [*cell.parameters()]), xs)
    assert_close(tuple(got.values()), want)


@host_only
def test_backward_keeps_only_the_inputs_of_a_long_loop():
    saved, x = [], torch.rand(4, 2, requires_grad=True)
    mapped = vmap(
        lambda x: scan(lambda c, _: (c * 1.0001, None), x, length=10_000)[0], compile=True
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        y = mapped(x)
    assert sum(saved) < 30
    assert_close(torch.autograd.grad(y.sum(), x)[0], (y / x).detach(), rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore:.*runs as a Python loop")
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("compiler", [False, True])
@pytest.mark.parametrize("flow", ["scan", "while_loop", "inner map", "grad"])
def test_torchs_checkpoint_around_a_step(mode, compiler, is_reentrant, flow):
    def f(scan, wrap, net, x):
        def step(c):
            return wrap(lambda c: (net(c) * x).sin(), c)

        if flow == "while_loop":
            return scan.while_loop(
                lambda s: s[1] < x[0] * 3, lambda s: (step(s[0]), s[1] + 1), (x, 0)
            )[0]
        if flow == "inner map":
            return scan.map(step)(torch.stack([x, -x]))

        def run(c):
            return scan.scan(lambda c, _: (step(c), None), c, length=3)[0].sum()

        return scan.grad(run)(x) if flow == "grad" else run(x)

    nets, xs = nn.ModuleList(nn.Linear(2, 2) for _ in range(5)), torch.rand(5, 2).requires_grad_()
    ours = partial(f, OURS, partial(checkpoint, use_reentrant=is_reentrant))
    got = vmap(ours, mode=mode, compile=compiler and mode != "loop", chunk_size=3)(nets, xs)
    want = torch.stack([f(PYTHON, lambda g, c: g(c), *row) for row in zip(nets, xs, strict=True)])
    found = []
    for y in (got, want):
        nets.zero_grad()
        xs.grad = None
        y.sum().backward()
        found.append((y, xs.grad, nets[3].weight.grad))
    assert_close(*found)


def test_torchs_checkpoint_recomputes_in_a_strict_map():
    def step(c):
        runs.append(c.shape)
        return torch.dropout(c, 0.5, True) * w

    runs, w = [], torch.tensor(2.0, requires_grad=True)
    y = vmap(lambda x: checkpoint(step, x, use_reentrant=False), randomness="different")(
        torch.ones(4, 50)
    )
    assert_close(torch.autograd.grad(y.sum(), w)[0], y.sum() / 2)
    assert runs == [(50,)] * (1 if IS_OLD_TORCH else 2)


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_tangent_passes_no_grad_but_not_detach(has_grad):
    def step(c, _):
        with torch.no_grad():
            double = c * 2
        return double + c.detach(), None

    with torch.set_grad_enabled(has_grad):
        slopes = vmap(treevmap.jacfwd(lambda x: scan(step, x, length=3)[0]), compile=True)(
            torch.ones(2)
        )
    assert slopes.tolist() == [8, 8]


def root_of_a_clock(flow, k):
    return flow.scan(
        lambda c, _: ((c[0] + k * c[1].sqrt(), c[1] + 0.1), None), (k, torch.zeros(())), length=4
    )[0][0]


def drag_from_rest(flow, k):
    return flow.scan(
        lambda v, _: (v + k - v * (v * v).sum().sqrt(), None), torch.zeros(2), length=4
    )[0]


def unused_last_carry(flow, k):
    return flow.scan(lambda c, x: ((c * x).sqrt(), c * k), k[0], torch.tensor([1.0, 2, 0]))[1]


def root_of_a_constant(flow, k):
    a, b = flow.cond(k[0] > 1, lambda: (k * 2, torch.zeros(())), lambda: (k * 3, torch.ones(())))
    return a + b.sqrt()


def carry_and_ys_with_one_cotangent(flow, k):
    last, ys = flow.scan(lambda c, _: ((c * k[0]).sin(), c.sum()), k, length=2)
    return last + ys


def reads_data(flow, k):
    return flow.scan(lambda c, _: (c * c.data, None), k, length=2)[0]


@both_compilers
@pytest.mark.parametrize("name", ["jacrev", "jacfwd"])
@pytest.mark.parametrize(
    "program",
    [
        root_of_a_clock,
        drag_from_rest,
        unused_last_carry,
        root_of_a_constant,
        carry_and_ys_with_one_cotangent,
        reads_data,
    ],
)
def test_a_carry_without_a_derivative_makes_no_nan(program, name, compiler):
    x = torch.rand(5, 2) + 0.5
    got = vmap(getattr(treevmap, name)(partial(program, OURS)), compile=compiler)(x)
    assert_close(got, loop(by_autograd(partial(program, PYTHON)), x).detach())


def test_a_gradient_of_zero_is_not_none():
    w = torch.ones((), requires_grad=True)
    rate = w.exp()
    y = vmap(
        lambda xs: scan(lambda c, x: ((c - rate * x).relu(), None), xs[0], xs)[0], compile=True
    )
    assert torch.autograd.grad(y(torch.ones(3, 4)).sum(), w)[0] == 0


def test_a_batched_backward():
    def f(flow, xs):
        return flow.scan(lambda c, x: ((c * x).sin(), None), xs[0], xs)[0]

    jacobian, x = torch.autograd.functional.jacobian, torch.rand(3, 4)
    got = jacobian(vmap(partial(f, OURS), compile=True), x, vectorize=True)
    assert_close(got, jacobian(partial(loop, partial(f, PYTHON)), x))


def test_a_functions_own_jvp_is_not_skipped():
    class StraightThrough(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda *_: None)
        jvp = staticmethod(lambda ctx, tangent: tangent * 1)

    slope = treevmap.jacfwd(
        lambda x: scan(lambda c, _: (StraightThrough.apply(c), None), x, length=2)[0]
    )
    with torch.no_grad(), pytest.warns(LoopFallbackWarning, match="StraightThrough"):
        assert vmap(slope, compile=True)(torch.rand(2)).tolist() == [1, 1]
