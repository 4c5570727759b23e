"""Statistics of per-example gradients equal the loop's, and build no gradient for each example."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import loop
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close

from treevmap import vmap
from treevmap.factored import catching, tensor

pytestmark = pytest.mark.usefixtures("small_factors")
COUNT = 5


@pytest.fixture
def counts(monkeypatch):
    """How many products were kept factored, and how many of them were built after all."""
    counts = {"kept": 0, "built": 0}
    dense, view_of = tensor.Product.dense, catching.view_of

    def build(self):
        counts["built"] += self.values is None
        return dense(self)

    def keep(*args):
        counts["kept"] += 1
        return view_of(*args)

    monkeypatch.setattr(tensor.Product, "dense", build)
    monkeypatch.setattr(catching, "view_of", keep)
    return counts


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 32, padding_idx=0)

    def forward(self, ids):
        return self.table(ids).tanh() @ self.table.weight.T


class Reused(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x).tanh())


class Conv1D(nn.Linear):
    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("base", torch.randn(128, 128) / 12)
        self.down, self.up = nn.Linear(128, 8, bias=False), nn.Linear(8, 128, bias=False)

    def forward(self, x):
        return x @ self.base + self.up(self.down(x))


MODELS = {
    "vector": (lambda: nn.Linear(40, 32), (40,)),
    "sequence": (lambda: nn.Linear(40, 32), (3, 40)),
    "rank 4": (lambda: nn.Linear(40, 32), (2, 2, 2, 40)),
    "long sequence": (lambda: nn.Linear(40, 32), (90, 40)),
    "Conv1D": (lambda: Conv1D(32, 32), (3, 32)),
    "reused": (lambda: Reused(32, 32), (3, 32)),
    "LoRA": (Lora, (2, 128)),
    "embedding": (lambda: nn.Embedding(50, 32, padding_idx=0), None),
    "tied": (Tied, None),
    "conv1d": (lambda: nn.Conv1d(16, 24, 3, stride=2), (1, 16, 9)),
    "conv2d": (lambda: nn.Conv2d(8, 16, 3, (2, 1), (1, 2), (1, 2)), (2, 8, 5, 4)),
    "groups": (lambda: nn.Conv2d(16, 16, 3, groups=2, padding=1), (1, 16, 4, 4)),
    "conv3d": (lambda: nn.Conv3d(8, 16, 2), (8, 3, 3, 3)),
}


def job(name):
    """Parameters, examples, and the gradient of one example by torch.func and by autograd."""
    torch.manual_seed(0)
    make, shape = MODELS[name]
    net = make().double()
    xs = torch.randn(COUNT, *shape).double() if shape else torch.randint(5, (COUNT, 4))
    live = dict(net.named_parameters())
    params = {key: value.detach() for key, value in live.items()}

    def ours(x):
        return grad(lambda p: functional_call(net, p, x).sin().sum())(params)

    def plain(x):
        return dict(
            zip(live, torch.autograd.grad(net(x).sin().sum(), [*live.values()]), strict=True)
        )

    return xs, ours, plain


def clipped(g):
    scale = (0.5 / sum(t.pow(2).sum() for t in g.values()).sqrt()).clamp(max=1)
    return {key: scale * t for key, t in g.items()}


def query(t):
    return torch.arange(t.numel(), dtype=t.dtype).cos().view(t.shape)


def flat(g):
    return torch.cat([t.flatten() for t in g.values()])


def each(use):
    return lambda g: {key: use(t) for key, t in g.items()}


def summed(use, plain, xs):
    rows = [use(plain(x)) for x in xs]
    return {key: sum(row[key] for row in rows) for key in rows[0]}


SPELLINGS = {
    "clipped": clipped,
    "norm": each(lambda t: t.norm()),
    "vector_norm": each(torch.linalg.vector_norm),
    "product": each(lambda t: (t * t).sum()),
    "square": each(lambda t: t.square().sum()),
    "divided": each(lambda t: t / t.norm()),
    "number": each(lambda t: -2 * t / 3),
    "fisher": each(lambda t: t * t),
    "dot": each(lambda t: t.flatten() @ query(t).flatten()),
    "weighted": each(lambda t: (t * query(t)).sum()),
    "own dot": each(lambda t: t.flatten() @ t.flatten()),
    "cat norm": lambda g: {"": flat(g).norm()},
    "cat scale": lambda g: {"": flat(g) / flat(g).norm()},
    "cat dot": lambda g: {"": flat(g) @ query(flat(g))},
}
OTHER_USES = {
    "abs": lambda t: t.abs(),
    "row": lambda t: t[1],
    "transposed": lambda t: t.transpose(0, -1) * 2,
    "row norms": lambda t: t.norm(dim=-1),
    "1-norm": lambda t: t.norm(p=1),
    "cube": lambda t: t * t * t,
    "scaled in place": lambda t: t.mul_(2).norm(),
    "written through a view": lambda t: (t.view(-1)[:7].zero_(), t)[1],
    "scaled, then written": lambda t: (t * 3, t.zero_())[0],
    "transposed in place": lambda t: (t.transpose_(0, -1), t)[1],
    "unsqueezed in place": lambda t: (t.unsqueeze_(0), t)[1],
    "divided by zero": lambda t: (t.abs() + t / 0).isnan().double(),
    "shifted": lambda t: t + 1,
    "float": lambda t: t.float().double(),
}


@pytest.mark.parametrize("mode", ["strict", "auto"])
@pytest.mark.parametrize("model", MODELS)
def test_a_clipped_sum_builds_no_gradient(model, mode, counts):
    xs, ours, plain = job(model)
    got = vmap(lambda x: clipped(ours(x)), reduce="sum", mode=mode)(xs)
    assert_close(got, summed(clipped, plain, xs))
    assert counts["kept"] > 0 and counts["built"] == 0


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_usual_spellings_build_no_gradient(spelling, counts):
    (xs, ours, plain), use = job("vector"), SPELLINGS[spelling]
    assert_close(vmap(lambda x: use(ours(x)), reduce="sum")(xs), summed(use, plain, xs))
    assert counts["kept"] > 0 and counts["built"] == 0


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from([*MODELS]),
    st.sampled_from([*SPELLINGS.values(), *map(each, OTHER_USES.values())]),
    st.sampled_from([None, 1, 2, "auto"]),
    st.sampled_from(["strict", "auto"]),
)
def test_any_use_of_any_model_equals_the_loop(model, use, size, mode):
    xs, ours, plain = job(model)
    got = vmap(lambda x: use(ours(x)), reduce="sum", chunk_size=size, mode=mode)(xs)
    want = summed(use, lambda x: {k: t.contiguous() for k, t in plain(x).items()}, xs)
    assert_close(got, want, rtol=1e-6, atol=1e-6)


def test_gradients_that_are_returned_are_plain(counts):
    xs, ours, plain = job("tied")
    (got,) = vmap(ours, chunk_size="auto")(xs).values()
    assert type(got) is torch.Tensor and counts["kept"] > 0
    assert_close(got, torch.stack([plain(x)["table.weight"] for x in xs]))


def test_nothing_is_factored_without_reduce_or_an_automatic_size(counts):
    xs, ours, _ = job("vector")
    vmap(ours, chunk_size=2)(xs)
    assert counts["kept"] == 0


def test_outer_under_reduce_is_one_product(counts):
    a = torch.randn(9, 40)
    assert_close(vmap(lambda row: torch.outer(row, row), reduce="mean")(a), a.T @ a / 9)
    assert counts == {"kept": 1, "built": 0}


def test_a_later_write_to_a_factor_does_not_reach_the_product():
    def product(row):
        own = row.clone()
        result = torch.outer(own, own)
        own.zero_()
        return result

    a = torch.randn(9, 40)
    assert_close(vmap(product, reduce="sum")(a), a.T @ a)


def test_a_norm_keeps_its_digits_where_terms_cancel():
    torch.manual_seed(0)
    weight, xs = torch.randn(32, 40), torch.randn(COUNT, 1, 40) * 100
    xs = torch.cat([xs, xs + 0.01 * torch.randn_like(xs)], 1)
    signs = torch.tensor([[1.0], [-1.0]])

    def norm(x):
        return grad(lambda w: (F.linear(x, w) * signs).sum())(weight).norm()

    want = (xs[:, 0] - xs[:, 1]).norm(dim=1) * 32**0.5
    assert_close(vmap(norm, chunk_size="auto")(xs), want, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_accumulated_in_float32(dtype):
    rows = torch.full((3000, 32), 0.5, dtype=dtype)
    got = vmap(lambda row: torch.outer(row, row), reduce="sum")(rows)
    assert_close(got, torch.full((32, 32), 750.0).to(dtype))
    large = torch.full((2, 32), 30.0, dtype=dtype)  # the squared norm overflows float16
    norms = vmap(lambda row: torch.outer(row, row).norm(), chunk_size="auto")(large)
    assert_close(norms, torch.full((2,), 28800.0).to(dtype))


@pytest.mark.parametrize("options", [{}, {"checkpoint": True, "chunk_size": 2}, {"mode": "auto"}])
def test_outer_autograd_passes_through_the_factors(options):
    torch.manual_seed(0)
    weight = torch.randn(32, 40, dtype=torch.double, requires_grad=True)
    xs = torch.randn(COUNT, 3, 40, dtype=torch.double, requires_grad=True)

    def one(x):
        return clipped({"": grad(lambda w: F.linear(x, w).sin().sum())(weight)})[""]

    totals = vmap(one, reduce="sum", **options)(xs), sum(one(x) for x in xs)
    assert_close(*[torch.autograd.grad(total.cos().sum(), (weight, xs)) for total in totals])


def test_nested_maps_and_compiled_bodies_equal_the_loop():
    xs, ours, plain = job("sequence")
    want, one = summed(clipped, plain, xs[:4]), lambda x: clipped(ours(x))
    nested = vmap(vmap(one, reduce="sum"), reduce="sum")
    assert_close(nested(xs[:4].unflatten(0, (2, 2))), want)
    a = torch.randn(6, 40)
    compiled = vmap(
        lambda row: torch.outer(row, row),
        reduce="sum",
        chunk_size=3,
        compile=lambda body: torch.compile(body, backend="aot_eager"),
    )
    assert_close(compiled(a), a.T @ a)


def test_automatic_sizes_count_the_factors_not_the_gradients():
    weight, runs = torch.randn(512, 512), []

    def norm(x):
        runs.append(1)
        return grad(lambda w: F.linear(x, w).sin().sum())(weight).norm()

    mapped, xs = vmap(norm, chunk_size="16MiB"), torch.randn(200, 512)  # 1 MiB a gradient
    mapped(xs)
    runs.clear()
    mapped(xs)
    assert len(runs) == 1


def test_work_on_a_shared_tensor_is_fixed_even_if_it_is_also_mapped():
    def runs_with(x, shared):
        runs = []
        vmap(lambda a, b: runs.append(1) or (b * b).sum(1) + b @ a, (0, None), chunk_size="2MiB")(
            x, shared
        )
        return len(runs)

    x = torch.randn(512, 256)
    assert runs_with(x, x) == runs_with(x, x.clone())


@pytest.mark.parametrize(
    "norm", [torch.norm, lambda g: g.T.flatten().norm(), lambda g: (-g).norm()]
)
def test_a_clipped_sum_adds_the_values_whose_norms_were_taken(norm):
    torch.manual_seed(0)
    weight, pairs = torch.randn(64, 64), torch.randn(4, 2, 64)
    pairs[1] = pairs[1, 0] * 1e7  # its terms cancel exactly

    def one(pair):
        g = grad(lambda w: F.linear(pair, w).sum(1).diff()[0])(weight)
        return g / norm(g).clamp(min=1)

    assert_close(vmap(one, reduce="sum")(pairs), sum(map(one, pairs)))


def test_autocast_does_not_lower_an_outer_product():
    a = torch.randn(4, 32)
    with torch.autocast("cpu"):
        got = vmap(lambda row: torch.outer(row, row), reduce="sum")(a)
    assert_close(got, a.T @ a)


def test_a_branch_inside_the_loss_builds_no_gradients(counts):
    table, ids = torch.randn(50, 32), torch.arange(12).view(6, 2)

    def loss(table, ids):
        rows = F.embedding(ids, table)
        return rows.sin().sum() if ids[0] < 6 else rows.cos().sum()

    def one(ids):
        return clipped({"": grad(loss)(table, ids)})[""]

    assert_close(vmap(one, reduce="sum", mode="auto")(ids), sum(map(one, ids)))
    assert counts["kept"] > 0 and counts["built"] == 0


@pytest.mark.parametrize("length", [1, 2])
def test_a_norm_survives_a_tiny_factor_beside_a_huge_one(length):
    weight, xs = torch.randn(32, 40), torch.randn(5, length, 40) * 1e-24

    def norm(x):
        return grad(lambda w: (F.linear(x, w) * 1e18).sum())(weight).norm()

    assert_close(vmap(norm, chunk_size="auto")(xs), loop(norm, xs), rtol=1e-4, atol=0)


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_backward_records_no_graph_under_no_grad(keeps_graph, mode):
    weight, xs, seen = torch.randn(32, 40), torch.randn(5, 40), set()

    class Watched(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * 2)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

        @staticmethod
        def backward(ctx, slope):
            seen.add(torch.is_grad_enabled())
            return slope * 2

    def slope(x):
        return grad(lambda w: Watched.apply(F.silu(F.linear(x, w))).sum())(weight)

    with torch.set_grad_enabled(keeps_graph):
        got = vmap(slope, reduce="sum", mode=mode)(xs)
    assert seen == {keeps_graph or mode == "loop"}
    assert_close(got, loop(slope, xs).sum(0))


def test_second_derivatives_keep_their_graph_under_no_grad():
    xs, curvature = torch.randn(5), grad(grad(torch.sin))
    with torch.no_grad():
        assert_close(vmap(curvature, reduce="sum")(xs), -xs.sin().sum())
        assert_close(vmap(torch.func.jacfwd(grad(torch.sin)), reduce="sum")(xs), -xs.sin().sum())
