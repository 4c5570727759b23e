"""In-place writes and aliases in auto mode."""

import copy
import functools

import pytest
import torch
from auto_helpers import through_views
from oracle import loop
from support import auto, may_loop, not_simulated
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from treevmap import vmap

BIAS = torch.tensor([1.0, 2.0, 3.0])


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_writes_before_and_after_a_branch_happen_once(chunk_size, grad_mode):
    def func(n):
        n.add_(1)
        return n.mul_(10) if n > 2 else n

    with grad_mode():
        n = torch.arange(5.0)
        got = auto(func, chunk_size=chunk_size)(n)
    assert n.tolist() == got.tolist() == [1, 2, 30, 40, 50]


@may_loop
def test_shared_state_changes_as_in_the_loop(chunk_size):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)
            self.register_buffer("rebound", torch.zeros(()))
            self.register_buffer("hits", torch.zeros(()))

        def forward(self, x, part):
            if part == "norm":
                return self.norm(x)
            if part == "rebound":
                self.rebound = self.rebound + 1
            elif x.sum() > 0:
                self.hits.add_(1)
            return x * self.hits + self.rebound

    x, net = torch.randn(6, 4, 3), Net()
    twin = copy.deepcopy(net)
    for part in ("norm", "rebound", "hits"):
        got = auto(net, chunk_size=chunk_size)(x, part=part)
        assert_close(got, loop(functools.partial(twin, part=part), x))
        assert_close(net.state_dict(), twin.state_dict())


@may_loop
def test_aliased_and_differentiable_writes():
    def sweep(x):
        return lambda r: r.add_(x.sum())

    x, twin = torch.ones(4), torch.ones(4)
    assert_close(auto(sweep(x))(x), loop(sweep(twin), twin))

    def func(r):
        r.mul_(3)
        return r + 1 if r > 0 else r + 2

    leaf = torch.randn(5, requires_grad=True)
    y = leaf * 1
    assert torch.autograd.grad((auto(func)(y) + y).sum(), leaf)[0].tolist() == [6] * 5


def test_a_restart_batches_only_the_tensor_that_needs_it():
    table = functools.cache(lambda: torch.arange(3.0))
    x = torch.randn(4, 3)
    got = auto(lambda r: (through_views(r) * table(), BIAS * 2), out_dims=(0, None))(x)
    assert_close(got, (loop(through_views, x) * torch.arange(3.0), BIAS * 2))
    assert table().tolist() == [0, 1, 2]


def test_a_write_under_no_grad_keeps_the_history():
    w, x = torch.randn(3, requires_grad=True), torch.randn(4, 3)

    def func(r):
        total = w * 2
        with torch.no_grad():
            total += r
        return total * r

    assert_close(torch.autograd.grad(auto(func)(x).sum(), w)[0], 2 * x.sum(0))


@may_loop
def test_a_group_does_not_alias_where_the_loop_copies():
    def func(r):
        if r[0, 0] > 0:
            r.contiguous().add_(1)
        return r.sum()

    assert auto(func)(torch.stack([torch.ones(2, 2), -torch.ones(2, 2)]).mT).tolist() == [4, -4]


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


SIGNS = torch.tensor([[1.0], [-1.0], [2.0], [-2.0], [3.0], [-3.0]])


def row_then_write(x):
    i, m = (x[0] > 0).long(), torch.zeros(2, 1)
    row = m[i]
    m[i] = x
    return row


def write_through_an_expanded_view(x):
    x.expand(2, 1).fill_(5.0) if x > 0 else x.mul_(2)
    return x * 1


def source_on_one_line(x):
    ramp, m = torch.arange(3.0), torch.zeros(2, 3)
    row = m[0]
    m[0] += x
    return m + row, ramp


@getattr(torch.jit, "script", lambda func: func)  # torch 2.16 has none
def scripted(x):
    return x * 2 if bool(x.sum() > 0) else x


class OldDouble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def swallowing(call):
    def func(x):
        try:
            return call(x)
        except RuntimeError:
            return x * 0

    return func


@pytest.mark.parametrize(
    "func",
    [
        row_then_write,
        write_through_an_expanded_view,
        source_on_one_line,
        swallowing(scripted),
        swallowing(OldDouble.apply),
        lambda x: x if (x * TwoTensor(torch.ones(1), torch.ones(1))).sum() > 0 else -x,
    ],
)
def test_no_silent_difference(func, chunk_size):
    ours, theirs = SIGNS.clone(), SIGNS.clone()
    assert_close((auto(func, chunk_size=chunk_size)(ours), ours), (loop(func, theirs), theirs))


@may_loop
@not_simulated
def test_a_write_to_a_shared_sparse_tensor():
    shared = torch.eye(2).to_sparse()
    got = auto(lambda x: x + shared.mul_(2).to_dense()[0, 0])(torch.zeros(3))
    assert got.tolist() == [2, 4, 8]


def step_on(x):
    i = x.argmin()
    first = x[i]
    i += 1
    return first + x[i]


def clamp_data(x):
    h = x.tanh()
    h.data.clamp_(max=2)
    return h.sum()


@pytest.mark.parametrize("func", [step_on, clamp_data])
def test_backward_after_harmless_writes(func):
    x = torch.tensor([[1.0, 2.0, 3.0], [5.0, 4.0, 6.0]], requires_grad=True)
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in (auto(func)(x), loop(func, x))])


@may_loop
def test_arguments_that_share_memory_are_looped(chunk_size):
    y = torch.zeros(4, 3, requires_grad=True) * 1
    got = auto(lambda a, b: (a.add_(1), b * 2)[1], chunk_size=chunk_size)(y, y[:, :2])
    assert got.eq(2).all() and y.eq(1).all()


@may_loop
def test_contiguous_hands_back_what_was_computed_from_a_strided_example(chunk_size):
    def func(r):
        same = (shifted := r + 1).contiguous()
        shifted.clamp_(-1, 1)
        return same

    x = torch.randn(3, 7).T + 3
    assert_close(auto(func, chunk_size=chunk_size)(x), loop(func, x))
