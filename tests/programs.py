"""Generates programs, and compares auto mode and strict mode with a loop on each.

`python tests/programs.py [COUNT [FIRST_SEED]]` prints those that differ, or raise in auto mode.
"""

import collections
import concurrent.futures
import functools
import multiprocessing
import random
import sys
import traceback
import warnings

import torch
from support import new_generator
from torch.testing import assert_close

import treevmap

VECTORS, ROWS = "xyabc", 7
EXPRESSIONS = [
    *("{v} + {w}", "{v} * {s}", "{v}.sin()", "{v}.flip(0)", "{v}", "{v}.clone()", "{v}.cumsum(0)"),
    *(
        "torch.zeros(3, dtype=x.dtype)",
        "shared * 2",
        "shared",
        "m[0]",
        "m[:, 1]",
        "m[{i}]",
        "m.T[2]",
    ),
    *("{v}.float()", "{v}.double()", "{v}.detach()", "{v}.contiguous()", "{s}.expand(3)"),
    *("torch.where({v} > 0, {w}, {s})", "{v}.clamp(min={s})", "{v} * int({i})", "m @ {v}.to(m)"),
    *("{v}.sort().values", "{v}[[2, 0, 0]]", "torch.full((3,), {s})", "{v} + ({w} > 0)"),
    *("torch.tensor([{s}, 1.0, {s}])", "Cube.apply({v})", "{v}.new_ones(3)", "{v}.view(1, 3)[0]"),
]
SCALARS = ["{v}[{i}]", "{v}.sum()", "{v}[0]", "{v}[{w} > 0].sum()", "{v}[: {i}].sum()", "{v}.max()"]
INTEGERS = ["{v}.argmax()", "k", "({v} > 0).sum() % 3", "torch.tensor(1)"]
STATEMENTS = [
    *("{t} = {e}", "{t} = {e}", "{t} = {e}", "{v} += {e}", "{v}.mul_(0.5)", "{v}[{i}] = {s}"),
    *("{v}[1:] = {w}[:2].clone()", "{v}[{w} > 0] = 0.25", "m[{i}] = {e}", "m[0, 1] += {s}"),
    *("{v}.copy_(({e}).clone())", "k = {i}", "k += 1; k %= 3", "{v}[{w} < 0] *= 2"),
    *("with torch.no_grad(): {v}.clamp_(-1, 1)", "state['last'] = {v} * 1", "{v}.data.add_(1)"),
    "{t} = {v} + state.setdefault('ramp', torch.arange(3.0))",
]
HEADS = ["if {s} > 0:", "if {i} == 1:", "for _ in range({i}):", "with opened(state):", "try:"]
PRELUDE = """
import contextlib, torch

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, g):
        return g * (1 - ctx.saved_tensors[0].tanh() ** 2)

@contextlib.contextmanager
def opened(state):
    state["open"] += 1
    yield
    state["open"] -= 1

def func(x, y, k, shared, state):
    a, b, c, m = x * 1, torch.ones(3, dtype=x.dtype), y + 1, torch.eye(3, dtype=x.dtype)
"""


class Fill(dict):
    def __init__(self, rng):
        self.rng = rng

    def __missing__(self, key):
        choices = {"e": EXPRESSIONS, "s": SCALARS, "i": INTEGERS, "t": "abc"}.get(key, VECTORS)
        return self.rng.choice(choices).format_map(self)


def block(rng, indent):
    lines, fill = [], Fill(rng)
    for _ in range(rng.randint(1, 5 - indent)):
        if indent == 3 or rng.random() < 0.72:
            lines.append(rng.choice(STATEMENTS).format_map(fill))
            continue
        lines += [head := rng.choice(HEADS).format_map(fill), *block(rng, indent + 1)]
        if head == "try:":
            lines += ["    a = a + shared[{i} + 1]".format_map(fill), "except IndexError:"]
        elif head.startswith("if"):
            lines.append("else:")
        lines += block(rng, indent + 1) if lines[-1].endswith(":") else []
    return ["    " + line for line in lines]


def source_of(seed):
    lines = [*block(random.Random(seed), 1), "    return a + b * c, m + k"]
    return PRELUDE + "\n".join(lines)


class State(dict):
    """A class of its own, so that treevmap hands over the object and not a copy."""


def outcome(seed, run):
    """Values, gradients, the inputs afterwards, and the Python state."""
    rng, generator = random.Random(-seed), new_generator().manual_seed(seed)
    leaves = [torch.randn(n, 3, generator=generator).double().squeeze(0) for n in (ROWS, ROWS, 1)]
    if rng.random() < 0.3:  # rows that agree for longer
        leaves[0] = leaves[0].abs()
    has_grad, kind = rng.random() < 0.4, rng.choice(["apart"] * 5 + ["same", "view", "strided"])
    x, y, shared = (leaf.requires_grad_(has_grad) * 1 for leaf in leaves)
    y = {"same": x, "view": x[:], "strided": y.T.contiguous().T}.get(kind, y)
    k, state, names = torch.randint(3, (ROWS,), generator=generator), State(open=0), {}
    exec(source_of(seed), names)
    before = shared.detach().clone(), shared._version
    values = run(names["func"], x, y, k, shared, state, rng.choice([None, None, 3]))
    found = {"values": values, "inputs": (x, y, k, shared), "state": dict(state)}
    found["wrote_shared"] = not shared.equal(before[0]) or shared._version != before[1]
    if has_grad and (total := sum(v.sin().sum() for v in (*values, x, y))).requires_grad:
        found["gradients"] = torch.autograd.grad(total, leaves, materialize_grads=True)
    return found


def by_loop(func, x, y, k, shared, state, chunk_size):
    rows = [[t.clone() for t in func(x[i], y[i], k[i], shared, state)] for i in range(ROWS)]
    if len({tuple(t.dtype for t in row) for row in rows}) > 1:
        raise TypeError("the examples' dtypes differ")
    return tuple(map(torch.stack, zip(*rows, strict=True)))


def by_map(mode, func, *args):
    *args, chunk_size = args
    return treevmap.vmap(func, (0, 0, 0, None, None), mode=mode, chunk_size=chunk_size)(*args)


def verdict(seed, mode="auto"):
    """ "invalid" if the loop raises, "same", "refused" in strict mode, or what went wrong."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            want = outcome(seed, by_loop)
        except Exception:
            return "invalid"
        try:
            got = outcome(seed, functools.partial(by_map, mode))
        except Exception as error:
            if mode == "strict" and isinstance(error, (RuntimeError, ValueError, TypeError)):
                return "refused"
            return f"raises {traceback.format_exception_only(error)[0][:200]}"
    if mode == "strict":  # Python state and writes to shared tensors happen once in a run
        got["state"], want["state"] = got["state"]["open"], want["state"]["open"]
        if want["wrote_shared"]:
            return "invalid"
    try:
        del got["wrote_shared"], want["wrote_shared"]
        assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True, check_stride=False)
    except AssertionError as error:
        return f"differs {' '.join(str(error).split())[-200:]}"
    looped = any(w.category is treevmap.LoopFallbackWarning for w in seen)
    return "same, looped" if looped else "same"


def main(count=20_000, first=0):
    torch.set_num_threads(1)
    jobs = [(seed, mode) for mode in ("auto", "strict") for seed in range(first, first + count)]
    totals = {"auto": collections.Counter(), "strict": collections.Counter()}
    with concurrent.futures.ProcessPoolExecutor(None, multiprocessing.get_context("fork")) as pool:
        verdicts = pool.map(verdict, *zip(*jobs, strict=True), chunksize=50)
        for (seed, mode), found in zip(jobs, verdicts, strict=True):
            is_bad = found.startswith(("raises", "differs"))
            totals[mode][found.split()[0] if is_bad else found] += 1
            if is_bad:
                print(mode, seed, found.strip())
    print({mode: dict(counts) for mode, counts in totals.items()})
    sys.exit(any(counts["differs"] for counts in totals.values()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
