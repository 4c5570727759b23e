"""Random models, and random chains of uses of their gradients, against a float64 loop.

`python tests/rules/test_factor_chains.py FIRST LAST` runs more seeds, with `tests` on the path.
"""

import functools
import random
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import host_only

import treevmap
from treevmap import vmap

pytestmark = [host_only, pytest.mark.usefixtures("small_factors")]
COUNT, WIDTH, WORDS = 6, 32, 48

# ---------------------------------------------------------------- models

LAYERS = {  # from (positions, WIDTH) to the same, with a weight of this shape
    "linear": ((WIDTH, WIDTH), F.linear),
    "matmul": ((WIDTH, WIDTH), torch.matmul),
    "einsum": ((WIDTH, WIDTH), lambda h, w: torch.einsum("ti,oi->to", h, w)),
    "reused": ((WIDTH, WIDTH), lambda h, w: F.linear(F.linear(h, w).tanh(), w)),
    "there and back": ((WORDS, WIDTH), lambda h, w: F.linear(h, w).tanh() @ w),
    "heads": ((2, WIDTH, WIDTH), lambda h, w: F.linear(h, w.flatten(0, 1))[:, ::2]),
    "recut": ((16, 2 * WIDTH), lambda h, w: h @ w.view(WIDTH, WIDTH)),
    "halves": ((WIDTH, 2 * WIDTH), lambda h, w: (h @ w[:, :WIDTH]).tanh() @ w[:, WIDTH:]),
    "decayed": ((WIDTH, WIDTH), lambda h, w: h @ w + w.square().mean()),
    "conv1d": ((WIDTH, WIDTH, 3), lambda h, w: F.conv1d(h.T, w, padding=2, dilation=2).T),
    "groups": ((WIDTH, 16, 3), lambda h, w: F.conv1d(h.T, w, padding=1, groups=2).T),
    "conv2d": (
        (WIDTH, 8, 2, 2),
        lambda h, w: F.conv2d(h.reshape(-1, 8, 2, 2), w, stride=2).flatten(1),
    ),
}


def network(layers, source, weights, x):
    table, bias, *weights = weights
    h = x if source == "floats" else F.embedding(x, table, 0 if source == "padded" else None)
    for name, weight in zip(layers, weights, strict=True):
        h = (LAYERS[name][1](h, weight) + bias).tanh()
    return h if source in ("ids", "padded") else F.linear(h, table)


# ---------------------------------------------------------------- uses


def written_later(g, c):
    weight = c(*g.shape[-1:]).clone()
    return (g * weight, weight.zero_())[0]


def clipped(*gs):
    return gs[0] / torch.nn.utils.get_total_norm(gs).clamp(min=0.01)


def flat(*gs):
    return torch.cat([g.flatten() for g in gs])


# `g` and `h` are gradients or earlier results, `c(*shape)` is a constant, `d` is a dim of `g`,
# and `s` is a number. Whether `reshape` copies depends on strides, so no write follows it.
USES = {
    "left": lambda g, h, c, d, s: c(40, g.shape[-2]) @ g,
    "right": lambda g, h, c, d, s: g @ c(g.shape[-1], 36),
    "sketch": lambda g, h, c, d, s: c(3, g.shape[-2]) @ g @ c(g.shape[-1], 2),
    "stacked left": lambda g, h, c, d, s: c(2, 5, g.shape[-2]) @ g,
    "vector": lambda g, h, c, d, s: g @ c(g.shape[-1]),
    "covector": lambda g, h, c, d, s: c(g.shape[-2]) @ g,
    "linear": lambda g, h, c, d, s: F.linear(g, c(33, g.shape[-1]), c(33)),
    "gram": lambda g, h, c, d, s: g @ h.transpose(-1, -2),
    "other gram": lambda g, h, c, d, s: g.transpose(-1, -2) @ h,
    "einsum": lambda g, h, c, d, s: torch.einsum("ij...,ia->a...j", g, c(len(g), 34)),
    "einsum of two": lambda g, h, c, d, s: torch.einsum("...j,...j->j", g, h),
    "tensordot": lambda g, h, c, d, s: torch.tensordot(g, c(g.shape[d], 4), ([d], [0])),
    "queries": lambda g, h, c, d, s: torch.tensordot(c(3, *g.shape), g, g.dim()),
    "number": lambda g, h, c, d, s: g * s,
    "divided": lambda g, h, c, d, s: g / s,
    "negative": lambda g, h, c, d, s: -g,
    "zero": lambda g, h, c, d, s: g * 0,
    "along": lambda g, h, c, d, s: g * (s * c(g.shape[d], *[1] * (g.dim() - 1 - d))),
    "over": lambda g, h, c, d, s: g / (c(*g.shape[d:]).abs() + 0.1),
    "mask": lambda g, h, c, d, s: g * (c(*g.shape[d:]) > 0),
    "counts": lambda g, h, c, d, s: g * (c(*g.shape[d:]) * 3).long(),
    "per count": lambda g, h, c, d, s: g / (c(*g.shape[d:]).abs() * 3 + 1).int(),
    "weighted": lambda g, h, c, d, s: c(*g.shape) * g,
    "graded": lambda g, h, c, d, s: g * s ** c(*g.shape[d:]).sign().relu(),
    "broadcast": lambda g, h, c, d, s: g * c(2, *[1] * g.dim()),
    "written later": lambda g, h, c, d, s: written_later(g, c),
    "double": lambda g, h, c, d, s: g.double(),
    "double and back": lambda g, h, c, d, s: (g.double() * 3).to(g.dtype),
    "clone": lambda g, h, c, d, s: g.clone(),
    "plus": lambda g, h, c, d, s: g + h,
    "minus": lambda g, h, c, d, s: torch.sub(g, h, alpha=0.3),
    "from zero": lambda g, h, c, d, s: sum([g, h * s]),
    "symmetric": lambda g, h, c, d, s: g + h.transpose(-1, -2),
    "shifted": lambda g, h, c, d, s: g + c(*g.shape),
    "times": lambda g, h, c, d, s: g * h,
    "square": lambda g, h, c, d, s: g.square(),
    "sum": lambda g, h, c, d, s: g.sum(d),
    "mean": lambda g, h, c, d, s: g.mean(d, keepdim=True),
    "total": lambda g, h, c, d, s: (g * h).sum(),
    "mean square": lambda g, h, c, d, s: g.pow(2).mean(),
    "dot": lambda g, h, c, d, s: g.flatten() @ h.flatten(),
    "norm": lambda g, h, c, d, s: g.norm(),
    "norms": lambda g, h, c, d, s: torch.linalg.vector_norm(g, dim=d),
    "unit rows": lambda g, h, c, d, s: g / g.norm(dim=d, keepdim=True).clamp(min=0.01),
    "clipped": lambda g, h, c, d, s: clipped(g, h),
    "transposed": lambda g, h, c, d, s: g.transpose(d, -1),
    "moved": lambda g, h, c, d, s: g.movedim(d, 0),
    "unsqueezed": lambda g, h, c, d, s: g.unsqueeze(d),
    "unflattened": lambda g, h, c, d, s: g.unflatten(d, (2, -1)),
    "expanded": lambda g, h, c, d, s: g.expand(2, *g.shape),
    "row": lambda g, h, c, d, s: g.select(d, 1),
    "slice": lambda g, h, c, d, s: g[1:],
    "chunk": lambda g, h, c, d, s: g.chunk(2, d)[1],
    "picked": lambda g, h, c, d, s: g.index_select(d, torch.tensor([1, 0, 1])),
    "flat": lambda g, h, c, d, s: flat(g, h),
    "cat": lambda g, h, c, d, s: torch.cat([g, h], d),
    "stack": lambda g, h, c, d, s: torch.stack([g, h], d),
    "abs": lambda g, h, c, d, s: g.abs(),
    "each times": lambda g, h, c, d, s: torch._foreach_mul([g, h], s)[1],
    "each norm": lambda g, h, c, d, s: torch._foreach_norm([g, h])[0],
}
RESHAPES = {
    "flattened": lambda g, h, c, d, s: g.flatten(d),
    "matrix": lambda g, h, c, d, s: g.reshape(len(g), -1),
    "recut": lambda g, h, c, d, s: g.reshape(-1, 16),
    "askew": lambda g, h, c, d, s: g.reshape(-1, 24),
    "contiguous": lambda g, h, c, d, s: g.contiguous(),
}
WRITES = {
    "mul_": lambda g, h, c, d, s: g.mul_(s),
    "div_": lambda g, h, c, d, s: g.div_(h.norm().clamp(min=0.01)),
    "along_": lambda g, h, c, d, s: g.mul_(c(*g.shape[d:])),
    "neg_": lambda g, h, c, d, s: g.neg_(),
    "square_": lambda g, h, c, d, s: g.pow_(2),
    "add_": lambda g, h, c, d, s: g.add_(h.clone(), alpha=0.7),
    "copy_": lambda g, h, c, d, s: g.copy_(h * 2),
    "zero a row": lambda g, h, c, d, s: (g[0].zero_(), g)[1],
    "t_": lambda g, h, c, d, s: g.transpose(0, d).transpose_(0, -1),
    "unsqueeze_": lambda g, h, c, d, s: g.transpose(0, d).unsqueeze_(d),
    "each mul_": lambda g, h, c, d, s: (torch._foreach_mul_([g], h.norm()), g)[1],
    "each sub_": lambda g, h, c, d, s: (torch._foreach_sub_([g], [h * 0.4]), g)[1],
}
ALL_USES = USES | RESHAPES | WRITES
REDUCTIONS = {
    None: lambda rows: rows,
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "var": lambda rows: rows.var(0),
    "max": lambda rows: rows.amax(0),
}


def constant(seed, dtype, *shape):
    """The same numbers in every dtype."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def our_gradients(loss, weights, has_rows):
    if has_rows:
        return [g for of_output in treevmap.jacrev(loss)(weights) for g in of_output]
    return treevmap.grad(loss)(weights)


def plain_gradients(loss, weights, has_rows):
    options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}

    def of(value):
        return [g.clone() for g in torch.autograd.grad(value, weights, **options)]

    with torch.enable_grad():
        if not has_rows:
            return of(loss(weights))
        rows = [zip(*map(of, output), strict=True) for output in loss(weights)]
    return [torch.stack(gs) for of_output in rows for gs in of_output]


def plain_map(func):
    def loop(*batches):
        rows = [func(*example) for example in zip(*batches, strict=True)]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    return loop


class Chain:
    def __init__(self, seed):
        rng = random.Random(seed)
        pick, self.seed = rng.choice, seed
        self.layers = rng.choices([*LAYERS], k=pick([1, 1, 2]))
        self.source, self.length = pick(["floats", "ids", "padded", "tied"]), pick([1, 1, 2, 3, 12])
        self.nesting = pick(["flat"] * 4 + ["grid", "pairs", "jacrev", "jacrev of two"])
        self.grad_mode = pick(["no_grad", "no_grad", "inference", "grad", "backward"])
        self.has_graph = self.grad_mode in ("grad", "backward")
        is_extreme = self.grad_mode != "backward" and rng.random() < 0.4
        self.dtype = pick([torch.float32] * 3 + [torch.float64])
        self.numbers = [1e-30, 1e-20, 1e-12, 1e12, 1e20, 1e30] if is_extreme else [-2, 0.3, 1.5]
        if is_extreme and self.dtype is torch.float64 and rng.random() < 0.5:
            self.numbers = [1e-200, 1e-100, 1e-30, 1e30, 1e100, 1e200]
        self.sizes = [pick(self.numbers)] * COUNT
        if rng.random() < 0.5:
            self.sizes = rng.choices([*self.numbers, 0, 1], k=COUNT)
        self.options = {
            "reduce": pick([None, None, None, "sum", "sum", "mean", "var", "max"]),
            "chunk_size": pick([None, None, 1, 4, "auto"]),
            "mode": pick(["strict", "strict", "auto"]),
        }
        if rng.random() < 0.015:
            self.options["compile"] = functools.partial(torch.compile, backend="eager")
        self.steps, self.constants = [], {}
        # As in torch.func, the Jacobians of several outputs are views that autograd guards.
        writes = rng.random() < 0.4 and not (self.nesting == "jacrev of two" and self.has_graph)
        self.branches = self.options["mode"] == "auto" and self.nesting == "flat" and not writes
        self.grow(rng, [*USES, *([*WRITES] * 2 if writes else RESHAPES)])

    def __repr__(self):
        return repr({name: value for name, value in vars(self).items() if name != "constants"})

    def grow(self, rng, names):
        """Try steps on one example, and keep those that torch accepts."""
        weights, xs, sizes = self.inputs(self.dtype)
        with torch.no_grad():
            start = self.gradients(plain_gradients, weights, xs[0], sizes[0])
            start *= 1 + (self.nesting == "pairs")
            pool, length = [g.clone() for g in start], rng.randint(1, 6)
            while len(self.steps) < length:
                large = [i for i, g in enumerate(pool) if g.numel() >= 100]
                i = large[-1] if rng.random() < 0.6 else rng.choice(large)
                alike = [j for j, h in enumerate(pool) if h.shape == pool[i].shape]
                j = rng.choice(alike if rng.random() < 0.7 else range(len(pool)))
                step = (
                    rng.choice(names),
                    i,
                    j,
                    rng.randrange(pool[i].dim()),
                    rng.choice(self.numbers),
                )
                try:
                    result = self.apply(step, pool)
                except (RuntimeError, IndexError):
                    continue
                is_repeated = step[0] in WRITES and 0 in pool[i].stride()
                if 0 < result.numel() < 40_000 and not is_repeated:
                    self.steps.append(step)
                    pool.append(result)
        self.outputs = [len(pool) - 1, *rng.sample(range(len(pool)), 2)]

    def apply(self, step, pool):
        name, i, j, dim, number = step

        def constants(*shape):  # the loop draws them, so that the map draws nothing
            if (key := (i + j, pool[i].dtype, *shape)) not in self.constants:
                self.constants[key] = constant(*key)
            return self.constants[key]

        return ALL_USES[name](pool[i], pool[j], constants, dim, number)

    def inputs(self, dtype):
        shapes = [(WORDS, WIDTH), (WIDTH,), *[LAYERS[name][0] for name in self.layers]]
        weights = [constant(i, dtype, *shape) / 8 for i, shape in enumerate(shapes)]
        xs = constant(self.seed, dtype, COUNT, self.length, WIDTH)
        xs = xs if self.source == "floats" else (xs[..., 0].abs() * 3).long()
        return [w.requires_grad_() for w in weights], xs, torch.tensor(self.sizes).to(dtype)

    def gradients(self, derive, weights, x, size):
        def loss(weights):
            out = network(self.layers, self.source, weights, x).sum(0).sin() * size
            several = {"jacrev": (out[:3],), "jacrev of two": (out[:2], out[2:5])}
            return several.get(self.nesting, out.sum())

        return derive(loss, weights, self.nesting.startswith("jacrev"))

    def function(self, derive, inner_map, weights, xs, sizes):
        def used(pool, negates=False):
            for step in self.steps:
                pool.append(self.apply(step, pool))
            return [-pool[i] if negates else pool[i] for i in self.outputs]

        def one(x, size, is_odd):
            own = [*self.gradients(derive, weights, x, size)]
            if self.nesting != "pairs":
                return used(own, self.branches and bool(is_odd))

            def pair(*query):
                theirs = [*self.gradients(derive, weights, *query)]
                if any(step[0] in WRITES for step in self.steps):  # each pair writes to its own
                    return used(
                        [a + b * 0.5 for a, b in zip(own + theirs, theirs + own, strict=True)]
                    )
                return used([*own, *theirs])

            return inner_map(pair)(xs[:2] // 2, sizes[:2])

        return inner_map(one) if self.nesting == "grid" else one

    def run(self, dtype, is_ours):
        weights, *batch = self.inputs(dtype)
        tools = (our_gradients, vmap) if is_ours else (plain_gradients, plain_map)
        func = self.function(*tools, weights, *batch)
        batch.append(torch.arange(COUNT) % 2)
        batch = [t.unflatten(0, (3, 2)) for t in batch] if self.nesting == "grid" else batch
        with (
            torch.inference_mode(is_ours and self.grad_mode == "inference"),
            torch.set_grad_enabled(self.has_graph),
        ):
            if is_ours:
                results = vmap(func, **self.options)(*batch)
            else:
                results = [*map(REDUCTIONS[self.options["reduce"]], plain_map(func)(*batch))]
        if self.grad_mode != "backward":
            return results
        total = sum((t * constant(0, t.dtype, *t.shape)).sum() for t in results)
        return [*results, flat(*torch.autograd.grad(total, weights, materialize_grads=True))[None]]

    def check(self):
        """How many results were judged. None is if a loop in this dtype gets it wrong too."""
        try:
            exact, rounded = self.run(torch.float64, False), self.run(self.dtype, False)
        except RuntimeError as error:
            assert "inplace" in str(error) or "single memory location" in str(error), error
            return 0
        judged, limit = 0, 1e-4 if self.dtype is torch.float32 else 1e-11
        for got, want, plain in zip(self.run(self.dtype, True), exact, rounded, strict=True):
            assert (type(got), got.shape, got.dtype) == (torch.Tensor, plain.shape, plain.dtype)
            rows = 1 if self.options["reduce"] else len(want)
            is_fair = self.errors(plain, want, rows) < limit / 10
            is_fair &= (plain * 10).reshape(rows, -1).isfinite().all(1)  # a sum may overflow first
            errors = self.errors(got, want, rows)[is_fair]
            assert (errors < limit * 10).all(), errors
            judged += bool(is_fair.any())
        return judged

    def errors(self, got, want, rows):
        """For each example, against its own largest entry."""
        got, want = got.detach().reshape(rows, -1), want.detach().reshape(rows, -1)
        least = torch.finfo(self.dtype).tiny * 1e3
        return (got - want).abs().amax(1) / want.abs().amax(1).clamp(min=least)


@pytest.mark.parametrize("first", range(0, 160, 20))
def test_random_chains_equal_the_loop(first):
    judged = 0
    for seed in range(first, first + 20):
        chain = Chain(seed)
        try:
            judged += chain.check()
        except Exception as error:
            raise AssertionError(chain) from error
    assert judged > 40


if __name__ == "__main__":
    warnings.simplefilter("error", treevmap.LoopFallbackWarning)
    warnings.filterwarnings("ignore", ".*too few examples")
    for seed in range(*map(int, sys.argv[1:])):
        chain = Chain(seed)
        try:
            chain.check()
        except Exception as error:
            print(chain, repr(error)[:300], sep="\n    ", flush=True)
