"""Workloads against torch.vmap. Tensors are made on the default device."""

import functools
from collections.abc import Iterator

import torch
from tensordict import TensorDict, tensorclass
from torch import nn
from torch.func import functional_call, grad

from benchmarks.timing import Workload
from treevmap import vmap


def stacked(rows):
    first = rows[0]
    if isinstance(first, dict):
        return {key: stacked([row[key] for row in rows]) for key in first}
    return torch.stack(rows)


def both(func, *args, in_dims=0, **options):
    ours, theirs = vmap(func, in_dims, **options), torch.vmap(func, in_dims, **options)
    return {"treevmap": lambda: ours(*args), "torch.vmap": lambda: theirs(*args)}


@tensorclass
class Data:
    a: torch.Tensor
    b: torch.Tensor


def overhead() -> Iterator[Workload]:
    x = torch.randn(8, 4)
    others = {"loop": lambda: stacked([row + 1 for row in x]), "by hand": lambda: x + 1}
    yield Workload("`x + 1` on one 8x4 tensor", both(lambda r: r + 1, x) | others)

    tree = {f"a{i}": {f"b{j}": torch.randn(8, 4) for j in range(10)} for i in range(10)}

    def row(i):
        return {a: {b: leaf[i] for b, leaf in inner.items()} for a, inner in tree.items()}

    others = {"loop": lambda: stacked([row(i) for i in range(8)])}
    yield Workload("identity, dict of 10x10", both(lambda t: t, tree) | others)

    td = TensorDict(tree, [8])
    others = {"loop": lambda: torch.stack(td.unbind(0))}
    yield Workload("identity, TensorDict of 10x10", both(lambda t: t, td) | others)
    critics = [
        nn.Sequential(nn.Linear(17, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
        for _ in range(4)
    ]
    observation = torch.randn(17)

    def critic(params):
        with params.to_module(critics[0]):
            return critics[0](observation)

    for title, locked in (("a locked TensorDict", True), ("TensorDictParams", False)):
        params = TensorDict.from_modules(*critics, lock=locked, as_module=not locked)
        yield Workload(f"4 small MLPs on one observation, from {title}", both(critic, params))

    data = Data(torch.randn(1000, 3), torch.randn(1000, 3), batch_size=[1000])
    others = {
        "loop": lambda: stacked([d.a + d.b for d in data.unbind(0)]),
        "by hand": lambda: data.a + data.b,
    }
    yield Workload(
        "`d.a + d.b`, tensorclass of 1,000, `chunk_size=1`",
        both(lambda d: d.a + d.b, data, chunk_size=1) | others,
    )

    wide = torch.randn(1600, 2000, requires_grad=True)
    forwards = both(torch.sin, wide, chunk_size=2)
    forwards |= {"loop": lambda: stacked([r.sin() for r in wide]), "by hand": wide.sin}
    yield Workload(
        "`sin` forward and backward, 1600x2000, `chunk_size=2`",
        {k: lambda f=f: torch.autograd.grad(f().sum(), wide) for k, f in forwards.items()},
    )


def clipping_job():
    """The clipped gradient of one example of a 256-512-256 MLP, and 1,024 examples."""
    net = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)).requires_grad_(False)
    params = dict(net.named_parameters())

    def clipped(x):
        grads = grad(lambda p: functional_call(net, p, x).square().mean())(params)
        norm = torch.stack([g.norm() for g in grads.values()]).norm()
        return {name: g * (1 / norm).clamp(max=1) for name, g in grads.items()}

    return net, clipped, torch.randn(1024, 256)


def gaussian_job():
    x, y = torch.randn(2, 4096, 3)
    return (lambda r: (-(r - y).square().sum(-1)).exp().sum()), x, y


def jax_peers(x, y):
    import equinox
    import jax

    xs, ys = jax.numpy.asarray(x.cpu().numpy()), jax.numpy.asarray(y.cpu().numpy())

    def one(r, ys):
        return jax.numpy.exp(-((r - ys) ** 2).sum(-1)).sum()

    def mapped(xs, ys, batch_size=None):
        return jax.lax.map(lambda r: one(r, ys), xs, batch_size=batch_size)

    peers = {
        "jax.vmap": jax.jit(jax.vmap(one, (0, None))),
        "jax.lax.map": jax.jit(mapped),
        "jax.lax.map, 128 a batch": jax.jit(functools.partial(mapped, batch_size=128)),
        "equinox": equinox.filter_jit(equinox.filter_vmap(one, in_axes=(0, None))),
    }
    return {name: lambda f=f: f(xs, ys).block_until_ready() for name, f in peers.items()}


def heavy() -> Iterator[Workload]:
    net, clipped, x = clipping_job()

    def looped():
        total = clipped(x[0])
        for row in x[1:]:
            for name, g in clipped(row).items():
                total[name] += g
        return total

    def by_hand():
        hidden = net[1](net[0](x))
        outer = net[2](hidden) * 2 / 256
        inner = outer @ net[2].weight * (1 - hidden**2)
        layers = {"0": (inner, x), "2": (outer, hidden)}
        norm = sum(g.square().sum(1) * (a.square().sum(1) + 1) for g, a in layers.values()).sqrt()
        scale = (1 / norm).clamp(max=1)[:, None]
        weights = {f"{k}.weight": (g * scale).T @ a for k, (g, a) in layers.items()}
        return weights | {f"{k}.bias": (g * scale).sum(0) for k, (g, _) in layers.items()}

    ours = vmap(clipped, chunk_size="auto", reduce="sum")
    contenders = {
        "treevmap": lambda: ours(x),
        "torch.vmap": lambda: {k: g.sum(0) for k, g in torch.vmap(clipped)(x).items()},
        "loop": looped,
        "by hand": by_hand,
    }
    title = 'clipped gradient sum of an MLP, `"auto"` and `reduce`'
    yield Workload(title, contenders, tolerance=1e-3)

    func, points, others = gaussian_job()
    eager = vmap(func, chunk_size="auto")
    compiled = vmap(func, chunk_size="auto", compile=True)
    contenders = {
        "treevmap": lambda: eager(points),
        "torch.vmap": lambda: torch.vmap(func)(points),
        "loop": lambda: stacked([func(point) for point in points]),
        "by hand": lambda: (-(points[:, None] - others).square().sum(-1)).exp().sum(1),
    }
    yield Workload('Gaussian kernel sums, 4096x4096x3, `"auto"`', contenders)
    whole = torch.compile(torch.vmap(func))
    contenders = {
        "treevmap": lambda: compiled(points),
        "torch.vmap": contenders["torch.vmap"],
        "loop": contenders["loop"],
        "compiled torch.vmap": lambda: whole(points),
        **(jax_peers(points, others) if points.is_cpu else {}),  # its own default build
    }
    yield Workload("the same sums with `compile=True`", contenders)


def ensemble(title, members, call, x, lock=False):
    params = TensorDict.from_modules(*members, as_module=not lock, lock=lock)

    def func(x, params):
        with params.to_module(members[0]):
            return call(members[0], x)

    leaves = list(params.values(True, True))
    forwards = both(func, x, params, in_dims=(None, 0))
    steps = {k: lambda f=f: torch.autograd.grad(f().sum(), leaves) for k, f in forwards.items()}
    return Workload(title, steps)


def per_sample(title, net, x):
    params = {name: parameter.detach() for name, parameter in net.named_parameters()}
    func = grad(lambda p, r: functional_call(net, p, r[None]).square().mean())
    others = {"loop": lambda: stacked([func(params, row) for row in x])}
    return Workload(title, both(func, params, x, in_dims=(None, 0)) | others)


def models() -> Iterator[Workload]:
    from torchrl.modules import MLP, ValueOperator

    mlps = [nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8)) for _ in range(8)]
    x = torch.randn(64, 64)
    yield ensemble("8 MLPs, TensorDictParams, forward and backward", mlps, lambda m, x: m(x), x)
    yield ensemble("the same with a locked TensorDict", mlps, lambda m, x: m(x), x, lock=True)

    keys = ["observation", "action"]
    critics = [ValueOperator(MLP(23, 1, num_cells=[256, 256]), in_keys=keys) for _ in range(4)]
    batch = TensorDict(observation=torch.randn(256, 17), action=torch.randn(256, 6), batch_size=256)
    title = "4 TorchRL critics, forward and backward"
    yield ensemble(title, critics, lambda m, td: m(td)["state_action_value"], batch)

    cnn = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 12 * 12, 10)),
    )
    yield per_sample("per-sample gradients, CNN, 64 images", cnn, torch.randn(64, 1, 28, 28))
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    title = "per-sample gradients, 2-layer transformer, 32x16 tokens"
    yield per_sample(title, nn.TransformerEncoder(layer, 2), torch.randn(32, 16, 64))


def against_torch() -> Iterator[Workload]:
    for group in (overhead, heavy, models):
        yield from group()
