import pytest
import torch
from oracle import loop
from torch import nn
from torch.testing import assert_close

from treevmap import vmap

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("own_generator", [False, True])
def test_same_randomness_across_chunks(own_generator, mode):
    generator = torch.Generator("cuda") if own_generator else None

    def draw(x):
        return x + torch.rand(3, device="cuda", generator=generator)

    got = vmap(draw, randomness="same", chunk_size=2, mode=mode)(torch.zeros(5, 3, device="cuda"))
    assert len(got.unique(dim=0)) == 1


def test_budget_bounds_device_memory():
    x, w = torch.randn(8192, 64, device="cuda"), torch.randn(64, 8192, device="cuda")
    want = (x @ w).tanh().sum(1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = vmap(lambda r: (r @ w).tanh().sum(), chunk_size="48MiB")(x)
    assert torch.cuda.max_memory_allocated() - before < 56 << 20
    assert_close(got, want, rtol=1e-3, atol=1e-2)


def test_real_out_of_memory_halves_the_chunk():
    each = torch.cuda.mem_get_info()[1] // 40
    x = torch.ones(60, device="cuda")
    wide = torch.zeros((), device="cuda").expand(each // 4)
    assert vmap(lambda r: (r + wide).amax(), chunk_size="100TB")(x).tolist() == [1] * 60


def test_host_data_and_device_compute():
    x, out = torch.randn(9, 3), torch.empty(9, 3)
    assert_close(vmap(lambda r: r.cuda().sin(), chunk_size=4, out=out)(x), x.sin())


def test_checkpoint_replays_dropout():
    x = torch.ones(6, 50, device="cuda", requires_grad=True)
    got = vmap(nn.Dropout(), randomness="different", chunk_size=2, checkpoint=True)(x)
    assert_close(torch.autograd.grad(got.sum(), x)[0], got)


def test_auto_mode():
    net, x = nn.GRU(3, 4).cuda(), torch.randn(8, 5, 3, device="cuda")

    def func(r):
        total = torch.zeros(4, device="cuda")
        total += net(r)[0][-1]
        return total if r.sum() > 0 else -total

    assert_close(vmap(func, mode="auto")(x), loop(func, x), rtol=1e-2, atol=1e-3)


def test_cuda_graphs():
    def compiler(body):
        return torch.compile(body, mode="reduce-overhead")

    x = torch.randn(64, 3, device="cuda")
    assert_close(vmap(torch.sin, chunk_size=8, reduce="sum", compile=compiler)(x), x.sin().sum(0))
