"""Influence scores: how well each training gradient lines up with that of one test example."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treevmap

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
dataset = TensorDataset(torch.randn(1000, 64), torch.randint(10, (1000,)))
test_x, test_y = dataset[123][0] + 0.1 * torch.randn(64), dataset[123][1]


def loss(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


query = treevmap.grad(loss)(model, test_x, test_y)


def influence(example):
    grads = treevmap.grad(loss)(model, *example)
    return sum((grads[name] * query[name]).sum() for name in query)


with torch.no_grad():
    loader = DataLoader(dataset, batch_size=256)
    scores = treevmap.map_over(influence, loader, batched=True, chunk_size="auto")

print(f"most influential example: {scores.argmax()}")
assert scores.argmax() == 123

want = []
for x, y in dataset:
    grads = torch.autograd.grad(loss(model, x, y), [*model.parameters()])
    want.append(sum((g * q).sum() for g, q in zip(grads, query.values(), strict=True)))
print(f"largest difference from a loop: {(scores - torch.stack(want)).abs().max():.1e}")
torch.testing.assert_close(scores, torch.stack(want), rtol=1e-3, atol=1e-4)
