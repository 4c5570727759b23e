"""Indexing by a mapped scalar, which gives a view in a loop and a copy in a batch."""

import pytest
import torch
from oracle import loop
from support import auto, may_loop
from torch.testing import assert_close

from treevmap import LoopDifferenceWarning, cond, grad, map_over, vmap

X, J = torch.arange(72.0).view(3, 2, 3, 4), torch.tensor([1, 0, -1])


def set_item(m, j):
    (m := m.clone())[j][0] = 9
    return m


def scale(m, j):
    (m := m.clone())[:, j].mul_(2)
    return m


@pytest.mark.parametrize(
    "func",
    [
        lambda m, j: m[j],
        lambda m, j: m[:, j],
        lambda m, j: m[..., j],
        lambda m, j: m[j, j],
        lambda m, j: m[:, j, j],
        lambda m, j: m[j, :, j],
        lambda m, j: m[j].clone().mul_(2),
        lambda m, j: grad(lambda m: m[j, :, j].square().sum())(m),
    ],
)
def test_reading(func, mode):
    for options in ({}, {"chunk_size": "auto"}, {"checkpoint": True}):  # two have a dispatch mode
        assert_close(vmap(func, mode=mode, **options)(X, J), loop(func, X, J))
    assert_close(vmap(func, (None, 0), mode=mode)(X[0], J), loop(func, X[0], J, in_dims=(None, 0)))


@may_loop
@pytest.mark.parametrize("func", [set_item, scale])
def test_a_write_that_would_be_lost_warns_or_is_mended(func):
    with pytest.warns(LoopDifferenceWarning, match=r"x\[i\] is a copy") as caught:
        vmap(func)(X, J)
    assert caught[0].filename == __file__
    with pytest.warns(LoopDifferenceWarning, match="is a copy"):
        vmap(func, chunk_size="auto")(X, J)
    with pytest.warns(LoopDifferenceWarning, match="is a copy"):
        map_over(func, X, J)
    with pytest.warns(LoopDifferenceWarning, match="is a copy"):
        auto(lambda m, j: cond(j >= 0, func, lambda m, j: m, m, j))(X, J)
    assert_close(auto(func)(X, J), loop(func, X, J))


@may_loop
@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_uint8_is_a_mask():
    def func(j):
        return torch.arange(4.0)[j].sum()

    flags = torch.tensor([0, 1, 1, 0], dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="uint8"):
        vmap(func)(flags)
    assert_close(auto(func)(flags), loop(func, flags))
