"""`seed=`: an example's draws depend on its seed and on its own path, and on nothing else."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import auto, counted, host_only, may_loop, new_generator, stepwise
from tensordict import TensorDict, lazy_stack
from torch import distributions as D
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treevmap
from treevmap import cond, map_over, scan, switch, vmap, while_loop


def splitmix64(state):
    """The published generator, in Python's ints."""
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def draws(func, count=20_000, seed=0, **options):
    return vmap(func, batch_size=count, seed=seed, **options)()


def test_the_words_are_those_of_splitmix64():
    assert next(splitmix64(1234567)) == 6457827717110365317  # from its reference implementation
    seeds, f64 = [0, 5, -1, 2**62], {"dtype": torch.float64}
    got = draws(
        lambda: torch.cat([torch.rand(2, **f64), torch.rand(1, **f64)]), 4, torch.tensor(seeds)
    )
    streams = [splitmix64(next(splitmix64(seed))) for seed in seeds]
    assert got.tolist() == [[(next(s) >> 11) / 2**53 for _ in range(3)] for s in streams]


def test_an_int_stands_for_a_seed_of_each_example():
    draw = functools.partial(draws, lambda: torch.rand(3), 5)
    assert draw(7).equal(draw(7 * 2**32 + torch.arange(5)))
    assert len(torch.cat([draw(seed) for seed in (0, 1, 2**32, -1, 2**63)]).unique(dim=0)) == 25


def filled(name, *args, dtype=None):
    return lambda: getattr(torch.empty(2, dtype=dtype), name)(*args)


def t(*values):
    return torch.tensor(values)


def sdpa():
    ones, mask = torch.ones(1, 1, 3, 1), torch.ones(3, 3, dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(ones, ones, ones.cumsum(2), mask, 0.5).flatten()


FAMILIES = {
    "rand": lambda: torch.rand(3),
    "rand bfloat16": lambda: torch.rand(3, dtype=torch.bfloat16),
    "rand_like": lambda: torch.rand_like(t(1.0, 2.0)),
    "uniform_": filled("uniform_", -2, 3),
    "randn": lambda: torch.randn(3),
    "randn float64": lambda: torch.randn(2, dtype=torch.float64),
    "randn complex": lambda: torch.view_as_real(torch.randn((), dtype=torch.cfloat)),
    "normal": lambda: torch.normal(t(1.0, 5.0), t(2.0, 0.1)),
    "normal of numbers": lambda: torch.normal(1.0, 3.0, (2,)),
    "log_normal_": filled("log_normal_"),
    "cauchy_": filled("cauchy_", 1, 2),
    "exponential_": filled("exponential_", 3),
    "geometric_": filled("geometric_", 0.3),
    "randint": lambda: torch.randint(-3, 4, (2,)),
    "randint wide": lambda: torch.randint(2**40, (2,)),
    "randint medium": lambda: torch.randint(2**20, (2,)),
    "randint_like of a tensor": lambda: torch.randint_like(t(1.0), torch.tensor(5)),
    "randint_like": lambda: torch.randint_like(t(1.0), 5),
    "random_": filled("random_", dtype=torch.int64),
    "random_ int8": filled("random_", dtype=torch.int8),
    "bernoulli": lambda: torch.bernoulli(t(0.1, 0.7, 0.0, 1.0)),
    "bernoulli_": filled("bernoulli_", 0.2),
    "dropout": lambda: F.dropout(t(1.0, 2.0, 3.0), 0.3),
    "native_dropout": lambda: torch.native_dropout(t(1.0, 2.0), 0.3, True)[0],
    "dropout2d": lambda: F.dropout2d(torch.ones(1, 2, 2, 1), 0.3).flatten(),
    "alpha_dropout": lambda: F.alpha_dropout(t(1.0, 2.0), 0.3, True),
    "attention": sdpa,
    "rrelu": lambda: F.rrelu(t(-1.0, 2.0), training=True),
    "gumbel_softmax": lambda: F.gumbel_softmax(torch.rand(2)),
    "randperm": lambda: torch.randperm(4),
    "multinomial": lambda: torch.multinomial(t(1.0, 0.0, 3.0, 2.0), 3, replacement=True),
    "multinomial once each": lambda: torch.multinomial(t(1.0, 0.0, 3.0, 2.0), 3),
    "Categorical": lambda: D.Categorical(logits=torch.eye(2, 3)).sample(),
    "Normal": lambda: D.Normal(t(1.0, 2.0), 3.0).rsample(),
    "Laplace": lambda: D.Laplace(t(1.0), 2.0).sample(),
    "Exponential": lambda: D.Exponential(t(2.0)).sample(),
    "MultivariateNormal": lambda: D.MultivariateNormal(t(0.0, 1.0), torch.eye(2) + 1).sample(),
    "Gamma": lambda: D.Gamma(t(0.5, 4.0), 2.0).sample(),
    "Beta": lambda: D.Beta(t(0.5, 4.0), 2.0).sample(),
    "Poisson": lambda: D.Poisson(t(0.5, 30.0)).sample(),
    "Binomial": lambda: D.Binomial(10, t(0.2)).sample(),
}


@may_loop
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_torchs_distribution_in_every_mode(name):
    func, count, state = FAMILIES[name], 1500, torch.get_rng_state()
    got = draws(func, count, mode={"rrelu": "loop"}.get(name, "strict"))  # as torch refuses them
    for mode in ("auto", "loop"):
        assert_close(draws(func, 5, mode=mode, chunk_size=3), got[:5])
    assert torch.get_rng_state().equal(state)
    want = torch.stack([func() for _ in range(count)])
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    for a, b in zip(
        *[rows.double().T.sort().values.contiguous() for rows in (got, want)], strict=True
    ):
        ranks = [torch.searchsorted(rows, torch.cat([a, b]), right=True) for rows in (a, b)]
        # The test of Kolmogorov and Smirnov, at a level of 1e-5.
        assert (ranks[0] - ranks[1]).abs().max() / count < 2.47 * math.sqrt(2 / count)


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_independence(draw):
    def func():
        first, steps = draw(2), scan(lambda c, _: (c, draw(())), 0, length=2)[1]
        return torch.cat([first, draw(1), steps, cond(first[0] > 0.5, draw, draw, 1)])

    rows = draws(func)
    columns = torch.cat([rows, rows.roll(1, 0), draws(func, seed=1)], 1).double().T
    bins = (columns.argsort().argsort() * 8 // len(rows)).long()
    for i, j in torch.combinations(torch.arange(len(columns))).tolist():
        cells, each = (bins[i] * 8 + bins[j]).bincount(), len(rows) / 64
        assert ((cells - each) ** 2 / each).sum() < 110  # chi-squared with 49 degrees, at 1e-6


def noisy(x):
    return x + torch.randn(2).sum()


def rolled(x):
    return x + torch.randint(3, ()) * F.dropout(x.expand(3), 0.5).mean().tanh()


STEPS = {
    "cond": lambda f, g: lambda x: cond(x > torch.rand(()), f, lambda x: g(g(x)), x),
    "switch": lambda f, g: lambda x: switch(torch.randint(3, ()), [f, g, torch.neg], x),
    "while": lambda f, g: (
        lambda x: while_loop(
            lambda s: (torch.rand(()) < 0.6) & (s[1] < 3), lambda s: (f(s[0]), s[1] + 1), (x, 0)
        )[0]
    ),
    "scan": lambda f, g: lambda x: scan(lambda c, _: (f(c), None), g(x), length=3)[0],
    "then": lambda f, g: lambda x: g(f(x)),
    "map": lambda f, g: lambda x: vmap(f, chunk_size=2)(x.expand(3)).std(),
    "grad": lambda f, g: lambda x: treevmap.grad(lambda w: (noisy(w) * w).sin())(f(x)),
}
programs = st.recursive(
    st.sampled_from([noisy, rolled]),
    lambda inner: st.builds(
        lambda k, f, g: STEPS[k](f, g), st.sampled_from([*STEPS]), inner, inner
    ),
    max_leaves=4,
)


@may_loop
@settings(max_examples=60)
@given(
    programs, st.sampled_from([None, 2, "auto"]), st.sampled_from(["strict", "auto", "compiled"])
)
def test_any_program_draws_as_each_example_alone(func, chunk_size, way):
    x, seeds = torch.linspace(-1, 2, 6).double(), torch.arange(6) * 11
    want = [
        vmap(func, seed=seed, mode="loop")(v)
        for v, seed in zip(x[:, None], seeds[:, None], strict=True)
    ]
    options = {"compile": stepwise} if way == "compiled" else {"mode": way}
    got = vmap(func, seed=seeds, chunk_size=chunk_size, **options)(x)
    assert_close(got, torch.cat(want), rtol=1e-4, atol=1e-4)


def test_a_compiled_loop_draws_inside_and_is_not_compiled_again():
    kernels = []

    def compiler(function):
        kernels.append(function)
        return function

    def chain(x):
        return scan(lambda c, _: (noisy(c) * 0.5, c), x, length=50)[1]

    x = torch.zeros(4)
    assert_close(vmap(chain, seed=1, compile=compiler)(x), vmap(chain, seed=1)(x))
    count = len(kernels)
    assert_close(vmap(chain, seed=2, compile=compiler)(x), vmap(chain, seed=2)(x))
    assert 0 < count == len(kernels)


@host_only
def test_inductor_draws_what_eager_code_does():
    """The hash overflows, which Inductor and its C++ compiler may take to be impossible."""

    def func(x):
        return torch.randint(1000, (601,)), vmap(torch.rand_like, seed=1)(x.expand(300))

    x = torch.zeros(3)
    assert_close(vmap(func, seed=5, compile=True)(x), vmap(func, seed=5)(x), rtol=0, atol=0)


@pytest.mark.parametrize("size", [5, 6, 41, 0])
@pytest.mark.parametrize("name", ["rand", "randn", "randperm"])
def test_tiles_do_not_show(name, size, monkeypatch):
    func = lambda: getattr(torch, name)(size)  # noqa: E731
    want = draws(func, 7, mode="loop")
    monkeypatch.setattr("treevmap.seeds.stream.TILE", 8)
    monkeypatch.setattr("treevmap.seeds.binding.TILE", 4)
    assert_close(draws(func, 7), want)


def test_compiling_a_part_of_the_function_uses_up_no_draws():
    part, x = torch.compile(noisy, backend="aot_eager"), torch.zeros(3)
    assert_close(vmap(part, seed=0, mode="loop")(x), vmap(noisy, seed=0)(x))


def test_streams_and_ragged_examples_keep_their_numbers():
    items = [torch.zeros(1 + number % 2) for number in range(7)]
    func = lambda item: noisy(item.sum())  # noqa: E731
    want = vmap(noisy, seed=3)(torch.zeros(7))
    assert_close(torch.stack(map_over(func, iter(items), seed=3)), want)
    assert_close(map_over(func, torch.zeros(7).split(3), batched=True, seed=3), want)
    stack = lazy_stack([TensorDict(x=item) for item in items])
    assert_close(auto(lambda row: func(row["x"]), seed=3)(stack), want)


@pytest.mark.parametrize(
    ("inner", "distinct"),
    [
        (vmap, 12),
        (functools.partial(vmap, seed=1), 12),
        (functools.partial(vmap, randomness="same", chunk_size=2), 3),
        (functools.partial(torch.vmap, randomness="different"), 12),
        (functools.partial(torch.vmap, randomness="same"), 3),
        (lambda f: lambda x: torch.stack(map_over(f, x)), 12),
    ],
)
def test_nested_maps(inner, distinct, mode):
    x = torch.zeros(3, 4)
    got = vmap(inner(noisy), seed=0, mode=mode, chunk_size=2)(x)
    assert len(got.unique()) == distinct
    assert_close(got, vmap(inner(noisy), seed=0)(x))


@pytest.mark.parametrize("jacobian", [treevmap.jacfwd, torch.func.jacfwd])
def test_the_columns_of_a_jacobian_do_not_draw_apart(jacobian):
    with treevmap.patch(), pytest.raises(RuntimeError, match="randomness"):
        vmap(jacobian(noisy), seed=0)(torch.zeros(3, 2))


def test_auto_mode_branches_on_a_seeded_draw():
    coin = counted(lambda x: noisy(x) if torch.rand(()) < 0.3 else x)
    got = auto(coin, seed=0)(torch.zeros(20))
    assert coin.calls <= 3
    assert_close(got, vmap(coin, seed=0, mode="loop")(torch.zeros(20)))


def test_dropout_in_recurrent_layers(mode):
    net, x = nn.LSTM(2, 4, 3, dropout=0.5), torch.randn(5, 2)
    got = draws(lambda: net(x)[0], 4, mode=mode)
    assert len(got.unique(dim=0)) == 4
    assert_close(got, draws(lambda: net(x)[0], 4))


@pytest.mark.parametrize("family", [D.Normal, D.Gamma])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_gradients_of_samples(family, checkpoints, mode):
    a = torch.full((2000 if mode != "loop" else 300,), 3.0, requires_grad=True)
    vmap(lambda a: family(a, 1.0).rsample(), seed=0, mode=mode, checkpoint=checkpoints)(
        a
    ).sum().backward()
    assert a.grad.mean() == pytest.approx(1, abs=0.06)  # both have the mean `a`


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_draws_the_same_again(reentrant):
    def func(x):
        return checkpoint(lambda x: F.dropout(x, 0.5), x * 1, use_reentrant=reentrant)

    x = torch.ones(4, 20, requires_grad=True)
    (y := vmap(func, seed=0, mode="loop")(x)).sum().backward()
    assert x.grad.equal(y)
    with torch.no_grad():
        assert vmap(treevmap.grad(lambda x: func(x).sum()), seed=0)(x).equal(y)


@pytest.mark.parametrize(
    ("func", "options", "kind", "text"),
    [
        (noisy, {"seed": 1.5}, TypeError, "seed must be an int"),
        (noisy, {"seed": torch.tensor(1)}, TypeError, "seed must be an int"),
        (noisy, {"seed": torch.ones(1, dtype=torch.int32)}, TypeError, "seed must be an int"),
        (noisy, {"seed": torch.arange(4)}, ValueError, "seed has 4 entries"),
        (noisy, {"randomness": "same"}, ValueError, "cannot be combined"),
        (lambda x: torch.rand((), generator=new_generator()), {}, RuntimeError, "generator="),
        (treevmap.kernel(noisy), {}, RuntimeError, "Draw before it"),
        (lambda x: torch.bernoulli(x - 1), {}, RuntimeError, "from 0 to 1"),
        (lambda x: torch.multinomial(x[None], 1), {}, RuntimeError, "not all 0"),
        (lambda x: torch.randint(3, 3, ()), {}, RuntimeError, "less than"),
        (lambda x, shared=torch.zeros(2): shared.normal_(), {}, RuntimeError, "they share"),  # noqa: B008
    ],
)
def test_refusals(func, options, kind, text):
    state = torch.get_rng_state()
    with pytest.raises(kind, match=text):
        vmap(func, **{"seed": 0} | options)(torch.zeros(3))
    assert torch.get_rng_state().equal(state)


# ---------------------------------------------------------------- without seed=


def test_auto_mode_branches_on_a_draw_without_bias():
    coin = counted(lambda x: x + torch.rand(()) if torch.rand(()) < 0.02 else x)
    mapped = auto(coin, randomness="different")
    got = torch.stack([mapped(torch.zeros(40)) for _ in range(150)])
    assert coin.calls <= 4 * 150 and len(got.unique()) == got.count_nonzero() + 1
    assert got.count_nonzero() == pytest.approx(120, abs=33)  # 3 standard deviations


def test_a_read_of_an_input_after_a_draw_needs_no_streams():
    func = counted(lambda x: torch.rand(()) + (1 if (x * 2 > -1).all() else 2))
    torch.manual_seed(1)
    got = auto(func, randomness="different")(torch.zeros(40))
    torch.manual_seed(1)
    assert func.calls == 1 and got.equal(torch.rand(40) + 1)


@may_loop
def test_seeding_after_a_random_branch():
    def func(x):
        if torch.rand(()) < 0.5:
            x = x * 1
        return torch.rand((), generator=new_generator().manual_seed(1)) + x

    assert len(auto(func, randomness="different")(torch.zeros(40)).unique()) == 1
    reseeding = auto(
        lambda x: (func(x), torch.manual_seed(2), torch.rand(()))[2], 0, 0, "different"
    )
    assert len(reseeding(torch.zeros(40)).unique()) == 1


def test_branches_loops_and_inner_maps_in_a_row_draw_apart():
    def draw(*_):
        return torch.rand(1, dtype=torch.float64)

    def func(x):
        branches = [treevmap.cond(x > 0, draw, draw) for _ in range(2)]
        loops = [treevmap.scan(lambda c, _: (c, draw()), x, length=1)[1][0] for _ in range(2)]
        maps = [vmap(draw, batch_size=1)()[0] for _ in range(2)]
        return torch.cat([*branches, *loops, *maps])

    assert len(vmap(func, seed=0)(torch.tensor([1.0, -1, 1])).unique()) == 18


def test_a_call_that_draws_before_it_fills_a_shared_tensor():
    def func():
        return noise_then_fill(torch.zeros(3))

    def noise_then_fill(x):
        if torch.overrides.has_torch_function((x,)):  # to a mode it is one call, like torch's own
            return torch.overrides.handle_torch_function(noise_then_fill, (x,), x)
        return torch.rand(3) + torch.empty_like(x).uniform_()

    strict, looped = (vmap(func, batch_size=4, seed=0, mode=m)() for m in ("strict", "loop"))
    assert strict.equal(looped)
