"""Projections, influence and variances of an MLP's per-example gradients, against code by hand."""

import json
import os
import subprocess
import sys

import torch
import torch.nn.functional as F
from torch import nn

import treevmap
from benchmarks.gradients import best_times
from benchmarks.memory import peak_of


class Jobs:
    """Each job gives two functions with the same result: by treevmap, and by hand."""

    def __init__(self):
        self.layers = [nn.Linear(512, 512), nn.Linear(512, 256), nn.Linear(256, 10)]
        first, second, third = self.layers
        self.net = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
        self.shapes = [layer.weight.shape for layer in self.layers]
        self.examples = torch.randn(1024, 512), torch.randint(10, (1024,))

    @torch.enable_grad()
    def batch(self):
        return torch.autograd.grad(loss(self.net, *self.examples), [*self.net.parameters()])

    def gradient(self, x, y):
        slopes = treevmap.grad(loss)(self.net, x, y)
        return [slope for slope in slopes.values() if slope.dim() == 2]

    def mapped(self, use, **options):
        mapped = treevmap.vmap(lambda x, y: use(self.gradient(x, y)), **options)
        return lambda: mapped(*self.examples)

    @torch.enable_grad()
    def factors(self, examples=None):
        """For each layer, the gradient of its output, and its input."""
        (x, y), inputs, outputs = examples or self.examples, [], []
        for layer in self.layers:
            inputs.append(x.relu() if outputs else x)
            outputs.append(x := layer(inputs[-1]))
        slopes = torch.autograd.grad(F.cross_entropy(x, y, reduction="sum"), outputs)
        return [(s, a.detach()) for s, a in zip(slopes, inputs, strict=True)]

    def with_factors(self, others):
        return zip(self.factors(), others, strict=True)

    def norms(self):
        return self.mapped(nn.utils.get_total_norm), lambda: norms_of(self.factors())

    def clipping(self):
        def clip(grads):
            scale = nn.utils.get_total_norm(grads).reciprocal().clamp(max=1)
            return [g.mul_(scale) for g in grads]

        def by_hand():
            scale = norms_of(pairs := self.factors()).reciprocal().clamp(max=1)
            return [(s * scale[:, None]).T @ a for s, a in pairs]

        return self.mapped(clip, reduce="sum"), by_hand

    def projection(self):
        sides = [(torch.randn(16, m), torch.randn(n, 16)) for m, n in self.shapes]

        def project(grads):
            return [left @ g @ right for g, (left, right) in zip(grads, sides, strict=True)]

        def by_hand():
            pairs = [(s @ left.T, a @ right) for (s, a), (left, right) in self.with_factors(sides)]
            return [s[:, :, None] * a[:, None] for s, a in pairs]

        return self.mapped(project), by_hand

    def moments(self):
        bases = [[torch.linalg.qr(torch.randn(n, n)).Q for n in shape] for shape in self.shapes]

        def squares(grads):
            return [(u.T @ g @ v).square() for g, (u, v) in zip(grads, bases, strict=True)]

        def by_hand():
            pairs = self.with_factors(bases)
            return [(s @ u).square().T @ (a @ v).square() for (s, a), (u, v) in pairs]

        return self.mapped(squares, reduce="sum"), by_hand

    def preconditioned(self):
        others = [(torch.rand(shape), torch.randn(shape)) for shape in self.shapes]

        def score(grads):
            return sum((g * p * q).sum() for g, (p, q) in zip(grads, others, strict=True))

        def by_hand():
            return sum((s @ (p * q) * a).sum(1) for (s, a), (p, q) in self.with_factors(others))

        return self.mapped(score), by_hand

    def variance(self):
        def by_hand():
            count = len(self.examples[0])
            sums = [(s.square().T @ a.square(), s.T @ a) for s, a in self.factors()]
            return [(squares - total.square() / count) / (count - 1) for squares, total in sums]

        return self.mapped(list, reduce="var"), by_hand

    def influence(self):
        queries = torch.randn(64, 512), torch.randint(10, (64,))

        def scores(own):
            def score(x, y):
                pairs = zip(own, self.gradient(x, y), strict=True)
                return sum(g.flatten() @ h.flatten() for g, h in pairs)

            return treevmap.vmap(score)(*queries)

        def by_hand():
            pairs = self.with_factors(self.factors(queries))
            return sum((s @ t.T) * (a @ b.T) for (s, a), (t, b) in pairs)

        return self.mapped(scores), by_hand


JOBS = {
    "Norms": Jobs.norms,
    "Clipped sum, by `get_total_norm` and `mul_`": Jobs.clipping,
    "`L @ g @ R`, to 16x16": Jobs.projection,
    "`(U.T @ g @ V).square()`, summed": Jobs.moments,
    "`(g * p * q).sum()`": Jobs.preconditioned,
    "Variance over the examples": Jobs.variance,
    "Each example against 64 queries, by nested maps": Jobs.influence,
}


def loss(net, x, y):
    return F.cross_entropy(net(x), y, reduction="sum")


def norms_of(factors):
    return sum(s.square().sum(1) * a.square().sum(1) for s, a in factors).sqrt()


def flat(result):
    return torch.cat([t.flatten() for t in result]) if isinstance(result, list) else result


def peaks(device):
    """For each job, in a new process, where freed blocks go back to the system at once."""
    command = [sys.executable, "-m", "benchmarks.attribution", device]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)


@torch.no_grad()
def rows(device):
    jobs = Jobs()
    for (title, make), memory in zip(JOBS.items(), peaks(device), strict=True):
        ours, by_hand = make(jobs)
        got, want = flat(ours()), flat(by_hand())
        assert (got - want).norm() <= 1e-4 * want.norm(), f"{title} differs from the code by hand"
        best = best_times({"batch": jobs.batch, "ours": ours, "hand": by_hand}, rounds=9)
        cells = [f"**{best['ours'] / best['batch']:.1f}**", f"{best['hand'] / best['batch']:.1f}"]
        yield [title, f"{best['batch'] * 1e3:.0f} ms", *cells, *[f"{peak:.0f}" for peak in memory]]


if __name__ == "__main__":
    torch.set_default_device(sys.argv[1])
    jobs, found = Jobs(), []
    with torch.no_grad():
        for make in JOBS.values():
            runs = make(jobs)
            for run in runs:
                run()
            found.append([peak_of(run, sys.argv[1])[0] for run in runs])
    print(json.dumps(found))
