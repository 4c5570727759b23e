"""Influence scores: the training examples whose gradients line up best with those of a few queries.

Each gradient is projected from both sides to a small sketch, straight from its factors. `topk`
keeps only the best scores, so memory does not grow with the dataset.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treevmap

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 10))
dataset = TensorDataset(torch.randn(1000, 256), torch.randint(10, (1000,)))
copied = [123, 456, 789]  # the queries are noisy copies of these examples
query_x, query_y = dataset[copied][0] + 0.1 * torch.randn(3, 256), dataset[copied][1]

weights = {name: weight for name, weight in model.named_parameters() if weight.dim() == 2}
sides = {
    name: (torch.randn(16, weight.shape[0]), torch.randn(weight.shape[1], 16))
    for name, weight in weights.items()
}


def loss(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def project(grads):
    parts = [(left @ grads[name] @ right).flatten() for name, (left, right) in sides.items()]
    return nn.functional.normalize(torch.cat(parts), dim=0)


def sketch(x, y):
    return project(treevmap.grad(loss)(model, x, y))


with torch.no_grad():
    queries = treevmap.vmap(sketch)(query_x, query_y)
    best = treevmap.map_over(
        lambda example: queries @ sketch(*example),
        DataLoader(dataset, batch_size=256),
        batched=True,
        reduce=treevmap.topk(5),
    )

print(f"the five most influential examples for each query: {best.indices.T.tolist()}")
assert best.indices[0].tolist() == copied

scores = []
for x, y in dataset:
    grads = torch.autograd.grad(loss(model, x, y), [*weights.values()])
    scores.append(queries @ project(dict(zip(weights, grads, strict=True))))
want = torch.stack(scores).topk(5, dim=0)
print(f"largest difference from a loop: {(best.values - want.values).abs().max():.1e}")
torch.testing.assert_close(tuple(best), tuple(want))
