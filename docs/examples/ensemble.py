"""Trains eight networks at once, each on its own resample of the data."""

import torch
from torch import nn

import treevmap

torch.manual_seed(0)
x = torch.linspace(-2, 2, 64)[:, None]
y = x.sin() + 0.1 * torch.randn_like(x)
resamples = torch.randint(64, (8, 64))
members = [nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)) for _ in range(8)]


def loss(member, rows):
    return nn.functional.mse_loss(member(x[rows]), y[rows])


def train(module, total_loss):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.03, momentum=0.9)
    for _ in range(100):
        optimizer.zero_grad()
        total_loss().backward()
        optimizer.step()


ensemble, losses = treevmap.stack(members), treevmap.vmap(loss)
train(ensemble, lambda: losses(ensemble, resamples).sum())

points = torch.tensor([[0.0], [6.0]])
predictions = treevmap.vmap(lambda member: member(points))(ensemble)
near, far = predictions.std(0).flatten().tolist()
print(f"spread of the members: {near:.3f} within the data, {far:.3f} far from it")
assert far > near

for member, rows in zip(members, resamples, strict=True):  # `stack` left these untrained
    train(member, lambda member=member, rows=rows: loss(member, rows))
want = torch.stack([member(points) for member in members])
print(f"largest difference from a loop: {(predictions - want).abs().max():.1e}")
torch.testing.assert_close(predictions, want, rtol=1e-3, atol=1e-3)
