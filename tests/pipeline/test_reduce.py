import collections
import dataclasses
import logging
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same
from support import identity, may_loop
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torch.func import grad, jacfwd
from torch.testing import assert_close

from treevmap import map_over, vmap

TORCH = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
}
DTYPES = [torch.bool, torch.int32, torch.half, torch.bfloat16, torch.float, torch.cfloat]


@pytest.mark.parametrize("size", [0, 1, 7])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TORCH)
def test_dtypes_and_empty_batches_follow_torch(name, dtype, size, chunk_size):
    x = (torch.rand(size, 3) * 4).to(dtype)
    mapped = vmap(identity, reduce=name, chunk_size=chunk_size)
    try:
        is_counted = name == "mean" and dtype in (torch.bool, torch.int32)
        want = TORCH[name](x.float() if is_counted else x, 0)
    except (RuntimeError, IndexError) as error:
        with pytest.raises(type(error), match=f"output cannot be reduced by '{name}'"):
            mapped(x)
    else:
        assert_close(mapped(x), want, equal_nan=True)


@given(
    st.sampled_from(list(TORCH)),
    st.lists(st.sampled_from([0.0, 1.0, 2.0, -900.0, 900.0, -math.inf]), min_size=1, max_size=7),
    st.integers(1, 4),
    st.sampled_from(["strict", "auto", "loop"]),
)
def test_values_and_gradients_with_ties_and_infinities(name, values, chunk, mode):
    x = torch.tensor([*values, 0.0], dtype=torch.double, requires_grad=True)
    got, want = vmap(identity, reduce=name, chunk_size=chunk, mode=mode)(x), TORCH[name](x, 0)
    assert_close(got, want)
    if want.isfinite():
        assert_close(torch.autograd.grad(got, x), torch.autograd.grad(want, x))


@pytest.mark.parametrize("name", TORCH)
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_nan_and_inf_spread(name, special):
    x = torch.tensor([1.0, 2.0, special, 3.0, 4.0])
    assert_close(vmap(identity, reduce=name, chunk_size=2)(x), TORCH[name](x, 0), equal_nan=True)


@pytest.mark.parametrize("name", TORCH)
@pytest.mark.parametrize("transform", [grad, jacfwd, torch.vmap])
def test_under_transforms(name, transform):
    x = torch.tensor([[1.0, 3.0, 3.0, 1.0, 3.0]] * 2)
    x = x if transform is torch.vmap else x[0]
    got = transform(vmap(identity, reduce=name, chunk_size=3))(x)
    assert_close(got, transform(lambda x: TORCH[name](x, 0))(x))


def test_half_precision_accumulates_in_float32():
    x = torch.ones(1000, dtype=torch.bfloat16)
    assert vmap(identity, reduce="sum", chunk_size=1)(x) == 1000
    assert vmap(identity, reduce="mean", chunk_size=9)(torch.full((900,), 6e4).half()) == 6e4


def test_tree_of_reductions(chunk_size, mode):
    x, w = torch.randn(5, 3), torch.randn(3)
    mapped = vmap(
        lambda r: ({"loss": r.sum(), "rows": r, "top": r, "one": torch.ones(())}, w, "m"),
        out_dims=(-1, None, 0),
        reduce=({"rows": None, "top": "max", "one": "sum", ...: "mean"}, "sum", None),
        chunk_size=chunk_size,
        mode=mode,
    )
    want = {"loss": x.sum(1).mean(), "rows": x.T, "top": x.amax(0), "one": torch.tensor(5.0)}
    assert_same(mapped(x), (want, w, "m"))
    with pytest.raises(ValueError, match="'typo', which reduce names"):
        vmap(lambda r: {"a": r}, reduce={"typo": "sum"})(x)


def test_tensordict_batch_size(chunk_size):
    td = TensorDict(a=torch.randn(5, 2), b=torch.randn(5, 2), s="m", batch_size=[5, 2])
    td.names = ["row", "col"]
    for source in (td, lazy_stack(td.unbind(0))):
        got = vmap(identity, reduce="mean", chunk_size=chunk_size)(source)
        assert (got.batch_size, got.names, got["s"]) == ((2,), ["col"], "m")
        assert_close(got["a"], td["a"].mean(0))
    mixed = vmap(lambda t: t.exclude("s"), reduce={"a": "sum", "b": None}, chunk_size=chunk_size)(
        td
    )
    assert mixed.batch_size == ()
    assert_close(mixed.to_dict(), {"a": td["a"].sum(0), "b": td["b"]})


def test_per_example_strings_cannot_be_reduced(mode):
    td = TensorDict(s=NonTensorStack("a", "b"), batch_size=[2])
    with pytest.raises(ValueError, match=r"output\['s'\].* differs between examples"):
        vmap(identity, reduce="sum", mode=mode)(td)


PYTHON = {
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    "max": max,
    "min": min,
    "logsumexp": lambda values: math.log(sum(map(math.exp, values))),
}


@pytest.mark.parametrize("mode", ["auto", "loop"])
@pytest.mark.parametrize("name", PYTHON)
def test_python_numbers_are_reduced(name, mode, chunk_size):
    def func(label):
        return {"n": 1, "right": int(label == 0), "half": 0.5, "wrong": bool(label != 0)}

    labels = torch.arange(20) % 4
    rows = [func(label) for label in labels]
    got = vmap(func, reduce=name, mode=mode, chunk_size=chunk_size)(labels)
    for key, value in got.items():
        want = PYTHON[name]([row[key] for row in rows])
        assert value == pytest.approx(want) and type(value) is type(want)


def test_which_numbers_are_reduced(chunk_size, mode):
    @dataclasses.dataclass
    class Tally:
        n: int
        _version: int = 7

    log = logging.Logger("quiet", 10)
    mapped = vmap(
        lambda r: (Tally(2**70), collections.Counter(seen=2), {"n": 3, "width": 3}, log),
        reduce=("sum", "sum", {"width": None, ...: "sum"}, "sum"),
        chunk_size=chunk_size,
        mode=mode,
    )
    assert mapped(torch.ones(5)) == (Tally(5 * 2**70), {"seen": 10}, {"n": 15, "width": 3}, log)


def test_numbers_of_an_empty_batch_and_in_out():
    assert vmap(lambda r: 1, reduce="sum")(torch.ones(0)) == 0
    with pytest.raises(IndexError, match="output cannot be reduced by 'max'"):
        vmap(lambda r: 1, reduce="max")(torch.ones(0))
    assert vmap(lambda r: 2, reduce="sum", chunk_size=2, out=torch.zeros(()))(torch.ones(5)) == 10


def test_an_arguments_settings_are_not_reduced():
    @dataclasses.dataclass
    class Layer:
        w: torch.Tensor
        stride: int
        uses: int

    for dim, w in ((None, torch.ones(())), (0, torch.ones(4))):
        mapped = vmap(lambda r, p: Layer(p.w * r, p.stride, 1), (0, dim), reduce="sum")
        assert mapped(torch.ones(4), Layer(w, 2, 0)) == Layer(torch.tensor(4.0), 2, 4)


def test_the_mean_of_large_ints_and_numpy_bools():
    assert vmap(identity, reduce="mean")(torch.full((8,), 2**62)) == 2.0**62
    assert vmap(lambda r: r.cpu().numpy().sum() > 0, reduce="sum", mode="loop")(torch.ones(4)) == 4


def test_a_constant_is_reduced_like_any_number(mode, chunk_size):
    def func(r):
        return {"n": 1, "settings": {"lr": 0.5}}

    options = {"reduce": "sum", "mode": mode, "chunk_size": chunk_size}
    for got in (vmap(func, **options)(torch.ones(4)), map_over(func, torch.ones(4), **options)):
        assert got == {"n": 4, "settings": {"lr": 2.0}}


@may_loop
@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_a_count_that_equals_an_input_for_some_examples(mode, chunk_size):
    state = dataclasses.make_dataclass("State", ["v", "n", "dt"])
    mapped = vmap(
        lambda s: state(s.v, int(s.v > 0), s.dt), reduce="sum", mode=mode, chunk_size=chunk_size
    )
    got = mapped(state(torch.tensor([-1.0, 1, 2, -2]), 0, 0.1))
    assert (got.n, got.dt) == (2, 0.1)


def test_a_sum_whose_later_chunks_depend_on_an_outer_map():
    def total(scale):
        func = lambda r: r * scale if r > 1 else r  # noqa: E731
        return vmap(func, reduce="sum", mode="loop")(torch.arange(4.0))

    assert vmap(total)(torch.tensor([1.0, 2.0])).tolist() == [6, 11]
