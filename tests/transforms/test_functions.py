"""Derivatives through an `autograd.Function`, against `backward()` on one example."""

import copy
import functools
import os
import random
import types

import pytest
import torch
from oracle import loop, take
from support import host_only, may_loop, needs_torchscript
from torch import nn
from torch.autograd import Function, forward_ad
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

import treevmap

IDIOMS = {
    "style": ["ctx", "ctx", "setup_context", "generate_vmap_rule"],
    "weights": ["arguments", "arguments", "module", "closure"],
    "keeps": ["saved", "attribute", "dict", "object"],
    "slopes": ["formula", "grad", "grad by saved", "backward", "func", "graph"],
    "method": ["backward", "vjp", "boxed", "once"],
    "asks": [None, "needs_input_grad", "input", "saved"],
    "extra": [None, "constant", "unused", "unused None", "text"],
    "reads": [None, None, None, "forward", "backward"],
    "frozen": [None, None, "0.", "1.bias"],
    "is_nested": [False, False, True],
    "is_twice": [False, True],
    "is_scalar": [False, True],
    "clips": [False, True],
    "transform": ["grad", "jacrev", "vjp"],
    "mode": ["strict", "auto"],
    "chunk_size": [None, 2],
    "is_recording": [False, True],
    "maps": ["examples", "examples", "two", "members"],
}


class Tanh(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, slope):
        return slope * (1 - ctx.saved_tensors[0] ** 2)


def random_idioms(seed):
    rng = random.Random(seed)
    it = types.SimpleNamespace(**{key: rng.choice(values) for key, values in IDIOMS.items()})
    if it.weights != "arguments":  # only an inner backward() can train what is not an argument
        it.slopes = "backward"
    if it.slopes == "backward" and it.frozen == "0.":  # refused under no_grad, as tested below
        it.is_recording = True
    if it.slopes == "func":  # torch.func raises for a tensor that ctx holds within a container
        it.keeps = "saved"
    if it.slopes == "graph":
        it.style = "ctx"
    if it.method == "boxed" and not hasattr(Function, "boxed_grads_call"):
        it.method = "backward"
    return it


def layer_as_function(it, layer):
    """`lambda x: layer(x).tanh()`, by a Function that is written in the idioms `it`."""

    def compute(module, x):
        return (Tanh.apply if it.is_nested else torch.tanh)((module or layer)(x))

    def forward(x, module, *weights):
        y = compute(module, x)
        if it.reads == "forward":
            y = y * (1 if x.sum().item() > 0 else 1.5)
        extras = {"constant": y.detach() * 2, "text": "text"}
        return (y, extras.get(it.extra, y * 3)) if it.extra else y

    def setup_context(ctx, inputs, output):
        x, ctx.module, *weights = inputs
        ctx.flags = [t.requires_grad for t in (x, *weights)]
        ctx.save_for_backward(x if it.keeps == "saved" else None, *weights)
        holders = {"attribute": x, "dict": {"x": [x]}, "object": types.SimpleNamespace(x=x)}
        ctx.holder = holders.get(it.keeps)
        if it.extra == "constant":
            ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(it.extra != "unused None")
        if it.slopes == "graph":
            with torch.enable_grad():
                ctx.leaves = [t.detach().requires_grad_() for t in (x, *weights)]
                ctx.y = nn.functional.linear(*ctx.leaves).tanh()

    def slopes_of(ctx, slope, x, weights):
        if it.slopes == "graph":
            return torch.autograd.grad(ctx.y, ctx.leaves, slope, retain_graph=True)
        if it.slopes == "formula":
            slope = slope * (1 - nn.functional.linear(x, *weights).tanh() ** 2)
            return slope @ weights[0], slope.outer(x), slope
        if it.slopes == "func":
            return torch.func.vjp(lambda *ts: nn.functional.linear(*ts).tanh(), x, *weights)[1](
                slope
            )
        with torch.enable_grad():
            y = compute(ctx.module, x := x.detach().requires_grad_())
            if it.is_scalar and it.transform == "grad":
                y, slope = y.dot(slope), None
        if it.slopes == "backward":
            y.backward(slope)
            return x.grad, *[None] * len(weights)
        weights = layer.parameters() if it.slopes == "grad" else weights
        trained = [x, *[weight for weight in weights if weight.requires_grad]]
        return (*torch.autograd.grad(y, trained, slope), None)[:3]

    def backward(ctx, *grads):
        slope, *others = grads[0] if it.method == "boxed" else grads
        if it.extra == "unused":
            slope = slope + others[0]
        if it.extra == "unused None" and others[0] is not None:
            slope = slope * 7
        if it.clips:
            slope = slope / slope.norm()
        if it.reads == "backward" and slope[0] > 0:
            slope = slope * 2
        x, *weights = ctx.saved_tensors
        if it.keeps != "saved":
            holder = ctx.holder
            x = holder["x"][0] if it.keeps == "dict" else getattr(holder, "x", holder)
        flags = {
            None: [True] * 3,
            "needs_input_grad": ctx.needs_input_grad[:1] + ctx.needs_input_grad[2:],
            "input": ctx.flags,
            "saved": [t.requires_grad for t in (x, *weights)],
        }[it.asks]
        pairs = zip(slopes_of(ctx, slope, x, weights), flags, strict=False)
        first, *rest = [found if flag else None for found, flag in pairs]
        return first, None, *rest

    def forward_with_ctx(ctx, *inputs):
        setup_context(ctx, inputs, output := forward(*inputs))
        return output

    methods = {"forward": forward, "setup_context": setup_context}
    methods = {"forward": forward_with_ctx} if it.style == "ctx" else methods
    name = "vjp" if it.method == "vjp" else "backward"
    methods[name] = once_differentiable(backward) if it.method == "once" else backward
    flags = {
        "generate_vmap_rule": it.style == "generate_vmap_rule",
        "boxed_grads_call": it.method == "boxed",
    }
    cls = type("Random", (Function,), flags | {k: staticmethod(m) for k, m in methods.items()})

    def call(x):
        weights = layer.parameters() if it.weights == "arguments" else ()
        output = cls.apply(x, layer if it.weights == "module" else None, *weights)
        return output[0] if it.extra else output

    return call


def by_backward(loss, model, x):
    loss(model, x).backward()
    trained = {name: w for name, w in model.named_parameters() if w.requires_grad}
    found = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in trained.items()}
    model.zero_grad()
    return found


def by_vjp(loss):
    def pulled(model, x):
        value, pull = treevmap.vjp(lambda model: loss(model, x), model)
        return pull(torch.ones_like(value))[0]

    return pulled


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUNCTION_PROGRAMS", 100))))
def test_a_random_function(seed):
    it = random_idioms(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*[nn.Linear(3, 3) for _ in range(3)]).double()
    for name, weight in model.named_parameters():
        weight.requires_grad_(not name.startswith(it.frozen or "none"))

    def loss(model, x):
        middle = layer_as_function(it, model[1])
        h = middle(model[0](x))
        return model[2](middle(h) if it.is_twice else h).sin().sum()

    x = torch.randn(4, 3, dtype=torch.double)
    want = loop(functools.partial(by_backward, loss, model), x)
    derivative = by_vjp(loss) if it.transform == "vjp" else getattr(treevmap, it.transform)(loss)
    mapped = treevmap.vmap(derivative, (None, 0), mode=it.mode, chunk_size=it.chunk_size)
    with torch.set_grad_enabled(it.is_recording):
        assert_close(derivative(model, x[0]), take(want, 0, 0), msg=lambda text: f"{it}\n{text}")
        if it.maps == "members":
            members = nn.ModuleList(copy.deepcopy(model) for _ in x)
            got = treevmap.vmap(derivative, mode=it.mode)(treevmap.stack(members), x)
        elif it.maps == "two":
            got = treevmap.vmap(mapped, (None, 0), mode=it.mode)(model, x.view(2, 2, 3))
            got = {name: slope.flatten(0, 1) for name, slope in got.items()}
        else:
            got = mapped(model, x)
    assert_close(got, want, msg=lambda text: f"{it}\n{text}")
    assert all(weight.grad is None for weight in model.parameters())


# ---------------------------------------------------------------- libraries


def check(loss, model, x, modes=("strict", "auto"), **tolerances):
    want = loop(functools.partial(by_backward, loss, model), x)
    assert all(slope.any() for slope in want.values())
    assert_close(treevmap.grad(loss)(model, x[0]), take(want, 0, 0), **tolerances)
    for mode in modes:
        with torch.set_grad_enabled(mode == "strict"):
            got = treevmap.vmap(treevmap.grad(loss), (None, 0), mode=mode)(model, x)
        assert_close(got, want, **tolerances)
    assert all(weight.grad is None for weight in model.parameters())


class Field(nn.Linear):
    def forward(self, t, y):
        return super().forward(y).tanh()


@host_only
@may_loop
@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_the_adjoint_method_of_torchdiffeq(method):
    torchdiffeq = pytest.importorskip("torchdiffeq")

    def loss(field, y):
        times = torch.tensor([0, 0.5, 1], dtype=torch.double)
        path = torchdiffeq.odeint_adjoint(field, y, times, method=method, rtol=1e-3, atol=1e-3)
        return path[1:].square().sum()

    check(loss, Field(2, 2).double(), torch.randn(3, 2, dtype=torch.double))


@host_only
@may_loop
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@needs_torchscript
@pytest.mark.parametrize("name", ["RBFKernel", "MaternKernel"])
def test_a_gaussian_process_of_gpytorch(name):
    gpytorch = pytest.importorskip("gpytorch")

    def loss(kernel, points):
        covariance = kernel(points).add_jitter(0.1)
        prior = gpytorch.distributions.MultivariateNormal(points[:, 0] * 0, covariance)
        return -prior.log_prob(points.sum(1).sin())

    kernel = gpytorch.kernels.ScaleKernel(getattr(gpytorch.kernels, name)()).double()
    check(loss, kernel, torch.randn(3, 5, 2, dtype=torch.double), modes=["auto"])
    check(lambda k, x: k(x).to_dense().sum(), kernel, torch.randn(3, 5, 2, dtype=torch.double))


# ---------------------------------------------------------------- higher derivatives


class Times(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, slope):
        a, b = ctx.saved_tensors
        return slope * b, slope * a

    @staticmethod
    def jvp(ctx, da, db):
        a, b = ctx.saved_tensors
        return da * b + db * a


class Exp(Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.exp())
    backward = jvp = staticmethod(lambda ctx, slope: slope * ctx.saved_tensors[0])

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)


class ExpWithRule(Exp):
    generate_vmap_rule = False
    vmap = staticmethod(lambda info, dims, x: (ExpWithRule.apply(x), dims[0]))


@pytest.mark.parametrize("exp", [Exp, ExpWithRule])
@pytest.mark.parametrize("order", ["ff", "fr", "rf", "rr", "fff", "rfr", "frf"])
def test_higher_derivatives(order, exp, mode):
    def derivative(x):
        return Times.apply(exp.apply(Times.apply(x, x)), x).sum()

    def plain(x):
        return ((x * x).exp() * x).sum()

    for letter in order:
        derivative = (treevmap.jacfwd if letter == "f" else treevmap.jacrev)(derivative)
        plain = functools.partial(torch.autograd.functional.jacobian, plain, create_graph=True)
    x = torch.randn(3, 2, dtype=torch.double)
    assert_close(treevmap.vmap(derivative, mode=mode)(x), loop(plain, x))


@host_only
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")  # from linearize
def test_grad_keeps_the_tangents_of_dual_tensors():
    x, tangent = torch.randn(2, 3)
    for cube in (lambda x: (x**3).sum(), lambda x: Times.apply(x * x, x).sum()):
        with forward_ad.dual_level():
            slope = treevmap.grad(cube)(forward_ad.make_dual(x, tangent))
            assert_close(tuple(forward_ad.unpack_dual(slope)), (3 * x**2, 6 * x * tangent))
        assert_close(torch.func.linearize(treevmap.grad(cube), x)[1](tangent), 6 * x * tangent)


# ---------------------------------------------------------------- refusals


def slopes_through(backward, x, times=1):
    methods = {"forward": lambda ctx, x: x * 2, "backward": backward}
    double = type("Double", (Function,), {k: staticmethod(m) for k, m in methods.items()})
    slope = treevmap.grad(lambda x: double.apply(x).square().sum())
    return treevmap.vmap(slope if times == 1 else treevmap.jacrev(slope))(x)


def test_a_second_derivative_of_once_differentiable_raises():
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slopes_through(once_differentiable(lambda ctx, g: g * 2), torch.randn(3, 2), times=2)


def test_too_many_gradients_raise():
    with pytest.raises(RuntimeError, match="each of the 1 arguments, but it returned 2"):
        slopes_through(lambda ctx, g: (g, g), torch.randn(3, 2))


def test_training_a_weight_that_forward_did_not_use_raises():
    def backward(ctx, slope):
        with torch.enable_grad():
            other(slope).sum().backward()
        return slope

    other = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="trains a weight that forward did not use"):
        slopes_through(backward, torch.randn(3, 2))
    assert other.weight.grad is None


@may_loop
def test_a_function_that_loops_and_writes_to_its_argument():
    class ExpInPlace(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.exp().tolist()
            ctx.mark_dirty(x.exp_())
            return x

        @staticmethod
        def backward(ctx, slope):
            return slope * torch.tensor(ctx.slope)

    def loss(x):
        ExpInPlace.apply(h := x * 1)
        return h.sum()

    x = torch.randn(3, 2)
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot change an argument in place"):
        treevmap.vmap(treevmap.grad(loss))(x)
    assert_close(treevmap.vmap(treevmap.grad(loss), mode="auto")(x), x.exp())


def test_grad_by_each_member_of_a_stack(mode):
    members, x = [nn.Linear(3, 1) for _ in range(4)], torch.randn(4, 3)
    slopes = treevmap.grad(lambda member, x: member(x).sum())
    assert_close(treevmap.vmap(slopes, mode=mode)(treevmap.stack(members), x)["weight"], x[:, None])


@pytest.mark.parametrize("reads", [None, "forward"])
def test_training_without_an_argument_that_requires_grad_raises_under_no_grad(reads):
    it, layer = random_idioms(0), nn.Linear(3, 3)
    vars(it).update(weights="module", slopes="backward", asks=None, reads=reads)

    def loss(layer, x):
        return layer_as_function(it, layer)(x).sum()

    with torch.no_grad(), pytest.raises(RuntimeError, match="Call requires_grad_"):
        treevmap.vmap(treevmap.grad(loss), (None, 0))(layer, torch.randn(2, 3))
    assert layer.weight.grad is None
