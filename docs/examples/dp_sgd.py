"""DP-SGD steps: clip each example's gradient, sum, add noise. Privacy accounting is not shown."""

import torch
from torch import nn
from torch.func import functional_call, grad_and_value

import treevmap

CLIP, NOISE, RATE, BATCH = 1.0, 1.0, 0.5, 256
torch.manual_seed(0)
inputs = torch.randn(4096, 20)
labels = (inputs[:, 0] + inputs[:, 1] > 0).long()
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 2))
params = {name: parameter.detach() for name, parameter in model.named_parameters()}


def loss(params, x, y):
    return nn.functional.cross_entropy(functional_call(model, params, x), y)


# Only one chunk of per-example gradients exists at a time.
@treevmap.vmap(in_dims={"x": 0, "y": 0}, chunk_size="auto", reduce=("sum", "mean"))
def clipped_gradient(params, x, y):
    grads, value = grad_and_value(loss)(params, x, y)
    norm = torch.stack([g.norm() for g in grads.values()]).norm()
    return {name: g * (CLIP / norm).clamp(max=1) for name, g in grads.items()}, value


for step in range(40):
    rows = torch.randperm(len(inputs))[:BATCH]
    total, mean_loss = clipped_gradient(params, inputs[rows], labels[rows])
    for name, g in total.items():
        params[name] -= RATE * (g + NOISE * CLIP * torch.randn_like(g)) / BATCH
    if step % 10 == 0:
        print(f"step {step:2}: loss {mean_loss:.3f}")

accuracy = (model(inputs).argmax(1) == labels).float().mean()
print(f"accuracy {accuracy:.1%}")
assert accuracy > 0.9
