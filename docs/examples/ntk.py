"""The empirical neural tangent kernel, and kernel regression with it.

An entry is the dot product of two examples' gradients. In nested maps it comes from their factors,
so no gradient of a weight matrix is built.
"""

import torch
from torch import nn

import treevmap

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
)
train_x, test_x = torch.randn(512, 16), torch.randn(64, 16)
train_y, test_y = (x[:, 0].sin() + x[:, 1] for x in (train_x, test_x))


def gradient(x):
    return treevmap.grad(lambda model: model(x)[0])(model).values()


def row(x):
    own = gradient(x)

    def entry(other):
        return sum(a.flatten() @ b.flatten() for a, b in zip(own, gradient(other), strict=True))

    return treevmap.vmap(entry)(train_x)


with torch.no_grad():
    train_kernel, test_kernel = treevmap.vmap(row)(train_x), treevmap.vmap(row)(test_x)

coefficients = torch.linalg.solve(train_kernel + 0.01 * torch.eye(len(train_x)), train_y)
error = (test_kernel @ coefficients - test_y).square().mean() / test_y.var()
print(f"share of the test variance that kernel regression leaves: {error:.2f}")
assert error < 0.2


def flat_gradient(x):
    return torch.cat([g.flatten() for g in torch.autograd.grad(model(x), [*model.parameters()])])


of_tests = torch.stack([flat_gradient(x) for x in test_x[:8]])
want = torch.stack([of_tests @ flat_gradient(x) for x in train_x], dim=1)
print(f"largest difference from a loop: {(test_kernel[:8] - want).abs().max():.1e}")
torch.testing.assert_close(test_kernel[:8], want, rtol=1e-4, atol=1e-4)
