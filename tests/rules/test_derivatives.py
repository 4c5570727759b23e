"""Forward mode and higher derivatives against plain autograd, and the rules that a GPU needs."""

import itertools

import derivative_sweep
import pytest
import torch
from oracle import loop
from support import DEVICE, host_only
from torch import nn
from torch.autograd import functional
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import treevmap
from treevmap import grad, hessian, jacfwd, jacrev, jvp, vmap
from treevmap.rules import attention

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")
aten = torch.ops.aten
MENDED = """
    cholesky_inverse linalg.det linalg.householder_product linalg.slogdet linalg.solve
    linalg.vector_norm logdet nn.functional.batch_norm nn.functional.glu nn.functional.huber_loss
    nn.functional.layer_norm nn.functional.mse_loss nn.functional.pairwise_distance
    nn.functional.prelu torch.ops.aten._safe_softmax.default triangular_solve
"""


def doubles(*shape):
    return torch.randn(shape, dtype=torch.double)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.name(), args))
        return func(*args, **(kwargs or {}))

    def named(self, part):
        return [args for name, args in self.calls if part in name]


@host_only
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MENDED.split())
def test_torchs_own_samples(name):
    """`make sweep` runs all ops."""
    found = derivative_sweep.sweep(name, most=1)
    assert set(found.values()) == {"right"}, found


def attend(x, **options):
    x = x.view(1, 1, 3, 4)
    return F.scaled_dot_product_attention(x, x.cos(), x, **options)


def masked(x):
    """All keys of the first query are masked."""
    return attend(x, attn_mask=torch.ones(3, 3, dtype=torch.bool).tril(-1))


def weight_norm(x):
    return torch._weight_norm(x[:9].view(3, 3), x[9:, None], 0)


def plain_weight_norm(x):
    return F.normalize(x[:9].view(3, 3)) * x[9:, None]


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
@pytest.mark.parametrize(
    ("func", "plain"),
    [
        (attend, None),
        (masked, None),
        (lambda x: F.instance_norm(x.view(1, 2, 6)), None),
        (lambda x: F.rms_norm(x[:6], (6,), x[6:]), None),
        (weight_norm, plain_weight_norm),
    ],
)
def test_second_derivatives(func, plain, inner, outer):
    x, second = doubles(2, 12), outer(inner(lambda x: func(x).sin().sum()))
    with sdpa_kernel(SDPBackend.MATH):
        want = loop(lambda r: functional.hessian(lambda x: (plain or func)(x).sin().sum(), r), x)
    assert_close(second(x[0]), want[0])
    assert_close(vmap(second)(x), want)


@pytest.mark.parametrize("func", [attend, masked])
def test_forward_mode_through_attention(func):
    x = doubles(2, 12)
    want = loop(lambda r: functional.jacobian(func, r), x)
    assert_close(vmap(jacfwd(func))(x), want)
    assert_close(jvp(func, (x[0],), (x[1],))[1], want[0] @ x[1])


@pytest.mark.parametrize("is_training", [False, True])
def test_forward_mode_through_a_frozen_transformer(is_training):
    net = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).double().requires_grad_(False)
    x = doubles(1, 3, 4)
    want = functional.jacobian(net, x)
    assert_close(jacfwd(net.train(is_training))(x), want)


def test_forward_mode_of_a_scattered_product():
    index = torch.tensor([[0, 0, 2], [1, 1, 1]])

    def func(x):
        return x.scatter_reduce(1, index, x[:2, :3].relu(), "prod", include_self=False)

    x = doubles(3, 4)
    assert_close(jacfwd(func)(x), functional.jacobian(func, x))


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize("flags", [*itertools.product([False, True], repeat=3)])
def test_forward_mode_of_a_triangular_solve(flags):
    def func(matrix):
        return torch.triangular_solve(matrix[:, :2].cos(), matrix, *flags)[0]

    x = doubles(3, 3)
    assert_close(jacfwd(func)(x), functional.jacobian(func, x))


@pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss])
def test_a_hessian_vector_product_of_a_loss(loss):
    def func(x):
        return loss(x, target)

    x, target, direction = doubles(3, 5)
    want = functional.hvp(func, x, direction)[1]
    assert_close(jvp(grad(func), (x,), (direction,))[1], want)


def test_training_on_the_hessian_of_a_norm():
    def energy(x):
        return (x * weight).norm()

    x, weight = doubles(2, 3), doubles(3).requires_grad_()
    got = vmap(hessian(energy))(x)
    want = torch.stack([functional.hessian(energy, r, create_graph=True) for r in x])
    assert_close(*[torch.autograd.grad(h.square().sum(), weight) for h in (got, want)])


def test_solves_with_a_batch_dim_of_one():
    def func(matrix):
        return torch.linalg.eigvals(matrix).abs().sum()

    x = doubles(2, 1, 3, 3)
    assert_close(vmap(hessian(func))(x), loop(lambda r: functional.hessian(func, r), x))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_the_jacobian_of_a_broadcast_selection(shape):
    def func(x):
        return x.masked_select(torch.tensor([[True, False, True], [True, True, False]]))

    x = doubles(*shape)
    assert_close(jacrev(func)(x), functional.jacobian(func, x))


def test_running_statistics_are_updated_once():
    x, ours, plain = doubles(4, 2), nn.BatchNorm1d(2).double(), nn.BatchNorm1d(2).double()
    plain(x)
    hessian(lambda x: F.batch_norm(x, ours.running_mean, ours.running_var, training=True).sum())(x)
    assert_close(ours.running_var, plain.running_var)


@host_only
def test_first_derivatives_and_torchs_own_keep_the_fused_kernels():
    def func(x):
        return F.layer_norm(attend(x), (4,)).sin().sum()

    with Ops() as ops:
        vmap(grad(func))(doubles(2, 12))
    assert ops.named("flash_attention") and ops.named("native_layer_norm_backward")
    with pytest.raises(NotImplementedError, match="forward AD"):
        torch.func.jacfwd(func)(doubles(12))


@pytest.mark.parametrize("dim", [0, 1])
def test_weight_norm_without_a_graph(dim):
    net, x = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4), dim=dim), torch.randn(5, 3)

    def slopes(row):
        return grad(lambda net: net(row).sin().sum())(net)

    with torch.no_grad():
        assert_close(vmap(slopes)(x), vmap(slopes, mode="loop")(x))


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_the_backward_of_the_fused_rms_norm(shape):
    """Only a GPU has this kernel, so the op is called as autograd would call it."""

    def fused(x, seed):
        scale = x.square().mean([*range(-len(shape), 0)], keepdim=True).add(0.1).rsqrt()
        return aten._fused_rms_norm_backward(seed, x, shape, scale, weight, [True, True])

    def plain(x, seed):
        return functional.vjp(lambda x, w: F.rms_norm(x, shape, w, 0.1), (x, weight), seed)[1]

    (x, seeds), weight = doubles(2, 5, 3, 4), doubles(*shape)
    assert_close(vmap(fused)(x, seeds), loop(plain, x, seeds))


def test_ctc_loss_does_not_pick_cudnn():
    def func(scores):
        targets, lengths = torch.ones(1, 2, dtype=torch.int), torch.tensor([2])
        assert not aten._use_cudnn_ctc_loss(scores, targets, [2], [2], 0)
        assert not aten._use_cudnn_ctc_loss.Tensor(scores, targets, lengths, lengths, 0)
        return scores

    vmap(func)(torch.randn(3, 2, 1, 4))


@pytest.fixture
def as_accelerator(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)


def test_attention_casts_for_autocast_itself(as_accelerator, mode):
    x, slope = torch.randn(3, 12), grad(lambda x: masked(x).float().sin().sum())
    with torch.autocast(DEVICE, torch.bfloat16):
        want = loop(slope, x)
        with Ops() as ops:
            got = vmap(slope, mode=mode)(x)
        assert vmap(lambda r: treevmap.vjp(masked, r)[0], mode=mode)(x).dtype is torch.bfloat16
    assert mode == "loop" or not ops.named("_attention")
    assert_close(got, want, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("func", [attend, masked, lambda x: attend(x, attn_mask=x[:9].view(3, 3))])
def test_attention_splits_a_batch_that_is_too_large(as_accelerator, monkeypatch, func):
    monkeypatch.setattr(attention, "_LARGEST_BATCH", 2)
    x = torch.randn(5, 12)
    with Ops() as ops:
        got = vmap(func)(x)
    assert_close(got, loop(func, x))
    assert DEVICE != "cpu" or [len(args[0]) for args in ops.named("_attention")] == [2, 2, 1]
