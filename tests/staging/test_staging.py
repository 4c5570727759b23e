"""Control flow under `compile=`. A fallback to eager code warns, and so fails a test."""

import gc
import itertools
import random
import weakref
from collections import OrderedDict
from functools import partial

import pytest
import simulated
import torch
from flow_programs import OURS, PYTHON, python_scan
from oracle import assert_same, loop
from support import DEVICE, IS_OLD_TORCH, counted, host_only, quick_compiler
from tensordict import TensorDict, tensorclass
from torch import nn
from torch.testing import assert_close

import treevmap
from treevmap import LoopFallbackWarning, cond, scan, vmap, while_loop

staged = partial(vmap, compile=quick_compiler)
both_modes = pytest.mark.parametrize("mode", ["strict", "auto"])


class Counting:
    """A compiler that counts Dynamo's graphs and their launches."""

    def __init__(self):
        self.graphs = self.launches = 0

    def __call__(self, function):
        return torch.compile(function, backend=self.backend)

    def backend(self, graph, inputs):
        self.graphs += 1

        def launch(*args):
            self.launches += 1
            return graph(*args)

        return launch


def decays(flow, v):
    return flow.while_loop(lambda s: s[0] > 1, lambda s: (s[0] * 0.9, s[1] + 1), (v, 0))[1]


def agrees(program, *batches, **options):
    want = loop(lambda *row: as_tensors(program(PYTHON, *row)), *batches)
    assert_same(staged(partial(program, OURS), **options)(*batches), want)


def as_tensors(value):
    return torch.tensor(value) if type(value) is int else value


@both_modes
def test_a_body_runs_a_few_times(mode):
    step, x = counted(lambda s: (s[0] * 0.9, s[1] + 1)), torch.logspace(1, 9, 50)
    got = staged(lambda v: while_loop(lambda s: s[0] > 1, step, (v, 0))[1], mode=mode)(x)
    assert step.calls == 2 and got.tolist() == [decays(PYTHON, v) for v in x]


@both_modes
def test_results_are_never_stale(mode):
    net, settings, xs = (
        nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0)).eval(),
        {"gain": 1},
        torch.randn(4, 20, 3),
    )

    def f(scan, x):
        return scan(lambda h, x: ((net(h) + x).tanh() * settings["gain"], h), torch.zeros(3), x)

    mapped = staged(partial(f, scan), mode=mode, randomness="different")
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


def test_other_sizes_and_other_maps_compile_nothing_new():
    def f(x):
        return scan(lambda c, x: (c / 2 + x, c), x[0], x)[1].sum(0) + decays(OURS, x[0, 0] * 50)

    compiler = Counting()
    vmap(f, compile=compiler)(torch.rand(9, 40, 3) + 1)
    assert compiler.graphs == 2
    for shape in ((5, 40, 3), (64, 3, 3), (1, 77, 3), (3, 16, 3)):
        x = torch.rand(shape) + 1
        assert_close(vmap(f, compile=compiler)(x), vmap(f)(x))
    assert compiler.graphs == 2


def test_a_branch_outside_a_loop_is_part_of_one_kernel():
    compiler, x = Counting(), torch.randn(8, 3)
    got = vmap(lambda v: cond(v[0] > 0, torch.sqrt, torch.neg, v[0]).exp() * v, compile=compiler)(x)
    assert_close(got, torch.where(x[:, :1] > 0, x[:, :1].sqrt(), -x[:, :1]).exp() * x)
    assert (compiler.graphs, compiler.launches) == (1, 1)


def test_a_carry_is_matched_by_key():
    def step(carry, x):
        return OrderedDict(b=carry["b"] * x, a=carry["a"] + x), None

    def program(xs):
        return dict(scan(step, OrderedDict(a=xs[0], b=xs[1]), xs)[0])

    xs = torch.rand(3, 6) + 1
    got = staged(program)(xs)
    assert_close(got, {"a": xs[:, 0] + xs.sum(1), "b": xs[:, 1] * xs.prod(1)})


def test_launches_and_waits():
    compiler, x = Counting(), torch.full((50,), 0.9**-159.5)
    jobs = {
        lambda v: scan(lambda c, _: (c.cos(), None), v, length=160)[0]: 0,
        partial(decays, OURS): 11,
    }
    for func, waits in jobs.items():
        (mapped := vmap(func, compile=compiler))(x)
        compiler.launches, run = 0, partial(mapped, x)
        assert simulated.counting("syncs", run) <= waits if DEVICE == "sim" else run() is not None
        assert compiler.launches == 10


@host_only
def test_the_last_rows_run_alone():
    sizes = []

    def compiler(function):
        if function.__name__ != "forward":
            return quick_compiler(function)
        return lambda anchor, *inputs: (sizes.append(len(anchor)), function(anchor, *inputs))[1]

    vmap(partial(decays, OURS), compile=compiler)(torch.tensor([2.0] * 999 + [1e30]))
    assert sizes[0] == 1000 and set(sizes[1:]) == {2}


def test_the_cache_keeps_no_tensor_alive():
    w, x = torch.randn(3, 3), torch.randn(4, 9, 3)
    mapped = vmap(
        lambda x, w: scan(lambda c, x: (w @ c + x, c), x[0], x), (0, None), compile=Counting()
    )
    mapped(x, w)
    refs = [weakref.ref(tensor.untyped_storage()) for tensor in (w, x)]
    del w, x
    gc.collect()
    assert [ref() for ref in refs] == [None, None]


@both_modes
def test_an_untaken_branch_raises_nothing_and_makes_no_nan(mode):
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
    got, want = staged(partial(f, OURS), mode=mode)(xs), loop(partial(f, PYTHON), xs)
    assert_close(*[(y, torch.autograd.grad(y.sum(), (w, large))) for y in (got, want)])


def test_an_error_of_an_example_is_raised():
    with pytest.raises(torch.linalg.LinAlgError):
        staged(lambda xs: scan(lambda c, x: (c, torch.linalg.cholesky(x)), 0, xs))(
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


def test_a_checkpoint_keeps_no_step_and_repeats_the_draws():
    def walk(v):
        return scan(lambda c, _: (c * (torch.rand(()) + 0.5), None), v, length=30)[0]

    saved, x = [], torch.ones(8, requires_grad=True)
    y = staged(walk, randomness="different", checkpoint=True, chunk_size=2)(x)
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
def test_each_step_of_each_example_draws_anew(draw, mean, variance):
    walk = staged(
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
def test_tensordict_and_tensorclass_state(mode):
    def f(data):
        def step(body, x):
            return Body(body.position + x["push"], body.unit), TensorDict(at=body.position)

        return scan(step, Body(data["push"][0] * 0, "m"), data)

    data = TensorDict(push=torch.randn(4, 6, 2), batch_size=[4, 6])
    body, path = staged(f, mode=mode)(data)
    assert (body.unit, body.batch_size, path.batch_size) == ("m", (4,), (4, 6))
    assert_close(
        (body.position, path["at"]), (data["push"].sum(1), data["push"].cumsum(1) - data["push"])
    )


@both_modes
def test_an_ensemble_with_dims_and_reductions(mode):
    def f(scan, net, xs):
        h, ys = scan(lambda h, x: (net(h + x).tanh(), h), xs[0], xs)
        return {"mean": h, "path": ys, "xs": xs, "shared": torch.ones(2)}

    nets, xs = nn.ModuleList(nn.Linear(3, 3) for _ in range(4)), torch.randn(5, 4, 3)
    options = {"in_dims": (0, 1), "out_dims": 1, "reduce": {"mean": "mean", ...: None}}
    got = staged(partial(f, scan), mode=mode, **options)(nets, xs)
    rows = [f(python_scan, net, x) for net, x in zip(nets, xs.unbind(1), strict=True)]
    want = {key: torch.stack([row[key] for row in rows], 1) for key in rows[0]}
    assert_close(got, want := want | {"mean": want["mean"].mean(1)})
    assert_close(*[torch.autograd.grad(y["mean"].sum(), nets[2].weight) for y in (got, want)])


def test_first_steps_that_differ():
    def f(flow, xs):
        seen = []

        def step(c, x):
            seen.append(c + x if seen else x * 10)
            return seen.pop() if len(seen) > 1 else seen[0] + c, c + x

        return flow.scan(step, 0, xs)

    agrees(f, torch.randn(4, 9, 2))


@both_modes
def test_a_step_may_change_its_carry_in_place(mode):
    def f(flow, v):
        def step(state, _):
            i, history = state
            history[i] = v * i
            return (i + 1, history), None

        return flow.scan(step, (0, v.new_zeros(40)), length=30)[0][1]

    agrees(f, torch.randn(4), mode=mode)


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


def calls_numpy(flow, v):
    double = treevmap.kernel(lambda t: torch.tensor(t.numpy(force=True) * 2))
    return flow.scan(lambda c, _: (double(c), None), v, length=9)[0]


def branches_under_grad(flow, v):
    return torch.func.grad(lambda u: flow.cond(u > 0, torch.sqrt, torch.neg, u))(v)


@pytest.mark.parametrize(
    "program",
    [
        counts_steps,
        counts_in_tensors,
        keeps_a_tensor,
        writes_to_a_capture,
        reads_what_a_loop_wrote,
        calls_numpy,
        branches_under_grad,
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(program):
    x, mapped = torch.randn(6), staged(partial(program, OURS), chunk_size=3)
    with pytest.warns(
        LoopFallbackWarning, match=r"not compiled, because of .*test_staging.py:\d+"
    ) as caught:
        results = [mapped(x) for _ in range(3)]
    assert len(caught) == 1
    assert_close(results, [loop(partial(program, PYTHON), x)] * 3)


@pytest.mark.parametrize(
    "func",
    [lambda v: v * 2 if v > 0 else -v, lambda v: v + v.item(), lambda v: v + (random.random() > 2)],
)
@pytest.mark.filterwarnings("ignore:.*runs as a Python loop")
def test_auto_mode_falls_back_where_python_needs_each_example(func):
    x = torch.tensor([1.0, -2, 3])
    with pytest.warns(LoopFallbackWarning, match="not compiled"):
        assert_close(staged(func, mode="auto")(x), loop(func, x))


def test_a_fallback_writes_once_and_keeps_a_lazy_set_up():
    calls, scale, state = torch.zeros(()), torch.zeros(()), {}

    def f(v):
        if not state:
            state["ready"] = True
            scale.fill_(3)
        calls.add_(1)
        return scan(lambda c, _: (c * scale, None), v, length=2)[0]

    with pytest.warns(LoopFallbackWarning, match="examples share"):
        assert staged(f, mode="auto")(torch.ones(1)).tolist() == [9]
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
def test_without_a_cpp_compiler():
    from torch._inductor import config

    x = torch.rand(4)
    missing = config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True})
    with missing, pytest.warns(LoopFallbackWarning, match="compiling it failed"):
        got = vmap(lambda v: scan(lambda c, _: (c * 3, None), v, length=2)[0], compile=True)(x)
    assert_close(got, x * 9)


@host_only
@pytest.mark.parametrize("has_gradients", [False, True])
def test_with_inductor(has_gradients):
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


@host_only
def test_the_quick_tanh_is_accurate():
    x = torch.cat(
        [
            torch.logspace(-30, 2, 5000),
            torch.linspace(-3, 3, 5000),
            torch.tensor([0, torch.inf, -torch.inf]),
        ]
    )
    got = staged(lambda v: cond(v == v, torch.tanh, torch.neg, v))(x)
    assert_close(got.double(), x.double().tanh(), rtol=6e-7, atol=0)


def test_a_checkpoint_sees_the_weights_of_all_branches():
    w, x = torch.tensor(2.0, requires_grad=True), torch.tensor([1.0, -1, -2], requires_grad=True)

    def f(v):
        torch._dynamo.graph_break()
        return cond(v > 0, lambda: v, lambda: v * w)

    assert torch.autograd.grad(staged(f, checkpoint=True)(x).sum(), w)[0] == -3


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

        return launch if function.__name__ == "forward" else quick_compiler(function)

    table, x = torch.randn(5), torch.ones(4, 3, dtype=torch.long)
    mapped = vmap(
        lambda xs: scan(lambda c, i: (c + use(table, i), None), 0.0, xs)[0], compile=compiler
    )
    assert_close(mapped(x), 3.0 * use(table, x[0, 0]).expand(4))
    x[2, 1] = bad
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|ZeroDivision"):
        mapped(x)


def gradients_agree(f, x, by):
    got, want = staged(partial(f, OURS))(x), loop(partial(f, PYTHON), x)
    slopes = [torch.autograd.grad(y.sum(), by)[0].to_dense() for y in (got, want)]
    assert_close((got, slopes[0]), (want, slopes[1]))


def test_an_op_on_weights_alone_in_an_untaken_branch_makes_no_nan():
    w = torch.tensor(-1.0, requires_grad=True)

    def f(flow, v):
        return flow.cond(v > 5, lambda: v * w.sqrt(), lambda: v * w)

    gradients_agree(f, torch.rand(4), w)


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
def test_gradients_that_a_record_would_get_wrong(program):
    w = torch.ones(9, requires_grad=True)
    with pytest.warns(LoopFallbackWarning, match="not compiled"):
        gradients_agree(partial(program, w), torch.rand(4), w)


@host_only
def test_a_sparse_gradient_is_not_compiled():
    table = nn.Embedding(2, 1, sparse=True)

    def f(flow, v):
        return flow.scan(lambda c, _: (c + table((c > 0.5).long())[0], None), v, length=3)[0]

    with pytest.warns(LoopFallbackWarning, match="sparse gradient"):
        gradients_agree(f, torch.rand(4), table.weight)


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
def test_ops_that_change_the_dtype(op):
    agrees(lambda flow, xs: flow.scan(lambda c, x: (c, op(x)), xs[0], xs)[1], torch.rand(4, 5, 3))
