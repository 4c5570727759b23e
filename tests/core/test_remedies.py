"""A fallback's remedy fits the line that caused it."""

import math

import pytest
import torch
from support import host_only

from treevmap import LoopFallbackWarning, cond, explain, vmap, while_loop

X = torch.stack([torch.linspace(-1, 1, 40), torch.linspace(1, -1, 40)], 1)


def smaller(r):
    return min(r[0], r[1])  # if this comment counted, the remedy would be for a branch


def branching(r):
    return r.min() if r[0] > 0 else r.max()


@pytest.mark.parametrize(
    ("function", "fits", "misfits"),
    [(smaller, "torch.minimum", "treevmap.cond"), (branching, "treevmap.cond", "torch.m")],
)
class TestAValueThatPythonCompares:
    def test_strict(self, function, fits, misfits):
        with pytest.raises(RuntimeError) as caught:
            vmap(function)(X)
        notes = " ".join(caught.value.__notes__)
        assert fits in notes and misfits not in notes

    @host_only
    def test_compiled(self, function, fits, misfits):
        with pytest.warns(LoopFallbackWarning, match=fits) as caught:
            vmap(function, mode="auto", compile=True)(X)
        assert misfits not in str(caught[0].message)

    def test_explained(self, function, fits, misfits):
        with explain() as report:
            vmap(function, mode="auto")(X)
        assert fits in str(report) and misfits not in str(report)


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda r: r * math.exp(r[0]), "torch.exp"),
        (lambda r: r * r[0].item(), "in a tensor"),
        (lambda r: (row := torch.arange(200.0))[row < r[0] * 200].sum(), "keeps the shape"),
    ],
)
def test_a_number_that_python_reads(function, fits):
    with pytest.warns(LoopFallbackWarning, match=fits):
        vmap(function, mode="auto")(torch.arange(400.0).view(200, 2) / 400)


def test_only_a_loop_is_told_to_compile():
    with explain() as branch:
        vmap(lambda r: cond(r[0] > 0, torch.neg, torch.abs, r))(X)
    with explain() as loop:
        vmap(lambda r: while_loop(lambda v: v < 1, lambda v: v + 0.3, r[0]))(X)
    assert "compile=True" not in str(branch) and "torch.where" in str(branch)
    assert "compile=True" in str(loop)
