"""Random numbers: `seed=` against torch's generator, eagerly and compiled."""

import functools

import torch
import torch.nn.functional as F
from torch.distributions import Beta, Gamma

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
SHAPES = [(1024, 1024), (2**16, 16), (2**20, 1), (512, 4)]
# Each has its sampler, and the parameter that all draws get.
REJECTED = {
    "Gamma(2.5)": (lambda a: Gamma(a, 1.0, validate_args=False).sample(), 2.5),
    "Gamma(0.3)": (lambda a: Gamma(a, 1.0, validate_args=False).sample(), 0.3),
    "Beta(2, 2)": (lambda a: Beta(a, 2.0, validate_args=False).sample(), 2.0),
    "Poisson(3)": (torch.poisson, 3.0),
    "Poisson(50)": (torch.poisson, 50.0),
    "Binomial(100, 1/3)": (lambda count: torch.binomial(count, count / 300), 100.0),
}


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


def rejection_row(device, compile):
    cells = []
    for draw, parameter in REJECTED.values():
        x, mapped = torch.full((20_000,), parameter), vmap(draw, seed=0, compile=compile)
        ours, theirs = timed(functools.partial(mapped, x), functools.partial(draw, x), device)
        cells.append(f"**{ours.median / theirs.median:.1f}** ({ours})")
    return ["`compile=True`" if compile else "Eager", *cells]
