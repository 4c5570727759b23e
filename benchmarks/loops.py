"""Compiled loops, one process a job: `python -m benchmarks.loops JOB DEVICE [--first-call]`."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch

import treevmap
from benchmarks.timing import Timing, Workload, comparable, race, seconds

TORCH = SimpleNamespace(
    xp=torch,
    array=lambda tensor: tensor,
    cond=treevmap.cond,
    while_loop=treevmap.while_loop,
    scan=treevmap.scan,
    grad=torch.func.grad,
)


def jax_backend():
    import jax  # only now, so that its threads start on the pinned core

    jax.config.update("jax_enable_x64", True)
    return SimpleNamespace(
        xp=jax.numpy,
        array=lambda tensor: jax.numpy.asarray(tensor.numpy()),
        cond=jax.lax.cond,
        while_loop=jax.lax.while_loop,
        scan=jax.lax.scan,
        grad=jax.grad,
        random=jax.random,
        mapped=lambda func: jax.jit(jax.vmap(func)),
    )


@dataclass
class Job:
    title: str
    build: Callable  # from a backend to the function of one example
    by_hand: Callable | None  # the same function of the whole batch
    batches: tuple[torch.Tensor, ...]
    backward: bool = False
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
    )
}


def with_treevmap(job, compiler):
    mapped = treevmap.vmap(job.build(TORCH), compile=compiler, seed=0 if job.draws else None)
    if not job.backward:
        return functools.partial(mapped, *job.batches)
    inputs = [batch.detach().requires_grad_() for batch in job.batches]
    return lambda: torch.column_stack(torch.autograd.grad(mapped(*inputs).sum(), inputs))


def with_jax(job):
    backend = jax_backend()
    mapped, arrays = backend.mapped(job.build(backend)), [*map(backend.array, job.batches)]
    if job.draws:
        arrays.append(backend.random.split(backend.random.key(0), len(arrays[0])))
    return lambda: mapped(*arrays).block_until_ready()


def peers(job, device):
    contenders = {"eager": with_treevmap(job, False)}
    if device == "cpu" and not job.backward:
        contenders["jax"] = with_jax(job)
    if job.by_hand:
        contenders["by hand"] = functools.partial(job.by_hand, *job.batches)
    return contenders


def check_agreement(contenders, draws):
    """Not every entry has to agree, since rounding can send a chain another way."""
    results = {name: comparable(run()).double() for name, run in contenders.items()}
    want = results.pop("eager")
    for name, got in results.items():
        assert got.shape == want.shape, f"{name} has shape {got.shape}, and eager {want.shape}"
        if draws and name != "compiled":  # other numbers, from the same distribution
            torch.testing.assert_close(torch.std_mean(got), torch.std_mean(want), rtol=0, atol=0.06)
            continue
        share = torch.isclose(got, want, rtol=1e-3, atol=1e-3).double().mean().item()
        assert share >= 0.99, f"{name} agrees with eager in only {share:.1%} of the entries"


def without_result(run):
    """Leaves `race`, which wants every entry to agree, nothing to compare."""

    def call():
        run()
        return ()

    return call


def measure(name, device, first_call_only):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", treevmap.LoopFallbackWarning)
    if device != "cpu":  # a default device slows every torch call a little
        torch.set_default_device(device)
    torch.manual_seed(0)
    job = JOBS[name]()
    compiled = with_treevmap(job, True)
    report = {"title": job.title, "first call": seconds(compiled, 1, device)}
    if first_call_only:
        return report
    contenders = {"compiled": compiled, **peers(job, device)}
    check_agreement(contenders, job.draws)
    timed = {label: without_result(run) for label, run in contenders.items()}
    timings = race(Workload(job.title, timed, baseline="compiled"), device)
    return report | {"samples": {label: timing.samples for label, timing in timings.items()}}


def in_new_process(cache, *arguments):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
    command = [sys.executable, "-m", "benchmarks.loops", *arguments]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)


def row(name, device):
    with tempfile.TemporaryDirectory() as cache:
        cold = in_new_process(cache, name, device)
        later = in_new_process(cache, name, device, "--first-call")
    timings = {label: Timing(samples) for label, samples in cold["samples"].items()}
    ours, jax = timings["compiled"], timings.get("jax")
    against_jax = [jax, f"**{jax.median / ours.median:.2f}**"] if jax else ["", ""]
    uncompiled = [timings["eager"], timings.get("by hand", "")]
    first_calls = [f"{report['first call']:.1f} s" for report in (cold, later)]
    return [cold["title"], ours, *against_jax, *uncompiled, *first_calls]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("device")
    parser.add_argument("--first-call", action="store_true", help="time only the first call")
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.job, arguments.device, arguments.first_call)))
