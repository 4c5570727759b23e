"""`reduce` by "var", "argmax", "argmin" and `topk`."""

import dataclasses
import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import identity, may_loop
from tensordict import TensorDict
from torch.testing import assert_close

from treevmap import map_over, topk, vmap


def best(rows, k, largest):
    """Unlike torch.topk, a stable sort gives ties to the earlier row."""
    return tuple(part[:k] for part in rows.sort(dim=0, descending=largest, stable=True))


KINDS = {
    "var": ("var", lambda rows: rows.var(0)),
    "argmax": ("argmax", lambda rows: rows.argmax(0)),
    "argmin": ("argmin", lambda rows: rows.argmin(0)),
    "largest": (topk(3), lambda rows: best(rows, 3, True)),
    "smallest": (topk(3, largest=False), lambda rows: best(rows, 3, False)),
}
each_kind = pytest.mark.parametrize(("reduce", "by_torch"), KINDS.values(), ids=KINDS)


def same(got, want, **tolerances):
    assert_close(tuple(got) if isinstance(got, tuple) else got, want, equal_nan=True, **tolerances)


@may_loop
@given(
    st.sampled_from([*KINDS.values()]),
    st.lists(st.sampled_from([0, 1, 2, -1, -math.inf, math.nan]), min_size=3, max_size=12),
    st.sampled_from([None, 1, 2, 5, "auto"]),
    st.sampled_from(["strict", "auto", "loop", "map_over", "batched"]),
)
def test_ties_and_nans_in_any_order_of_runs(kind, values, chunk_size, way):
    x = torch.tensor([values, values[::-1]], dtype=torch.double).T.requires_grad_()
    options = {"reduce": kind[0], "chunk_size": chunk_size}
    if way == "map_over":  # two shapes, which take turns
        items = [row[None] if number % 3 else row for number, row in enumerate(x)]
        got = map_over(torch.flatten, items, **options)
    elif way == "batched":
        got = map_over(identity, x.split(2), batched=True, **options)
    else:
        func = (lambda row: row * 1 if row[0] > 0 else row + 0) if way == "auto" else identity
        got = vmap(func, mode=way, **options)(x)
    same(got, want := kind[1](x))
    got, want = (y[0] if isinstance(y, tuple) else y for y in (got, want))
    if want.requires_grad and x.isfinite().all():
        assert_close(*[torch.autograd.grad(y.square().sum(), x) for y in (got, want)])


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("size", [0, 1, 7])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16, torch.cfloat])
@each_kind
def test_dtypes_and_short_batches_follow_torch(reduce, by_torch, dtype, size):
    x, mapped = (torch.rand(size, 3) * 4).to(dtype), vmap(identity, reduce=reduce, chunk_size=2)
    try:
        x.topk(3, 0) if "topk" in repr(reduce) else None
        want = by_torch(x)
    except (RuntimeError, IndexError, TypeError) as error:
        with pytest.raises(
            (type(error), RuntimeError, TypeError), match=r"output (cannot be|has \d)"
        ):
            mapped(x)
    else:
        same(mapped(x), want)


def test_a_variance_far_from_zero(chunk_size):
    x = torch.randn(50, 3) + 1e5
    same(vmap(identity, reduce="var", chunk_size=chunk_size)(x), x.double().var(0).float())


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_a_variance_of_factors(spread):
    x, y = 1 + spread * torch.randn(2, 40, 48)
    got = vmap(torch.outer, reduce="var", chunk_size=20)(x, y)
    same(got, (x[:, :, None] * y[:, None]).double().var(0).float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"checkpoint": True},
        {"compile": functools.partial(torch.compile, backend="aot_eager", fullgraph=True)},
    ],
    ids=lambda options: next(iter(options)),
)
@each_kind
def test_with_other_options(reduce, by_torch, options):
    x = torch.randn(8, 2, requires_grad=True)
    same(vmap(torch.sin, reduce=reduce, chunk_size=4, **options)(x), by_torch(x.sin()))


@each_kind
def test_in_an_inner_map(reduce, by_torch):
    x = torch.randn(5, 4)
    got = vmap(vmap(identity, reduce=reduce, chunk_size=2), in_dims=1, out_dims=-1)(x)
    same(got, by_torch(x))


def test_in_a_tree_and_into_out():
    x = torch.randn(6)
    out = {"a": torch.return_types.topk((torch.empty(4), torch.empty(4).long())), "b": x[0] * 0}
    reduce = {"a": topk(4), "b": "var"}
    vmap(lambda v: {"a": v, "b": v}, reduce=reduce, chunk_size=2, out=out)(x)
    assert_close(out, {"a": x.topk(4), "b": x.var()})
    with pytest.raises(ValueError, match="holds a tensor, but the function returns a topk there"):
        vmap(identity, reduce=topk(2), out=torch.empty(2))(x)


def test_python_numbers_and_settings():
    Row = dataclasses.make_dataclass("Row", ["x", "rate"])
    x, mapped = torch.randn(5), functools.partial(vmap, mode="loop")
    assert mapped(float, reduce="argmax")(x) == x.argmax()
    assert mapped(float, reduce="var")(x) == pytest.approx(x.var().item())
    assert mapped(float, reduce=topk(2))(x).indices.tolist() == x.topk(2).indices.tolist()
    assert vmap(identity, reduce="var")(Row(x, 0.5)).rate == 0.5


def test_topk_in_a_dataclass_and_a_trace():
    Row, x = dataclasses.make_dataclass("Row", ["a", "b"]), torch.randn(5)
    got = vmap(lambda v: Row(v, v), reduce=Row(topk(2), topk(1, False)))(x)
    assert_close((got.a, got.b), (x.topk(2), x.topk(1, largest=False)))
    mapped = vmap(identity, reduce=topk(2))
    same(torch.compile(mapped, backend="eager", fullgraph=True)(x), best(x, 2, True))


def test_refusals():
    batch = TensorDict(x=torch.randn(4), batch_size=4)
    with pytest.raises(ValueError, match="Return its tensors in a dict"):
        vmap(identity, reduce=topk(2))(batch)
    with pytest.raises(ValueError, match="k must be at least 0"):
        topk(-1)
    with pytest.raises(ValueError, match=r"or treevmap\.topk\(k\), not 'topk'"):
        vmap(identity, reduce="topk")
    with pytest.raises(ValueError, match=r"out_dims .* holds topk\(2, largest=True\)"):
        vmap(identity, out_dims=topk(2))


def test_many_ties_go_to_the_earliest_examples():
    x = (torch.arange(50_000) % 3).float()
    for largest, want in ((True, [2, 5, 8]), (False, [0, 3, 6])):
        assert vmap(identity, reduce=topk(3, largest))(x).indices.tolist() == want


@pytest.mark.parametrize("chunk_size", [None, 1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("pattern", [[0.5, -0.5] * 6, [3.0] + [0.0] * 39])
def test_a_variance_overflows_only_if_its_value_does(pattern, dtype, chunk_size):
    root = 2.0**512 if dtype is torch.float64 else 2.0**64  # of the first number out of range
    rows = torch.tensor(pattern, dtype=torch.float64)
    got = vmap(lambda r: r, reduce="var", chunk_size=chunk_size)((rows * root).to(dtype))
    assert_close(got / root / root, rows.var().to(dtype.to_real()))
