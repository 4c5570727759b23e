"""Samplers, filters and solvers. Each is written once, for torch and for JAX."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch

import treevmap

TORCH = SimpleNamespace(
    xp=torch,
    array=lambda tensor: tensor,
    cond=treevmap.cond,
    while_loop=treevmap.while_loop,
    scan=treevmap.scan,
    grad=treevmap.grad,
    jacfwd=treevmap.jacfwd,
)


def jax_backend():
    import jax  # only now, so that its threads start on the pinned cores

    jax.config.update("jax_enable_x64", True)
    return SimpleNamespace(
        xp=jax.numpy,
        array=lambda tensor: jax.numpy.asarray(tensor.numpy()),
        cond=jax.lax.cond,
        while_loop=jax.lax.while_loop,
        scan=jax.lax.scan,
        grad=jax.grad,
        jacfwd=jax.jacfwd,
        random=jax.random,
        jit=jax.jit,
        vmap=jax.vmap,
    )


@dataclass
class Job:
    title: str
    build: Callable  # from a backend to the function of one example
    by_hand: Callable | None  # the same function of the whole batch
    batches: tuple[torch.Tensor, ...]
    weights: tuple[torch.Tensor, ...] = ()  # shared, and passed before the batches
    backward: bool = False  # to the weights if there are any, else to the batches
    draws: bool = False  # by `seed=`. JAX's function then takes a key as its last argument


def metropolis(chains=2048, steps=1000):
    def build(backend):
        def step(x, draws):
            jump, coin = draws
            proposal = x + jump
            accept = backend.xp.log(coin) < (x @ x - proposal @ proposal) / 2
            return backend.cond(accept, lambda: proposal, lambda: x), None

        return lambda x, jumps, coins: backend.scan(step, x, (jumps, coins))[0]

    def by_hand(x, jumps, coins):
        for jump, coin in zip(jumps.unbind(1), coins.unbind(1), strict=True):
            proposal = x + jump
            accept = coin.log() < (x.square().sum(1) - proposal.square().sum(1)) / 2
            x = torch.where(accept[:, None], proposal, x)
        return x

    batches = torch.randn(chains, 4), torch.randn(chains, steps, 4) / 2, torch.rand(chains, steps)
    return Job(f"{chains:,} Metropolis chains of {steps:,} steps", build, by_hand, batches)


def seeded_metropolis(chains=2048, steps=1000):
    def move(backend, x, normal, coin):
        proposal = x + normal / 2
        accept = backend.xp.log(coin) < (x @ x - proposal @ proposal) / 2
        return backend.cond(accept, lambda: proposal, lambda: x), None

    def build(backend):
        def step(x, _):
            return move(backend, x, torch.randn(4), torch.rand(()))

        def step_with_key(x, key):
            first, second = backend.random.split(key)
            draws = backend.random.normal(first, (4,), x.dtype)
            return move(backend, x, draws, backend.random.uniform(second, (), x.dtype))

        if backend is TORCH:
            return lambda x: backend.scan(step, x, length=steps)[0]
        return lambda x, key: backend.scan(step_with_key, x, backend.random.split(key, steps))[0]

    def by_hand(x):
        for _ in range(steps):
            proposal = x + torch.randn_like(x) / 2
            accept = torch.rand(len(x)).log() < (x.square().sum(1) - proposal.square().sum(1)) / 2
            x = torch.where(accept[:, None], proposal, x)
        return x

    title = "The same, drawing in each step with `seed=`"
    return Job(title, build, by_hand, (torch.zeros(chains, 4),), draws=True)


def hamiltonian(chains=1024, steps=200):
    def leapfrog(slope, position, momentum):
        for _ in range(5):
            momentum = momentum - 0.05 * slope(position)
            position = position + 0.1 * momentum
            momentum = momentum - 0.05 * slope(position)
        return position, momentum

    def build(backend):
        def energy(q):
            return q[0] ** 2 / 18 + backend.xp.exp(-q[0] / 2) * (q[1:] ** 2).sum() / 2

        slope = backend.grad(energy)

        def step(q, draws):
            kick, coin = draws
            proposal, momentum = leapfrog(slope, q, kick)
            gain = energy(q) + kick @ kick / 2 - energy(proposal) - momentum @ momentum / 2
            return backend.cond(backend.xp.log(coin) < gain, lambda: proposal, lambda: q), None

        return lambda q, kicks, coins: backend.scan(step, q, (kicks, coins))[0]

    def by_hand(q, kicks, coins):
        def energy(q, momentum):
            funnel = q[:, 0] ** 2 / 18 + (-q[:, 0] / 2).exp() * q[:, 1:].square().sum(1) / 2
            return funnel + momentum.square().sum(1) / 2

        def slope(q):
            rest = (-q[:, :1] / 2).exp() * q[:, 1:]
            return torch.cat([q[:, :1] / 9 - (rest * q[:, 1:]).sum(1, keepdim=True) / 4, rest], 1)

        for kick, coin in zip(kicks.unbind(1), coins.unbind(1), strict=True):
            proposal, momentum = leapfrog(slope, q, kick)
            accept = coin.log() < energy(q, kick) - energy(proposal, momentum)
            q = torch.where(accept[:, None], proposal, q)
        return q

    draws = torch.randn(chains, 10), torch.randn(chains, steps, 10), torch.rand(chains, steps)
    title = f"{chains:,} Hamiltonian chains of {steps:,} steps"
    return Job(title, build, by_hand, tuple(draw.double() for draw in draws))


def kalman(tracks=1000, steps=400):
    model = (
        torch.eye(4) + 0.1 * torch.eye(4).roll(2, 1).triu(),
        torch.eye(2, 4),
        torch.eye(4) / 100,
        torch.eye(2) / 2,
        torch.eye(4),
    )

    def build(backend):
        motion, sensor, motion_noise, sensor_noise, prior = map(backend.array, model)
        stack = backend.xp.stack

        def inverse(m):
            adjugate = stack([stack([m[1, 1], -m[0, 1]]), stack([-m[1, 0], m[0, 0]])])
            return adjugate / (m[0, 0] * m[1, 1] - m[0, 1] * m[1, 0])

        def step(state, reading):
            mean, cov = motion @ state[0], motion @ state[1] @ motion.T + motion_noise
            gain = cov @ sensor.T @ inverse(sensor @ cov @ sensor.T + sensor_noise)
            mean = mean + gain @ (reading - sensor @ mean)
            return (mean, cov - gain @ sensor @ cov), mean

        return lambda mean, readings: backend.scan(step, (mean, prior), readings)[1]

    def by_hand(mean, readings):
        motion, sensor, motion_noise, sensor_noise, cov = model  # all tracks share the covariance
        means = []
        for reading in readings.unbind(1):
            mean, cov = mean @ motion.T, motion @ cov @ motion.T + motion_noise
            gain = cov @ sensor.T @ (sensor @ cov @ sensor.T + sensor_noise).inverse()
            mean, cov = mean + (reading - mean @ sensor.T) @ gain.T, cov - gain @ sensor @ cov
            means.append(mean)
        return torch.stack(means, 1)

    batches = torch.zeros(tracks, 4), torch.randn(tracks, steps, 2)
    return Job(f"{tracks:,} Kalman filters of {steps:,} steps", build, by_hand, batches)


def runge_kutta(systems=8000):
    def attempt(xp, y, mu, h):
        """A Bogacki-Shampine step of van der Pol's equation, its error and the next step size."""

        def slope(y):
            return xp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + 0.75 * h * k2)
        new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        gap = h * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - slope(new) / 8)
        error = xp.sqrt((gap**2).sum(0)) / 1e-5
        return new, error, h * xp.clip(0.9 * (error + 1e-12) ** (-1 / 3), 0.2, 5.0)

    def build(backend):
        def solve(y, mu):
            def step(state):
                t, y, h = state
                h = backend.xp.minimum(h, 5 - t)
                new, error, next_h = attempt(backend.xp, y, mu, h)
                t, y = backend.cond(error < 1, lambda: (t + h, new), lambda: (t, y))
                return t, y, next_h

            start = mu * 0, y, mu * 0 + 0.01
            return backend.while_loop(lambda state: state[0] < 5 - 1e-9, step, start)[1]

        return solve

    def by_hand(y, mu):
        t, y, h = mu * 0, y.T.contiguous(), mu * 0 + 0.01
        while (active := t < 5 - 1e-9).any():
            h = torch.minimum(h, 5 - t)
            new, error, next_h = attempt(torch, y, mu, h)
            accept = active & (error < 1)
            t, y, h = torch.where(accept, t + h, t), torch.where(accept, new, y), next_h
        return y.T

    y = torch.tensor([2.0, 0]).double().repeat(systems, 1)
    mu = torch.logspace(-1, 1, systems).double()[torch.randperm(systems)]
    return Job(f"{systems:,} adaptive Runge-Kutta solves", build, by_hand, (y, mu))


def runge_kutta_backward(systems=8000):
    title = "The same, forward and backward"
    return replace(runge_kutta(systems), title=title, by_hand=None, backward=True)


def escape_times(points=65536, limit=200):
    def build(backend):
        def escape_time(a, b):
            def is_inside(state):
                x, y, count = state
                return (count < limit) & (x * x + y * y < 4)

            def step(state):
                x, y, count = state
                return x * x - y * y + a, 2 * x * y + b, count + 1

            return backend.while_loop(is_inside, step, (a * 0, a * 0, 0))[2]

        return escape_time

    def by_hand(a, b):
        x, y, count = a * 0, a * 0, torch.zeros_like(a, dtype=torch.int64)
        while (active := (count < limit) & (x * x + y * y < 4)).any():
            x, y = torch.where(active, x * x - y * y + a, x), torch.where(active, 2 * x * y + b, y)
            count += active
        return count

    batches = torch.rand(points).double() * 2.5 - 2, torch.rand(points).double() * 2 - 1
    return Job(f"{points:,} escape times of up to {limit} steps", build, by_hand, batches)


def cart_pole(carts=1024, steps=400):
    weights = torch.randn(32, 4), torch.randn(32) / 4

    def advance(xp, hidden, head, state):
        """The next state under the policy, and whether it ends the episode."""
        push = 10 * xp.tanh(head @ xp.tanh(hidden @ state))
        cos, sin = xp.cos(state[2]), xp.sin(state[2])
        pull = (push + 0.05 * state[3] ** 2 * sin) / 1.1
        turn = (9.8 * sin - cos * pull) / (0.5 * (4 / 3 - cos * cos / 11))
        new = state + 0.02 * xp.stack([state[1], pull - turn * cos / 22, state[3], turn])
        return new, (abs(new[0]) > 2.4) | (abs(new[2]) > 0.21)

    def build(backend):
        hidden, head = map(backend.array, weights)

        def step(state, restart):
            new, has_ended = advance(backend.xp, hidden, head, state)
            return backend.cond(has_ended, lambda: restart, lambda: new), state

        return lambda state, restarts: backend.scan(step, state, restarts)[1]

    def by_hand(state, restarts):
        state, states = state.T, []
        for restart in restarts.unbind(1):
            states.append(state.T)
            new, has_ended = advance(torch, *weights, state)
            state = torch.where(has_ended, restart.T, new)
        return torch.stack(states, 1)

    batches = torch.rand(carts, 4) / 10 - 0.05, torch.rand(carts, steps, 4) / 10 - 0.05
    return Job(f"{carts:,} cart-pole rollouts of {steps:,} steps", build, by_hand, batches)


def hidden_markov(sequences=2048, steps=500):
    model = torch.randn(8, 8).softmax(1), torch.randn(16, 8).softmax(0), torch.full((8,), 1 / 8)

    def build(backend):
        transition, emission, prior = map(backend.array, model)

        def step(belief, symbol):
            joint = (belief @ transition) * emission[symbol]
            evidence = joint.sum()
            return joint / evidence, backend.xp.log(evidence)

        return lambda symbols: backend.scan(step, prior, symbols)[1]

    def by_hand(symbols):
        transition, emission, belief = model
        scores = []
        for symbol in symbols.unbind(1):
            joint = (belief @ transition) * emission[symbol]
            evidence = joint.sum(1, keepdim=True)
            belief = joint / evidence
            scores.append(evidence.log())
        return torch.cat(scores, 1)

    title = f"{sequences:,} hidden Markov filters of {steps:,} steps, 8 states"
    return Job(title, build, by_hand, (torch.randint(16, (sequences, steps)),))


def implicit_euler(systems=4096, steps=100):
    """Solves y' = force - stiffness * y**3, with Newton's method in each step."""

    def residual(y, target, stiffness):
        return y + 0.1 * stiffness * y**3 - target

    def newton(y, target, stiffness):
        return y - residual(y, target, stiffness) / (1 + 0.3 * stiffness * y**2)

    def build(backend):
        def solve(y, stiffness, forces):
            def step(y, force):
                target = y + 0.1 * force
                y = backend.while_loop(
                    lambda y: abs(residual(y, target, stiffness)) > 1e-10,
                    lambda y: newton(y, target, stiffness),
                    y,
                )
                return y, None

            return backend.scan(step, y, forces)[0]

        return solve

    def by_hand(y, stiffness, forces):
        for force in forces.unbind(1):
            target = y + 0.1 * force
            while (active := residual(y, target, stiffness).abs() > 1e-10).any():
                y = torch.where(active, newton(y, target, stiffness), y)
        return y

    draws = torch.randn(systems), 100 ** torch.rand(systems), 5 * torch.randn(systems, steps)
    title = f"{systems:,} implicit Euler solves of {steps:,} steps, Newton in each"
    return Job(title, build, by_hand, tuple(draw.double() for draw in draws))


def sphere_tracer(rays=65536, limit=100):
    def clearance(xp, point):
        """The distance to the nearest of a ball, a ring around it and the floor."""
        x, y, z = point[0], point[1], point[2] - 4
        ball = xp.sqrt(x * x + y * y + z * z) - 0.8
        ring = xp.sqrt((xp.sqrt(x * x + y * y) - 1.4) ** 2 + z * z) - 0.2
        return xp.minimum(xp.minimum(ball, ring), y + 1.6)

    def is_flying(depth, gap, count):
        return (gap > 1e-4) & (depth < 20) & (count < limit)

    def build(backend):
        def trace(direction):
            def step(state):
                depth, _, count = state
                gap = clearance(backend.xp, depth * direction)
                return depth + gap, gap, count + 1

            zero = direction[0] * 0
            return backend.while_loop(lambda state: is_flying(*state), step, (zero, zero + 1, 0))[0]

        return trace

    def by_hand(directions):
        directions = directions.T.contiguous()
        depth, gap, count = directions[0] * 0, directions[0] * 0 + 1, 0
        while (active := is_flying(depth, gap, count)).any():
            gap = torch.where(active, clearance(torch, depth * directions), gap)
            depth, count = torch.where(active, depth + gap, depth), count + 1
        return depth

    pixels = torch.cat([torch.rand(rays, 2) - 0.5, torch.ones(rays, 1)], 1)
    title = f"{rays:,} sphere-traced rays of up to {limit} steps"
    return Job(title, build, by_hand, (pixels / pixels.norm(dim=1, keepdim=True),))


def viterbi(sequences=1024, steps=200):
    model = torch.randn(16, 16).log_softmax(1), torch.randn(32, 16).log_softmax(0)

    def build(backend):
        xp, (transition, emission) = backend.xp, map(backend.array, model)

        def forward(scores, symbol):
            paths = scores[:, None] + transition
            return xp.amax(paths, 0) + emission[symbol], xp.argmax(paths, 0)

        def decode(symbols):
            scores, pointers = backend.scan(forward, emission[0] * 0, symbols)
            back = backend.scan(
                lambda s, row: (row[s], s), xp.argmax(scores), pointers, reverse=True
            )
            return back[1]

        return decode

    title = f"{sequences:,} Viterbi decodings of {steps:,} steps, 16 states"
    return Job(title, build, None, (torch.randint(32, (sequences, steps)),))


def time_warping(pairs=2048, length=64):
    edges = torch.tensor([1e9]), torch.tensor([0.0] + [1e9] * length)

    def build(backend):
        xp, (wall, top) = backend.xp, map(backend.array, edges)

        def distance(a, b):
            def row(above, x):
                def cell(left, column):
                    y, up, diagonal = column
                    cost = abs(x - y) + xp.minimum(xp.minimum(left, up), diagonal)
                    return cost, cost

                costs = backend.scan(cell, wall[0], (b, above[1:], above[:-1]))[1]
                return xp.concatenate([wall, costs]), None

            return backend.scan(row, top, a)[0][-1]

        return distance

    batches = torch.randn(pairs, length), torch.randn(pairs, length)
    return Job(f"{pairs:,} time warpings of {length} by {length}", build, None, batches)


def curve_fits(curves=1000):
    times = torch.linspace(-3, 3, 40).double()

    def peak(xp, t, p):
        return p[0] * xp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3]

    def build(backend):
        xp, t = backend.xp, backend.array(times)
        start = backend.array(torch.tensor([1.0, 0, 1, 0]).double())

        def fit(y):
            def residual(p):
                return peak(xp, t, p) - y

            def step(state):
                p, damping, _, count = state
                r, slopes = residual(p), backend.jacfwd(residual)(p)
                curvature = slopes.T @ slopes + damping * xp.diag((slopes * slopes).sum(0))
                move = xp.linalg.solve(curvature, -slopes.T @ r)
                p, damping = backend.cond(
                    (residual(p + move) ** 2).sum() < r @ r,
                    lambda: (p + move, damping / 3),
                    lambda: (p, damping * 4),
                )
                return p, damping, move @ move, count + 1

            first = start, y[0] * 0 + 0.01, y[0] * 0 + 1, 0
            return backend.while_loop(lambda s: (s[2] > 1e-12) & (s[3] < 50), step, first)[0]

        return fit

    truths = torch.tensor([1.5, -0.5, 0.6, 0]).double() + torch.rand(curves, 4)
    measured = peak(torch, times, truths.T[..., None]) + torch.randn(curves, 40) / 20
    return Job(f"{curves:,} Levenberg-Marquardt fits", build, None, (measured,))


def n_body(systems=1024, steps=100):
    def build(backend):
        def step(state, _):
            x, v = state
            gaps = x[None] - x[:, None]
            squares = (gaps * gaps).sum(2)[..., None] + 0.1
            v = v + 0.01 * (gaps / (squares * backend.xp.sqrt(squares))).sum(1)
            return (x + 0.01 * v, v), None

        return lambda x, v: backend.scan(step, (x, v), length=steps)[0][0]

    batches = torch.randn(systems, 8, 3), torch.randn(systems, 8, 3) / 4
    return Job(f"{systems:,} systems of 8 bodies, {steps} steps", build, None, batches)


def gillespie(runs=4096, events=400):
    """An epidemic with infections, recoveries and waning immunity."""
    changes = torch.tensor([[-1.0, 1, 0], [0, -1, 1], [1, 0, -1]])

    def build(backend):
        xp, table = backend.xp, backend.array(changes)

        def run(counts, draws):
            def step(state):
                t, counts, i = state
                rates = xp.stack([counts[0] * counts[1] / 50, counts[1], counts[2] / 5]) + 1e-6
                total, u = xp.cumsum(rates, 0), draws[i]
                event = (total[:2] < u[0] * total[2]).sum()
                return t - xp.log(u[1]) / total[2], counts + table[event], i + 1

            first = counts[0] * 0, counts, 0
            return backend.while_loop(lambda s: (s[0] < 5) & (s[2] < events), step, first)[1]

        return run

    batches = torch.tensor([95.0, 5, 0]).repeat(runs, 1), torch.rand(runs, events, 2)
    return Job(f"{runs:,} Gillespie runs of up to {events} events", build, None, batches)


def _predation_loss(backend, rates, start, seen):
    def slope(u):
        return backend.xp.stack(
            [u[0] * (rates[0] - rates[1] * u[1]), u[1] * (rates[2] * u[0] - rates[3])]
        )

    def step(u, target):
        a = slope(u)
        b = slope(u + 0.025 * a)
        c = slope(u + 0.025 * b)
        u = u + 0.05 / 6 * (a + 2 * b + 2 * c + slope(u + 0.05 * c))
        return u, ((u - target) ** 2).sum()

    return backend.scan(step, start, seen)[1].mean()


def predator_prey(systems=2048, steps=100):
    def build(backend):
        return backend.grad(lambda *inputs: _predation_loss(backend, *inputs))

    rates = torch.tensor([1.1, 0.4, 0.1, 0.4]) + torch.rand(systems, 4) / 10
    inputs = rates, 1 + torch.rand(systems, 2), 1 + torch.rand(systems, steps, 2)
    title = f"{systems:,} gradients, each through an ODE of {steps} steps"
    return Job(title, build, None, tuple(tensor.double() for tensor in inputs))


def shared_rates(systems=2048, steps=100):
    def build(backend):
        return lambda *inputs: _predation_loss(backend, *inputs)

    rates, *batches = predator_prey(systems, steps).batches
    title = "The same with shared rates, by `backward()`"
    return Job(title, build, None, tuple(batches), weights=(rates[0].clone(),), backward=True)


def volatility(series=2048, steps=500):
    """The gradient of a GARCH(1, 1) likelihood."""

    def build(backend):
        def loss(p, returns):
            def step(variance, r):
                return p[0] + p[1] * r * r + p[2] * variance, backend.xp.log(
                    variance
                ) + r * r / variance

            return backend.scan(step, p[0] + 1, returns)[1].sum()

        return backend.grad(loss)

    batches = torch.tensor([0.1, 0.1, 0.7]) + torch.rand(series, 3) / 10, torch.randn(series, steps)
    title = f"{series:,} gradients of a GARCH likelihood of {steps} steps"
    return Job(title, build, None, tuple(batch.double() for batch in batches))


def wide_policy(rollouts=512, steps=100):
    """Its layers are too large for a native kernel."""
    layers = torch.randn(256, 8) / 3, torch.randn(256, 256) / 16, torch.randn(8, 256) / 16

    def build(backend):
        def rollout(first, second, third, state):
            def step(state, _):
                action = third @ backend.xp.tanh(second @ backend.xp.tanh(first @ state))
                state = 0.9 * state + 0.1 * backend.xp.sin(state + action)
                return state, (state * state).sum()

            return backend.scan(step, state, length=steps)[1].sum()

        return rollout

    title = f"{rollouts} rollouts of {steps} steps with a policy 256 wide"
    return Job(title, build, None, (torch.randn(rollouts, 8),), weights=layers)


def wide_policy_backward():
    return replace(wide_policy(), title="The same, by `backward()`", backward=True)


JOBS = {
    job.__name__: job
    for job in (
        metropolis,
        seeded_metropolis,
        hamiltonian,
        kalman,
        runge_kutta,
        runge_kutta_backward,
        escape_times,
        cart_pole,
        hidden_markov,
        implicit_euler,
        sphere_tracer,
        viterbi,
        time_warping,
        curve_fits,
        n_body,
        gillespie,
        predator_prey,
        shared_rates,
        volatility,
        wide_policy,
        wide_policy_backward,
    )
}
