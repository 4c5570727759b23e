"""The stream of events, and the numbers by which a level knows its examples."""

import functools

import pytest
import torch
from support import host_only, may_loop
from torch.nn.functional import linear

from treevmap import cond, grad, map_over, vmap, while_loop
from treevmap.core import events
from treevmap.core.frame import current_frame


def heard(call, kind):
    found = []
    with events.listening(found.append):
        call()
    assert not events.listeners
    return [[*event.examples] for event in found if event.kind == kind]


def test_chunks_and_runs():
    for size, want in ((None, [[0, 1, 2]]), (2, [[0, 1], [2]])):
        call = functools.partial(vmap(torch.sin, chunk_size=size), torch.ones(3))
        call()
        assert heard(call, "chunk") == heard(call, "run") == want


@may_loop
def test_splits_and_loops():
    x = torch.tensor([1.0, -1, -1, 1, 1, -1])
    branching = vmap(lambda v: v if v > 0 else -v, mode="auto", chunk_size=3)
    assert heard(lambda: branching(x), "split") == [[0, 1, 2], [3, 4, 5]]
    assert heard(lambda: vmap(torch.sin, mode="loop")(x[:2]), "loop") == [[0, 1]]


@pytest.mark.usefixtures("small_factors")
def test_dense_gradients():
    def gradient(x):
        return grad(lambda w: linear(x[None], w).sin().sum())(torch.ones(40, 40))

    x = torch.randn(3, 40)
    assert heard(lambda: vmap(gradient, reduce="sum")(x), "dense gradient") == []
    by_rank = vmap(lambda r: gradient(r).sort().values, reduce="sum")
    assert heard(lambda: by_rank(x), "dense gradient") == [[0, 1, 2]]


@host_only
def test_compiled_chunks():
    mapped = vmap(
        torch.sin, chunk_size=2, compile=functools.partial(torch.compile, backend="eager")
    )
    assert heard(lambda: mapped(torch.ones(4)), "compiled") == [[0, 1], [2, 3]]


def test_nothing_is_made_while_nobody_listens(monkeypatch):
    monkeypatch.setattr(events, "Event", None)
    assert (
        vmap(lambda v: cond(v > 0, torch.neg, torch.abs, v), chunk_size=2)(torch.arange(3.0))[2]
        == -2
    )


def numbers(like, column=0):
    """Each example's number, as its level knows it."""
    level = current_frame().level
    return like * 0 + level.wrap(torch.tensor([*level.examples()[column]]))


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_numbers_through_chunks_and_branches(chunk_size):
    def func(n):
        def step(state):
            return state[0] - 2, cond(state[0] % 3 == 0, numbers, numbers, state[0])

        return while_loop(lambda state: state[0] > 0, step, (n, numbers(n)))[1]

    n = torch.tensor([5, 0, 3, 1, 6, 2, 9])
    assert vmap(func, chunk_size=chunk_size)(n).tolist() == [*range(7)]


def test_numbers_in_a_branch_of_two_maps():
    def pair(v):
        return torch.stack([numbers(v, 0), numbers(v, 1)])

    def row(a):
        return vmap(lambda b: cond(a > b, pair, pair, a + b))(torch.tensor([-1, 2, 1]))

    got = vmap(row, chunk_size=2)(torch.tensor([0, 2, 1, 0]))
    assert got.tolist() == [[[i, j] for j in range(3)] for i in range(4)]


def test_numbers_through_groups():
    x = torch.tensor([1.0, -1, -1, 1, 1, -1, 1, -1])
    branching = vmap(lambda v: v if v > 0 else -v, mode="auto")
    assert heard(lambda: branching(x), "run")[1:] == [[3, 4, 6], [1, 2, 5, 7]]
    rows = [torch.ones(1 + number % 2) for number in range(5)]
    assert heard(lambda: map_over(torch.sum, rows), "run") == [[0, 2, 4], [1, 3]]
    batches = [torch.ones(2), torch.ones(3)]
    assert heard(lambda: map_over(torch.sin, batches, batched=True), "run") == [[0, 1], [2, 3, 4]]
