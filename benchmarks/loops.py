"""Compiled loops, one process a job: `python -m benchmarks.loops JOB DEVICE [--threads N]`."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import warnings

import torch

import treevmap
from benchmarks.loop_jobs import JOBS, TORCH, jax_backend
from benchmarks.timing import Timing, Workload, comparable, race, seconds


def with_treevmap(job, compiler):
    in_dims, seed = (*[None] * len(job.weights), *[0] * len(job.batches)), 0 if job.draws else None
    mapped = treevmap.vmap(job.build(TORCH), in_dims, compile=compiler, seed=seed)
    inputs = [tensor.detach() for tensor in (*job.weights, *job.batches)]
    if not job.backward:
        return functools.partial(mapped, *inputs)
    trained = [tensor.requires_grad_() for tensor in inputs[: len(job.weights) or None]]
    return lambda: torch.autograd.grad(mapped(*inputs).sum(), trained)[0]


def with_jax(job):
    backend = jax_backend()
    arrays = [*map(backend.array, (*job.weights, *job.batches))]
    if job.draws:
        arrays.append(backend.random.split(backend.random.key(0), len(arrays[0])))
    shared = len(job.weights)
    mapped = backend.vmap(job.build(backend), (*[None] * shared, *[0] * (len(arrays) - shared)))
    if not job.backward:
        jitted = backend.jit(mapped)
        return lambda: jitted(*arrays).block_until_ready()
    slopes = backend.jit(backend.grad(lambda *inputs: mapped(*inputs).sum(), range(shared)))
    return lambda: slopes(*arrays)[0].block_until_ready()


def peers(job, device):
    contenders = {"eager": with_treevmap(job, False)}
    if device == "cpu" and (job.weights or not job.backward):  # JAX cannot reverse a while loop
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


def measure(name, device, threads):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", treevmap.LoopFallbackWarning)
    if device != "cpu":  # a default device slows every torch call a little
        torch.set_default_device(device)
    torch.manual_seed(0)
    job = JOBS[name]()
    treevmap.vmap(torch.sin)(torch.ones(2))  # the first call of all installs the batching rules
    compiled = with_treevmap(job, True)
    report = {"title": job.title, "first call": seconds(compiled, 1, device)}
    contenders = {"compiled": compiled, **peers(job, device)}
    if threads == 1:
        check_agreement(contenders, job.draws)
    else:
        contenders = {label: contenders[label] for label in contenders.keys() & {"compiled", "jax"}}
    timed = {label: without_result(run) for label, run in contenders.items()}
    timings = race(Workload(job.title, timed, baseline="compiled"), device)
    return report | {"samples": {label: timing.samples for label, timing in timings.items()}}


def in_new_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.loops", *arguments]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    report = json.loads(output)
    return report | {label: Timing(samples) for label, samples in report["samples"].items()}


def against_jax(report):
    return f"**{report['jax'].median / report['compiled'].median:.2f}**" if "jax" in report else ""


def row(name, device):
    one, two = (in_new_process(name, device, "--threads", count) for count in "12")
    others = [one["eager"], one.get("by hand", ""), f"{one['first call']:.1f} s"]
    ratios = [against_jax(one), against_jax(two)]
    return [one["title"], one["compiled"], one.get("jax", ""), *ratios, *others]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("device")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.job, arguments.device, arguments.threads)))
