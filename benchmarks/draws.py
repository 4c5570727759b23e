"""Random numbers: `seed=` against torch's generator, and a random `if` against the loop."""

import functools

import torch
import torch.nn.functional as F

from benchmarks.loops import without_result
from benchmarks.timing import Workload, race
from treevmap import vmap

FAMILIES = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "dropout": functools.partial(F.dropout, p=0.1),
    "bernoulli": torch.bernoulli,
    "randint": lambda x: torch.randint(1000, x.shape),
}
SHAPES = [(4, 2**20), (1024, 1024), (2**16, 16), (2**18, 4), (2**20, 1), (512, 4)]


def timed(ours, peer, device):
    """The two draw other numbers, so their results are not compared."""
    contenders = {"treevmap": without_result(ours), "peer": without_result(peer)}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # torch's generator uses no more
    try:
        return race(Workload("", contenders, baseline="peer"), device).values()
    finally:
        torch.set_num_threads(threads)


def bulk_row(shape, device):
    x, cells = torch.rand(shape), []
    for draw in FAMILIES.values():
        calls = [functools.partial(func, x) for func in (vmap(draw, seed=0), draw)]
        ours, theirs = timed(*calls, device)
        cells.append(f"**{ours.median / theirs.median:.1f}** ({ours})")
    return ["{:,} x {:,}".format(*shape), *cells]


def coin(v):
    return v + 1 if torch.rand(()) < 0.25 else v


def branch_row(device, **options):
    x, mapped = torch.zeros(4096), vmap(coin, mode="auto", **options)
    assert abs(mapped(x).mean() - 0.25) < 0.04
    ours, loop = timed(lambda: mapped(x), lambda: torch.stack([coin(v) for v in x]), device)
    return [ours, loop, f"**{loop.median / ours.median:.2f}**"]
