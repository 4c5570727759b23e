"""Python numbers in control flow: their dtypes and their range, against plain Python."""

import random
import sys
from collections import deque
from functools import partial

import pytest
import torch
from flow_programs import OURS, PYTHON
from oracle import loop
from torch.distributions import Normal
from torch.testing import assert_close

from treevmap import cond, scan, switch, vmap, while_loop

AOT = partial(torch.compile, backend="aot_eager")
DTYPES = [torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64]

# ---------------------------------------------------------------- dtypes

# Each gives a number for some `p` and a tensor like `x` for others. `n` is a Python number.
PROGRAMS = {
    "operand": lambda flow, p, x, n: flow.cond(p > 0, lambda x: x, lambda x: n, x),
    "closure": lambda flow, p, x, n: flow.cond(p > 0, lambda: n, lambda: x * 2),
    "in a dict": lambda flow, p, x, n: flow.cond(
        p > 0, lambda: {"a": n, "b": x}, lambda: {"b": n, "a": x + 1}
    )["b"],
    "nested": lambda flow, p, x, n: flow.cond(
        p > 0, lambda: flow.cond(p > 1, lambda: x, lambda: n), lambda: n + 1
    ),
    "switch": lambda flow, p, x, n: flow.switch(p, [lambda: n, lambda: x, lambda: 1]),
    "afterwards": lambda flow, p, x, n: flow.cond(p > 0, lambda: n, lambda: 1) * x,
    "in a branch": lambda flow, p, x, n: (lambda m: flow.cond(p > 1, lambda: x - m, lambda: m - x))(
        flow.cond(p > 0, lambda: n, lambda: 1)
    ),
    "total": lambda flow, p, x, n: flow.while_loop(
        lambda s: s[0] < p, lambda s: (s[0] + 1, s[1] + x), (0, n)
    )[1],
    "a step later": lambda flow, p, x, n: flow.while_loop(
        lambda s: s[0] < p, lambda s: (s[0] + 1, s[2], x + s[2]), (0, n, n)
    )[1],
    "reset": lambda flow, p, x, n: flow.while_loop(
        lambda s: s[0] < p, lambda s: (s[0] + 1, n), (0, x)
    )[1],
}


def python_switch(index, branches):
    return branches[index]()


class Ours:
    cond, switch, while_loop = map(staticmethod, (cond, switch, while_loop))


class Plain:
    cond, switch, while_loop = map(staticmethod, (PYTHON.cond, python_switch, PYTHON.while_loop))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_dtype_is_the_tensors_whatever_the_data_and_the_chunks(name):
    rng, program = random.Random(name), PROGRAMS[name]
    for _ in range(25):
        dtype = rng.choice(DTYPES)
        n = rng.choice([0, 3, 0.1] if dtype.is_floating_point else [0, 3])
        ps = torch.tensor(rng.choices(rng.choice([[0], [1], [2], [0, 1, 2]]), k=4))
        xs = torch.tensor([1, 2, 5, 7]).to(dtype)
        options = {
            "chunk_size": rng.choice([None, 1, 2]),
            "mode": rng.choice(["strict", "strict", "auto", "loop"]),
            **rng.choice([{}, {"randomness": "different", "seed": 0}]),
        }
        got = vmap(lambda p, x: program(Ours, p, x, n), **options)(ps, xs)  # noqa: B023
        want = [program(Plain, p, x, n) for p, x in zip(ps, xs, strict=True)]
        want = torch.stack([torch.as_tensor(one, dtype=dtype) for one in want])
        assert type(got) is torch.Tensor
        assert_close(got, want, msg=f"{got} {want} {ps} {n} {options}")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("meet", [torch.add, torch.maximum, lambda c, v: v.where(v > c, c)])
def test_a_carry_takes_the_dtype_of_what_it_meets(meet, dtype):
    xs, start = torch.tensor([[1, 3, 2]] * 2).to(dtype), 0.0 if dtype.is_floating_point else 0

    def run(start, xs):
        return scan(lambda c, v: (meet(c, v), {"before": c}), start, xs)

    assert_close(vmap(partial(run, start))(xs), vmap(partial(run, xs[0, 0] * 0))(xs))


def test_a_number_loses_no_digits_of_a_float64_tensor():
    x, other = torch.tensor([1.0, -1.0], dtype=torch.float64), torch.ones(2)

    def f(flow, x, other):
        return x / flow.cond(x > 0, lambda: 3, lambda: 7), flow.cond(
            other > x, lambda: 0.1, lambda: x
        )

    got = vmap(partial(f, OURS))(x, other)
    assert [t.tolist() for t in got] == [[1 / 3, -1 / 7], [1.0, 0.1]]


@pytest.mark.parametrize(
    "untaken",
    [
        lambda x, table: table[x.long() + 1000],
        lambda x, table: torch.linalg.cholesky(table.diag()).sum(),
        lambda x, table: Normal(x, x).log_prob(x) + torch.rand((), dtype=x.dtype),
        lambda x, table: table.add_(1).sum() + x.zero_(),
        lambda x, table: switch(x.long(), [lambda: 1, lambda: 2, lambda: x]),
        lambda x, table: cond(x, lambda: 1, lambda: x),
        lambda x, table: while_loop(lambda s: s > 0, lambda s: s - 1, x),
    ],
)
def test_a_branch_that_no_example_takes_tells_its_dtype_and_changes_nothing(untaken):
    x, table = -torch.ones(3).double(), torch.ones(4).double()
    state = torch.get_rng_state()
    got = vmap(lambda x: cond(x > 0, lambda: untaken(x, table), lambda: 2))(x)
    assert_close(got, torch.full_like(x, 2))
    assert (x == -1).all() and (table == 1).all() and torch.get_rng_state().equal(state)


def test_a_branch_that_no_example_takes_has_no_side_effect_and_cannot_raise_or_hang(capsys):
    log = []

    def forever(x):
        return cond(x > 0, forever, lambda x: 0, x)

    for untaken in (lambda x: log.append(x), lambda x: print(x), lambda x: 1 // 0, forever):
        assert vmap(lambda x: cond(x > 0, untaken, lambda x: 2, x))(-torch.ones(1)) == 2  # noqa: B023
    assert not log and not capsys.readouterr().out


def test_an_untaken_branch_is_looked_at_once_a_call_and_a_count_never(monkeypatch):
    from treevmap.flow import promotion

    runs, run_dry = [], promotion._run_dry
    monkeypatch.setattr(promotion, "_run_dry", lambda *args: runs.append(1) or run_dry(*args))
    x = torch.tensor([4, 9])
    vmap(lambda x: while_loop(lambda n: n < x, lambda n: n + 1, 0))(x)
    assert not runs
    vmap(lambda x: while_loop(lambda n: n < 9, lambda n: n + cond(x > 0, lambda: 1, int), 0))(x)
    assert len(runs) == 1


def test_a_shared_result_is_a_plain_tensor():
    got = vmap(lambda x: cond(x > 0, lambda: 1, lambda: 2), out_dims=None)(torch.ones(2))
    assert type(got) is torch.Tensor and not vars(got)


# ---------------------------------------------------------------- range


def repeated(step, start, p):
    """An int that differs between examples, after six steps."""
    return scan(lambda c, _: (step(c), None), cond(p, lambda: start, lambda: 1), length=6)[0]


@pytest.mark.parametrize(
    ("step", "start"),
    [
        (lambda c: c * 1000, 1000),
        (lambda c: c + c, 2**60),
        (lambda c: c**2, 3),
        (lambda c: c << 10, 16),
        (lambda c: c + 1, sys.maxsize - 2),
        (lambda c: -5 - abs(c), sys.maxsize - 9),
    ],
)
def test_an_int_does_not_wrap_around(step, start):
    with pytest.raises(OverflowError, match="does not fit"):
        vmap(partial(repeated, step, start))(torch.tensor([False, True]))
    with pytest.raises(OverflowError, match="does not fit"):
        scan(lambda c, _: (step(c), None), start, length=6)


@pytest.mark.parametrize("start", [2**62 - 1, sys.maxsize])
def test_a_compiled_int_does_not_wrap_around(start):
    step = (lambda c: c + 1) if start == sys.maxsize else (lambda c: c * 2)
    with pytest.raises(OverflowError, match="does not fit"):
        vmap(partial(repeated, step, start), compile=AOT)(torch.tensor([False, True]))


def test_ints_near_the_limit_are_exact():
    got = vmap(partial(repeated, lambda c: c + 1, sys.maxsize - 6))(torch.tensor([False, True]))
    assert got.tolist() == [7, sys.maxsize]
    assert scan(lambda c, _: (c * 10**18 % 97, None), 50, length=1)[0] == 50 * 10**18 % 97


@pytest.mark.parametrize("meet", [torch.add, torch.maximum, lambda c, v: v - c])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4)])
def test_an_int_that_does_not_fit_the_tensor_it_meets(meet, shape):
    with pytest.raises(OverflowError, match="int8"):
        vmap(lambda xs: scan(lambda c, v: (meet(c, v), None), 300, xs))(torch.ones(shape).char())


def test_bools_add_up_and_negative_powers_are_not_truncated():
    def flag(x):
        return cond(x > 0, lambda: True, lambda: False)

    x = torch.tensor([1.0, -1.0])
    assert vmap(lambda x: flag(x) + flag(x))(x).tolist() == [2, 0]
    assert scan(lambda n, _: (n + 1, 2**-n), 0, length=3)[1].tolist() == [1, 0.5, 0.25]
    with pytest.raises(OverflowError):
        vmap(lambda x: 2 ** -flag(x))(x)


# ---------------------------------------------------------------- changes to operands


@pytest.mark.parametrize(
    ("make", "add"),
    [
        (lambda x: {"a": x}, lambda d, value: d.update(b=value)),
        (lambda x: {}, lambda d, value: d.update(b=value)),
        (lambda x: [x], list.append),
        (lambda x: {"inner": {"a": x}}, lambda d, value: d["inner"].update(b=value)),
    ],
)
def test_an_entry_that_both_branches_add_reaches_the_operand(make, add, mode):
    def f(flow, x):
        flow.cond(x > 0, lambda d: add(d, x * 2), lambda d: add(d, -x), operand := make(x))
        return operand

    x = torch.tensor([1.0, -2.0, 3.0])
    assert_close(vmap(partial(f, OURS), mode=mode)(x), loop(partial(f, PYTHON), x))


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda x: {"a": x}, lambda d: d.update(b=d["a"])),
        (lambda x: {"a": x}, dict.clear),
        (lambda x: [x, x], list.clear),
        (lambda x: deque([x]), lambda d: d.append(d[0])),
    ],
)
def test_a_change_of_structure_in_one_branch_is_refused_or_left_to_auto_mode(make, change):
    def f(flow, x):
        flow.cond(x > 0, change, lambda d: None, operand := make(x))
        return x * len(operand)

    x = torch.tensor([1.0, -2.0, 3.0])
    with pytest.raises(RuntimeError, match=r"operands\[0\].*auto"):
        vmap(partial(f, OURS))(x)
    assert_close(vmap(partial(f, OURS), mode="auto")(x), loop(partial(f, PYTHON), x))


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_write_that_would_reach_an_input_or_an_output_through_a_branch(chunk_size):
    def written(x):
        return cond(x > 0, lambda x: x, torch.neg, x).add_(1)

    def returned(x):
        return written(copy := x * 1), copy

    x = torch.tensor([1.0, -2.0, 3.0, -4.0])
    for f in (written, returned):
        with pytest.raises(RuntimeError, match="Clone the tensor in the branch"):
            vmap(f, chunk_size=chunk_size)(x)
    with pytest.raises(RuntimeError, match="Clone the tensor in the branch"):
        vmap(written, chunk_size=chunk_size, compile=AOT)(x)
    assert vmap(lambda x: written(x * 1), chunk_size=chunk_size)(x).tolist() == [2, 3, 4, 5]
