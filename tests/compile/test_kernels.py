"""What `compile=True` does with small tensors on the CPU."""

import math
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import lowering_sweep
import pytest
import torch
from flow_programs import OURS, PYTHON
from oracle import loop
from support import counted, host_only
from torch.testing import assert_close

from treevmap import cond, scan, vmap, while_loop
from treevmap.compile import runner
from treevmap.compile.native import kernels
from treevmap.compile.native.code import Machine
from treevmap.compile.native.scalars import POINTWISE

pytestmark = host_only
compiled = partial(vmap, compile=True)


@pytest.fixture
def counts(monkeypatch):
    """Of compilations, launches, and parts that torch runs."""
    kernels.kernel_of.cache_clear(), kernels._compiled.cache_clear()
    places = (kernels, "_machine_code"), (kernels.Launch, "__call__"), (runner, "by_torch")
    wrappers = [counted(getattr(*place)) for place in places]
    for place, wrapper in zip(places, wrappers, strict=True):
        monkeypatch.setattr(*place, wrapper)
    return lambda: tuple(wrapper.calls for wrapper in wrappers)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def solver(flow, xs):
    """A branch in a while loop in a scan."""

    def step(y, x):
        def newton(s):
            move = (s[0] + s[0] ** 3 - y - x) / (1 + 3 * s[0] ** 2)
            return s[0] - flow.cond(move.abs() > 1, move.tanh, lambda: move), move.abs()

        return flow.while_loop(lambda s: s[1] > 1e-9, newton, (y, y * 0 + 1))[0], y.exp().sin()

    return flow.scan(step, xs[0], xs)


def test_nested_flow_is_one_launch_for_any_size_and_length(counts):
    for number, shape in enumerate([(5, 40), (33, 3), (1, 77)], 1):
        xs = torch.randn(shape, dtype=torch.float64)
        assert_close(compiled(partial(solver, OURS))(xs), loop(partial(solver, PYTHON), xs))
        assert counts()[:2] == (1, number)


def test_a_step_with_a_branch_is_one_launch(counts):
    x = torch.randn(8, 3)
    got = compiled(lambda v: cond(v[0] > 0, torch.sqrt, torch.neg, v[0]).exp() * v)(x)
    assert_close(got, torch.where(x[:, :1] > 0, x[:, :1].sqrt(), -x[:, :1]).exp() * x)
    assert counts() == (1, 1, 0)


def written(x, i):
    y = x.clone()
    y[i] += 1
    y[:, i] = x[0]
    y[1:, ::2].mul_(2)
    return y


def definite(x):
    return x @ x.T + torch.eye(len(x))


PARTS_OF_SOLVERS = {
    "look-up": lambda x, i: x[i] + torch.arange(30.0, dtype=x.dtype)[i * 3],
    "write": written,
    "argmax": lambda x, i: x.argmax(1),
    "sort": lambda x, i: x[0].sort(descending=True),
    "long sort": lambda x, i: (x.repeat(3, 7) * i).flatten().sort(stable=True),
    "softmax": lambda x, i: x.softmax(0).cumsum(1),
    "solve": lambda x, i: torch.linalg.solve(x + 3 * torch.eye(len(x)), x[0]),
    "inv": lambda x, i: torch.linalg.inv(definite(x)),
    "cholesky": lambda x, i: torch.linalg.cholesky(definite(x)),
    "grad": lambda x, i: torch.func.grad(lambda u: u[i, 1:].sum() * u.diag().prod())(x),
    "grad of solve": lambda x, i: torch.func.grad(lambda u: torch.linalg.solve(u, u[0] ** 2)[1])(x),
    "jacfwd": lambda x, i: torch.func.jacfwd(lambda u: (x - u).tanh() @ u)(x[0]),
    "thousands": lambda x, i: (x.repeat(8, 9).exp() * i).logsumexp(1),
}


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("name", PARTS_OF_SOLVERS)
def test_what_solvers_are_made_of(name, size, counts):
    def f(flow, xs, indices):
        return flow.scan(lambda c, x: (c, PARTS_OF_SOLVERS[name](*x)), (), (xs, indices))[1]

    batches = torch.randn(11, 2, size, size).double(), torch.randint(-size, size, (11, 2))
    assert_close(compiled(partial(f, OURS))(*batches), loop(partial(f, PYTHON), *batches))
    assert counts() == (1, 1, 0)


@pytest.mark.parametrize(
    "target", [Machine(4, 128, True), Machine(8, 128, False), Machine(16, 256, False)], ids=str
)
def test_other_vector_widths_and_the_portable_math(target, monkeypatch, counts):
    monkeypatch.setattr(kernels, "host", lambda: target)
    for dtype in (torch.float32, torch.float64):
        xs = torch.randn(19, 4, dtype=dtype)

        def f(flow, xs):
            return flow.scan(lambda c, x: (c.atan2(x) + xs[x.long().abs() % 4], x.cos()), xs[0], xs)

        assert_close(compiled(partial(f, OURS))(xs), loop(partial(f, PYTHON), xs))
    xs = torch.randn(19, 9, dtype=torch.float64)
    assert_close(compiled(partial(solver, OURS))(xs), loop(partial(solver, PYTHON), xs))
    kernels.kernel_of.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.sigmoid])
def test_our_own_functions_are_accurate(function, dtype):
    sizes = torch.cat([torch.logspace(-30, 3, 5000), torch.linspace(0, 30, 5000)]).to(dtype)
    x, limits = (
        torch.cat([sizes, -sizes, sizes.new_tensor([math.inf, -math.inf])]),
        torch.finfo(dtype),
    )
    got = compiled(lambda v: cond(v == v, function, torch.neg, v))(x)
    assert_close(got, function(x.double()).to(dtype), rtol=4 * limits.eps, atol=limits.tiny)


@pytest.mark.parametrize(
    ("use", "bad"),
    [
        (lambda t, i: t[i], 50),
        (lambda t, i: t[i], -(2**63)),
        (lambda t, i: t[:4][i], 4),
        (lambda t, i: (t * i).index_put((i[None],), t[:1]).sum(), 2**40),
        (lambda t, i: t.gather(0, i[None])[0], -1),
        (lambda t, i: 7 // i, 0),
        (lambda t, i: (7 % i, t[0])[1], 0),
    ],
)
def test_a_bad_index_or_divisor_raises_as_the_loop_does(use, bad):
    table, x = torch.randn(50), torch.ones(20, 3, dtype=torch.long)
    mapped = compiled(lambda xs: scan(lambda c, i: (c + use(table, i), None), 0.0, xs)[0])
    assert_close(mapped(x), 3.0 * use(table, x[0, 0]).expand(20))
    x[17, 1] = bad
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|ZeroDivision"):
        mapped(x)


def test_a_finished_example_cannot_fail():
    def f(row, count):
        return while_loop(
            lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] + row[s[0] * 4 // count]), (0, 0.0)
        )[1]

    assert compiled(f)(torch.ones(3, 4), torch.tensor([0, 1, 9])).tolist() == [0, 1, 9]


def swaps_its_carries(flow, row, count):
    return flow.scan(lambda s, x: ((s[1], s[0], s[2].T), x), (row, -row, row.view(5, 5)), row[:3])


def looks_up_in_an_inner_branch(flow, row, count):
    def inner():
        return flow.cond(count >= 0, lambda: row[count * 6], lambda: row[0])

    return flow.cond(count < 5, inner, lambda: row[1])


def loops_in_a_branch(flow, row, count):
    def step(s):
        return s[0] + 1, s[1] + row[s[0] * 6]

    def total():
        return flow.while_loop(lambda s: s[0] < count, step, (count * 0, row[0]))[1]

    return flow.cond(count < 5, total, lambda: row[1])


def writes_to_a_copy_of_a_capture(flow, row, count):
    table = row * 2

    def step(place, _):
        (copy := table.clone())[place] = 0
        return place + 1, copy.sum()

    return flow.scan(step, count, row[:3])[1]


def writes_to_its_carry(flow, row, count):
    def step(s):
        (copy := s[1].clone())[s[0]] = 0
        return s[0] + 1, copy

    return flow.while_loop(lambda s: s[0] < count, step, (count * 0, row))[1]


@pytest.mark.parametrize(
    "program",
    [
        swaps_its_carries,
        looks_up_in_an_inner_branch,
        loops_in_a_branch,
        writes_to_a_copy_of_a_capture,
        writes_to_its_carry,
    ],
)
def test_lanes_and_steps_do_not_disturb_each_other(program, counts):
    """25 entries live in memory, and not in registers. A count from 5 on would be out of range."""
    batch = torch.randn(8, 25), torch.arange(8)
    assert_close(compiled(partial(program, OURS))(*batch), loop(partial(program, PYTHON), *batch))
    assert counts()[1] >= 1


def test_inputs_of_any_layout():
    x = torch.randn(6, 10, 8)
    for batch in (
        x.mT,
        x[::2, 1:, :3],
        x[:1].expand(4, 10, 8),
        x.movedim(0, 2),
        torch._neg_view(x),
    ):
        got = compiled(lambda xs: scan(lambda c, x: (c + x, c), xs[0] * 0, xs)[0])(batch)
        assert_close(got, batch.sum(1))


def test_threads_share_the_examples_and_change_no_bit(threads, monkeypatch):
    w, xs = torch.randn(3, requires_grad=True), torch.randn(999, 20, 3)
    mapped = compiled(lambda xs: scan(lambda c, x: ((c * w + x).tanh(), None), xs[0], xs)[0])
    monkeypatch.setattr(kernels.Kernel, "run", run := counted(kernels.Kernel.run))
    results = []
    for count in (1, 3):
        threads(count)
        run.calls, y = 0, None
        results.append((y := mapped(xs), torch.autograd.grad(y.sum(), w)))
        assert run.calls >= 2 * count
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_ctrl_c_ends_an_endless_loop(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    mapped = compiled(lambda x: while_loop(lambda s: s > 0, lambda s: s.sqrt(), x))
    original, ended = kernels.Kernel.run, threading.Event()

    def run(*args):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        original(*args)
        ended.set()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kernels.Kernel, "run", run)
        mapped(torch.ones(3))
    assert ended.wait(20) and mapped(-torch.ones(3)).tolist() == [-1] * 3


def test_it_needs_no_cpp_compiler_and_survives_a_fork():
    program = """if True:
        import os, sys, torch, treevmap as tv
        assert "llvmlite" not in sys.modules
        torch.set_num_threads(1)
        walk = lambda x: tv.scan(lambda c, _: (c + torch.randn(()), None), x, length=9)[0]
        mapped = tv.vmap(walk, compile=True, seed=0)
        first = mapped(torch.zeros(5))
        assert "torch._dynamo" not in sys.modules
        if hasattr(os, "fork"):
            if not (child := os.fork()):
                os._exit(not mapped(torch.zeros(5)).equal(first))
            assert os.waitpid(child, 0)[1] == 0
    """
    command = [sys.executable, "-W", "error::treevmap.LoopFallbackWarning", "-c", program]
    assert subprocess.run(command, env=os.environ | {"PATH": ""}, timeout=100).returncode == 0


def test_large_tensors_run_step_by_step_beside_kernels(counts):
    w = torch.randn(200, 200) / 20

    def f(flow, x):
        return flow.scan(lambda c, _: ((w @ c.repeat(50))[:4].sin() * 2 + 1, None), x, length=3)[0]

    x = torch.randn(6, 4)
    assert_close(compiled(partial(f, OURS))(x), loop(partial(f, PYTHON), x))
    assert counts() == (1, 3, 3)


OTHER_OPS = [
    "cat",
    "flip",
    "cumsum",
    "cumprod",
    "sum",
    "prod",
    "mean",
    "var",
    "mm",
    "bmm",
    "mv",
    "dot",
    "argmin",
    "max.reduction_with_dim",
    "amax",
    "any",
    "all",
    "__getitem__",
    "index_add",
    "index_copy",
    "index_select",
    "gather",
    "scatter",
    "scatter_add",
    "take",
    "bucketize",
    "div.floor_rounding",
    "div.trunc_rounding",
    "special.ndtri",
    "linalg.cholesky",
    "linalg.solve_triangular",
    "linalg.slogdet",
    "cholesky_solve",
    "select_scatter",
    "diagonal_scatter",
    "reshape",
    "permute",
    "int",
    "bool",
    "nn.functional.binary_cross_entropy",
    "nn.functional.embedding",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(POINTWISE.keys() & lowering_sweep.OPS.keys()) + OTHER_OPS)
def test_lowerings_on_torchs_own_samples(name):
    """`make sweep` tries all ops, in more dtypes."""
    dtypes = [torch.float32, torch.int8, *[torch.float64] * (name in POINTWISE)]
    found = lowering_sweep.problems_of(name, 1 if name in POINTWISE else 2, dtypes)
    assert found and not any(found), found
