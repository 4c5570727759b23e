"""DP-SGD: sample, clip each example's gradient, sum, add noise. Privacy accounting is not shown."""

import torch
from torch import nn

import treevmap

CLIP, NOISE, RATE, EXPECTED_BATCH = 1.0, 1.0, 0.5, 256
torch.manual_seed(0)
inputs = torch.randn(4096, 20)
labels = (inputs[:, 0] + inputs[:, 1] > 0).long()
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=RATE)


def loss(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


@treevmap.vmap(in_dims=(None, 0, 0), chunk_size="auto", reduce="sum")
def clipped_sum(model, x, y):
    grads = treevmap.grad(loss)(model, x, y)
    norm = torch.stack([g.norm() for g in grads.values()]).norm()
    return {name: g * (CLIP / norm).clamp(max=1) for name, g in grads.items()}


for step in range(40):
    # Poisson sampling: each example joins on its own, so a batch has any size, 0 included.
    chosen = torch.rand(len(inputs)) < EXPECTED_BATCH / len(inputs)
    with torch.no_grad():  # nothing differentiates the gradients in turn
        total = clipped_sum(model, inputs[chosen], labels[chosen])
    for name, parameter in model.named_parameters():
        noise = NOISE * CLIP * torch.randn_like(parameter)
        parameter.grad = (total[name] + noise) / EXPECTED_BATCH  # the real size is private
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step:2}: loss {loss(model, inputs, labels):.3f}")

accuracy = (model(inputs).argmax(1) == labels).float().mean()
print(f"accuracy {accuracy:.1%}")
assert accuracy > 0.9
