import concurrent.futures
import copy
import functools

import pytest
import torch
from oracle import loop
from support import counted, new_generator
from torch import nn
from torch.func import grad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from treevmap import vmap


def gradients(func, inputs, *args, **options):
    torch.manual_seed(1)
    result = vmap(func, **options)(*args)
    between = torch.rand(1)
    return result, torch.autograd.grad(result.sin().sum(), inputs), between, torch.rand(1)


@pytest.mark.parametrize("randomness", ["different", "same"])
@pytest.mark.parametrize("reduce", [None, "logsumexp"])
def test_same_gradients_with_dropout_and_captured_parameters(randomness, reduce, chunk_size, mode):
    net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2))
    x, generator = torch.randn(5, 3, requires_grad=True), new_generator()

    def func(r):
        return net(r * torch.rand(3, generator=generator))

    options = {"randomness": randomness, "reduce": reduce, "chunk_size": chunk_size, "mode": mode}
    results = []
    for checkpoint in (True, False):
        generator.manual_seed(2)
        found = gradients(func, [x, *net.parameters()], x, checkpoint=checkpoint, **options)
        results.append((found, generator.get_state()))
    assert_close(*results)


def test_activations_are_dropped_and_each_chunk_runs_twice():
    w, storages = torch.randn(3, requires_grad=True), []

    @counted
    def func(r):
        assert all(storage.expired() for storage in storages)
        hidden = r * w
        storages.append(StorageWeakRef(torch._C._functorch.get_unwrapped(hidden).untyped_storage()))
        return hidden.sin().sum()

    x = torch.randn(6, 3)
    total = vmap(func, chunk_size=2, checkpoint=True)(x).sum()
    assert func.calls == 3
    total.backward()
    assert func.calls == 6
    assert_close(w.grad, (x * (x * w).cos()).sum(0))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.register_buffer("steps", torch.ones(()))
        self.register_buffer("rebound", torch.ones(()))

    def forward(self, x):
        self.steps.add_(1)
        self.rebound = self.rebound * 2
        return self.norm(self.linear(x)).sin() * self.steps.clone() * self.rebound


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
@pytest.mark.parametrize("ensemble", [False, True])
def test_buffers_update_once_and_recompute_sees_their_old_values(ensemble, chunk_size):
    x = torch.randn(3, 4, 3)
    nets = nn.ModuleList(Stateful() for _ in range(3)) if ensemble else Stateful()
    twins = copy.deepcopy(nets)
    options = {
        "chunk_size": chunk_size,
        "checkpoint": True,
        "mode": "strict" if ensemble else "auto",
    }
    vmap(lambda m, r: m(r), (0 if ensemble else None, 0), **options)(nets, x).sum().backward()
    sum((twins[i] if ensemble else twins)(x[i]).sum() for i in range(3)).backward()
    assert_close(nets.state_dict(), twins.state_dict())
    grads = [[p.grad for p in model.parameters()] for model in (nets, twins)]
    assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_a_write_to_an_input_happens_once():
    x, w = torch.ones(4), torch.tensor(1.0, requires_grad=True)
    vmap(lambda r: r.mul_(2) * w, chunk_size=2, checkpoint=True)(x).sum().backward()
    assert x.tolist() == [2] * 4 and w.grad == 8


def test_branches_second_order_and_repeated_backward():
    x = torch.randn(6, dtype=torch.double, requires_grad=True)
    mapped = vmap(lambda v: v.exp() if v > 0 else v**3, chunk_size=4, checkpoint=True, mode="auto")
    assert torch.autograd.gradcheck(mapped, x) and torch.autograd.gradgradcheck(mapped, x)


def test_autocast_is_replayed():
    w, x = torch.randn(3, 3, requires_grad=True), torch.randn(4, 2, 3)
    grads = []
    for checkpoint in (True, False):
        with torch.autocast("cpu", torch.bfloat16):
            result = vmap(lambda r: (r @ w).sin(), chunk_size=2, checkpoint=checkpoint)(x)
        grads.append(torch.autograd.grad(result.sum(), w))
    assert_close(*grads, rtol=0.05, atol=0.05)


def test_a_tensor_changed_before_backward_is_an_error():
    w, scale = torch.ones(3, requires_grad=True), torch.ones(3)
    result = vmap(lambda r: (r * scale * w).sin(), checkpoint=True)(torch.ones(2, 3))
    scale.mul_(2)
    with pytest.raises(RuntimeError, match="modified in place"):
        result.sum().backward()


def test_torch_func_grad_is_refused_clearly(mode):
    x = torch.randn(3)
    with pytest.raises(RuntimeError, match=r"checkpoint=True cannot .* torch\.func\.grad"):
        grad(vmap(torch.sin, checkpoint=True, reduce="sum", mode=mode))(x)


def test_belongs_on_the_outermost_map():
    x = torch.randn(3, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="outermost map"):
        vmap(vmap(torch.sin, checkpoint=True))(x)
    got = vmap(vmap(torch.sin, chunk_size=3), chunk_size=2, checkpoint=True)(x)
    assert_close(torch.autograd.grad(got.sum(), x)[0], x.cos())


def test_a_saved_tensor_changed_inside_is_an_error():
    result = vmap(lambda r: r.exp().add_(5), checkpoint=True)(torch.zeros(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("compiler", [False, functools.partial(torch.compile, backend="aot_eager")])
@pytest.mark.parametrize("change", ["rebind", "write"])
def test_a_captured_tensor_changed_before_backward_is_an_error(compiler, change):
    x, w = torch.ones(4, requires_grad=True), torch.ones(2)
    result = vmap(lambda r: (r + w).sin(), chunk_size=2, checkpoint=True, compile=compiler)(x)
    w = w + 1 if change == "rebind" else w.add_(1)
    with pytest.raises(RuntimeError, match=r"ran differently|modified in place"):
        result.sum().backward()


@pytest.mark.parametrize("values", [torch.eye(3), torch.eye(3).bool().unbind(), [1.0, 2.0]])
def test_a_loop_variable_that_moved_on_is_an_error(values):
    w, loss = torch.ones(3, requires_grad=True), 0
    for value in values:
        mapped = vmap(lambda r: (r * w * value).sum(), checkpoint=True)  # noqa: B023 - the mistake
        loss = loss + mapped(torch.ones(4, 3)).sum()
    with pytest.raises(RuntimeError, match="ran differently"):
        loss.backward()


@pytest.mark.parametrize("during", ["both", "forward", "backward"])
def test_the_default_device_is_that_of_forward(during):
    seen, x = [], torch.ones(4, 3, requires_grad=True)
    mapped = vmap(lambda r: seen.append(torch.ones(1).device.type) or r.sin(), checkpoint=True)
    with torch.device("cpu" if during == "backward" else "meta"):
        total = mapped(x).sum()
    with torch.device("cpu" if during == "forward" else "meta"):
        total.backward()
    assert seen == ["cpu" if during == "backward" else "meta"] * 2


def test_meta_tensors(chunk_size):
    x = torch.ones(4, 3, device="meta", requires_grad=True)
    vmap(torch.sin, chunk_size=chunk_size, checkpoint=True)(x).sum().backward()
    assert x.grad.is_meta and x.grad.shape == x.shape


def test_a_tensor_whose_graph_another_thread_made():
    w, v = torch.randn(4, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    x, scaled = torch.randn(6, 4), [w * 2 for _ in range(50)][-1]
    mapped = vmap(lambda r: (r @ scaled.T * v).sin(), chunk_size=3, checkpoint=True)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        got = pool.submit(mapped, x).result()
    want = (x @ (w * 2).T * v).sin()
    assert_close(*[torch.autograd.grad(y.sum(), (w, v)) for y in (got, want)])


def test_a_gradient_that_the_backward_thread_made():
    def outer_gradient(mapped):
        for _ in range(30):  # a device's thread counts its nodes apart from ours
            (slope,) = torch.autograd.grad((x @ w).sin().sum(), w, create_graph=True)
        return torch.autograd.grad(
            mapped(lambda r: (r @ (w - slope) + r @ slope).sin())(x).sum(), w
        )

    w, x = torch.randn(4, 4, requires_grad=True), torch.randn(6, 4)
    got = outer_gradient(lambda f: vmap(f, chunk_size=3, checkpoint=True))
    assert_close(got, outer_gradient(lambda f: lambda x: loop(f, x)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_an_empty_batch_leaves_the_graph_of_another_thread_alone(checkpoint):
    w = torch.randn(4, requires_grad=True)
    scaled = [w * 2 for _ in range(50)][-1]
    mapped = vmap(lambda r: ((r - r) * scaled).sqrt(), checkpoint=checkpoint)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        nothing = pool.submit(mapped, torch.ones(0, 4)).result()
    assert_close(torch.autograd.grad(nothing.sum() + scaled.sum(), w)[0], torch.full((4,), 2.0))


@pytest.mark.parametrize("options", [{"checkpoint": True}, {"chunk_size": "1GiB"}])
def test_an_op_on_lists_that_writes_to_a_view(options, mode):
    def func(r):
        y = r * w
        torch._foreach_mul_([y[:2]], 3.0)
        return y.sin()

    x, w = torch.randn(4, 3), torch.randn(3, requires_grad=True)
    got, want = vmap(func, mode=mode, **options)(x), loop(func, x)
    assert_close(*[torch.autograd.grad(y.sum(), w) for y in (got, want)])


def test_a_second_run_of_another_shape_is_refused():
    shape, w = [(2, 2)], torch.ones(4, requires_grad=True)
    y = vmap(lambda r: (r * w).view(shape[0]), checkpoint=True)(torch.ones(3, 4))
    shape[0] = (4, 1)
    with pytest.raises(RuntimeError, match="ran differently"):
        y.sum().backward()
