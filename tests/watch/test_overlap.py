import itertools
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treevmap import vmap
from treevmap.watch.overlap import overlapping

slices = st.builds(slice, st.integers(0, 3), st.integers(1, 6), st.integers(1, 3))


@given(
    st.lists(st.tuples(slices, slices, slices), min_size=2, max_size=5), st.permutations([0, 1, 2])
)
def test_no_overlap_is_missed(indices, order):
    views = [torch.arange(120).view(4, 5, 6).permute(order)]
    views = [views[0][index] for index in indices]
    pairs = itertools.combinations(range(len(views)), 2)
    assert {
        (a, b) for a, b in pairs if torch.isin(views[a].flatten(), views[b].flatten()).any()
    } <= {*overlapping(views)}


def calls_made(run):
    count = itertools.count()
    sys.setprofile(lambda *_: next(count))
    try:
        run()
    finally:
        sys.setprofile(None)
    return next(count)


def write_after_a_split(leaves):
    def func(sign, rows):
        return [row.add_(1) for row in rows] if sign > 0 else rows

    vmap(func, mode="auto")(torch.tensor([1.0, -1.0, 1.0]), leaves)
    assert all(leaf.tolist() == [1, 0, 1] for leaf in leaves)


def write_out(leaves):
    vmap(lambda r: [r] * len(leaves), out=leaves, chunk_size=2)(torch.arange(3.0))
    assert all(leaf.tolist() == [0, 1, 2] for leaf in leaves)


@pytest.mark.parametrize(
    ("job", "make"),
    [
        (write_after_a_split, lambda n: [torch.zeros(3) for _ in range(n)]),
        (write_out, lambda n: list(torch.zeros(n, 3))),
        (write_out, lambda n: list(torch.zeros(3, n).T)),
    ],
)
def test_work_is_linear_in_the_leaves(job, make):
    job(make(2))
    few, many = (calls_made(lambda n=n: job(make(n))) for n in (50, 500))
    assert many < 12 * few
