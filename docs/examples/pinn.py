"""A physics-informed network for the Poisson equation on the unit square."""

import torch
from torch import nn

import treevmap

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))


def exact(point):
    return (torch.pi * point).sin().prod()


def solution(point):
    edge = point * (1 - point)  # 0 on the boundary
    return 16 * edge[0] * edge[1] * net(point)[0]


def residual(point):
    laplacian = treevmap.hessian(solution)(point).trace()
    return (laplacian + 2 * torch.pi**2 * exact(point)).square()


# With `checkpoint`, backward holds the graph of one chunk of points at a time.
mean_residual = treevmap.vmap(residual, reduce="mean", chunk_size=64, checkpoint=True)
optimizer = torch.optim.Adam(net.parameters(), lr=0.02)
for _ in range(60):
    optimizer.zero_grad()
    mean_residual(torch.rand(128, 2)).backward()
    optimizer.step()

points = torch.rand(100, 2)
error = treevmap.vmap(lambda p: (solution(p) - exact(p)).abs(), reduce="max")(points)
print(f"largest error of the solution, whose peak is 1: {error:.3f}")
assert error < 0.2

looped = 0
for point in points:
    laplacian = torch.autograd.functional.hessian(solution, point, create_graph=True).trace()
    looped += (laplacian + 2 * torch.pi**2 * exact(point)).square() / len(points)
got, want = (torch.autograd.grad(v, net[0].weight)[0] for v in (mean_residual(points), looped))
print(f"largest difference from a loop: {(got - want).abs().max():.1e}")
torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
