"""Gamma, Beta, Dirichlet, Poisson and binomial draws from a stream, against their exact laws."""

import math
from functools import partial

import pytest
import torch
from support import host_only, stepwise
from torch import distributions as D
from torch.testing import assert_close

from treevmap import grad, scan, vmap

COUNT = 40_000
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def drawn(draw, *parameters, dtype):
    batches = [torch.full((COUNT,), value, dtype=dtype) for value in parameters]
    values = vmap(draw, seed=3, compile=dtype is torch.float64)(*batches)
    assert values.dtype is dtype
    return values.double().cpu()


def assert_follows(values, cdf):
    """Kolmogorov's statistic, which a right sampler exceeds once in 100,000 tries."""
    points, counts = values.unique(return_counts=True)
    assert (counts.cumsum(0) / COUNT - cdf(points)).abs().max() < 2.5 / math.sqrt(COUNT)


def normal_cdf(mean, variance):
    return lambda x: torch.special.ndtr((x - mean) / math.sqrt(variance))


@host_only
@both_dtypes
@pytest.mark.parametrize("shape", [0.01, 0.3, 1.0, 2.5, 300.0, 1e8])
def test_gamma(shape, dtype):
    exact = partial(torch.special.gammainc, torch.tensor(shape, dtype=torch.float64))
    values = drawn(torch._standard_gamma, shape, dtype=dtype)
    assert values.min() > 0
    assert_follows(values, exact if shape < 1e6 else normal_cdf(shape, shape))


@host_only
@both_dtypes
@pytest.mark.parametrize("rate", [0.0, 1e-3, 0.7, 9.99, 10.0, 37.5, 1e4, 1e9])
def test_poisson(rate, dtype):
    def exact(k):
        return torch.special.gammaincc(k + 1, torch.tensor(rate, dtype=torch.float64))

    values = drawn(torch.poisson, rate, dtype=dtype)
    assert_follows(values, exact if rate < 1e6 else normal_cdf(rate, rate))


@host_only
@both_dtypes
@pytest.mark.parametrize(
    ("count", "p"),
    [(1, 0.5), (7, 0.9), (19, 0.5), (20, 0.5), (100, 0.11), (100, 0.67), (1e9, 3e-9), (1e7, 0.4)],
)
def test_binomial(count, p, dtype):
    def exact(k):
        law = D.Binomial(torch.tensor(count).double(), torch.tensor(p, dtype=torch.float64))
        return law.log_prob(torch.arange(k.max() + 1).double()).exp().cumsum(0)[k.long()]

    values = drawn(torch.binomial, count, p, dtype=dtype)
    assert_follows(values, exact if count * p < 1e6 else normal_cdf(count * p, count * p * (1 - p)))


@host_only
@both_dtypes
@pytest.mark.parametrize("shape", [0.4, 1.0, 50.0])
def test_beta(shape, dtype):
    assert_follows(drawn(lambda a: D.Beta(a, 1.0).sample(), shape, dtype=dtype), lambda x: x**shape)


@host_only
def test_huge_parameters_keep_their_variance():
    for draw, parameters, variance in [
        (torch._standard_gamma, [1e20], 1e20),
        (torch.poisson, [1e15], 1e15),
        (torch.binomial, [1e15, 0.5], 2.5e14),
    ]:
        assert abs(drawn(draw, *parameters, dtype=torch.float64).var() / variance - 1) < 0.04


def test_a_dirichlet_of_tiny_shapes_picks_one_corner():
    shares = vmap(lambda a: D.Dirichlet(a).sample(), seed=0)(torch.full((3000, 3), 1e-5))
    assert (shares.amax(1) > 0.99).float().mean() > 0.99
    assert_close(shares.mean(0), torch.full((3,), 1 / 3), rtol=0, atol=0.04)


@pytest.mark.parametrize("compiler", [False, True])
def test_edge_values_end_and_are_torchs(compiler):
    counts = torch.tensor([0.0, -1, 5, 5, 5, 5, 50, 50])
    chances = torch.tensor([0.5, 0.5, 0, 1, -1, 2, 1, math.nan])
    got = vmap(torch.binomial, seed=0, compile=compiler)(counts, chances)
    assert_close(got, torch.binomial(counts, chances), equal_nan=True)
    shapes = vmap(torch._standard_gamma, seed=0, compile=compiler)(torch.tensor([0, math.nan]))
    assert shapes[0] == torch.finfo().tiny and shapes[1].isnan()
    with pytest.raises(RuntimeError, match="rate"):
        vmap(torch.poisson, seed=0, compile=compiler)(torch.tensor([1.0, -1]))


def epidemic(state):
    def step(state, _):
        rate = D.Gamma(state / 20 + 0.2, 0.1).sample()
        cases = D.Binomial(state, D.Beta(rate, 3.0).sample()).sample() + torch.poisson(rate)
        return cases, vmap(torch.poisson, randomness="different")(rate)

    return scan(step, state, length=4)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "auto"},
        {"mode": "loop"},
        {"chunk_size": 2},
        {"compile": True},
        {"compile": stepwise},
    ],
)
def test_all_ways_to_run_draw_the_same(options):
    x = torch.randint(90, (9, 3)).double()
    assert_close(vmap(epidemic, seed=1, **options)(x), vmap(epidemic, seed=1)(x))


def test_no_two_examples_or_entries_collide():
    rows = vmap(lambda: torch._standard_gamma(torch.ones(2).double()), seed=0, batch_size=200_000)()
    assert len(rows.unique()) == rows.numel()


@pytest.mark.parametrize("compiler", [False, True])
@pytest.mark.parametrize(
    ("draw", "slope_of_mean"),
    [(lambda a: D.Gamma(a, 2.0).rsample(), 0.5), (lambda a: D.Beta(a, 3.0).rsample(), 3 / 25)],
)
def test_rsample_keeps_its_gradient(draw, slope_of_mean, compiler):
    shapes = torch.full((20_000,), 2.0, requires_grad=True)
    inside = vmap(grad(draw), seed=0, compile=compiler)(shapes.detach())
    (outside,) = torch.autograd.grad(vmap(draw, seed=0, compile=compiler)(shapes).sum(), shapes)
    assert_close(inside, outside)
    assert abs(inside.mean() / slope_of_mean - 1) < 0.02
