"""Four maps, each printed beside the Python loop that it replaces."""

from dataclasses import dataclass

import torch
from tensordict import tensorclass
from torch import nn

import treevmap

torch.manual_seed(0)


def show(title, mapped, looped):
    torch.testing.assert_close(mapped, looped)
    print(f"{title}\n  treevmap: {mapped.detach()}\n  loop:     {looped.detach()}")


@tensorclass
class Data:
    a: torch.Tensor
    b: torch.Tensor
    unit: str


data = Data(torch.randn(4), torch.randn(4), "m", batch_size=[4])
show(
    "A tensorclass, one example a chunk",
    treevmap.vmap(lambda d: d.a + d.b, chunk_size=1)(data),
    torch.stack([d.a + d.b for d in data.unbind(0)]),
)
same = treevmap.vmap(lambda d: d, chunk_size=3)(data)
assert (type(same), same.batch_size, same.unit) == (Data, (4,), "m")


@dataclass
class Ball:
    height: torch.Tensor
    speed: torch.Tensor


def bounce(ball):
    return -0.9 * ball.speed if ball.height < 0 else ball.speed


balls = Ball(torch.randn(4), torch.randn(4))
show(
    "A dataclass, with an if on its values",
    treevmap.vmap(bounce, mode="auto")(balls),
    torch.stack([bounce(Ball(h, s)) for h, s in zip(balls.height, balls.speed, strict=True)]),
)

critics, state = nn.ModuleList(nn.Linear(3, 1) for _ in range(4)), torch.randn(3)
show(
    "An ensemble",
    treevmap.vmap(lambda critic, s: critic(s)[0], in_dims=(0, None))(critics, state),
    torch.stack([critic(state)[0] for critic in critics]),
)

points = torch.randn(1000, 3)
show(
    "A mean within a memory budget",
    treevmap.vmap(torch.exp, chunk_size="1KiB", reduce="mean")(points),
    sum(point.exp() for point in points) / len(points),
)
