"""Random numbers in auto mode."""

import functools
import random
import threading

import numpy as np
import pytest
import torch
from oracle import loop
from support import DEVICE, auto, counted, may_loop, new_generator
from torch import nn
from torch.testing import assert_close

from treevmap import LoopFallbackWarning, vmap, while_loop
from treevmap.compat.devices import default_generator


def test_rsample_draws_for_each_example():
    func = counted(lambda loc: torch.distributions.Normal(loc, 1.0).rsample())
    assert len(auto(func, randomness="different")(torch.zeros(9, 2)).unique(dim=0)) == 9
    assert func.calls == 1


@may_loop
@pytest.mark.parametrize("own_generator", [False, True])
def test_an_abandoned_attempt_leaves_no_trace_in_the_rng(own_generator):
    generator = new_generator() if own_generator else default_generator(torch.device(DEVICE))

    def func(x):
        draw = torch.rand(
            (), generator=generator if isinstance(generator, torch.Generator) else None
        )
        return x + draw if draw > 0.5 else x

    results = []
    for run in (auto(func, randomness="different"), functools.partial(loop, func)):
        generator.manual_seed(3)
        results.append((run(torch.zeros(9)), generator.get_state()))
    assert_close(*results)


def test_groups_draw_alike_or_apart():
    def func(x):
        draw = torch.rand(())
        return draw if x > 0 else draw * 1

    x = torch.tensor([1.0, -1.0] * 4)
    assert len(auto(func, randomness="same")(x).unique()) == 1
    assert len(auto(func, randomness="different")(x).unique()) == 8


def test_recurrent_dropout_differs_on_a_shared_input():
    net, x = nn.GRU(2, 8, 2, dropout=0.5), torch.randn(5, 2)
    assert len(auto(lambda: net(x)[0], batch_size=4, randomness="different")().unique(dim=0)) == 4


SIGNS = torch.tensor([[1.0], [-1.0], [2.0], [-2.0], [3.0], [-3.0]])


@pytest.mark.parametrize("randomness", ["error", "same", "different"])
@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_other_threads_draw_undisturbed(mode, randomness):
    draws = []

    def func(x):
        thread = threading.Thread(target=lambda: draws.append(torch.randint(2**62, ()).item()))
        thread.start()
        thread.join()
        return x if x > 0 else -x

    assert_close(vmap(func, 0, 0, randomness, mode=mode, chunk_size=4)(SIGNS), SIGNS.abs())
    assert len(set(draws)) == len(draws)


OWN_PYTHON, OWN_NUMPY = random.Random(0), np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: OWN_PYTHON.random(), lambda: OWN_NUMPY.random()]
)
def test_python_and_numpy_draws_differ(draw):
    with pytest.warns(LoopFallbackWarning, match="Python's or NumPy's"):
        assert len(auto(lambda v: v + draw())(torch.zeros(20)).unique()) == 20


@may_loop
@pytest.mark.parametrize(
    "func",
    [
        lambda seed: torch.randn(3, generator=new_generator().manual_seed(int(seed))),
        lambda seed: torch.randn(3, generator=new_generator().manual_seed(5)) + seed,
        lambda seed: (torch.manual_seed(0), torch.randn(3) + seed)[1],
    ],
)
def test_seeds_set_inside(func):
    seeds = torch.tensor([7, 7, 7, 8, 8, 8])
    assert_close(auto(func, randomness="different")(seeds), loop(func, seeds))


@may_loop
def test_the_systems_generator():
    source = random.SystemRandom()
    assert len(auto(lambda r: r + source.random())(torch.zeros(4).double()).unique()) == 4


@may_loop
def test_a_new_generator_without_a_seed():
    def func(x):
        return x + torch.rand(3, generator=new_generator())

    assert_close(auto(func, randomness="different")(SIGNS), loop(func, SIGNS))


FILLS = {
    "Exponential": lambda n: torch.distributions.Exponential(n).sample(),
    "Normal": lambda n: torch.distributions.Normal(n, 1.0).rsample(),
    "a sum": lambda n: torch.zeros(()).add_(torch.rand(())),
}


@pytest.mark.parametrize("name", FILLS)
def test_a_while_loop_that_fills_a_new_tensor(name):
    @counted
    def func(n):
        return while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, FILLS[name](n)), (0, n))[1]

    n = torch.tensor([1.0, 1, 3, 3, 5, 5])
    got = auto(func, seed=0)(n)
    assert len(auto(func, randomness="different")(n).unique()) == len(n)
    assert func.calls == 2
    assert_close(got, vmap(func, seed=0, mode="loop")(n))
