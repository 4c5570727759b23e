"""Fits the rates of a predator-prey model to noisy trajectories, through a compiled solver."""

import torch

import treevmap

STEPS, DT = 60, 0.1


def advance(rates, u):
    """One step of the midpoint rule."""

    def slope(u):
        prey, predators = u[0], u[1]
        meetings = prey * predators
        births, deaths = rates[0] * prey, rates[3] * predators
        return torch.stack([births - rates[1] * meetings, rates[2] * meetings - deaths])

    return u + DT * slope(u + DT / 2 * slope(u))


def trajectory(rates, start):
    return treevmap.scan(lambda u, _: (advance(rates, u), u), start, length=STEPS)[1]


torch.manual_seed(0)
simulate = treevmap.vmap(trajectory, (None, 0), compile=True)
truth, starts = torch.tensor([1.1, 0.4, 0.1, 0.4]), 2 + 2 * torch.rand(64, 2)
seen = simulate(truth, starts).log() + 0.05 * torch.randn(64, STEPS, 2)

log_rates = torch.tensor([0.8, 0.3, 0.2, 0.6]).log().requires_grad_()
optimizer = torch.optim.Adam([log_rates], lr=0.05)
for _ in range(400):
    optimizer.zero_grad()
    (simulate(log_rates.exp(), starts).log() - seen).square().mean().backward()
    optimizer.step()

rates = log_rates.detach().exp()
print("fitted rates:", [round(rate, 2) for rate in rates.tolist()])
torch.testing.assert_close(rates, truth, rtol=0.03, atol=0)

got, want = simulate(rates, starts[:4]), torch.stack([trajectory(rates, u) for u in starts[:4]])
print(f"largest difference from a loop: {(got - want).abs().max():.1e}")
torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
