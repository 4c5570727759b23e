"""Indexing by a mapped scalar, which acts as an int does: it gives a view, and moves no dims."""

import itertools

import pytest
import torch
from oracle import loop
from support import auto, counted, may_loop
from torch.testing import assert_close

from treevmap import cond, grad, map_over, vmap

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
        lambda m, j: m[j, :, [0, 1]],
        lambda m, j: m[[0, 1], :, j],
        lambda m, j: m[j, None, :, torch.tensor([[0], [3]])],
        lambda m, j: m[j, :, torch.tensor([True, False, True, True])],
        lambda m, j: m[None][[0], j, :, [2, 1]],
        lambda m, j: m[j].clone().mul_(2),
        lambda m, j: grad(lambda m: m[j, :, j].square().sum())(m),
    ],
)
def test_reading(func, mode):
    for options in ({}, {"chunk_size": "auto"}, {"checkpoint": True}):  # two have a dispatch mode
        assert_close(vmap(func, mode=mode, **options)(X, J), loop(func, X, J))
    assert_close(vmap(func, (None, 0), mode=mode)(X[0], J), loop(func, X[0], J, in_dims=(None, 0)))


def reads_a_later_write(m, j):
    row = (m := m.clone())[j]
    m += 1
    return row


def two_views(m, j):
    a, b = (m := m.clone())[j], m[:, j]
    a *= 2
    b -= 1
    return a.sum() + b.sum() + m


def view_of_view(m, j):
    (m := m.clone())[j][j][1:].zero_()
    return m


def changes_the_index(m, j):
    row = (m := m.clone())[j := j.clone()]
    j += 1
    row.sin_()
    return m


def swap(m, j):
    m = m.clone()
    m[j], m[0] = m[0], m[j]
    return m


def assign_apart(m, j):
    (m := m.clone())[j, :, [0, 1]] = torch.arange(6.0).view(3, 2) + j
    m[j, 1] = torch.arange(4)
    m[:, torch.stack([j, j + 1])] = torch.arange(4.0).view(2, 2, 1)
    return m


def in_a_branch(m, j):
    return cond(j >= 0, set_item, lambda m, j: m + 0, m, j)


def in_an_inner_map(m, j):
    vmap(lambda r: r.mul_(3))((m := m.clone())[j])
    return m


def of_a_temporary(m, j):
    return torch.eye(3)[j].mul_(m.sum())


WRITERS = [set_item, scale, reads_a_later_write, two_views, view_of_view, changes_the_index]
WRITERS += [swap, assign_apart, in_a_branch, in_an_inner_map, of_a_temporary]


@pytest.mark.parametrize("func", WRITERS)
def test_writes_go_through_the_view(func, mode, chunk_size):
    x = X.clone().requires_grad_()
    got, want = vmap(func, mode=mode, chunk_size=chunk_size)(x, J), loop(func, x, J)
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(y.sin().sum(), x) for y in (got, want)])
    assert_close(map_over(func, X, J), [*want])


def test_a_write_reaches_the_callers_tensor(mode, chunk_size):
    ours, theirs = X.clone(), X.clone()
    vmap(lambda m, j: m[j].zero_(), mode=mode, chunk_size=chunk_size)(ours, J)
    loop(lambda m, j: m[j].zero_(), theirs, J)
    assert_close(ours, theirs)


@may_loop
def test_a_write_to_a_row_of_a_shared_table():
    table, theirs = torch.zeros(3, 2), torch.zeros(3, 2)
    with pytest.raises(RuntimeError, match=r"all examples share x"):
        vmap(lambda j: table[j].add_(1))(J)
    assert not table.any()
    want = loop(lambda j: theirs[j].add_(1) + 0, J.abs())
    assert_close(auto(lambda j: table[j].add_(1) + 0)(J.abs()), want)
    assert_close(table, theirs)


@may_loop
def test_a_view_outlives_the_vectorized_part_of_a_run():
    def func(m, j):
        row = (m := m.clone())[j]
        row.mul_(m.sum().item())
        return m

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


@pytest.mark.parametrize("pattern", [*map("".join, itertools.product(":asj", repeat=3))])
def test_assigned_values_keep_their_layout(pattern):
    """All dims have one size, so that a transposed value still fits."""
    x, arrays = torch.randn(3, 3, 3, 3, 3), torch.stack([torch.randperm(3) for _ in range(3)])

    def func(m, array, j, value):
        index = {":": slice(None), "a": array, "s": [2, 0, 1], "j": j}
        (m := m.clone())[tuple(map(index.get, pattern))] = value
        return m

    for ndim in range(2 + pattern.count(":")):
        values = torch.randn(3, *[3] * ndim)
        assert_close(vmap(func)(x, arrays, J, values), loop(func, x, arrays, J, values))


def test_a_lookup_under_grad_in_nested_auto_maps():
    func = counted(lambda m, j: grad(lambda m: m[j].sin().sum())(m))
    got = auto(auto(func))(X, J[:, None].expand(3, 2))
    assert func.calls == 1
    assert_close(got, loop(lambda m, j: loop(func, m, j.expand(2)), X, J))
