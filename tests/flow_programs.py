"""Python's own control flow, and random programs that can run with that or with treevmap's."""

import random
from functools import partial
from types import SimpleNamespace

import torch
from oracle import loop, stack

import treevmap


def python_cond(pred, true_fn, false_fn, *operands):
    return true_fn(*operands) if pred else false_fn(*operands)


def python_while(cond_fn, body_fn, state):
    while cond_fn(state):
        state = body_fn(state)
    return state


def python_scan(f, carry, xs=None, *, length=None, reverse=False):
    steps = (
        [*zip(*xs, strict=True)] if type(xs) is tuple else [None] * length if xs is None else [*xs]
    )
    ys = [None] * len(steps)
    for index in range(len(steps))[:: -1 if reverse else 1]:
        carry, ys[index] = f(carry, steps[index])
    return carry, stack(ys)


def by_autograd(f):
    """The Jacobian, which can itself be differentiated."""

    def jacobian(v):
        with torch.enable_grad():
            v = v.view_as(v) if v.requires_grad else v.detach().requires_grad_()
            y = f(v) + 0 * v.sum()
            rows = [torch.autograd.grad(entry, v, create_graph=True)[0] for entry in y.reshape(-1)]
        return torch.stack(rows).reshape(*y.shape, *v.shape)

    return jacobian


OURS = SimpleNamespace(
    cond=treevmap.cond,
    while_loop=treevmap.while_loop,
    scan=treevmap.scan,
    switch=treevmap.switch,
    map=partial(treevmap.vmap, randomness="different"),
    grad=treevmap.grad,
    jacrev=treevmap.jacrev,
    jacfwd=partial(treevmap.jacfwd, randomness="same"),
)
PYTHON = SimpleNamespace(
    cond=python_cond,
    while_loop=python_while,
    scan=python_scan,
    switch=lambda index, branches, *operands: branches[index](*operands),
    map=lambda f, **options: partial(loop, f),
    grad=by_autograd,
    jacrev=by_autograd,
    jacfwd=by_autograd,
)


def _filled(env, v):
    out = torch.zeros(3, dtype=v.dtype) + v[2]
    view = out[:2]
    out[0] = v[1] * 2
    view.mul_(0.5)
    return out + view.sum()


def _cloned(env, v):
    out = v.clone()
    out[1:] += env.x[:2]
    return out


def _looked_up(env, v):
    """The index is out of range for the examples that do not take the branch."""
    index = (v[0] * 40).long()
    return env.flow.cond((index >= 0) & (index < 20), lambda: env.table[index] + v, lambda: v)


def _without_grad(env, v):
    with torch.no_grad():
        scale = env.x.sin()
    return v * scale


def _drawn(env, v):
    """It draws, but the result does not depend on what."""
    coins = torch.rand(3, dtype=v.dtype) + torch.bernoulli(v.detach().sigmoid())
    return v * (coins < 2.5)


# Each maps a vector of 3 to another.
STEPS = [
    lambda env, v: (v + env.x).sin(),
    lambda env, v: (env.w @ v).tanh(),
    lambda env, v: v.flip(0) * env.w[0] / 2,
    lambda env, v: v - v.mean() + v.amax() / 4,
    lambda env, v: torch.stack([v[1], v[0] * v[2], env.x[0]]).clamp(-2, 2),
    lambda env, v: (env.table @ v).tanh() @ env.table / 8,
    lambda env, v: v.softmax(0) + v.detach() / 3,
    lambda env, v: torch.func.grad(lambda u: (u.cos() * env.x).sum() * u[0])(v * 1).tanh(),
    lambda env, v: env.flow.map(lambda entry: (entry * v).sum().cos())(v * 1),
    lambda env, v: env.flow.cond(v[0] > 0, lambda: (v[0] * env.w[1].abs()).sqrt() + 1, lambda: v),
    lambda env, v: torch.linalg.solve(torch.outer(v, v) + torch.eye(3), env.x),
    _filled,
    _cloned,
    _looked_up,
    _drawn,
    _without_grad,
]


def _branch(rng, depth):
    a, b, entry = _sequence(rng, depth), _sequence(rng, depth), rng.randrange(3)
    return lambda env, v: env.flow.cond(v[entry] > 0.1, partial(a, env), lambda _: b(env, v), v)


def _switch(rng, depth):
    branches = [_sequence(rng, depth) for _ in range(3)]

    def run(env, v):
        index = (v.sum() * 7).floor().long() % 6 - 3
        return env.flow.switch(index, [partial(branch, env) for branch in branches], v)

    return run


def _while(rng, depth):
    body = _sequence(rng, depth)

    def run(env, v):
        limit = (v[1] * 9).floor() % 4
        state = env.flow.while_loop(
            lambda s: s["n"] < limit,
            lambda s: {"v": body(env, s["v"]), "n": s["n"] + 1},
            {"n": 0, "v": v},
        )
        return state["v"]

    return run


def _scan(rng, depth):
    body, reverse, length = _sequence(rng, depth), rng.random() < 0.3, rng.choice([1, 2, 5, 19])
    length, starts_shared = length if depth else min(length, 5), rng.random() < 0.3

    def run(env, v):
        def step(carry, x):
            new = body(env, carry[0] / 2 + x)
            return (new, carry[1] + new[0]), {"y": new[:2] * x[0]}

        init = torch.zeros(3, dtype=v.dtype) if starts_shared else v
        xs = torch.arange(length).cos()[:, None] * v
        (last, total), ys = env.flow.scan(step, (init, 0), xs, reverse=reverse)
        return last + (total + ys["y"][0, 1] - ys["y"][-1, 0]).tanh()

    return run


def _sequence(rng, depth):
    def part():
        if depth and rng.random() < 0.6:
            return rng.choice([_branch, _switch, _while, _scan])(rng, depth - 1)
        return rng.choice(STEPS)

    parts = [part() for _ in range(rng.randint(1, 2))]

    def run(env, v):
        for one in parts:
            v = one(env, v)
        return v

    return run


# Each transforms a function from a vector of 3 to another.
TRANSFORMS = [
    lambda flow, f, v: flow.grad(lambda u: f(u).sin().sum())(v),
    lambda flow, f, v: flow.jacrev(f)(v) @ v,
    lambda flow, f, v: flow.jacfwd(f)(v) @ v,
    lambda flow, f, v: flow.map(f)(torch.stack([v, -v, v / 3])).sum(0),
    lambda flow, f, v: flow.grad(lambda u: flow.map(f)(torch.stack([u, -u])).sin().sum())(v),
]


def _transformed(transform, part):
    return lambda env, v: transform(env.flow, partial(part, env), v)


def random_program(seed, is_transformed=False):
    """A function of the flow to use, an example, a matrix of 3x3 and a table of 20x3."""
    rng = random.Random(seed)
    outer = rng.choice([_branch, _switch, _while, _scan, _while, _scan])(rng, 1)
    outer = _transformed(rng.choice(TRANSFORMS), outer) if is_transformed else outer
    return lambda flow, x, w, table: outer(SimpleNamespace(flow=flow, x=x, w=w, table=table), x)
