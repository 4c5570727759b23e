"""`mode="auto"` against the loop, on code that torch.vmap refuses."""

from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.timing import Workload
from treevmap import vmap


def newton(a):
    x = a
    while (x * x - a).abs() > 1e-4 * a:
        x = (x + a / x) / 2
    return x


def rotation(angle):
    matrix = torch.zeros(2, 2)
    matrix[0, 0], matrix[0, 1] = angle.cos(), -angle.sin()
    matrix[1, 0], matrix[1, 1] = angle.sin(), angle.cos()
    return matrix


def countdown(n):
    total = torch.zeros(())
    while n > 0:
        n, total = n - 1, total + n
    return total


def against_loop() -> Iterator[Workload]:
    gru = nn.GRU(16, 32).requires_grad_(False)
    jobs = [
        ("`v.sqrt() if v > 0 else -v`, 5,000", lambda v: v.sqrt() if v > 0 else -v, (5000,)),
        ("Newton `while`, 3,000", newton, torch.rand(3000) * 100 + 1),
        ("filling a rotation matrix, 5,000", rotation, (5000,)),
        ("GRU, 512 sequences of 20", lambda x: gru(x)[0], (512, 20, 16)),
        ("200 different trip counts in a `while`", countdown, torch.arange(200.0)),
        (
            "`r - r.min().item()`, another value in each of 2,000",
            lambda r: r - r.min().item(),
            (2000, 8),
        ),
    ]
    for title, func, x in jobs:
        x = torch.randn(x) if isinstance(x, tuple) else x
        mapped = vmap(func, mode="auto")
        contenders = {
            "treevmap": lambda mapped=mapped, x=x: mapped(x),
            "loop": lambda func=func, x=x: torch.stack([func(row) for row in x]),
        }
        yield Workload(title, contenders, baseline="loop")
