"""What users rely on when gradients are factors: right norms, and no dense gradient."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import loop
from support import host_only
from torch import nn
from torch.testing import assert_close

import treevmap
from treevmap import vmap
from treevmap.core.events import listening
from treevmap.factored import terms

pytestmark = [host_only, pytest.mark.usefixtures("small_factors")]


@contextlib.contextmanager
def no_dense_gradient():
    """It also fails if there never were factors."""
    events, products, start = [], [], terms.Outer.__init__
    with listening(events.append), pytest.MonkeyPatch.context() as patch:
        patch.setattr(terms.Outer, "__init__", lambda *args: products.append(1) or start(*args))
        yield
    assert products and [event.line for event in events if event.kind == "dense gradient"] == []


# ---------------------------------------------------------------- no dense gradient


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(70, 64)
        self.layer = nn.TransformerEncoderLayer(64, 2, 96, dropout=0.0, batch_first=True)

    def forward(self, ids):
        return F.linear(self.layer(self.table(ids)[None]), self.table.weight) / 8


def job(model):
    """The gradients of one example's matrices, by us and by autograd, and a batch."""
    if model == "transformer":
        net, xs = Transformer().double(), torch.randint(70, (4, 3))
    elif model == "convolution":
        net = nn.Sequential(nn.Conv2d(16, 48, 3), nn.Tanh(), nn.Conv2d(48, 40, 2)).double()
        xs = torch.randn(4, 16, 4, 5).double()
    else:
        net = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 40)).double()
        xs = torch.randn(4, 128).double()
    weights = {name: w for name, w in net.named_parameters() if w.dim() > 1}

    def ours(x):
        slopes = treevmap.grad(lambda net: net(x).sin().sum())(net)
        return [slopes[name].flatten(1) for name in weights]

    @torch.enable_grad()
    def plain(x):
        return [g.flatten(1) for g in torch.autograd.grad(net(x).sin().sum(), [*weights.values()])]

    return ours, plain, xs


def fixed(*shape):
    return torch.arange(torch.Size(shape).numel()).double().square().cos().view(shape)


def clipped_in_place(gs):
    scale = nn.utils.get_total_norm(gs).reciprocal().clamp(max=1)
    return [g.mul_(scale) for g in gs]


def clipped_as_a_list(gs):
    torch._foreach_div_(gs, torch.stack(torch._foreach_norm(gs)).norm())
    return gs


def each(use):
    return lambda gs: [use(g, *g.shape) for g in gs]


SPELLINGS = {  # with the reduction
    "norm": (each(lambda g, m, n: g.norm()), None),
    "mean square": (each(lambda g, m, n: g.square().mean()), None),
    "clipped in place": (clipped_in_place, "sum"),
    "clipped as a list": (clipped_as_a_list, "sum"),
    "projected": (each(lambda g, m, n: fixed(4, m) @ g @ fixed(n, 4)), None),
    "einsum": (each(lambda g, m, n: torch.einsum("ai,ij,jb", fixed(4, m), g, fixed(n, 4))), None),
    "tensordot": (each(lambda g, m, n: torch.tensordot(fixed(3, m, n), g, 2)), None),
    "queries": (each(lambda g, m, n: fixed(3, m * n) @ g.flatten()), None),
    "rotated": (each(lambda g, m, n: (fixed(m, m).T @ g @ fixed(n, n)).square()), "sum"),
    "preconditioned": (each(lambda g, m, n: (g * fixed(m, n).exp() * fixed(m, n)).sum()), None),
    "scaled on both sides": (each(lambda g, m, n: (fixed(m, 1) * g * fixed(n)).norm()), None),
    "variance": (list, "var"),
}


def assert_all_close(got, want):
    assert_close([*got], [*want], rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("model", ["mlp", "transformer", "convolution"])
@pytest.mark.parametrize("spelling", SPELLINGS)
@torch.no_grad()
def test_a_spelling_builds_no_gradient(spelling, model):
    (ours, plain, xs), (use, reduce) = job(model), SPELLINGS[spelling]
    xs = torch.cat([xs, *[job(model)[2] for _ in range(3)]])  # a variance needs some spread
    with no_dense_gradient():
        got = vmap(lambda x: use(ours(x)), reduce=reduce)(xs)
    want = loop(lambda x: use(plain(x)), xs)
    assert_all_close(got, [getattr(rows, reduce)(0) for rows in want] if reduce else want)


def dot(gs, hs):
    return sum(g.flatten() @ h.flatten() for g, h in zip(gs, hs, strict=True))


@pytest.mark.parametrize("model", ["mlp", "transformer", "convolution"])
@pytest.mark.parametrize("size", [None, 2, "auto"])
@torch.no_grad()
def test_nested_maps_build_no_gradient(model, size):
    ours, plain, xs = job(model)

    def scores(gradient, over, x):
        own = gradient(x)
        return over(lambda query: dot(own, gradient(query)))(xs[1:])

    with no_dense_gradient():
        got = vmap(functools.partial(scores, ours, vmap), chunk_size=size)(xs)
    assert_close(got, loop(lambda x: scores(plain, lambda f: lambda q: loop(f, q), x), xs))


@torch.no_grad()
def test_jacrev_builds_no_gradient():
    net, xs = nn.Sequential(nn.Linear(40, 48), nn.Tanh(), nn.Linear(48, 3)), torch.randn(4, 40)

    def kernel(x):
        rows = treevmap.jacrev(lambda net: net(x))(net)["0.weight"].flatten(1)
        return rows @ rows.T

    with no_dense_gradient():
        got = vmap(kernel)(xs)
    with torch.enable_grad():
        for x, found in zip(xs, got, strict=True):
            rows = [torch.autograd.grad(y, net[0].weight, retain_graph=True)[0] for y in net(x)]
            rows = torch.stack(rows).flatten(1)
            assert_close(found, rows @ rows.T)


@torch.no_grad()
def test_compile_builds_no_gradient():
    ours, plain, xs = job("mlp")
    compiler = functools.partial(torch.compile, backend="eager")
    with no_dense_gradient():
        got = vmap(lambda x: [g.norm() for g in ours(x)], compile=compiler)(xs)
    assert_all_close(got, loop(lambda x: [g.norm() for g in plain(x)], xs))


# ---------------------------------------------------------------- extreme scales


def slope(x, y):
    """It is `y.T @ x`."""
    return treevmap.grad(lambda w: (F.linear(x, w) * y).sum())(x.new_zeros(32, 32))


def factors(positions, dtype=torch.float32):
    return (torch.rand(2, 4, positions, 32) + 0.5).to(dtype)


def clipped(g):
    return g / g.norm().clamp(min=1)


def uneven(like):
    return torch.tensor([1e13] + [1e-12] * 31, dtype=like.dtype)


EXTREMES = {
    "tiny, then scaled up": lambda of, x, y: clipped(of(x, y * 1e-25) * 1e25),
    "huge, then scaled down": lambda of, x, y: (of(x, y * 1e20) / 1e20).norm(),
    "lopsided norm": lambda of, x, y: of(x * 1e-23, y * 1e5).norm(),
    "lopsided square": lambda of, x, y: of(x * 1e-25, y * 1e25).square(),
    "scales whose product underflows": lambda of, x, y: of(x, y * 1e30) * 1e-25 * 1e-25,
    "small rows beside a huge one": lambda of, x, y: of(x, y * uneven(y)).norm(dim=1),
    "their squares": lambda of, x, y: of(x, y * uneven(y)).square(),
    "a preconditioner that evens them": lambda of, x, y: (
        of(x, y * uneven(y)) / uneven(y)[:, None].repeat(1, 32)
    ).norm(),
}


@pytest.mark.parametrize("positions", [1, 3, 20])
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_scales(name, positions):
    use, (xs, ys) = EXTREMES[name], factors(positions)
    got = vmap(functools.partial(use, slope), reduce="sum")(xs, ys)
    want = loop(functools.partial(use, lambda x, y: y.T @ x), xs.double(), ys.double()).sum(0)
    assert_close(got.double(), want, rtol=1e-5, atol=0)


@pytest.mark.parametrize("positions", [1, 3])
def test_a_dot_of_two_differences_keeps_its_digits(positions):
    def use(of, x, y, near):
        return ((of(x, y) - of(x, near)) * (of(x, near) - of(x, y))).sum()

    xs, ys = factors(positions)
    batch = xs, ys, ys * 1.001
    want = loop(functools.partial(use, lambda x, y: y.T @ x), *[t.double() for t in batch])
    assert_close(vmap(functools.partial(use, slope))(*batch).double(), want, rtol=1e-3, atol=0)


@pytest.mark.parametrize("positions", [1, 3, 20])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_has_the_norm_of_the_loop(bad, positions):
    xs, ys = factors(positions)
    ys[1, 0, 5] = bad
    got = vmap(lambda x, y: slope(x, y).norm())(xs, ys)
    assert_close(got, (ys.mT @ xs).norm(dim=(1, 2)), equal_nan=True)


@pytest.mark.parametrize("positions", [1, 3])
def test_an_overflow_of_float16_is_seen_after_unscaling(positions):
    xs, ys = factors(positions, torch.float16)
    xs[1:3] *= 300
    ys[1:3] *= 300
    norms = vmap(lambda x, y: (slope(x, y) / 1024).norm())(xs, ys)
    assert norms.isinf().tolist() == [False, True, True, False]


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_norms_keep_full_precision_where_products_do_not(precision, monkeypatch):
    """Few CPUs round the inputs of a product, so this does it for them."""

    def rounding(a, b):
        a, b = (t.bfloat16().float() if t.dtype is torch.float32 else t for t in (a, b))
        return torch.matmul(a, b)

    xs, ys = factors(3)
    want = (ys.double().mT @ xs.double()).norm(dim=(1, 2))
    monkeypatch.setattr(torch.Tensor, "__matmul__", rounding)
    before = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision(precision)
        got = vmap(lambda x, y: slope(x, y).norm())(xs, ys)
    finally:
        torch.set_float32_matmul_precision(before)
    assert_close(got.double(), want, rtol=1e-6, atol=0)


# ---------------------------------------------------------------- the class stays hidden


def test_the_vmap_rule_of_a_function_gets_a_plain_tensor():
    class Tanh(torch.autograd.Function):
        forward = staticmethod(lambda x: torch.from_numpy(x.detach().numpy()).tanh())
        setup_context = staticmethod(lambda *_: None)

        @staticmethod
        def vmap(info, dims, x):
            assert type(x) is torch.Tensor and x.data_ptr()
            return Tanh.apply(x), dims[0]

    xs, ys = factors(1)
    assert_close(vmap(lambda x, y: Tanh.apply(slope(x, y)))(xs, ys), (ys.mT @ xs).tanh())


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda g: g.unsqueeze_(1)])
def test_a_view_that_is_changed_in_place_keeps_its_gradient(change):
    def use(x, y):
        g = torch.outer(x, y).T
        change(g)
        g[0].zero_()
        return g[1].square().sum()

    xs, ys = torch.rand(4, 32, requires_grad=True), torch.rand(4, 32)
    totals = vmap(use, reduce="sum")(xs, ys), loop(use, xs, ys).sum()
    assert_close(*[(total, *torch.autograd.grad(total, xs)) for total in totals])


VIEWS = {
    "transposed": lambda g: g.T,
    "row": lambda g: g[1],
    "rows": lambda g: g[1:],
    "halves": lambda g: g.chunk(2)[1],
    "diagonal": lambda g: g.diagonal(),
}


@pytest.mark.parametrize("is_around_the_map", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_under_inference_mode(name, is_around_the_map):
    def use(of, x, y):
        g = of(x, y)
        with torch.inference_mode():
            view = VIEWS[name](g).mul_(2)
        return g, view

    xs, ys = factors(2)
    with torch.inference_mode(is_around_the_map):
        got = vmap(functools.partial(use, slope))(xs, ys)
    assert_close(got, loop(functools.partial(use, lambda x, y: y.T @ x), xs, ys))


def test_a_gradient_is_whole_after_a_norm_under_inference_mode():
    def use(of, x, y):
        g = of(x, y) + of(y, x)
        with torch.inference_mode():
            norm = g.norm()
        return g.mul_(2).square().sum(), g.T.norm(), norm

    xs, ys = factors(2)
    got = vmap(functools.partial(use, slope))(xs, ys)
    assert_close(got, loop(functools.partial(use, lambda x, y: y.T @ x), xs, ys))


# ---------------------------------------------------------------- range, dtypes and layouts


def mapped_and_looped(use, size=1.0, dtype=torch.float64, shape=(64, 48)):
    """`use` of each example's gradient, whose entries are about `size`."""
    w, xs = torch.randn(shape, dtype=dtype) / 8, torch.randn(3, 64, dtype=dtype)

    def f(grad, x):
        return use(grad(lambda w: (x @ w.view(64, 48)).sin().sum() * size)(w))

    with torch.no_grad():
        got = vmap(functools.partial(f, treevmap.grad))(xs)
        return got, loop(functools.partial(f, torch.func.grad), xs)


@pytest.mark.parametrize("size", [1e-250, 1e-160, 1e160, 1e250])
@pytest.mark.parametrize(
    "norm",
    [
        lambda g: g.norm(),
        lambda g: g.norm(dim=1, keepdim=True),
        lambda g: torch.cat([g.flatten(), g.flatten()]).norm(),
    ],
)
def test_a_float64_norm_is_right_where_its_square_is_out_of_range(norm, size):
    torch.manual_seed(0)
    got = mapped_and_looped(norm, size)[0]
    torch.manual_seed(0)
    assert_close(got / size, mapped_and_looped(norm)[1])


@pytest.mark.parametrize(
    ("size", "use"),
    [
        (1e-200, lambda g: (g * 1e200).norm()),
        (1e200, lambda g: (g * 1e-200).norm(dim=0)),
        (1e170, lambda g: (g * 1e-30).square().sum()),
        (1e-300, lambda g: g * 1e200 * 1e200),
    ],
)
def test_float64_scales_that_cancel_stay_in_range(size, use):
    got, want = mapped_and_looped(use, size)
    assert want.isfinite().all()
    assert_close(got, want, rtol=1e-9, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool])
@pytest.mark.parametrize("op", [torch.mul, torch.div, torch.Tensor.mul_, torch.add])
def test_a_gradient_meets_integers(op, dtype):
    counts = (torch.arange(48) % 3 + 1).to(dtype)
    assert_close(*mapped_and_looped(lambda g: op(g, counts), dtype=torch.float32))


@pytest.mark.parametrize("use", [torch.norm, torch.sin, torch.sum, torch.clone])
def test_a_copy_that_cuts_across_the_factors(use):
    assert_close(*mapped_and_looped(lambda g: (use(g.T.flatten()), g), shape=(48, 64)))
