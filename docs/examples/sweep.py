"""A sweep by successive halving. Each member has its own learning rate, clipping norm and seed."""

import torch
from torch import nn

import treevmap

ROUNDS, STEPS = 3, 40
torch.manual_seed(0)
x, held_out = torch.randn(512, 2), torch.randn(128, 2)
rates, max_norms = torch.cartesian_prod(torch.logspace(-2, -0.5, 4), torch.logspace(-1, 0.5, 4)).T
seeds = torch.arange(16) * 2**32  # far apart, so that each can count its steps
members = [
    nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 1)) for _ in seeds
]


def loss(member, points):
    return nn.functional.mse_loss(member(points), points.prod(1, keepdim=True))


def training_loss(member):  # the member's seed decides its minibatch and its dropout
    return loss(member, x[torch.randint(len(x), (64,))])


@torch.no_grad()
def update(member, rate, max_norm):
    norm = nn.utils.get_total_norm([parameter.grad for parameter in member.parameters()])
    scale = (max_norm / norm).clamp(max=1)  # `clip_grad_norm_` takes only a Python number
    for parameter in member.parameters():
        parameter -= rate * scale * parameter.grad
    member.zero_grad()


ensemble, alive = treevmap.stack(members), torch.arange(len(members))
for start in range(0, ROUNDS * STEPS, STEPS):
    for step in range(start, start + STEPS):
        treevmap.vmap(training_loss, seed=seeds[alive] + step)(ensemble.train()).sum().backward()
        treevmap.vmap(update)(ensemble, rates[alive], max_norms[alive])
    scores = treevmap.vmap(loss, in_dims=(0, None))(ensemble.eval(), held_out).detach()
    kept, trained = scores.argsort()[: len(alive) // 2], treevmap.unstack(ensemble)
    ensemble, alive = treevmap.stack([trained[i] for i in kept]), alive[kept]
    print(f"after {step + 1} steps the best loss is {scores.min():.3f}, and {len(alive)} stay")
print(f"best: learning rate {rates[alive[0]]:.3f}, clipping norm {max_norms[alive[0]]:.2f}")
assert scores.min() < 0.2

for i in alive:  # each survivor alone, from the start. A map of one example gives it its stream
    for step in range(ROUNDS * STEPS):
        alone = treevmap.vmap(training_loss, in_dims=None, batch_size=1, seed=seeds[i, None] + step)
        alone(members[i]).backward()
        update(members[i], rates[i], max_norms[i])
got = treevmap.vmap(lambda member: member(held_out))(ensemble)
want = torch.stack([members[i].eval()(held_out) for i in alive])
print(f"largest difference from a loop: {(got - want).abs().max():.1e}")
torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
