"""A sweep by successive halving. Each member has its own learning rate, Adam state and seed."""

import torch
from torch import nn

import treevmap

ROUNDS, STEPS = 3, 30
torch.manual_seed(0)
x, held_out = torch.randn(512, 2), torch.randn(128, 2)
rates = torch.logspace(-3.5, -1.5, 16)
seeds = torch.arange(16) * 2**32  # far apart, so that each can count its steps


class Trial(nn.Module):
    """The rate and Adam's moments are buffers, so `stack` and `unstack` carry them along."""

    def __init__(self, rate):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Dropout(0.05), nn.Linear(32, 1))
        self.sizes = tuple(parameter.numel() for parameter in self.parameters())
        self.rate = nn.Buffer(rate.clone())
        self.mean = nn.Buffer(torch.zeros(sum(self.sizes)))
        self.square = nn.Buffer(torch.zeros(sum(self.sizes)))


def loss(trial, points):
    return nn.functional.mse_loss(trial.net(points), points.prod(1, keepdim=True))


def training_loss(trial):  # the trial's seed decides its minibatch and its dropout
    return loss(trial, x[torch.randint(len(x), (64,))])


@torch.no_grad()
def adam(trial, step):
    gradient = torch.cat([parameter.grad.flatten() for parameter in trial.parameters()])
    mean = trial.mean.lerp_(gradient, 0.1) / (1 - 0.9**step)
    square = trial.square.lerp_(gradient.square(), 0.001) / (1 - 0.999**step)
    changes = (trial.rate * mean / (square.sqrt() + 1e-8)).split(trial.sizes)
    for parameter, change in zip(trial.parameters(), changes, strict=True):
        parameter -= change.view_as(parameter)
    trial.zero_grad()


trials = [Trial(rate) for rate in rates]
ensemble, alive = treevmap.stack(trials), torch.arange(len(trials))
for start in range(1, ROUNDS * STEPS, STEPS):
    for step in range(start, start + STEPS):
        treevmap.vmap(training_loss, seed=seeds[alive] + step)(ensemble.train()).sum().backward()
        treevmap.vmap(adam)(ensemble, step)
    scores = treevmap.vmap(loss, in_dims=(0, None))(ensemble.eval(), held_out).detach()
    kept, trained = scores.argsort()[: len(alive) // 2], treevmap.unstack(ensemble)
    ensemble, alive = treevmap.stack([trained[i] for i in kept]), alive[kept]
    print(f"after {step} steps the best loss is {scores.min():.3f}, and {len(alive)} stay")
print(f"best learning rate: {rates[alive[0]]:.3f}")
assert scores.min() < 0.2


def train_alone(i):
    trial = trials[i]
    optimizer = torch.optim.Adam(trial.parameters(), lr=rates[i].item())
    for step in range(1, ROUNDS * STEPS + 1):
        seed = seeds[i, None] + step  # a map of one example gives the trial its stream
        treevmap.vmap(training_loss, in_dims=None, batch_size=1, seed=seed)(trial).backward()
        optimizer.step()
        optimizer.zero_grad()
    return trial.net.eval()(held_out)


got = treevmap.vmap(lambda trial: trial.net(held_out))(ensemble)
want = torch.stack([train_alone(i) for i in alive])
print(f"largest difference from a loop: {(got - want).abs().max():.1e}")
torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
