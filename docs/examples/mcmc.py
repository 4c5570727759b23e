"""Metropolis chains, written for one chain. Each draws, accepts and rejects on its own."""

import torch

import treevmap

CHAINS, STEPS = 256, 200


def log_density(x):  # a Gaussian around (1, 1)
    return -(x - 1).square().sum() / 2


def step(x, _):
    proposal = x + torch.randn(2)
    accepts = torch.rand(()).log() < log_density(proposal) - log_density(x)
    return treevmap.cond(accepts, lambda: proposal, lambda: x), None


def sample(x):
    return treevmap.scan(step, x, length=STEPS)[0]


starts, seeds = torch.zeros(CHAINS, 2), torch.arange(CHAINS)
samples = treevmap.vmap(sample, seed=seeds, compile=True)(starts)
print(f"mean {samples.mean():.2f}, standard deviation {samples.std():.2f}")
assert abs(samples.mean() - 1) < 0.2 and abs(samples.std() - 1) < 0.2

want = treevmap.vmap(sample, seed=seeds[:4], mode="loop")(starts[:4])  # the same seeds, one by one
print(f"largest difference from a loop: {(samples[:4] - want).abs().max():.1e}")
torch.testing.assert_close(samples[:4], want)
