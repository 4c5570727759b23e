import collections
import dataclasses
import inspect
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same, loop
from support import identity
from torch.testing import assert_close

from treevmap import vmap


@st.composite
def trees(draw, size, depth=0):
    """A tree and a prefix tree of dims for it, with dict keys in another order."""
    kind = draw(st.sampled_from(["tensor", "tensor", "text", dict, list, tuple][: 6 - depth]))
    if kind == "text":
        return draw(st.sampled_from(["m", None, 2.5])), None
    if kind == "tensor" or depth > 2:
        shape = draw(st.lists(st.integers(1, 3), max_size=2))
        dim = draw(st.one_of(st.none(), st.integers(-len(shape) - 1, len(shape))))
        if dim is not None:
            shape.insert(dim % (len(shape) + 1), size)
        return torch.randn(shape), dim
    pairs = draw(st.lists(trees(size, depth + 1), max_size=3))
    values, dims = [p[0] for p in pairs], [p[1] for p in pairs]
    if kind is dict:
        keys = draw(st.permutations("abc"))[: len(pairs)]
        return dict(zip(keys, values, strict=True)), dict(zip(keys[::-1], dims[::-1], strict=True))
    return kind(values), kind(dims)


def scaled(tree, factor):
    if isinstance(tree, dict):
        return {key: scaled(value, factor) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree)(scaled(value, factor) for value in tree)
    return tree * factor if isinstance(tree, torch.Tensor) else tree


@given(st.data(), st.integers(1, 5), st.sampled_from([None, 1, 2, 3, 9]), st.sampled_from([0, -1]))
def test_generated_trees_match_the_loop(data, size, chunk, out_dim):
    tree, dims = data.draw(trees(size))
    mode = data.draw(st.sampled_from(["strict", "auto", "loop"]))
    x = torch.randn(size)

    def func(x, tree):
        return scaled(tree, x), tree

    got = vmap(func, (0, dims), out_dim, chunk_size=chunk, mode=mode)(x, tree)
    assert_same(got, loop(func, x, tree, in_dims=(0, dims), out_dims=out_dim))


@given(st.integers(-3, 2), st.integers(-3, 2), st.sampled_from([None, 1, 2]))
def test_agrees_with_torch_where_torch_is_right(in_dim, out_dim, chunk):
    x = torch.randn(3, 4, 5)
    got = vmap(torch.sin, in_dim, out_dim, chunk_size=chunk)(x)
    assert_close(got, torch.vmap(torch.sin, in_dim, out_dim)(x))


def test_dict_dims_match_by_key(chunk_size):
    x, w = torch.randn(2, 3, 3)
    for dims in ({"w": None, "x": 0}, {"w": None, ...: 0}, {"x": 0, ...: None}):
        got = vmap(lambda d: d["w"] @ d["x"], (dims,), chunk_size=chunk_size)({"x": x, "w": w})
        assert_close(got, x @ w.T)


def test_dict_dims_address_fields():
    @dataclasses.dataclass
    class Fields:
        x: torch.Tensor
        w: torch.Tensor

    named = collections.namedtuple("named", "x w")
    x, w = torch.randn(2, 3, 3)
    for value in (Fields(x, w), named(x, w), types.SimpleNamespace(x=x, w=w)):
        assert_close(vmap(lambda v: v.w @ v.x, ({"w": None, ...: 0},))(value), x @ w.T)
    assert_close(vmap(lambda v: v.w @ v.x, (named(0, None),))(named(x, w)), x @ w.T)
    assert_close(vmap(lambda v: v.w @ v.x, (Fields(0, None),))(Fields(x, w)), x @ w.T)
    got = vmap(lambda r: Fields(r, w), out_dims={"x": 1, "w": None})(x)
    assert_close(got.x, x.T)
    assert got.w is w


def test_in_dims_by_name(chunk_size, mode):
    def func(w, x, *, mask=None):
        return w @ x * (1 if mask is None else mask)

    x, w, mask = torch.randn(3, 3, 3)
    mapped = vmap(func, {"x": 0, "mask": 1}, chunk_size=chunk_size, mode=mode)
    assert_close(mapped(w, x), x @ w.T)
    assert_close(mapped(x=x, w=w, mask=mask), x @ w.T * mask.T)
    assert_close(vmap(func, {"w": None, ...: 0})(w, x, mask=mask), x @ w.T * mask)
    assert_close(vmap(lambda *xs, **kw: xs[1] + kw["y"], {"xs": 0, "y": 1})(x, x, y=w), x + w.T)


def test_keywords_are_shared_and_any_name_reaches_func(chunk_size):
    x = torch.randn(3)
    mapped = vmap(lambda r, **kw: r * sum(kw.values()), chunk_size=chunk_size)
    got = mapped(x, func=1, batch_size=2, chunk_size=3, self=4, options=x)
    assert_close(got, x[:, None] * (10 + x))


@pytest.mark.parametrize("dim", [0, 1, -1, -2])
def test_constant_output(chunk_size, mode, dim):
    fixed = torch.arange(6.0).view(2, 3)
    got = vmap(lambda r: fixed, out_dims=dim, chunk_size=chunk_size, mode=mode)(torch.zeros(2))
    assert_close(got, torch.stack([fixed] * 2, dim))


@pytest.mark.parametrize("size", [1, 3])
def test_constant_output_has_rows_of_its_own(chunk_size, size):
    fixed = torch.zeros(2)
    got = vmap(lambda r: fixed, chunk_size=chunk_size)(torch.zeros(size))
    got[0] = 1
    got.add_(1)
    assert got.tolist() == [[2, 2]] + [[1, 1]] * (size - 1)
    assert fixed.tolist() == [0, 0]


def test_shared_input_handed_back_costs_no_memory():
    w = torch.randn(4)
    got = vmap(lambda r, w: w, (0, None))(torch.zeros(3), w)
    assert got.shape == (3, 4) and got.data_ptr() == w.data_ptr()


def test_out_dims_none_and_lone_tuple(chunk_size, mode):
    x, w = torch.randn(5, 3), torch.randn(3)
    options = {"chunk_size": chunk_size, "mode": mode}
    got = vmap(lambda r: (r, w * 2, "ok"), out_dims=(0, None, None), **options)(x)
    assert_same(got, (x, w * 2, "ok"))
    assert vmap(lambda r: w, out_dims=None, **options)(x) is w
    assert_close(vmap(identity, out_dims=(1,), **options)(x), x.T)


def test_empty_batch(chunk_size, mode):
    mapped = vmap(lambda r: (r.sum(), torch.ones(2)), out_dims=-1, chunk_size=chunk_size, mode=mode)
    assert [t.shape for t in mapped(torch.ones(0, 3))] == [(0,), (2, 0)]


def test_batch_size_without_tensors(chunk_size, mode):
    mapped = vmap(lambda: torch.ones(2), batch_size=3, chunk_size=chunk_size, mode=mode)
    assert_close(mapped(), torch.ones(3, 2))


def test_non_tensor_leaves_pass_through(chunk_size, mode):
    extras = [None, 3, 2.5, "m", len, identity, torch.float16, torch.Size([2]), np.float32(1)]
    x = torch.randn(3)
    got = vmap(identity, chunk_size=chunk_size, mode=mode)({"x": x, "extras": extras})
    assert all(a is b for a, b in zip(got["extras"], extras, strict=True))
    assert_close(vmap(lambda r, *_: r, (0, 0, 0, 0))(x, None, [], {}), x)
    assert_close(vmap(lambda r, k: r * k)(x, 2), x * 2)


def test_shared_builtins_are_fresh_copies_and_objects_are_themselves(mode):
    box, shared = types.SimpleNamespace(t=torch.ones(1)), {"log": [], "t": torch.ones(1)}

    def func(x, shared_dict, shared_box):
        assert shared_dict["log"] == [] and shared_dict["t"] is shared["t"] and shared_box is box
        shared_dict["log"].append(1)
        return x

    vmap(func, (0, None, None), chunk_size=2, mode=mode)(torch.ones(5), shared, box)
    vmap(func, {"x": 0}, mode=mode)(torch.ones(5), shared_dict=shared, shared_box=box)
    assert shared["log"] == []


def test_decorators_and_methods():
    class Model:
        weight = torch.tensor(2.0)

        @vmap
        def double(self, x: torch.Tensor):
            """Twice x."""
            return self.weight * x.sum()

        @vmap(in_dims=(None, 1), chunk_size=np.int64(2))
        def columns(self, x):
            return x.sum()

    x = torch.randn(3, 4)
    assert_close(Model().double(x), 2 * x.sum(1))
    assert_close(Model().columns(x), x.sum(0))
    assert (Model.double.__name__, Model.double.__doc__) == ("double", "Twice x.")
    assert inspect.signature(Model.double).parameters["x"].annotation is torch.Tensor
