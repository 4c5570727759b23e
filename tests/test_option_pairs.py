"""Every pair of options gives the loop's answer, or is refused by name when vmap is called."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from oracle import loop
from torch.testing import assert_close

from treevmap import vmap

CHOICES = {
    "in_dims": [({"x": 1, "w": None},), {"sample": {"w": None, ...: 1}}],
    "out_dims": [-1],
    "randomness": ["same", "different"],
    "chunk_size": [2, "auto", "1KB"],
    "batch_size": [5],
    "reduce": ["mean", {"y": "logsumexp", ...: None}],
    "checkpoint": [True],
    "out": ["allocated below"],
    "progress": [True],
    "mode": ["auto", "loop"],
    "compile": [functools.partial(torch.compile, backend="aot_eager", fullgraph=True)],
    "group": ["started below"],
}
REFUSED = [{"mode", "compile"}, {"checkpoint", "out"}, {"checkpoint", "group"}]
PAIRS = [
    pytest.param({a: first, b: second}, id=f"{a}{i}-{b}{j}")
    for a, b in itertools.combinations(CHOICES, 2)
    for (i, first), (j, second) in itertools.product(enumerate(CHOICES[a]), enumerate(CHOICES[b]))
]


@pytest.fixture(scope="module")
def group():
    """One rank. test_ranks.py runs three."""
    dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


def func(sample):
    return {"y": (sample["x"] * sample["w"]).sin(), "unit": "m"}


@pytest.mark.parametrize("pair", PAIRS)
def test_pair(pair, group):
    torch.compiler.reset()
    options, dim = dict(pair), 1 if "in_dims" in pair else 0
    has_gradients = not {"out", "group"} & set(pair)
    x, w = (torch.randn(5, 5, requires_grad=has_gradients) for _ in range(2))
    dims = {"x": dim, "w": None if dim else 0}
    want = loop(func, {"x": x, "w": w}, in_dims=(dims,), size=5)["y"]
    if "reduce" in pair:
        want = want.mean(0) if pair["reduce"] == "mean" else want.logsumexp(0)
    else:
        want = want.movedim(0, pair.get("out_dims", 0))
    if "out" in pair:
        options["out"] = {"y": torch.empty_like(want), "unit": "m"}
    if "group" in pair:
        options["group"] = group
    if set(pair) in REFUSED:
        with pytest.raises(ValueError) as error:
            vmap(func, **options)
        assert all(name in str(error.value) for name in pair)
        return
    mapped = vmap(func, **options)
    for _ in range(2):  # the second call uses what the first remembered
        got = mapped({"x": x, "w": w})
        assert got["unit"] == "m"
        assert_close(got["y"], want)
    if has_gradients:
        assert_close(*[torch.autograd.grad(y.square().sum(), (x, w)) for y in (got["y"], want)])
