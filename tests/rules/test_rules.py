"""Batching rules: the loop's answer, in a number of launches that does not grow with the batch."""

import concurrent.futures
import functools
import warnings

import pytest
import sweep
import torch
from oracle import loop
from support import counted, host_only, may_loop_in_torch, new_generator
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd
from torch.nn import functional as F
from torch.testing import assert_close

import treevmap
from treevmap import vmap

traced = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
WITH_RULES = """
    addcdiv addcmul block_diag cholesky_solve clamp column_stack cumsum diagflat histc index_add
    index_copy index_fill index_reduce.amax index_select isclose isin lerp linalg.lu linalg.lu_solve
    linalg.solve linalg.solve_triangular linspace.tensor_overload masked_fill masked_scatter median
    mm bmm nanquantile nn.functional.bilinear nn.functional.binary_cross_entropy_with_logits
    nn.functional.ctc_loss nn.functional.kl_div
    nn.functional.interpolate.nearest-exact nn.functional.max_unpool2d nn.functional.mse_loss
    nn.functional.multi_margin_loss nn.functional.multilabel_margin_loss nn.functional.pdist
    nn.functional.scaled_dot_product_attention nn.functional.soft_margin_loss pow put quantile
    renorm scatter special.chebyshev_polynomial_t special.log_ndtr stft take triangular_solve tril
    unfold unsqueeze_copy where
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WITH_RULES.split())
def test_torchs_own_samples(name):
    """`make sweep` runs all ops, with more samples."""
    if "quantile" in name and torch.__version__ < "2.13":
        pytest.skip("torch's own check of a mapped q cannot be batched")
    found = sweep.sweep(name, most=6 if "attention" in name else 3)
    assert set(found.values()) == {"ok"}, found


@pytest.mark.filterwarnings("ignore")
def test_the_sweep_sees_a_hidden_loop():
    assert sweep.sweep("take", vmap=torch.vmap)["forward"] == "loops"


def launches(func, *batches, **options):
    with sweep.Launches() as counter:
        vmap(func, **options)(*batches)
    return counter.count


def check(func, make, **options):
    """`make(size)` gives the batches."""
    batches = make(3)
    assert_close(vmap(func, **options)(*batches), loop(func, *batches), rtol=1e-4, atol=1e-5)
    assert launches(func, *batches, **options) == launches(func, *make(7), **options)


def causal(n):
    return torch.ones(n, n, dtype=torch.bool).tril()


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: grad(lambda *a: f(*a).sin().sum())])
@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (3, 5, 4), (5, 4)])
@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "own mask", "shared keys"])
def test_attention(kind, shape, transform):
    keys = torch.randn(shape)

    def func(q, own):
        k = keys if kind == "shared keys" else q.cos()
        mask = {"mask": causal(5), "own mask": own | causal(5)}.get(kind)
        return F.scaled_dot_product_attention(q, k, k, mask, is_causal=kind == "causal")

    check(transform(func), lambda n: (torch.randn(n, *shape), torch.rand(n, 5, 5) > 0.5))


@pytest.mark.parametrize("masks", ["none", "padding", "causal", "both"])
@pytest.mark.parametrize("kind", ["attention", "post-norm", "pre-norm"])
def test_fast_paths(kind, masks):
    options = {"activation": "gelu", "norm_first": True} if kind == "pre-norm" else {}
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    layer.eval().requires_grad_(False)

    def func(x, length):
        padding = (torch.arange(5) >= length).expand(2, 5) if masks in ("padding", "both") else None
        mask = ~causal(5) if masks in ("causal", "both") else None
        if kind == "attention":
            return torch.cat(layer.self_attn(x, x, x, padding, attn_mask=mask), -1)
        return layer(x, mask, padding)

    check(func, lambda n: (torch.randn(n, 2, 5, 8), torch.randint(1, 6, (n,))))
    x, lengths = torch.randn(3, 2, 5, 8, requires_grad=True), torch.tensor([2, 5, 3])
    results = vmap(func)(x, lengths), loop(func, x, lengths)
    assert_close(*[torch.autograd.grad(y.sin().sum(), x) for y in results], rtol=1e-4, atol=1e-4)


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 4, batch_first=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4),
    "rnn": lambda: nn.RNN(3, 4, 2, "relu"),
    "cell": lambda: nn.LSTMCell(3, 4),
}


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_in_strict_mode(name):
    net, shape = RECURRENT[name](), (2, 3) if name == "cell" else (5, 2, 3)
    check(lambda x: net(x)[0], lambda n: [torch.randn(n, *shape)])
    params, x = dict(net.named_parameters()), torch.randn(3, *shape)
    slopes = vmap(grad(lambda p, r: functional_call(net, p, r)[0].sum()), (None, 0))(params, x)
    want = loop(lambda r: torch.autograd.grad(net(r)[0].sum(), [*params.values()]), x)
    assert_close(tuple(slopes.values()), want, rtol=1e-4, atol=1e-5)


def test_shared_weights_use_the_fused_kernel():
    net, x = nn.LSTM(3, 4), torch.randn(6, 20, 3)
    with sweep.Launches() as by_hand:
        net(x.transpose(0, 1))
    assert launches(lambda r: net(r)[0], x) <= by_hand.count + 6


@pytest.mark.parametrize("where", ["inside", "outside", "patch"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_rules_compile(where, backend):
    torch.compiler.reset()
    cell, x = nn.GRUCell(3, 4), torch.randn(4, 3)
    compiler = functools.partial(traced, backend=backend)

    def func(r):
        return cell(r).take(torch.tensor([0, 2]))

    if where == "patch":
        with treevmap.patch():
            got = compiler(lambda x: torch.vmap(func)(x))(x)
    else:
        got = (vmap(func, compile=compiler) if where == "inside" else compiler(vmap(func)))(x)
    assert_close(got, loop(func, x))
    assert torch.vmap(torch.triu)(torch.ones(3, 3)).shape == (3, 3)  # the rules are off again


def test_a_recurrent_layer_compiles():
    torch.compiler.reset()
    net, x = nn.GRU(3, 4), torch.randn(4, 5, 3)
    with torch._dynamo.config.patch(allow_rnn=True):
        got = vmap(lambda r: net(r)[0], compile=traced)(x)
    assert_close(got, loop(lambda r: net(r)[0], x))


def test_torch_is_unchanged_outside_a_call_and_in_other_threads():
    def plain():
        with warnings.catch_warnings(action="ignore"), sweep.Launches() as counter:
            torch.vmap(torch.take, (0, None))(torch.ones(9, 2), torch.tensor([0]))
        return torch.vmap(torch.triu)(torch.ones(3, 3)).shape, counter.count >= 9

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        inside = vmap(lambda r: pool.submit(plain).result())(torch.ones(2))
    assert inside == plain() == ((3, 3), True)


SOLVERS = {
    "solve": lambda a, b: torch.linalg.solve(a, b),
    "triangular": lambda a, b: torch.linalg.solve_triangular(a, b[:, None], upper=False),
    "cholesky": lambda a, b: torch.cholesky_solve(b[:, None], a),
    "lu": lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b[None], left=False),
    "thin": lambda a, b: a @ b[:, None],
    "stacked": lambda a, b: a.expand(2, 40, 40) @ b.expand(2, 40)[..., None],
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("follows_autocast", [False, True])
def test_a_shared_matrix_is_not_expanded(name, follows_autocast):
    with torch.autocast("cpu", enabled=follows_autocast):
        vmap(torch.sin)(torch.ones(2))

    class Largest(sweep.Launches):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count = max(
                [self.count, *[a.numel() for a in args if isinstance(a, torch.Tensor)]]
            )
            return func(*args, **(kwargs or {}))

    func = functools.partial(SOLVERS[name], torch.randn(40, 40).tril() / 9 + torch.eye(40))
    x = torch.randn(30, 40)
    with Largest() as largest:
        got = vmap(func)(x)
    assert largest.count <= 2 * 40 * 40
    assert_close(got, loop(func, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transform", [jacfwd, hessian])
@pytest.mark.parametrize(
    "func",
    [torch.linalg.det, lambda a: torch.linalg.slogdet(a)[1], lambda a: torch.linalg.solve(a, a[0])],
)
@pytest.mark.parametrize("n", [2, 4])
def test_forward_derivatives_through_lu_solve(transform, func, n, chunk_size):
    x = torch.randn(4, n, n, dtype=torch.double)
    want = loop(
        torch.func.jacrev(func)
        if transform is jacfwd
        else torch.func.jacrev(torch.func.jacrev(func)),
        x,
    )
    assert_close(vmap(transform(func), chunk_size=chunk_size)(x), want)


@pytest.mark.parametrize("func", [torch.triu, torch.tril, lambda r: r.clone().triu_()])
@may_loop_in_torch
def test_a_vector_is_no_matrix(func, mode):
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        vmap(func, mode=mode)(torch.ones(3, 3))


def test_indices_are_checked(mode):
    ids = torch.tensor([[3], [0]])
    for func, batches in (
        (F.embedding, (ids, torch.ones(2, 3, 2))),
        (F.embedding, (ids.flip(0) - 3, torch.ones(2, 3, 2))),
        (lambda i: F.one_hot(i, 3), [ids]),
        (lambda i: torch.ones(3).index_fill(0, i, 0.0), [ids]),
        (lambda i: torch.ones(3).index_add(0, i, torch.ones(1)), [ids]),
    ):
        with pytest.raises((IndexError, RuntimeError), match=r"range|bounds|smaller"):
            vmap(func, mode=mode)(*batches)


@pytest.mark.parametrize("options", [{"padding_idx": 1}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize("table_dim", [0, None])
def test_gradients_of_tables(options, table_dim):
    ids, tables = torch.randint(3, (4, 6)), torch.randn(4, 3, 2, requires_grad=True)
    args, dims = (ids, tables if table_dim == 0 else tables[0]), (0, table_dim)
    func = functools.partial(F.embedding, **options)
    results = vmap(func, dims)(*args), loop(func, *args, in_dims=dims)
    assert_close(*[(y, torch.autograd.grad(y.sin().sum(), tables)) for y in results])
    slope = grad(lambda i, t: func(i, t).sin().sum(), 1)
    assert_close(vmap(slope, dims)(*args), loop(slope, *args, in_dims=dims))


@pytest.mark.parametrize(
    "func",
    [
        lambda x, s: torch.where(x > 0, x, s),
        lambda x, s: x.clamp(min=s),
        lambda x, s: x * 0 + 0.1 == s * 0 + 0.1,
        lambda x, s: x.addcmul(x, s),
        lambda x, s: x.clone().clamp_(max=s),
        lambda x, s: x[0].expand(3).median() + x[:1].expand(4).nanmedian(),
        lambda x, s: x.clone().index_put_((x < 0,), s.float()),
    ],
)
def test_scalars_and_expanded_tensors(func):
    check(func, lambda n: (torch.randn(n, 3), torch.randn(n, dtype=torch.double)))


@pytest.mark.parametrize(
    "func", [torch.div, lambda x, s: x * (1 / s), lambda x, s: x.clone().div_(s)]
)
def test_half_precision_with_a_wide_scalar(func):
    x, scale = torch.full((4, 2), 1000.0).half(), torch.full((4,), 1e5)
    assert_close(vmap(func, mode="auto")(x, scale), loop(func, x, scale))


def test_memory_formats():
    def func(x):
        last = x.contiguous(memory_format=torch.channels_last)
        tensors = (x, last, x.clone(memory_format=torch.channels_last))
        return last, [t.is_contiguous(memory_format=torch.channels_last) for t in tensors]

    x = torch.randn(3, 2, 3, 4, 5)
    got = vmap(func, mode="auto")(x)
    assert got[0].equal(x) and got[1] == func(x[0])[1] == [False, True, True]
    got = vmap(lambda r: r.to(torch.double, memory_format=torch.channels_last))(x)
    assert got[0].is_contiguous(memory_format=torch.channels_last) and got.equal(x.double())


@pytest.mark.parametrize("chunk", [None, 2, "auto"])
def test_an_empty_batch(mode, chunk):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    params, options = dict(net.named_parameters()), {"mode": mode, "chunk_size": chunk}
    x, y = torch.randn(0, 3, 4, 4), torch.zeros(0, dtype=torch.long)

    def loss(params, x, y):
        return F.cross_entropy(functional_call(net, params, x[None]), y[None])

    total = vmap(grad(loss), (None, 0, 0), reduce="sum", **options)(params, x, y)
    assert_close(total, {name: torch.zeros_like(p) for name, p in params.items()})
    vmap(loss, (None, 0, 0), **options)(params, x, y).sum().backward()
    assert_close({name: p.grad for name, p in params.items()}, total)
    assert vmap(net[0], out_dims=1, **options)(x).shape == (4, 0, 2, 2)
    assert vmap(torch.linalg.cholesky, **options)(torch.ones(0, 3, 3)).shape == (0, 3, 3)
    assert vmap(lambda v: v * 2 + 1, **options)(torch.zeros(0)).shape == (0,)


def test_an_empty_batch_has_no_side_effects(mode):
    count, own, before = torch.zeros(()), new_generator(), torch.get_rng_state()
    own_before = own.get_state()
    func = counted(lambda r: r + count.add_(1) + torch.rand(()) + torch.rand((), generator=own))
    assert vmap(func, randomness="different", mode=mode)(torch.ones(0)).shape == (0,)
    assert count == 0 and torch.get_rng_state().equal(before) and own.get_state().equal(own_before)


def test_an_empty_batch_may_branch():
    assert vmap(lambda v: v if v > 0 else -v, mode="auto")(torch.ones(0)).shape == (0,)


def test_padding_stays_out_of_the_mapped_dim(mode):
    with pytest.raises(RuntimeError, match="Length of pad"):
        vmap(lambda r: torch.constant_pad_nd(r, (1, 1, 1, -1)), mode=mode)(torch.ones(3, 3))


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("kind", ["sum", "mean", "max"])
def test_embedding_bag(kind, padding):
    def func(table, ids):
        return F.embedding_bag(ids, table, torch.tensor([0, 2, 2]), mode=kind, padding_idx=padding)

    for run in (func, grad(lambda *args: func(*args).sin().sum())):
        check(run, lambda n: (torch.randn(n, 4, 3), torch.randint(4, (n, 6))))


def test_numbers_still_reach_torchs_kernels():
    vmap(torch.sin)(x := torch.arange(6.0).view(3, 2))
    for mapper in (torch.vmap, vmap):
        with warnings.catch_warnings(action="ignore"):
            assert mapper(lambda r: r.clone().floor_divide_(2).subtract_(1))(x).equal(x // 2 - 1)


def test_results_can_be_viewed_as_in_the_loop():
    a, b, net = torch.randn(8, 8), torch.randn(2, 2, 6), nn.LSTM(2, 4)
    for func in (
        lambda r: a @ r,
        lambda r: r.view(2, 4, 2) @ b,
        lambda r: r.renorm(2, 1, 1.0),
        lambda r: net(r.view(4, 2, 2))[0],
    ):
        check(lambda r, func=func: func(r).view(-1), lambda n: [torch.randn(n, 8, 2)])


def test_nested_recurrent_layers():
    net, x = nn.LSTM(3, 4), torch.randn(2, 3, 5, 3)
    assert_close(vmap(vmap(net))(x)[0], loop(lambda r: loop(net, r), x)[0])


def test_attention_with_a_learned_bias():
    def func(q, bias):
        return F.scaled_dot_product_attention(q, q, q, bias)

    q, bias = torch.randn(3, 2, 2, 4, 8), torch.randn(3, 4, 4, requires_grad=True)
    assert_close(
        *[torch.autograd.grad(y.sum(), bias) for y in (vmap(func)(q, bias), loop(func, q, bias))]
    )


@pytest.mark.parametrize(
    "func",
    [
        torch.max,
        torch.min,
        torch.median,
        lambda t: F.embedding_bag(torch.tensor([[0, 1]]), t, mode="max"),
    ],
)
def test_gradients_of_ties(func):
    x = torch.ones(2, 3, 2, requires_grad=True)
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in (vmap(func)(x), loop(func, x))])


def test_histc_on_the_edges_of_bins():
    for x, ends in ((torch.arange(-30, 41) / 100, (-0.3, 0.4)), (torch.full((4,), 1e9), (0, 0))):
        assert_close(vmap(lambda r, ends=ends: r.histc(7, *ends))(x[None])[0], x.histc(7, *ends))


@may_loop_in_torch
@pytest.mark.parametrize(
    "func",
    [
        lambda r: r.quantile(0.5, dim=2),
        lambda r: r.quantile(-r[0, 0]),
        lambda r: r.take(r > 0),
        lambda r: r.index_add(0, r[0] > 0, r),
        lambda r: nn.GRUCell(2, 2)(r[:1], r),
    ],
)
def test_bad_arguments_raise_as_in_the_loop(func):
    with pytest.raises((RuntimeError, IndexError)):
        vmap(func)(torch.ones(3, 2, 2))


def test_the_gradients_of_an_empty_batch_are_zero(mode):
    w, empty = torch.randn(4, requires_grad=True), torch.empty(0, 4)
    total = vmap(lambda a: ((a - a) * w).square().sum().sqrt(), mode=mode)(empty).sum()
    assert torch.autograd.grad(total, w)[0].tolist() == [0] * 4
    assert vmap(torch.clone, mode=mode)(empty.to(torch.uint16)).dtype is torch.uint16


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
@pytest.mark.parametrize(
    ("func", "bad"),
    [
        (lambda v: torch.stack([v, v + 1]).histc(2), torch.nan),
        (lambda v: torch.stack([v, v + 1]).histc(2), -torch.inf),
        (lambda v: torch.ones(2).half().masked_fill(torch.arange(2) > 0, v), 1e9),
        (lambda v: torch.ones(2).int().masked_fill(torch.arange(2) > 0, v), torch.nan),
    ],
)
@may_loop_in_torch
def test_a_value_that_the_loop_refuses(func, bad, mode):
    good = torch.tensor([1.0, 2.0])
    assert_close(vmap(func, mode=mode)(good), loop(func, good))
    for run in (vmap(func, mode=mode), lambda x: loop(func, x)):
        with pytest.raises(RuntimeError, match=r"not finite|overflow"):
            run(torch.tensor([1.0, bad]))


def test_filling_half_precision_with_infinity():
    def func(v):
        return torch.ones(2).half().masked_fill(torch.arange(2) > 0, v)

    assert_close(vmap(func)(x := torch.tensor([-torch.inf, 2.0])), loop(func, x))


@host_only
@pytest.mark.parametrize("needs_grad", [False, True])
def test_attention_with_a_row_that_is_all_masked(needs_grad):
    layer = nn.MultiheadAttention(4, 2, batch_first=True).eval().requires_grad_(False)
    x = torch.randn(2, 1, 3, 4, requires_grad=needs_grad)
    masks = torch.tensor([[[True, True, True]], [[False, True, True]]])

    def func(r, mask):
        return layer(r, r, r, key_padding_mask=mask, need_weights=False)[0]

    assert_close(vmap(func)(x, masks), loop(func, x, masks), equal_nan=True)


def test_the_pseudoinverse_of_no_matrices():
    def func(rtol):
        return torch.linalg.pinv(torch.ones(0, 5, 4), rtol=rtol)

    assert vmap(func)(torch.ones(2, 0)).shape == (2, 0, 4, 5)
