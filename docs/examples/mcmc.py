"""Metropolis chains, written for one chain. Each accepts or rejects on its own."""

import torch

import treevmap

CHAINS, STEPS = 256, 200
torch.manual_seed(0)


def log_density(x):  # a Gaussian around (1, 1)
    return -(x - 1).square().sum() / 2


def step(x, jump, uniform):
    proposal = x + jump
    accepts = uniform.log() < log_density(proposal) - log_density(x)
    return treevmap.cond(accepts, lambda: proposal, lambda: x)


def sample(x):
    for _ in range(STEPS):
        x = step(x, torch.randn(2), torch.rand(()))
    return x


samples = treevmap.vmap(sample, randomness="different")(torch.zeros(CHAINS, 2))
print(f"mean {samples.mean():.2f}, standard deviation {samples.std():.2f}")
assert abs(samples.mean() - 1) < 0.2 and abs(samples.std() - 1) < 0.2


def replay(x, jumps, uniforms):  # a loop draws in another order, so both get the same numbers
    for jump, uniform in zip(jumps, uniforms, strict=True):
        x = step(x, jump, uniform)
    return x


draws = torch.zeros(16, 2), torch.randn(16, STEPS, 2), torch.rand(16, STEPS)
got = treevmap.vmap(replay)(*draws)
want = torch.stack([replay(*chain) for chain in zip(*draws, strict=True)])
print(f"largest difference from a loop: {(got - want).abs().max():.1e}")
torch.testing.assert_close(got, want)
