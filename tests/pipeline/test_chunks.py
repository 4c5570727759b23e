import concurrent.futures

import pytest
import torch
from oracle import assert_same, loop
from support import counted, identity, needs_torchscript, new_generator
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from treevmap import vmap


def test_strict_runs_once_a_chunk():
    func = counted(identity)
    vmap(func, chunk_size=3)(torch.ones(7))
    assert func.calls == 3


def test_expanded_strided_and_tied_inputs(chunk_size, mode):
    base = torch.randn(6, 10)
    args = base[0].expand(5, 10), base[:5, :1].expand(5, 10), base.T[::2], base.T[::2]
    got = vmap(identity, chunk_size=chunk_size, mode=mode)(args)
    assert_same(got, args)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_in_place_writes_reach_the_input(chunk_size, mode, grad_mode):
    with grad_mode():
        x = torch.arange(5.0)
        got = vmap(lambda r: r.add_(1) * 2, chunk_size=chunk_size, mode=mode)(x)
    assert x.tolist() == [1, 2, 3, 4, 5] and got.tolist() == [2, 4, 6, 8, 10]


@pytest.mark.parametrize("mode", ["strict", "loop"])
def test_in_place_writes_under_autograd(chunk_size, mode):
    x = torch.randn(5, 3, requires_grad=True)
    y = x * 1
    got = vmap(lambda a, b: a.mul_(2).sum() + b.sin().sum(), chunk_size=chunk_size, mode=mode)(y, y)
    assert_close(y, x * 2)
    assert_close(torch.autograd.grad(got.sum() + y.sum(), x)[0], 4 + 2 * (2 * x).cos())


def test_chunks_are_freed_without_gradients():
    outputs = []

    def func(x):
        assert all(reference.expired() for reference in outputs)
        y = x * 2
        outputs.append(StorageWeakRef(torch._C._functorch.get_unwrapped(y).untyped_storage()))
        return y

    for reduce in (None, "sum"):
        vmap(func, chunk_size=2, reduce=reduce)(torch.ones(8, 3))
    assert len(outputs) == 8


@pytest.mark.parametrize("is_leaf", [True, False])
def test_backward_work_is_linear_in_chunks(is_leaf):
    class Elements(torch.utils._python_dispatch.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.count += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    x = torch.randn(400, 10, requires_grad=True)
    total = vmap(torch.sin, chunk_size=2)(x if is_leaf else x * 1).sum()
    with Elements() as elements:
        total.backward()
    assert elements.count < 20 * x.numel()
    assert_close(x.grad, x.cos())


def test_gradient_that_starts_in_a_later_chunk():
    w = torch.ones((), requires_grad=True)
    factors = iter([1.0, w, 1.0])
    got = vmap(lambda r: r * next(factors), chunk_size=2)(torch.arange(6.0))
    assert got.tolist() == list(range(6))
    assert torch.autograd.grad(got.sum(), w)[0] == 5


def test_many_leaves_and_many_chunks():
    x = torch.arange(10_000.0)
    assert_close(vmap(torch.neg, chunk_size=1)(x), -x)
    got = vmap(identity)([{"a": x[:2]}] * 100_000)
    assert len(got) == 100_000 and got[-1]["a"].tolist() == [0, 1]


def energy(x):
    return (x.sin() * x.sum()).sum()


TRANSFORMS = {
    "grad": lambda f: grad(lambda x: f(x).square().sum()),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),))[1],
    "torch.vmap": torch.vmap,
    "itself": lambda f: vmap(f, chunk_size=2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_composes_in_both_orders(name, chunk_size, mode):
    transform, x = TRANSFORMS[name], torch.randn(3, 3, 2, dtype=torch.double)
    inside = vmap(transform(energy), chunk_size=chunk_size, mode=mode)
    assert_close(inside(x), loop(transform(energy), x))
    outside = transform(vmap(energy, chunk_size=chunk_size, mode=mode))
    assert_close(outside(x), transform(lambda x: loop(energy, x))(x))


def test_output_that_only_an_outer_map_batches(chunk_size):
    x, y = torch.randn(3), torch.randn(4)

    def outer(a):
        return vmap(lambda b: (a * 2, a), out_dims=(0, None), chunk_size=chunk_size)(y)

    assert_same(vmap(outer)(x), (x[:, None].expand(3, 4) * 2, x))


def test_forward_mode_dual_tensors(chunk_size):
    x, tangent = torch.randn(2, 5, 3)
    with forward_ad.dual_level():
        got = vmap(torch.sin, chunk_size=chunk_size)(forward_ad.make_dual(x, tangent))
        assert_close(forward_ad.unpack_dual(got).tangent, x.cos() * tangent)


def test_per_sample_gradients_of_a_slicing_network(chunk_size):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(1, 2, 3), nn.Linear(7, 1)

        def forward(self, x):
            return self.head(self.conv(x)[:, ::2, ::2].flatten()[1:]).square().sum()

    net, x = Net(), torch.randn(5, 1, 6, 6)
    params = dict(net.named_parameters())
    per_sample = grad(lambda p, r: functional_call(net, p, r))
    got = vmap(per_sample, (None, 0), chunk_size=chunk_size)(params, x)
    want = loop(lambda r: torch.autograd.grad(net(r), list(params.values())), x)
    assert_close(tuple(got.values()), want)


@pytest.mark.parametrize("options", [{"chunk_size": 3}, {"chunk_size": "auto"}, {"mode": "auto"}])
def test_threads(options):
    mapped = vmap(lambda d: {"y": vmap(torch.sin)(d["x"]).sum()}, **options)
    inputs = [torch.randn(7 + i % 3, 4) for i in range(60)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: mapped({"x": x})["y"], inputs))
    assert_close(results, [x.sin().sum(1) for x in inputs])


@pytest.mark.parametrize("own_generator", [False, True])
def test_randomness(chunk_size, mode, own_generator):
    generator = new_generator().manual_seed(1) if own_generator else None

    def draw(x):
        return x + torch.rand(3, generator=generator)

    x, options = torch.zeros(5, 3), {"chunk_size": chunk_size, "mode": mode}
    same = vmap(draw, randomness="same", **options)
    first, second = same(x), same(x)
    reference = new_generator().manual_seed(1 if own_generator else 0)
    assert_close(first, torch.rand(3, generator=reference).expand(5, 3))
    assert_close(second, torch.rand(3, generator=reference).expand(5, 3))
    assert len(vmap(draw, randomness="different", **options)(x).unique(dim=0)) == 5
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(draw, **options)(x)


def test_a_write_through_data_reaches_a_differentiable_input():
    y = torch.zeros(3, requires_grad=True) * 1
    vmap(lambda r: r.data.add_(1), mode="loop")(y)
    assert y.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("chunk_size", [None, 1, 2, "auto"])
def test_a_leaf_updated_under_no_grad(chunk_size, mode, dim):
    def step(p):
        with torch.no_grad():
            p.clamp_(min=0)
        return p * p

    p = torch.randn(4, 4, requires_grad=True)
    want = p.detach().clamp(min=0)
    got = vmap(step, dim, dim, chunk_size=chunk_size, mode=mode)(p)
    assert_close((got, p, torch.autograd.grad(got.sum(), p)[0]), (want**2, want, 2 * want))


def test_a_leaf_that_only_a_later_example_updates():
    def step(p):
        if p < 0:
            with torch.no_grad():
                p.zero_()
        return p * 2

    p = torch.tensor([1.0, -1.0, -2.0, 3.0], requires_grad=True)
    got = vmap(step, mode="loop")(p)
    assert got.tolist() == [2, 0, 0, 6] and torch.autograd.grad(got.sum(), p)[0].tolist() == [2] * 4


def test_autograd_still_guards_a_chunked_leaf(chunk_size, mode):
    p = torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        vmap(lambda r: r.add_(1), chunk_size=chunk_size, mode=mode)(p)
    assert p.tolist() == [1] * 4
    total = vmap(torch.sin, chunk_size=chunk_size, mode=mode)(p).sum()
    p.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        total.backward()


@pytest.mark.parametrize("wrap", [identity, lambda t: {"y": t}])
@pytest.mark.parametrize("grad", [False, True])
def test_a_loop_reads_each_output_when_it_is_returned(chunk_size, wrap, grad):
    buffer, x = torch.zeros(2), torch.randn(5, 2, requires_grad=grad)
    got = vmap(lambda r: wrap(buffer.copy_(r)), mode="loop", chunk_size=chunk_size)(x)
    assert_same(got, wrap(x))


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_jit_trace(chunk_size):
    mapped, x = vmap(lambda r: r.square().sum(), chunk_size=chunk_size), torch.randn(5, 3)
    assert_close(torch.jit.trace(lambda v: mapped(v), torch.randn(5, 3))(x), x.square().sum(1))


def test_later_calls_of_another_kind():
    mapped = vmap(lambda a, b=1, *c: (a + b, "unit") if a.dim() else a + b, chunk_size=4)
    x, y = torch.randn(3), torch.randn(3, 2)
    for args in [
        (x, x),
        (x, x),
        (y, x),
        (y,),
        (x, x, x),
        (x[:0], x[:0]),
        (x.repeat(2), x.repeat(2)),
    ]:
        assert_same(mapped(*args), vmap(mapped.__wrapped__)(*args))
    for bad in [(x, x[:2]), (x, x[0])]:
        with pytest.raises(ValueError, match=r"sizes differ|out of range"):
            mapped(*bad)
