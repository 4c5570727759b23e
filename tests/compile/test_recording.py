"""Control flow under `compile=`. A fallback to eager code warns, and so fails a test."""

import concurrent.futures
import gc
import itertools
import random
import types
import weakref
from collections import OrderedDict
from functools import partial

import pytest
import torch
from flow_programs import OURS, PYTHON, python_scan
from oracle import assert_same, loop
from support import IS_OLD_TORCH, counted, host_only, not_simulated, stepwise
from tensordict import TensorDict, tensorclass
from torch import nn
from torch.testing import assert_close

import treevmap
from treevmap import LoopFallbackWarning, cond, scan, vmap, while_loop

AOT = partial(torch.compile, backend="aot_eager")
X = torch.tensor([[1.0, 2, 3], [4, 5, 6], [7, 8, 9]])
both_modes = pytest.mark.parametrize("mode", ["strict", "auto"])


@pytest.fixture(
    params=[pytest.param(True, marks=not_simulated), stepwise], ids=["native", "stepwise"]
)
def compiled(request):
    return partial(vmap, compile=request.param)


def decays(flow, v):
    return flow.while_loop(lambda s: s[0] > 1, lambda s: (s[0] * 0.9, s[1] + 1), (v, 0))[1]


def agrees(compiled, program, *batches, **options):
    want = loop(lambda *row: as_tensors(program(PYTHON, *row)), *batches)
    assert_same(compiled(partial(program, OURS), **options)(*batches), want)


def as_tensors(value):
    return torch.tensor(value) if type(value) is int else value


@both_modes
def test_a_body_runs_a_few_times(compiled, mode):
    step, x = counted(lambda s: (s[0] * 0.9, s[1] + 1)), torch.logspace(1, 9, 50)
    got = compiled(lambda v: while_loop(lambda s: s[0] > 1, step, (v, 0))[1], mode=mode)(x)
    assert step.calls == 1 and got.tolist() == [decays(PYTHON, v) for v in x]


@both_modes
def test_results_are_never_stale(compiled, mode):
    net, settings, xs = (
        nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0)).eval(),
        {"gain": 1},
        torch.randn(4, 20, 3),
    )

    def f(scan, x):
        return scan(lambda h, x: ((net(h) + x).tanh() * settings["gain"], h), torch.zeros(3), x)

    mapped = compiled(partial(f, scan), mode=mode, randomness="different")
    for change in (
        lambda: None,
        lambda: net[0].bias.data.add_(1),
        lambda: settings.update(gain=2.0),
        lambda: settings.update(gain=torch.tensor(0.5)),
        lambda: setattr(net[0], "weight", nn.Parameter(torch.eye(3))),
        net.train,
    ):
        change()
        assert_close(mapped(xs), loop(partial(f, python_scan), xs))


def test_a_carry_is_matched_by_key(compiled):
    def step(carry, x):
        return OrderedDict(b=carry["b"] * x, a=carry["a"] + x), None

    def program(xs):
        return dict(scan(step, OrderedDict(a=xs[0], b=xs[1]), xs)[0])

    xs = torch.rand(3, 6) + 1
    got = compiled(program)(xs)
    assert_close(got, {"a": xs[:, 0] + xs.sum(1), "b": xs[:, 1] * xs.prod(1)})


def test_the_cache_keeps_no_tensor_alive():
    w, x = torch.randn(3, 3), torch.randn(4, 9, 3)
    mapped = vmap(lambda x, w: scan(lambda c, x: (w @ c + x, c), x[0], x), (0, None), compile=True)
    mapped(x, w)
    refs = [weakref.ref(tensor.untyped_storage()) for tensor in (w, x)]
    del w, x
    gc.collect()
    assert [ref() for ref in refs] == [None, None]


@both_modes
def test_an_untaken_branch_raises_nothing_and_makes_no_nan(compiled, mode):
    table, w = torch.randn(3), torch.tensor(2.0, requires_grad=True)
    large = torch.rand(100, requires_grad=True)

    def f(flow, xs):
        def step(c, x):
            i = x.long()
            a = flow.cond(x > 0, lambda: (w * x).sqrt() * table[i] * (7 // (i + 9) + 1), lambda: x)
            b = flow.cond(x > 0, lambda: torch.linalg.cholesky(x.view(1, 1)).sum(), lambda: x)
            return c + a + b + flow.cond(x > 0, lambda: (large * x).log().sum(), lambda: x), None

        return flow.scan(step, torch.zeros(()), xs)[0]

    xs = torch.tensor([[-9, -9, 1, 2.0] * 5, [1, -9, 2, -9] * 5, [2, -9, -9, 1] * 5])
    got, want = compiled(partial(f, OURS), mode=mode)(xs), loop(partial(f, PYTHON), xs)
    assert_close(*[(y, torch.autograd.grad(y.sum(), (w, large))) for y in (got, want)])


def test_an_error_of_an_example_is_raised(compiled):
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(lambda xs: scan(lambda c, x: (c, torch.linalg.cholesky(x)), 0, xs))(
            torch.tensor([[1.0, 1], [1, -1]])[..., None, None]
        )


def test_backward_runs_twice_and_has_a_derivative():
    def f(flow, v):
        noise = flow.scan(lambda c, _: ((c * torch.rand(())).sin(), None), v, length=3)[0]
        return flow.while_loop(lambda s: s > 1, lambda s: (s * v.cos()).abs() / 2, v * 9), noise

    x = (torch.rand(5) + 0.5).requires_grad_()
    compiler = partial(torch.compile, backend="aot_eager")
    got, noise = vmap(partial(f, OURS), compile=compiler, randomness="different")(x)
    slopes = [
        torch.autograd.grad(noise.sum(), x, retain_graph=True, create_graph=c)
        for c in (False, False, True)
    ]
    assert_close(slopes[:2], slopes[1:])
    (a,), (b,) = (
        torch.autograd.grad(y.sum(), x, create_graph=True)
        for y in (got, loop(partial(f, PYTHON), x)[0])
    )
    assert_close(torch.autograd.grad(a.sum(), x), torch.autograd.grad(b.sum(), x))


def test_a_checkpoint_keeps_no_step_and_repeats_the_draws(compiled):
    def walk(v):
        return scan(lambda c, _: (c * (torch.rand(()) + 0.5), None), v, length=30)[0]

    saved, x = [], torch.ones(8, requires_grad=True)
    y = compiled(walk, randomness="different", checkpoint=True, chunk_size=2)(x)
    nodes = [y.grad_fn]
    for node in nodes:
        saved += getattr(node, "saved_tensors", ())
        nodes += [following for following, _ in node.next_functions if following]
    assert not saved
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda c: torch.randn(()), 0, 1),
        (lambda c: torch.rand_like(c), 1 / 2, 1 / 12),
        (lambda c: torch.randint(2, 4, ()), 2.5, 1 / 4),
        (lambda c: torch.bernoulli(c * 0 + 0.5), 1 / 2, 1 / 4),
        (lambda c: torch.rand(20).sum(), 10, 20 / 12),
        (lambda c: nn.functional.dropout(c * 0 + 1), 1, 1),
        (lambda c: torch.distributions.Normal(c * 0, 2.0).rsample(), 0, 4),
        (lambda c: torch.distributions.Categorical(logits=c.expand(2)).sample(), 1 / 2, 1 / 4),
        (lambda c: cond(c > -1, lambda: torch.rand(()), lambda: c), 1 / 2, 1 / 12),
    ],
)
def test_each_step_of_each_example_draws_anew(compiled, draw, mean, variance):
    walk = compiled(
        lambda v: scan(lambda c, _: (c + draw(c), None), v, length=20)[0],
        mode="auto",
        randomness="different",
    )
    ends = walk(torch.zeros(3000))
    assert abs(ends.mean() / 20 - mean) < 0.05 and abs(ends.var() / 20 / variance - 1) < 0.15


@tensorclass
class Body:
    position: torch.Tensor
    unit: str


@both_modes
def test_tensordict_and_tensorclass_state(compiled, mode):
    def f(data):
        def step(body, x):
            return Body(body.position + x["push"], body.unit), TensorDict(at=body.position)

        return scan(step, Body(data["push"][0] * 0, "m"), data)

    data = TensorDict(push=torch.randn(4, 6, 2), batch_size=[4, 6])
    body, path = compiled(f, mode=mode)(data)
    assert (body.unit, body.batch_size, path.batch_size) == ("m", (4,), (4, 6))
    assert_close(
        (body.position, path["at"]), (data["push"].sum(1), data["push"].cumsum(1) - data["push"])
    )


@both_modes
def test_an_ensemble_with_dims_and_reductions(compiled, mode):
    def f(scan, net, xs):
        h, ys = scan(lambda h, x: (net(h + x).tanh(), h), xs[0], xs)
        return {"mean": h, "path": ys, "xs": xs, "shared": torch.ones(2)}

    nets, xs = nn.ModuleList(nn.Linear(3, 3) for _ in range(4)), torch.randn(5, 4, 3)
    options = {"in_dims": (0, 1), "out_dims": 1, "reduce": {"mean": "mean", ...: None}}
    got = compiled(partial(f, scan), mode=mode, **options)(nets, xs)
    rows = [f(python_scan, net, x) for net, x in zip(nets, xs.unbind(1), strict=True)]
    want = {key: torch.stack([row[key] for row in rows], 1) for key in rows[0]}
    assert_close(got, want := want | {"mean": want["mean"].mean(1)})
    assert_close(*[torch.autograd.grad(y["mean"].sum(), nets[2].weight) for y in (got, want)])


@both_modes
def test_a_step_may_change_its_carry_in_place(compiled, mode):
    def f(flow, v):
        def step(state, _):
            i, history = state
            history[i] = v * i
            return (i + 1, history), None

        return flow.scan(step, (0, v.new_zeros(40)), length=30)[0][1]

    agrees(compiled, f, torch.randn(4), mode=mode)


def counts_steps(flow, v):
    count = itertools.count()
    return flow.scan(lambda c, _: (c + next(count), None), v, length=9)[0]


def counts_in_tensors(flow, v):
    count = itertools.count()
    return flow.scan(lambda c, _: (c + torch.tensor(next(count)), None), v, length=9)[0]


def keeps_a_tensor(flow, v):
    kept = [v]
    return flow.scan(lambda c, _: (kept.append(c * 2) or c + kept[-2], None), v, length=9)[0]


def writes_to_a_capture(flow, v):
    total = v * 0
    flow.scan(lambda c, _: (c + 1, total.add_(c) * 1), v, length=9)
    return total


def reads_what_a_loop_wrote(flow, v):
    init = v * 1
    return flow.scan(lambda c, _: (c.add_(1), None), init, length=9)[0] + init


def writes_to_one_of_two_equal_results(flow, v):
    a, b = flow.scan(lambda c, _: ((c[0] + 1,) * 2, None), (v, v * 2), length=3)[0]
    a += 1
    return b


def swaps_carries_that_it_writes_to(flow, v):
    second = v * 2
    flow.scan(lambda c, _: ((c[1], c[0].add_(1)), None), (v * 1, second), length=4)
    return second


def calls_numpy(flow, v):
    double = treevmap.kernel(lambda t: torch.tensor(t.numpy(force=True) * 2))
    return flow.scan(lambda c, _: (double(c), None), v, length=9)[0]


@pytest.mark.parametrize(
    "program",
    [
        counts_steps,
        counts_in_tensors,
        keeps_a_tensor,
        writes_to_a_capture,
        reads_what_a_loop_wrote,
        writes_to_one_of_two_equal_results,
        swaps_carries_that_it_writes_to,
        calls_numpy,
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(compiled, program):
    x, mapped = torch.randn(6), compiled(partial(program, OURS), chunk_size=3)
    with pytest.warns(
        LoopFallbackWarning, match=r"not compiled, because of .*test_recording.py:\d+"
    ) as caught:
        results = [mapped(x) for _ in range(3)]
    assert len(caught) == 1
    assert_close(results, [loop(partial(program, PYTHON), x)] * 3)


@pytest.mark.parametrize(
    "func",
    [lambda v: v * 2 if v > 0 else -v, lambda v: v + v.item(), lambda v: v + (random.random() > 2)],
)
@pytest.mark.filterwarnings("ignore:.*runs as a Python loop")
def test_auto_mode_falls_back_where_python_needs_each_example(compiled, func):
    x = torch.tensor([1.0, -2, 3])
    with pytest.warns(LoopFallbackWarning, match="not compiled"):
        assert_close(compiled(func, mode="auto")(x), loop(func, x))


def test_a_fallback_writes_once_and_keeps_a_lazy_set_up(compiled):
    calls, scale, state = torch.zeros(()), torch.zeros(()), {}

    def f(v):
        if not state:
            state["ready"] = True
            scale.fill_(3)
        calls.add_(1)
        return scan(lambda c, _: (c * scale, None), v, length=2)[0]

    with pytest.warns(LoopFallbackWarning, match="examples or steps share"):
        assert compiled(f, mode="auto")(torch.ones(1)).tolist() == [9]
    assert calls == 1


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.filterwarnings("ignore:.*is not compiled")
@pytest.mark.parametrize("length", [1, 3])
def test_a_function_keeps_its_backward(length):
    x = torch.randn(4, requires_grad=True)
    for func in (
        lambda v: scan(lambda c, _: (Reversed.apply(c * 1), None), v, length=length)[0],
        lambda v: Reversed.apply(v) * 1,
    ):
        y = vmap(func, compile=partial(torch.compile, backend="aot_eager"))(x)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [-1] * 4


@host_only
@pytest.mark.parametrize("has_gradients", [False, True])
def test_other_sizes(has_gradients):
    w, table = torch.randn(2, 2, requires_grad=has_gradients), torch.randn(30)

    def f(flow, xs):
        def step(h, x):
            i = (x[0] * 40).long()
            h = (w @ h + x).tanh() + flow.cond((i >= 0) & (i < 30), lambda: table[i], lambda: x[1])
            return h / 2, h

        return flow.scan(step, xs[0] * w[0], xs)[1]

    mapped = vmap(partial(f, OURS), compile=True)
    for xs in (torch.randn(21, 50, 2), torch.randn(3, 7, 2)):
        got, want = mapped(xs), loop(partial(f, PYTHON), xs)
        assert_close(got, want, rtol=1e-4, atol=1e-4)
    if has_gradients:
        assert_close(*[torch.autograd.grad(y.sum(), w) for y in (got, want)], rtol=1e-3, atol=1e-3)
    else:
        x = torch.logspace(0, 9, 37)
        assert vmap(partial(decays, OURS), compile=True)(x).tolist() == [
            decays(PYTHON, v) for v in x
        ]


def test_a_checkpoint_sees_the_weights_of_all_branches(compiled):
    w, x = torch.tensor(2.0, requires_grad=True), torch.tensor([1.0, -1, -2], requires_grad=True)

    def f(v):
        torch._dynamo.graph_break()
        return cond(v > 0, lambda: v, lambda: v * w)

    assert torch.autograd.grad(compiled(f, checkpoint=True)(x).sum(), w)[0] == -3


@host_only
@pytest.mark.parametrize(
    ("use", "bad"),
    [(lambda t, i: t[i], 5), (lambda t, i: t.gather(0, i[None])[0], -1), (lambda t, i: 7 // i, 0)],
)
def test_no_bad_index_reaches_compiled_code(use, bad):
    def compiler(function):
        def launch(*args):
            try:
                return function(*args)
            except Exception:
                pytest.fail("Inductor's code would have ended the process")

        return launch

    table, x = torch.randn(5), torch.ones(4, 3, dtype=torch.long)
    mapped = vmap(
        lambda xs: scan(lambda c, i: (c + use(table, i), None), 0.0, xs)[0], compile=compiler
    )
    assert_close(mapped(x), 3.0 * use(table, x[0, 0]).expand(4))
    x[2, 1] = bad
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|ZeroDivision"):
        mapped(x)


def gradients_agree(compiled, f, x, by):
    got, want = compiled(partial(f, OURS))(x), loop(partial(f, PYTHON), x)
    slopes = [torch.autograd.grad(y.sum(), by)[0].to_dense() for y in (got, want)]
    assert_close((got, slopes[0]), (want, slopes[1]))


def test_an_op_on_weights_alone_in_an_untaken_branch_makes_no_nan(compiled):
    w = torch.tensor(-1.0, requires_grad=True)

    def f(flow, v):
        return flow.cond(v > 5, lambda: v * w.sqrt(), lambda: v * w)

    gradients_agree(compiled, f, torch.rand(4), w)


def equal_weights_for_each_step(w, flow, v):
    weights = iter((w * 1).unbind())
    return flow.scan(lambda c, _: (c * next(weights), None), v, length=len(w))[0]


def writes_through_detach(w, flow, v):
    def step(c, _):
        y = c * w[0]
        y.detach().mul_(2)
        return y + 1, None

    return flow.scan(step, v, length=3)[0]


def hooks_a_product_of_weights(w, flow, v):
    def step(c, _):
        (scale := w[0] * 2).register_hook(torch.neg)
        return c * scale, None

    return flow.scan(step, v, length=3)[0]


@pytest.mark.filterwarnings("ignore:.*runs as a Python loop")
@pytest.mark.parametrize(
    "program", [equal_weights_for_each_step, writes_through_detach, hooks_a_product_of_weights]
)
def test_gradients_that_a_record_would_get_wrong(compiled, program):
    w = torch.ones(9, requires_grad=True)
    with pytest.warns(LoopFallbackWarning, match="not compiled"):
        gradients_agree(compiled, partial(program, w), torch.rand(4), w)


@host_only
def test_a_sparse_gradient_is_not_compiled(compiled):
    table = nn.Embedding(2, 1, sparse=True)

    def f(flow, v):
        return flow.scan(lambda c, _: (c + table((c > 0.5).long())[0], None), v, length=3)[0]

    with pytest.warns(LoopFallbackWarning, match="sparse gradient"):
        gradients_agree(compiled, f, torch.rand(4), table.weight)


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(
            lambda x: x.view(torch.int32),
            marks=pytest.mark.skipif(IS_OLD_TORCH, reason="it has no batching rule"),
        ),
        lambda x: (x * 3).to(torch.uint8).any(),
        lambda x: nn.functional.one_hot(x.argmax(), 3),
    ],
)
def test_ops_that_change_the_dtype(compiled, op):
    agrees(
        compiled,
        lambda flow, xs: flow.scan(lambda c, x: (c, op(x)), xs[0], xs)[1],
        torch.rand(4, 5, 3),
    )


def untaken_branch_raises_into_except(flow, x):
    def refuse():
        raise ValueError("too large")

    try:
        return flow.cond(x[0] > 100, refuse, lambda: x[0])
    except ValueError:
        return x[0] * 0 - 1


def untaken_branch_assigns(flow, x):
    scale = [1.0]

    def rare():
        scale[0] = 5.0
        return x

    return flow.cond(x[0] > 100, rare, lambda: x) * scale[0]


def untaken_branch_rebinds(flow, x):
    scale = 1.0

    def rare():
        nonlocal scale
        scale = 5.0
        return x

    return flow.cond(x[0] > 100, rare, lambda: x) * scale


def follows_a_schedule(flow, x):
    rates = iter(torch.tensor([1.0, 1.0, 0.1]))
    return flow.scan(lambda c, x: (c + next(rates) * x, None), x[0], x)[0]


def caps_its_steps(flow, x):
    count = itertools.count()
    return flow.while_loop(lambda s: (s.sum() > 0) & (next(count) < 5), lambda s: s + 1, x)


def counts_on(make, flow, x):
    holder = make()
    holder.count = 0

    def step(c, x):
        holder.count += 1
        return c + x * holder.count, None

    return flow.scan(step, x[0], x)[0]


class Slotted:
    __slots__ = ("count",)


def treats_the_first_step_apart(flow, x):
    seen = []
    return flow.scan(lambda c, x: (seen.append(0) or c + x * (len(seen) > 1), None), x[0], x)[0]


@pytest.mark.parametrize(
    "program",
    [
        untaken_branch_raises_into_except,
        untaken_branch_assigns,
        untaken_branch_rebinds,
        follows_a_schedule,
        caps_its_steps,
        treats_the_first_step_apart,
        partial(counts_on, Slotted),
        partial(counts_on, lambda: type("Settings", (), {})),
        partial(counts_on, lambda: types.ModuleType("settings")),
    ],
)
def test_python_state_in_a_body_is_noticed(program):
    mapped = vmap(partial(program, OURS), compile=True)
    with pytest.warns(LoopFallbackWarning, match="Python state|raises ValueError"):
        assert_close([mapped(X), mapped(X)], [loop(partial(program, PYTHON), X)] * 2)


WEIGHT, AVERAGE = torch.ones(3), torch.full((3,), 2.0)


def swaps_data(flow, x):
    old, WEIGHT.data = WEIGHT.data, AVERAGE
    y = flow.while_loop(lambda s: s[1] < 3, lambda s: (s[0] * WEIGHT, s[1] + 1), (x, 0))[0]
    WEIGHT.data = old
    return y


def writes_through_numpy(flow, x):
    offset = torch.zeros(3)
    before = x + offset
    offset.numpy()[:] = 5
    return flow.cond(x[0] > 2, lambda: x + offset, lambda: before - offset)


def divides_bytes_by_a_shared_scalar(flow, x):
    return flow.cond(x[0] > 2, lambda: x.to(torch.uint8) / torch.tensor(256), lambda: x * 0.0)


def reduces_no_dims(flow, x):
    return flow.cond(x[0] > 2, lambda: (x > 5).any(dim=()), lambda: (x > 1).all(dim=()))


@host_only
@pytest.mark.filterwarnings("ignore:.*assigns to .data")
@pytest.mark.parametrize(
    "program", [swaps_data, writes_through_numpy, divides_bytes_by_a_shared_scalar, reduces_no_dims]
)
def test_values_that_a_record_could_get_wrong(compiled, program):
    agrees(compiled, program, X)


@not_simulated
def test_the_gradient_passes_conj(compiled):
    w = torch.tensor([0.5, 0.2, 0.1], requires_grad=True)

    def f(flow, x):
        def correlate(c, _):
            return torch.fft.irfft(torch.fft.rfft(c) * torch.fft.rfft(w).conj(), 3), None

        return flow.scan(correlate, x, length=3)[0]

    gradients_agree(compiled, f, X, w)


def test_what_only_an_untaken_branch_reads_gets_no_nan(compiled):
    v = torch.tensor([0.0, 1, 2], requires_grad=True)

    def f(flow, x):
        sigma = v.sqrt()
        return flow.cond(x[0] > 100, lambda: x * sigma, lambda: x * v)

    gradients_agree(compiled, f, X, v)


def test_a_range_check_stays(compiled):
    def f(p):
        return cond(p[0] > 0, lambda: nn.functional.binary_cross_entropy(p, torch.ones(2)), p.sum)

    with pytest.raises(RuntimeError, match="between 0 and 1"):
        compiled(f)(torch.tensor([[0.5, 0.5], [1.5, 1.5]]))


def repeated(function):
    return lambda x: scan(lambda c, _: (function(c), None), x, length=5)[0]


def test_a_write_to_a_new_product_of_weights_keeps_its_gradient(compiled):
    w = torch.randn(3, requires_grad=True)
    gradients_agree(compiled, lambda _, x: (w * w)[:2].add_(x[1:]).sin(), X, w)


def test_ordinary_code_compiles(compiled):
    layer, x = nn.Linear(4, 4), torch.rand(8, 4)
    layers = treevmap.stack([nn.Linear(4, 4) for _ in range(6)])
    force = treevmap.grad(lambda q: q[2:].square().sum())
    for func, has_grad in [
        (repeated(layer), False),
        (repeated(lambda c: torch.distributions.Normal(layer(c), 1.0).sample()), True),
        (repeated(lambda q: q - 0.1 * force(q)), True),
        (lambda x: scan(lambda c, layer: (layer(c).tanh(), None), x, layers)[0], True),
    ]:
        with torch.set_grad_enabled(has_grad):
            assert_close(compiled(func, seed=0)(x), vmap(func, seed=0, mode="loop")(x))


def test_only_what_depends_on_a_weight_requires_grad(compiled):
    w = torch.tensor(2.0, requires_grad=True)
    scaled, plain = compiled(lambda x: ((x * w).sin(), (x + 1).cos()))(X)
    assert scaled.requires_grad and not plain.requires_grad


def test_a_call_records_once_for_all_chunks(compiled):
    func = counted(repeated(torch.sin))
    mapped = compiled(func, chunk_size=2)
    assert_close([mapped(X.repeat(3, 1)) for _ in "ab"], [loop(func, X.repeat(3, 1))] * 2)
    assert func.calls == 2 + 9


@host_only
def test_threads_may_compile_at_once():
    def work(k):
        def f(flow, xs):
            return flow.scan(lambda c, u: (c * k + u, None), torch.zeros(3), xs)[0]

        xs = torch.randn(4, 5, 3)
        assert_close(
            vmap(partial(f, OURS), compile=[AOT, True][k % 2])(xs), loop(partial(f, PYTHON), xs)
        )

    call = nn.Module.__call__
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len([*pool.map(work, range(8))]) == 8
    assert nn.Module.__call__ is call and AOT(torch.neg)(X).equal(-X)


def test_a_compiler_may_reuse_its_buffers():
    def reusing(function):
        buffers = {}

        def run(*args):
            results = function(*args)
            kept = [buffers.setdefault(i, x.tensor.clone()) for i, x in enumerate(results)]
            return [
                x._replace(tensor=t.copy_(x.tensor)) for x, t in zip(results, kept, strict=True)
            ]

        return run

    sums = vmap(lambda r: scan(lambda c, v: (c + v, c + v), r[0] * 0, r)[1], compile=reusing)
    assert_close(sums(X), X.cumsum(1))


@host_only
def test_a_failing_compiler_is_tried_once():
    backend = counted(lambda graph, inputs: 1 / 0)
    mapped = vmap(repeated(torch.cos), compile=partial(torch.compile, backend=backend))
    with pytest.warns(LoopFallbackWarning, match="not compiled") as caught:
        assert_close([mapped(X), mapped(X)], [X.cos().cos().cos().cos().cos()] * 2)
    assert len(caught) == backend.calls == 1


def test_python_state_that_only_a_later_call_changes():
    def step(c, x):
        if settings["decays"]:
            settings["gain"] /= 2
        return c + x * gains["gain"], None

    settings = gains = {"gain": 1.0, "decays": False}
    mapped = vmap(lambda xs: scan(step, xs[0] * 0, xs)[0], compile=True)
    assert mapped(torch.ones(1, 3)) == 3
    settings.update(gain=2.0, decays=True)  # the first step is then the same as before
    with pytest.warns(LoopFallbackWarning, match="Python state"):
        assert mapped(torch.ones(1, 3)) == 1.75
