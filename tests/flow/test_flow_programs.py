"""Random programs of all four primitives, eager and compiled, against plain Python."""

import os
import random
from functools import partial

import pytest
import torch
from flow_programs import OURS, PYTHON, random_program
from oracle import loop
from support import stepwise
from torch.testing import assert_close

from treevmap import vmap

SEEDS = range(int(os.environ.get("FLOW_PROGRAMS", 30)))


def check(seed, is_transformed=False, **options):
    rng, program = random.Random(seed), random_program(seed, is_transformed)
    has_gradients = rng.random() < 0.5
    torch.manual_seed(seed)
    x, w, table = (
        torch.randn(*shape, dtype=torch.float64).requires_grad_(
            has_gradients and rng.random() < 0.7
        )
        for shape in ((7, 3), (3, 3), (20, 3))
    )
    options = {
        "mode": rng.choice(["strict", "auto"]),
        "chunk_size": rng.choice([None, None, 3]),
        "checkpoint": rng.random() < 0.2,
    } | options
    want = loop(lambda row: program(PYTHON, row, w, table), x)
    func = partial(program, OURS, w=w, table=table)
    got = vmap(func, randomness="different", **options)(x)
    assert_close(got, want)
    assert is_transformed or got.requires_grad >= want.requires_grad
    if has_gradients and want.requires_grad and got.requires_grad:
        inputs = [tensor for tensor in (x, w, table) if tensor.requires_grad]
        gradients = partial(torch.autograd.grad, inputs=inputs, materialize_grads=True)
        assert_close(gradients(got.sin().sum()), gradients(want.sin().sum()))


@pytest.mark.parametrize("seed", SEEDS)
def test_eager(seed):
    check(seed, mode="strict")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("compiler", [True, stepwise], ids=["native", "stepwise"])
def test_compiled(seed, compiler):
    check(seed, compile=compiler)


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_under_transforms(seed):
    check(seed, is_transformed=True, compile=stepwise if seed % 3 == 0 else True)
