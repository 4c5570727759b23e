"""`scan` and `switch`."""

import pytest
import torch
from flow_programs import python_scan
from oracle import assert_same, loop
from support import chunk_length
from tensordict import TensorDict
from torch.testing import assert_close

from treevmap import OutputMismatchError, scan, switch, vmap


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_values_and_gradients(reverse, checkpoint, mode, chunk_size):
    w, xs = torch.randn(3, 3, requires_grad=True), torch.randn(4, 7, 3, requires_grad=True)

    def rnn(scan, x):
        return scan(
            lambda h, x: ((h @ w + x).tanh(), {"sum": h.sum()}), torch.zeros(3), x, reverse=reverse
        )

    got = vmap(lambda x: rnn(scan, x), mode=mode, chunk_size=chunk_size, checkpoint=checkpoint)(xs)
    want = loop(lambda x: rnn(python_scan, x), xs)
    assert_same(got, want)
    assert_close(*[torch.autograd.grad(y[1]["sum"].sum(), (w, xs)) for y in (got, want)])


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd, torch.func.hessian])
def test_derivatives_inside(transform):
    def last(scan):
        return transform(lambda x: scan(lambda c, x: ((c * x).cos(), None), x[0], x)[0])

    x = torch.randn(3, 4)
    assert_close(vmap(last(scan))(x), loop(last(python_scan), x))


def test_outside_a_map():
    total, before = scan(lambda c, x: (c + x, c), 0.0, torch.tensor([1.0, -1, 2, -2]), reverse=True)
    assert total == 0 and before.tolist() == [-1, 0, -2, 0] and type(total) is torch.Tensor
    assert scan(lambda c, x: (c * 2, x), 1, length=5) == (32, None)


def test_tensordicts_gain_and_lose_the_dim_of_the_steps():
    def step(carry, x):
        assert x.batch_size == ()
        return carry + x["a"], TensorDict(b=x["a"] * 2)

    xs = TensorDict(a=torch.randn(4, 5), batch_size=[4, 5])
    total, ys = vmap(lambda xs: scan(step, 0.0, xs))(xs)
    assert ys.batch_size == (4, 5)
    assert_close((total, ys["b"]), (xs["a"].sum(1), xs["a"] * 2))


def test_no_steps(mode):
    mapped = vmap(lambda xs: scan(lambda c, x: (c + x.sum(), x[:2]), xs.sum(), xs), mode=mode)
    carry, ys = mapped(torch.ones(4, 0, 3))
    assert carry.tolist() == [0] * 4 and ys.shape == (4, 0, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: scan(f, 0), TypeError, "needs xs"),
        (lambda f: scan(f, 0, (torch.ones(2), torch.ones(3))), ValueError, r"xs\[1\]"),
        (lambda f: scan(f, 0, torch.ones(2), length=3), ValueError, "length"),
        (lambda f: scan(f, 0, length=-1), ValueError, "at least 0"),
        (lambda f: scan(lambda c, x: c, 0, length=1), TypeError, r"\(carry, y\)"),
        (
            lambda f: scan(lambda c, x: (c.repeat(2), c), torch.ones(1), length=2),
            OutputMismatchError,
            "y",
        ),
        (lambda f: switch(torch.tensor(2), [f, f]), IndexError, "out of range"),
        (lambda f: switch(torch.tensor(0.0), [f]), TypeError, "one integer"),
        (lambda f: switch(torch.tensor(0), [f, 3]), TypeError, r"branches\[1\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(lambda c, x: (c, None))


def test_switch_runs_a_branch_for_its_rows_only():
    sizes = {}

    def branch(op):
        return lambda v: (sizes.setdefault(op, chunk_length(v + 0)), op(v))[1]

    ops = [torch.sqrt, torch.neg, torch.exp, torch.sin]
    which, x = torch.tensor([0, 1, 0, -2]), torch.tensor([1.0, -1, 2, -2], requires_grad=True)
    got = vmap(lambda i, v: switch(i, [*map(branch, ops)], v))(which, x)
    want = loop(lambda i, v: ops[i](v), which, x)
    assert sizes == {torch.sqrt: 2, torch.neg: 1, torch.exp: 1}
    assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in (got, want)])
