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
    "in_dims": [({"x": 1, "w": None, "count": 1},), {"sample": {"w": None, ...: 1}}],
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
REFUSED = [{"checkpoint", "out"}, {"checkpoint", "group"}]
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


def make_func(pair, runs):
    """It writes to its input, and branches and draws wherever the options allow it."""

    def func(sample):
        if "compile" not in pair:
            runs.append(1)
        sample["count"].add_(1)
        y = (sample["x"] * sample["w"]).sin()
        if "mode" in pair and sample["x"][0] > 0:
            y = y.exp()
        noise = torch.rand(()) if "randomness" in pair else torch.zeros(())
        return {"y": y, "noise": noise + sample["count"] * 0, "unit": "m"}

    return func


def make_sample(x, w):
    return {"x": x, "w": w, "count": torch.zeros(5, 5)}


def check_draws(noise, options):
    """`noise` has each example's draw five times, or reductions of them."""
    if options.get("reduce") != "mean":
        assert len(noise.unique()) == (5 if options.get("randomness") == "different" else 1)
    assert (noise > 0).all() == ("randomness" in options)


@pytest.mark.filterwarnings("ignore:.*is not compiled")  # auto mode's function writes and branches
@pytest.mark.parametrize("pair", PAIRS)
def test_pair(pair, group):
    torch.compiler.reset()
    options, dim, runs = dict(pair), 1 if "in_dims" in pair else 0, []
    func = make_func(pair, runs)
    has_gradients = not {"out", "group"} & set(pair)
    x, w = (torch.randn(5, 5, requires_grad=has_gradients) for _ in range(2))
    dims = {"x": dim, "w": None if dim else 0, "count": dim}
    rows = loop(func, make_sample(x, w), in_dims=(dims,), size=5)
    want, noise = rows["y"], rows["noise"]
    if pair.get("reduce") == "mean":
        want, noise = want.mean(0), noise.mean(0)
    else:
        want = want.logsumexp(0) if "reduce" in pair else want.movedim(0, pair.get("out_dims", 0))
    if "out" in pair:
        options["out"] = {
            "y": torch.empty_like(want),
            "noise": torch.empty_like(noise),
            "unit": "m",
        }
    if "group" in pair:
        options["group"] = group
    if set(pair) in REFUSED or ("compile" in pair and pair.get("mode") == "loop"):
        with pytest.raises(ValueError) as error:
            vmap(func, **options)
        assert all(name in str(error.value) for name in pair)
        return
    if "group" in pair:  # ranks refuse a write, so they get a function that writes to a clone
        with pytest.raises(RuntimeError, match="other ranks would miss"):
            vmap(func, **options)(make_sample(x, w))
        writing = func

        def func(sample):
            return writing(sample | {"count": sample["count"].clone()})

    mapped = vmap(func, **options)
    for _ in range(2):  # the second call uses what the first remembered
        got = mapped(sample := make_sample(x, w))
        assert got["unit"] == "m"
        assert_close(got["y"], want)
        check_draws(got["noise"], options)
    if has_gradients:
        forward_runs = len(runs)
        assert_close(*[torch.autograd.grad(y.square().sum(), (x, w)) for y in (got["y"], want)])
        assert (len(runs) > forward_runs) == ("checkpoint" in pair and "compile" not in pair)
    assert sample["count"].eq("group" not in pair).all()
