"""Samplers, solvers, ragged lists and ensembles, against the loop that a user would write."""

import copy
import functools
from collections.abc import Iterator

import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.nn.utils.rnn import pad_sequence

import treevmap
from benchmarks.timing import Workload
from treevmap import vmap


def python_cond(pred, true_fn, false_fn):
    return true_fn() if pred else false_fn()


def python_while(cond_fn, body_fn, state):
    while cond_fn(state):
        state = body_fn(state)
    return state


def metropolis(cond, x, noise, draws):
    for i in range(len(noise)):
        y = x + noise[i]
        x = cond(draws[i].log() < (x @ x - y @ y) / 2, lambda y=y: y, lambda x=x: x)
    return x


def metropolis_by_hand(x, noise, draws):
    for i in range(noise.shape[1]):
        y = x + noise[:, i]
        accepts = draws[:, i].log() < (x.square().sum(1) - y.square().sum(1)) / 2
        x = torch.where(accepts[:, None], y, x)
    return x


def escape_time(while_loop, c):
    start = c * 0, torch.tensor(0)
    return while_loop(
        lambda s: (s[1] < 200) & (s[0].abs() < 2), lambda s: (s[0] * s[0] + c, s[1] + 1), start
    )[1]


def escape_time_by_hand(c):
    z, steps = c * 0, torch.zeros_like(c, dtype=torch.long)
    for _ in range(200):
        going = z.abs() < 2
        z, steps = torch.where(going, z * z + c, z), steps + going
    return steps


def conjugate_gradients(while_loop, matrix, b):
    def step(state):
        x, r, p, size = state
        product = matrix @ p
        alpha = size / (p @ product)
        r = r - alpha * product
        return x + alpha * p, r, r + (r @ r) / size * p, r @ r

    return while_loop(lambda state: state[3] > 1e-16, step, (b * 0, b, b, b @ b))[0]


def conjugate_gradients_by_hand(matrix, b):
    x, r, p, size = b * 0, b, b, b.square().sum(1, True)
    while (going := size > 1e-16).any():
        product = (matrix @ p[..., None])[..., 0]
        alpha = torch.where(going, size / (p * product).sum(1, True), 0)
        x, r, before = x + alpha * p, r - alpha * product, size
        size = r.square().sum(1, True)
        p = torch.where(going, r + size / before * p, p)
    return x


def flow(title, func, ours, python, by_hand, *batches):
    mapped = vmap(functools.partial(func, ours))
    contenders = {
        "treevmap": lambda: mapped(*batches),
        "loop": lambda: torch.stack([func(python, *row) for row in zip(*batches, strict=True)]),
        "by hand": lambda: by_hand(*batches),
    }
    return Workload(title, contenders, baseline="loop")


def diverging() -> Iterator[Workload]:
    chains = torch.randn(512, 4), torch.randn(512, 50, 4) / 2, torch.rand(512, 50)
    chains = [tensor.double() for tensor in chains]
    title = "512 Metropolis chains of 50 steps, `cond`"
    yield flow(title, metropolis, treevmap.cond, python_cond, metropolis_by_hand, *chains)

    whiles = treevmap.while_loop, python_while
    c = torch.complex(torch.rand(1000) * 2.5 - 2, torch.rand(1000) * 2 - 1).to(torch.complex128)
    title = "1,000 escape times of up to 200 steps, `while_loop`"
    yield flow(title, escape_time, *whiles, escape_time_by_hand, c)

    q, b = torch.randn(256, 32, 32).double(), torch.randn(256, 32).double()
    matrices = q @ q.mT / 32 + torch.logspace(-1, 1, 256)[:, None, None] * torch.eye(32)
    title = "Conjugate gradients on 256 systems of size 32, `while_loop`"
    yield flow(title, conjugate_gradients, *whiles, conjugate_gradients_by_hand, matrices, b)


def ragged() -> Iterator[Workload]:
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)).requires_grad_(False)

    def energy(pos, charges):
        closeness = (pos[:, None] - pos).square().sum(-1, True).add(1).rsqrt()
        return net(closeness).mul(charges[:, None]).sum()

    def forces(molecule):
        return torch.func.grad(energy)(molecule["pos"], molecule["q"])

    def padded_forces(rows):
        sizes = [len(row["q"]) for row in rows]
        pos, charges = (pad_sequence([row[key] for row in rows], True) for key in ("pos", "q"))
        is_real = torch.arange(pos.shape[1]) < torch.tensor(sizes)[:, None]
        offsets = pos.requires_grad_()[:, :, None] - pos[:, None]
        pairs = net(offsets.square().sum(-1, True).add(1).rsqrt())[..., 0]
        total = (pairs * charges[:, :, None] * is_real[:, None]).sum()
        return torch.autograd.grad(total, pos)[0][is_real].split(sizes)

    sizes = torch.randint(3, 15, (1500,)).tolist()
    alike = [{"pos": torch.randn(n, 3), "q": torch.randn(n)} for n in sizes]
    named = [molecule | {"name": str(number)} for number, molecule in enumerate(alike)]
    for title, rows in (
        ("Forces on 1,500 molecules of 3 to 14 atoms, `map_over`", alike),
        ("The same with a unique name each, so that none run together", named),
    ):
        contenders = {
            "treevmap": functools.partial(treevmap.map_over, forces, rows),
            "loop": lambda rows=rows: [*map(forces, rows)],
            "by hand": lambda rows=rows: padded_forces(rows),
        }
        yield Workload(title, contenders, baseline="loop", tolerance=1e-3)


def training(title, members, as_ensemble):
    x, y = torch.randn(64, 32), torch.randn(64, 1)

    def loss(member):
        return nn.functional.mse_loss(member(x), y)

    def step(owner, losses):
        owner.zero_grad()
        (found := losses(owner)).sum().backward()
        return found.detach()

    params, buffers = stack_module_state(members)
    skeleton = copy.deepcopy(members[0]).to("meta")

    def functional_step():
        for parameter in params.values():
            parameter.grad = None
        each = torch.vmap(lambda state: loss(functools.partial(functional_call, skeleton, state)))
        (found := each(params | buffers)).sum().backward()
        return found.detach()

    contenders = {
        "treevmap": functools.partial(step, as_ensemble(copy.deepcopy(members)), vmap(loss)),
        "loop": functools.partial(
            step, nn.ModuleList(members), lambda m: torch.stack([*map(loss, m)])
        ),
        "torch.vmap": functional_step,
    }
    return Workload(title, contenders, baseline="loop", tolerance=1e-3)


def ensembles() -> Iterator[Workload]:
    def normed(width):
        return nn.Linear(width, 64), nn.BatchNorm1d(64), nn.ReLU()

    members = [nn.Sequential(*normed(32), *normed(64), nn.Linear(64, 1)) for _ in range(16)]
    yield training("A training step of 16 MLPs with BatchNorm, `stack`", members, treevmap.stack)
    yield training("The same as a `ModuleList`", members, nn.ModuleList)
    backbone = nn.Sequential(nn.Linear(32, 1024), nn.Tanh(), nn.Linear(1024, 1024))
    heads = [nn.Sequential(backbone.requires_grad_(False), nn.Linear(1024, 1)) for _ in range(16)]
    yield training("16 heads that each call one frozen backbone", heads, nn.ModuleList)


def against_loop() -> Iterator[Workload]:
    for group in (diverging, ragged, ensembles):
        yield from group()
