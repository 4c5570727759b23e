import collections
import ctypes
import shutil
import subprocess

import numpy as np
import pytest
import torch
from oracle import assert_same, loop
from support import host_only
from torch.func import grad, jacrev
from torch.testing import assert_close

from treevmap import kernel, vmap

SOURCE = """
void forward(const double *x, const double *w, double *y, long n, long d) {
    for (long i = 0; i < n * d; i++) y[i] = x[i] * x[i] * w[i % d];
}
void backward(const double *x, const double *w, const double *g, double *gx, double *gw,
              long n, long d) {
    for (long i = 0; i < n * d; i++) {
        gx[i] = 2 * x[i] * w[i % d] * g[i];
        gw[i % d] += x[i] * x[i] * g[i];
    }
}
"""
launches = collections.Counter()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("kernel") / "scale.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=SOURCE.encode(), check=True
    )
    return ctypes.CDLL(str(path))


@pytest.fixture(params=["old style", "new style", "custom op"], scope="module")
def scale(request, library):
    def launch(name, *tensors):
        assert all(t.is_contiguous() and 0 not in t.stride() for t in tensors)
        launches[name] += 1
        pointers = [ctypes.c_void_p(t.data_ptr()) for t in tensors]
        getattr(library, name)(*pointers, *map(ctypes.c_long, tensors[0].shape))

    def forward(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        launch("forward", x, w, y := torch.empty_like(x))
        return y

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    def backward(ctx, g):
        x, w = ctx.saved_tensors
        launch("backward", x, w, g, gx := torch.empty_like(x), gw := torch.zeros_like(w))
        return gx, gw

    def old_forward(ctx, x, w):
        save(ctx, (x, w), None)
        return forward(x, w)

    if request.param == "custom op":
        op = torch.library.custom_op("treevmap_tests::scale", forward, mutates_args=())
        op.register_autograd(backward, setup_context=save)
        return kernel(op, fold=(0,))
    methods = {"forward": old_forward, "backward": backward}
    if request.param == "new style":
        methods |= {"forward": forward, "setup_context": save}
    methods = {name: staticmethod(method) for name, method in methods.items()}
    return kernel(type("Scale", (torch.autograd.Function,), methods).apply, fold=(0,))


def reference(x, w):
    return x * x * w


def inputs(in_dims):
    x = torch.randn(4, 4, 3, dtype=torch.double)
    w = torch.randn(4, 3, dtype=torch.double)
    return x[0] if in_dims[0] is None else x, w[0] if in_dims[1] is None else w


DIMS = [(0, None), (1, None), (0, 0), (None, 0)]


@pytest.mark.parametrize("in_dims", DIMS)
@pytest.mark.parametrize("mapper", [vmap, torch.vmap, lambda *a: vmap(*a, mode="auto")])
def test_forward_backward_and_launch_counts(scale, in_dims, mapper):
    args = [t.requires_grad_() for t in inputs(in_dims)]
    launches.clear()
    got, want = mapper(scale, in_dims)(*args), loop(reference, *args, in_dims=in_dims)
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(y.sum(), args) for y in (got, want)])
    count = 1 if in_dims[1] is None else 4
    assert launches == {"forward": count, "backward": count}


@pytest.mark.parametrize("in_dims", DIMS)
@pytest.mark.parametrize("argnums", [0, 1, (0, 1)])
def test_per_example_gradients_and_jacobians(scale, in_dims, argnums, mode):
    args = inputs(in_dims)
    for transform in (
        lambda f: grad(lambda x, w: f(x, w).sin().sum(), argnums),
        lambda f: jacrev(f, argnums),
    ):
        got = vmap(transform(scale), in_dims, mode=mode)(*args)
        assert_close(got, loop(transform(reference), *args, in_dims=in_dims))
    got = jacrev(vmap(scale, in_dims, mode=mode, chunk_size=3), argnums)(*args)
    assert_close(got, jacrev(lambda *a: loop(reference, *a, in_dims=in_dims), argnums)(*args))


def test_nesting_and_expanded_inputs(scale):
    x, w = torch.randn(1, 3, dtype=torch.double).expand(2, 5, 4, 3), inputs((0, 0))[1]
    launches.clear()
    assert_close(vmap(vmap(scale, (0, None)), (0, None))(x, w[0]), reference(x, w[0]))
    assert launches["forward"] == 1
    got = vmap(vmap(scale, (0, None)), (None, 0))(x[0], w)
    assert_close(got, reference(x[0], w[:, None, None]))
    assert_close(
        vmap(lambda r: r * scale(x[0, 0], w[0]).sum())(w), w * reference(x[0, 0], w[0]).sum()
    )


def test_several_outputs_and_non_tensor_arguments():
    def top(x, k, *, label):
        order = torch.as_tensor(np.argsort(x.detach().cpu().numpy())[:, -k:].copy())
        return {"order": order, "values": x.gather(1, order), "label": label}

    x = torch.randn(3, 2, 5)
    for mappable in (kernel(top), kernel(fold=0)(top)):
        assert_same(vmap(mappable)(x, 2, label="t"), loop(lambda r: top(r, 2, label="t"), x))
        slope = vmap(grad(lambda r, f=mappable: f(r, 1, label="t")["values"].sum()))(x)
        assert_close(slope, (x == x.amax(-1, keepdim=True)).float())


def test_second_derivatives():
    x = torch.randn(4, dtype=torch.double)
    assert_close(vmap(grad(grad(kernel(torch.sin))))(x), -x.sin())


def test_randomness():
    noise, x = kernel(lambda x: x + torch.rand(x.shape), fold=(0,)), torch.zeros(4, 2)
    assert len(vmap(noise, randomness="same")(x).unique(dim=0)) == 1
    assert len(vmap(noise, randomness="different")(x).unique(dim=0)) == 4
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(noise)(x)
    with pytest.raises(RuntimeError, match="other random numbers"):
        vmap(grad(lambda r: noise(r).sum()), randomness="different")(x)


def test_misuse_is_an_error():
    x, w = torch.ones(4, 2), torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="dim 0 of every output"):
        vmap(kernel(torch.sum, fold=(0,)))(x)
    with pytest.raises(ValueError, match="got 1 positional"):
        kernel(torch.sin, fold=(1,))(x)
    with pytest.raises(ValueError, match="returned no tensor"):
        vmap(kernel(lambda r: None))(x)
    with pytest.raises(RuntimeError, match="is not an argument"):
        grad(lambda r: kernel(lambda v: v * w)(r).sum())(x)
    with pytest.raises(RuntimeError, match="no backward"):
        vmap(grad(lambda r: kernel(torch.Tensor.detach)(r).sum()))(x)


@host_only
def test_output_buffers_and_unmapped_draws():
    @kernel
    def double(x, out):
        out.numpy()[:] = x.numpy() * 2
        return out

    x = torch.randn(4, 3)
    assert_close(vmap(lambda r: double(r, torch.empty(3)))(x), x * 2)
    with pytest.raises(ValueError, match="writes to an argument"):
        vmap(kernel(lambda r: r.mul_(2).sum()))(x.T)
    with pytest.raises(RuntimeError, match="share one draw"):
        vmap(lambda r: kernel(torch.rand_like)(x), randomness="different")(x)
