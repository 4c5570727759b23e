"""`cond` and `while_loop`, against Python's own `if` and `while`."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from flow_programs import OURS, PYTHON, python_cond, python_while
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, loop
from support import chunk_length, counted, not_simulated
from tensordict import TensorDict
from torch import nn
from torch.func import grad, hessian, jacrev, jvp
from torch.testing import assert_close

import treevmap
from treevmap import LoopFallbackWarning, OutputMismatchError, cond, vmap, while_loop


class Root(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return (x * w).sqrt()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, slope):
        x, w = ctx.saved_tensors
        return slope * (w / x).sqrt() / 2, slope * (x / w).sqrt() / 2


def captures(flow, x, w):
    return flow.cond(x[0] > 0, lambda: (x[0] * w).sqrt(), lambda: -x * w).sum()


def picks(flow, x, w):
    return (
        flow.cond(x[0] > 0, lambda: x.sin(), lambda: w).square().sum()
        + flow.cond(x[1] > 0, lambda: x, lambda: w).prod()
    )


def nested_branches(flow, x, w):
    def inner(y):
        return flow.cond(y[1] > 0, lambda: (x[1] * x[0] * w).log(), lambda: y * w)

    return flow.cond(x[0] > 0, inner, torch.cos, x).sum()


def custom_function(flow, x, w):
    return flow.cond(x[0] > 0, lambda: Root.apply(x[0], w[0]), lambda: x[1])


def iterates(flow, x, w):
    def step(s):
        return {"y": s["y"] * (1.2 + w) + x.square(), "n": s["n"] + 1}

    state = flow.while_loop(lambda s: s["y"].sum() < 9, step, {"y": x.abs() * 4, "n": 0})
    return state["y"].sum() * state["n"]


def branch_in_loop_in_branch(flow, x, w):
    def step(y):
        return flow.cond(y[0] > 2 * x[1].abs(), lambda: y * (2 + w), lambda: y + x.abs() + 0.5)

    def grow():
        return flow.while_loop(lambda y: y[0] < 9, step, x.abs())

    return flow.cond(x[2] > -0.5, grow, lambda: x).sum()


def loop_in_loop(flow, x, w):
    def step(y):
        return y + flow.while_loop(lambda z: z < y, lambda z: z + w[0] + x[0].abs(), y * 0)

    return flow.while_loop(lambda y: y < 5, step, x[1].abs() + 0.1)


def map_in_branch(flow, x, w):
    scaled = flow.map(lambda v: v * x[0].sqrt() * w[0])
    return flow.cond(x[0] > 0, lambda: scaled(x), lambda: x).sum()


def branch_in_map(flow, x, w):
    return flow.map(lambda v: flow.cond(v > 0, lambda: (v * w).sqrt() * x, lambda: w * w))(x).sum()


def branch_on_one_of_two_maps(flow, x, w):
    outer = flow.map(lambda v: flow.cond(x[0] > 0, lambda: v * x[0].log(), lambda: v * w[0]))
    inner = flow.map(lambda v: flow.cond(v > 0, lambda: x * v.sqrt() * w, lambda: x + v))
    return outer(x).sum() + inner(torch.tensor([1.0, -1.0, 2.0], dtype=x.dtype)).sum()


def loop_that_comes_to_depend_on_both_maps(flow, x, w):
    def grow(v):
        return flow.while_loop(lambda y: y < 3, lambda y: y + x[0].abs() + w[0], v)

    return flow.map(grow)(torch.tensor([0.0, 4.0, 1.0], dtype=x.dtype)).sum()


def grad_in_branch(flow, x, w):
    slope = grad(lambda y: (y * x[0].sqrt() * w).sin().sum())
    return flow.cond(x[0] > 0, lambda: slope(x), lambda: x).sum()


def writes_own_rows(flow, x, w):
    y = x * w

    def write():
        y[1] *= x[0].sqrt()
        return y.sum()

    return flow.cond(x[0] > 0, write, lambda: y[2]) + y.square().sum()


def writes_in_a_nested_branch(flow, x, w):
    y = x * w
    flow.cond(x[0] > 0, lambda: flow.cond(x[1] > 0, lambda: y.mul_(3).sum(), y.sum), y.sum)
    return y.square().sum()


def writes_state(flow, x, w):
    def step(y):
        y += w + 0.5
        return y

    start = x.abs() * 2
    return flow.while_loop(lambda y: y[0] < 2, step, start).sum() + start[1]


PROGRAMS = [
    *(captures, picks, nested_branches, custom_function, iterates, branch_in_loop_in_branch),
    *(loop_in_loop, map_in_branch, branch_in_map, branch_on_one_of_two_maps, grad_in_branch),
    *(loop_that_comes_to_depend_on_both_maps, writes_own_rows, writes_state),
    writes_in_a_nested_branch,
]


def data(size=7):
    return torch.randn(size, 3).double(), torch.rand(3).double() + 0.2


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_backward(program, chunk_size, mode, checkpoint):
    x, w = (tensor.requires_grad_() for tensor in data())
    options = {"chunk_size": chunk_size, "mode": mode, "checkpoint": checkpoint}
    got = vmap(lambda row: program(OURS, row, w), **options)(x)
    want = loop(lambda row: program(PYTHON, row, w), x)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.sin().sum(), (x, w)) for y in (got, want)))


@pytest.mark.parametrize("mode", ["strict", "auto"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_grad_inside_gives_each_examples_own(program, mode):
    x, w = data()
    got = vmap(grad(partial(program, OURS), (0, 1)), (0, None), mode=mode)(x, w)
    assert_same(got, loop(grad(partial(program, PYTHON), (0, 1)), x, w, in_dims=(0, None)))


TRANSFORMS = {
    "jacrev": lambda f: jacrev(f, 1),
    "hessian": lambda f: hessian(f, 1),
    "jvp": lambda f: lambda x, w: jvp(f, (x, w), (x.cos(), w))[1],
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("program", [p for p in PROGRAMS if p is not custom_function])
def test_other_transforms_inside(program, name):
    (x, w), transform = data(), TRANSFORMS[name]
    got = vmap(transform(partial(program, OURS)), (0, None))(x, w)
    assert_close(got, loop(transform(partial(program, PYTHON)), x, w, in_dims=(0, None)))


@pytest.mark.parametrize("program", PROGRAMS)
def test_grad_outside_and_torchs_own_vmap(program):
    x, w = data()
    want = grad(lambda w: loop(lambda row: program(PYTHON, row, w), x).sum())(w)
    for mapping in (vmap, torch.vmap):
        mapped = mapping(partial(program, OURS), (0, None))
        assert_close(grad(lambda w, mapped=mapped: mapped(x, w).sum())(w), want)


@settings(max_examples=60)
@given(
    program=st.sampled_from(PROGRAMS),
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    chunks=st.tuples(*[st.sampled_from([None, 1, 2, 3])] * 2),
    dims=st.tuples(st.integers(0, 2), st.integers(0, 1)),
    modes=st.tuples(*[st.sampled_from(["strict", "auto"])] * 2),
)
def test_nested_maps_on_any_dims(program, sizes, chunks, dims, modes):
    x = torch.randn(*sizes, 3).double().movedim(1, 1 + dims[1]).movedim(0, dims[0])
    ws = torch.rand(sizes[0], 3).double() + 0.2
    inner = vmap(partial(program, OURS), (dims[1], None), chunk_size=chunks[1], mode=modes[1])
    got = vmap(inner, (dims[0], 0), chunk_size=chunks[0], mode=modes[0])(x, ws)
    rows = partial(loop, partial(program, PYTHON), in_dims=(dims[1], None))
    assert_close(got, loop(rows, x, ws, in_dims=(dims[0], 0)))


def test_outside_a_map_they_are_if_and_while():
    x = torch.ones(2)
    assert cond(torch.tensor(True), lambda v: v, None.__class__, x) is x
    assert cond(False, lambda: 1, lambda: "no") == "no"
    total = while_loop(lambda n: n < 5, lambda n: n + 2, 0)
    assert isinstance(total, torch.Tensor) and total == 6


def test_each_row_does_only_its_own_work():
    lengths = []

    def step(n):
        lengths.append(chunk_length(n := n - 1))
        return n

    vmap(lambda n: while_loop(lambda n: n > 0, step, n))(torch.tensor([3, 0, 1, 3, 2]))
    assert lengths == [4, 3, 2]


def test_an_untaken_branch_is_not_indexed(mode):
    table, places = torch.arange(3.0), torch.tensor([2, 99, 0, -7])

    def look_up(i):
        return cond((i >= 0) & (i < 3), lambda: table[i], lambda: -1.0)

    assert vmap(look_up, mode=mode)(places).tolist() == [2, -1, 0, -1]


@dataclass
class Walker:
    place: torch.Tensor
    steps: int = 0
    length: float = 0.0
    name: str = "w"


def test_the_state_is_any_container_and_its_numbers_become_tensors(chunk_size, mode):
    def step(s):
        return Walker(s.place * 2, s.steps + 1, s.length + s.place * 0.1, s.name)

    def walk(x):
        return while_loop(lambda s: s.place < 4, step, Walker(x))

    got = vmap(walk, chunk_size=chunk_size, mode=mode)(torch.tensor([1.0, 5.0, 2.0]).double())
    assert (got.place.tolist(), got.steps.tolist(), got.name) == ([4, 5, 4], [2, 0, 1], "w")
    assert_close(got.length, torch.tensor([0.3, 0, 0.2], dtype=torch.double))


def test_an_int_in_the_state_may_become_a_float():
    def total(x):
        return while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + s[0]), (x, 0))[1]

    assert vmap(total)(torch.tensor([0.5, 3.0])).tolist() == [2, 0]


def test_tensordicts_and_keys_in_another_order():
    td = TensorDict(x=torch.tensor([1.0, -2.0, 3.0]), batch_size=[3])

    def func(t):
        return cond(
            t["x"] > 0, lambda: {"t": t * 2, "n": 1}, lambda: {"n": 2, "t": t.apply(torch.abs)}
        )

    got = vmap(func)(td)
    assert (got["t"]["x"].tolist(), got["n"].tolist()) == ([2, 2, 6], [1, 2, 1])
    assert got["t"].batch_size == (3,)


def test_members_of_an_ensemble_branch():
    members, x = nn.ModuleList(nn.Linear(3, 3) for _ in range(6)), torch.randn(3)

    def func(flow, m):
        return flow.cond(m.bias[0] > 0, lambda: m(x), lambda: m(m(x)))

    assert_close(
        vmap(partial(func, OURS))(members), torch.stack([func(PYTHON, m) for m in members])
    )


@pytest.mark.parametrize(
    ("false_fn", "message"),
    [
        (lambda x: {"a": x[:1]}, r"cond: the result\['a'\] differs.*\[2\].*\[1\]"),
        (lambda x: {"a": x.double()}, r"the result\['a'\] differs.*float32.*float64"),
        (lambda x: {"b": x}, r"the result\['a'\] differs.*a tensor.*nothing"),
        (lambda x: [x], "the result differs.*dict.*list"),
    ],
)
def test_branches_that_disagree(false_fn, message):
    mapped = vmap(lambda x: cond(x[0] > 0, lambda x: {"a": x}, false_fn, x))
    with pytest.raises(OutputMismatchError, match=message):
        mapped(torch.tensor([[1.0, 1.0], [-1.0, 1.0]]))


def test_a_state_that_changes_shape():
    def grow(n):
        return while_loop(
            lambda s: len(s["x"]) < n, lambda s: {"x": s["x"].repeat(2)}, {"x": n[None]}
        )

    with pytest.raises(OutputMismatchError, match=r"while_loop: state\['x'\] differs"):
        vmap(grow)(torch.tensor([1, 2]))


def test_bad_arguments():
    with pytest.raises(RuntimeError, match=r"pred has shape \[2\].*any\(\)"):
        vmap(lambda x: cond(x > 0, torch.sin, torch.cos, x))(torch.ones(3, 2))
    with pytest.raises(RuntimeError, match=r"cond_fn has shape \[2\]"):
        while_loop(lambda x: x > 0, torch.neg, torch.ones(2))
    with pytest.raises(TypeError, match="false_fn must be a function"):
        cond(torch.tensor(True), torch.sin, torch.ones(2))


SIGNS = torch.tensor([1.0, -2.0, 3.0, -4.0])


def test_a_write_to_a_shared_tensor_is_refused_or_looped():
    count = torch.zeros(())

    def func(x):
        return cond(x > 0, lambda: count.add_(1) * x, lambda: x)

    with pytest.raises(RuntimeError, match=r"test_flow.py:\d+ writes in place.*Write to a clone"):
        vmap(func)(SIGNS)
    assert count == 0
    with pytest.warns(LoopFallbackWarning):
        assert vmap(func, mode="auto")(SIGNS).tolist() == [1, -2, 6, -4]
    assert count == 2


def test_a_write_reaches_just_the_inputs_that_take_the_branch(chunk_size, mode):
    x = SIGNS.clone()
    vmap(lambda v: cond(v > 0, lambda: v.mul_(10), lambda: v), chunk_size=chunk_size, mode=mode)(x)
    assert x.tolist() == [10, -2, 30, -4]


def test_a_write_that_another_captured_view_would_miss():
    def func(x):
        first = x[0]
        return cond(first > 0, lambda: x.add_(1).sum() + first, lambda: first + 0)

    x = torch.stack([SIGNS, SIGNS], 1)
    with pytest.raises(RuntimeError, match="through another view"):
        vmap(func)(x)
    assert x[:, 0].equal(SIGNS)
    assert vmap(func, mode="auto")(x).tolist() == [6, -2, 12, -4]


def test_a_branch_may_fill_what_it_makes():
    def fill(x):
        weights = torch.zeros(2)
        weights[0] = 2
        return (weights * x).add_(1)

    got = vmap(lambda x: cond(x > 0, fill, lambda x: x.repeat(2), x))(SIGNS)
    assert got.tolist() == [[3, 1], [-2, -2], [7, 1], [-4, -4]]


def test_auto_mode_vectorizes_them_in_one_run():
    func = counted(lambda x: branch_in_loop_in_branch(OURS, x, 0.5))
    vmap(func, mode="auto")(torch.randn(50, 3))
    assert func.calls == 1


def test_auto_mode_runs_plain_python_inside_a_branch():
    def inner(x):
        matrix = torch.zeros(2)
        matrix[0] = x if x > 2 else -x
        return matrix

    def func(flow, x):
        return flow.cond(x > 0, inner, lambda x: x.repeat(2), x)

    x = SIGNS.repeat(5)
    assert_close(vmap(partial(func, OURS), mode="auto")(x), loop(partial(func, PYTHON), x))


def test_auto_mode_sees_that_a_result_is_the_operand_itself():
    def func(x):
        cond(x > 0, lambda: x, lambda: x * 2).add_(1)
        return x * 1

    assert vmap(func, mode="auto")(SIGNS.clone()).tolist() == [2, -2, 4, -4]


def test_a_tensor_that_leaks_from_a_branch_cannot_be_used():
    def func(x):
        leaked = []
        cond(x > 0, lambda: leaked.append(x * 2), lambda: None)
        return cond(x < 0, lambda: x + sum(leaked), lambda: x)

    with pytest.raises(RuntimeError) as caught:
        vmap(func)(SIGNS)
    assert "Python kept" in caught.value.__notes__[0]
    assert vmap(func, mode="auto")(SIGNS).equal(SIGNS)


@pytest.mark.parametrize("draw", [lambda x: torch.rand(()), torch.rand_like])
def test_different_draws(draw, chunk_size, mode):
    def func(x):
        tries = while_loop(lambda s: s[0] > 0.25, lambda s: (draw(x), s[1] + 1), (1.0, 0))[1]
        return tries, cond(draw(x) < 0.5, draw, lambda x: x - 1, x)

    mapped = vmap(func, randomness="different", chunk_size=chunk_size, mode=mode)
    tries, values = mapped(torch.zeros(400))
    assert 3.4 < tries.float().mean() < 4.6
    assert 160 < len(values.unique()) - 1 == (values >= 0).sum() < 240


def test_checkpoint_replays_the_draws_of_a_branch():
    x = torch.randn(20, 30, requires_grad=True)
    dropped = vmap(
        lambda r: cond(r[0] > 0, nn.Dropout(), torch.neg, r),
        randomness="different",
        chunk_size=7,
        checkpoint=True,
    )(x)
    assert_close(torch.autograd.grad(dropped.sum(), x)[0] * x, dropped)


def test_same_draws_are_those_of_a_loop(chunk_size, mode):
    def func(flow, x):
        y = flow.cond(x > 0, lambda: x + torch.rand(()), lambda: x * torch.rand(()))
        return flow.while_loop(lambda y: y < 2, lambda y: y + torch.rand(()), y + torch.rand(()))

    def seeded(x):
        torch.manual_seed(1)
        return func(PYTHON, x)

    want = loop(seeded, SIGNS)
    torch.manual_seed(1)
    mapped = vmap(partial(func, OURS), randomness="same", chunk_size=chunk_size, mode=mode)
    assert_close(mapped(SIGNS), want)


def test_draws_that_cannot_be_the_same_or_are_forbidden():
    def func(x):
        return cond(x > 0, lambda: torch.rand(()), lambda: x) + torch.rand(())

    with pytest.raises(RuntimeError, match="drew different amounts"):
        vmap(func, randomness="same")(SIGNS)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(func)(SIGNS)


def test_an_empty_batch_does_not_loop_forever(mode):
    mapped = vmap(lambda n: while_loop(lambda n: n != 7, lambda n: n * 2, n), mode=mode)
    assert mapped(torch.zeros(0, dtype=torch.long)).shape == (0,)


def test_under_a_compiler():
    (x, w), compiler = data(), partial(torch.compile, backend="aot_eager")
    for program in (captures, iterates):
        want = loop(lambda row, program=program: program(PYTHON, row, w), x)
        func = partial(program, OURS, w=w)
        assert_close(vmap(func, chunk_size=4, compile=compiler)(x), want)
        assert_close(compiler(vmap(func))(x), want)
        assert_close(compiler(func)(x[0]), want[0])


def test_the_advice_names_them():
    with pytest.raises(RuntimeError) as caught:
        vmap(lambda x: x if x > 0 else -x)(SIGNS)
    assert "treevmap.cond" in caught.value.__notes__[0]
    with pytest.warns(LoopFallbackWarning, match="treevmap.while_loop"):
        treevmap.vmap(lambda n: python_while(lambda n: n > 0, lambda n: n - 1, n), mode="auto")(
            torch.arange(60)
        )


@pytest.mark.parametrize("make", [dict, lambda **fields: TensorDict(fields)])
@pytest.mark.parametrize("pick", [lambda result, given: result, lambda result, given: given])
def test_an_assignment_to_an_operand_reaches_only_the_rows_of_its_branch(make, pick, mode):
    def reject(state):
        state["step"] = torch.zeros(())
        state["scaled"] = state["scaled"] * 10
        return state

    def count(state):
        state["count"] = state["count"] + 1
        return state

    def f(cond, x):
        state = make(step=x * 1, scaled=x * 2, count=0)
        found = pick(cond(x > 0, reject, count, state), state)
        return found["step"] + found["scaled"] + 100 * found["count"]

    x = torch.tensor([1.0, -2.0, 3.0, -4.0])
    want = loop(lambda x: f(lambda p, a, b, s: a(s) if p else b(s), x), x)
    assert_close(vmap(lambda x: f(treevmap.cond, x), mode=mode)(x), want)


def test_a_number_in_the_state_can_be_incremented(mode, chunk_size):
    def body(state):
        x, steps, limit = state
        steps += 1
        return x * 2, steps, limit

    def f(x):
        _, steps, limit = treevmap.while_loop(lambda s: s[0] < s[2], body, (x, 0, 3))
        return steps * int(limit)

    got = vmap(f, mode=mode, chunk_size=chunk_size)(torch.tensor([1, 2, 3, 0.5]))
    assert got.tolist() == [6, 3, 0, 9]


def test_a_number_that_does_not_fit_the_other_branch():
    x = torch.tensor([0, 1], dtype=torch.uint8)
    with pytest.raises(treevmap.OutputMismatchError, match="uint8"):
        vmap(lambda x: treevmap.cond(x > 0, lambda: x, lambda: -1))(x)


def test_a_number_that_was_saved_keeps_its_value(mode):
    def step(state):
        t, elapsed = state
        before = t
        t += 0.5
        return t, elapsed + (t - before)

    ends = torch.tensor([1.0, 2.0, 0.5, 3.0])
    elapsed = vmap(lambda end: while_loop(lambda s: s[0] < end, step, (0.0, 0.0))[1], mode=mode)
    assert_close(elapsed(ends), ends)


def test_numbers_in_a_float64_program():
    def steps(end):
        return while_loop(
            lambda s: (s[0] < end) & (s[1] < 99), lambda s: (s[0] + 1e-3, s[1] + 1), (1e5, 0)
        )[1]

    ends = torch.tensor([1e5 + 0.0105, 1e5 + 0.0205], dtype=torch.float64)
    assert vmap(steps)(ends).tolist() == [11, 21]
    got = vmap(lambda end: cond(end > 1e5 + 0.015, lambda: 1e-60, lambda: 1e60))(ends)
    assert got.tolist() == [1e60, 1e-60]


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_same_draws_go_on_after_a_branch():
    def f(v):
        return torch.stack([cond(v > 0, lambda: torch.rand(()), v.neg) for _ in range(2)])

    want = loop(lambda v: (torch.manual_seed(0), f(v))[1], SIGNS)
    torch.manual_seed(0)
    assert_close(vmap(f, randomness="same", mode="auto")(SIGNS), want)


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_a_branch_that_needs_help_in_two_auto_maps():
    def f(v):
        return cond(v[0] > 0, lambda: v[v > 0].sum(), v.sum)

    xs = torch.tensor([[1.0, -2], [-3, 1], [2, 1], [-1, -1]])
    got = vmap(lambda x: vmap(lambda y: f(x + y), mode="auto")(xs), mode="auto")(xs)
    assert_close(got, loop(lambda x: loop(lambda y: f(x + y), xs), xs))


def test_backward_after_a_branch_wrote_in_a_nested_map():
    def f(flow, x):
        def inner(a, b):
            u = a + b
            flow.cond(b > 0, lambda: u.mul_(2) * 1, lambda: u * 1)
            return u

        return flow.map(lambda a: flow.map(partial(inner, a))(x))(x).sum()

    x = SIGNS.clone().requires_grad_()
    assert_close(*[torch.autograd.grad(f(flow, x), x) for flow in (OURS, PYTHON)])


def test_within_jvp_within_grad():
    def slope(w, y):
        return jvp(lambda v: cond(y[0] > 0, lambda: y + v * v, lambda: y), (w * 1,), (y * 1,))[
            1
        ].sum()

    func, ys = partial(grad(slope), torch.ones(3)), SIGNS[:, None].repeat(1, 3)
    assert_close(vmap(func)(ys), loop(func, ys))


def test_a_clone_of_the_state_can_be_filled(mode):
    def history(flow, a, n):
        def step(state):
            i, h = state[0], state[1].clone()
            h[i] = a * i
            return i + 1, h

        return flow.while_loop(lambda s: s[0] < n, step, (0, torch.zeros(6)))[1]

    a, n = torch.randn(4), torch.tensor([0, 3, 1, 5])
    vmap(lambda i: torch.eye(6)[i])(n)  # this adds kernels for writes
    assert_close(
        vmap(partial(history, OURS), mode=mode)(a, n), loop(partial(history, PYTHON), a, n)
    )


@not_simulated
def test_torchs_cond_in_two_maps_of_one_size():
    def f(choose, a, b):
        return choose(a > b, lambda a, b: a - 2 * b, lambda a, b: a * b, (a, b))

    x, y = torch.randn(2, 3)
    got = vmap(lambda a: vmap(partial(f, torch.cond, a))(y))(x)
    want = loop(
        lambda a: loop(partial(f, lambda p, t, u, args: python_cond(p, t, u, *args), a), y), x
    )
    assert_close(got, want)


def test_a_tensor_that_both_branches_return_twice_stays_one():
    def f(x):
        a, b = cond(x > 0, lambda: (x * 2,) * 2, lambda: (x * 3,) * 2)
        a += 1
        return b

    assert vmap(f)(torch.tensor([1.0, -1])).tolist() == [3, -2]
