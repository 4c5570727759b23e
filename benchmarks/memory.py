"""Peak memory, one process a run: `python -m benchmarks.memory JOB LIBRARY DEVICE [CHUNK]`."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.func import grad, hessian

import treevmap
from benchmarks.timing import Workload

JOBS = {
    "gather": "gather the 256 MiB result",
    "sum": "sum it",
    "sum10": "sum it, ten times the batch",
    "budget": '`f(r).sum()` with `chunk_size="48MiB"` (torch.vmap: whole)',
    "backward": "backward to `w` of `f(r).sin().sum()`, checkpointed",
    "maml": "backward through one step of MAML, checkpointed (torch.vmap: whole)",
    "hessian": "backward through Hessians of an MLP, checkpointed (torch.vmap: whole)",
}


def make(job, library, chunk):
    """A function of `x`. torch.vmap gets the nearest thing that it offers."""
    w = torch.randn(64, 8192).div(8).requires_grad_(job == "backward")
    is_ours = library == "treevmap"

    def mapped(func, **options):
        if is_ours:
            return treevmap.vmap(func, **({"chunk_size": chunk} | options))
        return torch.vmap(func, chunk_size=None if job in ("budget", "hessian", "maml") else chunk)

    def f(r):
        return (r @ w).tanh()

    if job == "gather":
        return mapped(f)
    if job == "budget":
        return mapped(lambda r: f(r).sum(), chunk_size="48MiB")
    if job == "hessian":
        hidden = [layer for n in (2, 128, 128) for layer in (nn.Linear(n, 128), nn.Tanh())]
        net = nn.Sequential(*hidden, nn.Linear(128, 1))
        laplacian = mapped(lambda r: hessian(lambda p: net(p)[0])(r[:2]).trace(), checkpoint=True)
        return lambda x: torch.autograd.grad(laplacian(x).square().sum(), net[0].weight)[0]
    if job == "maml":
        start = torch.randn(64, 64).div(8).requires_grad_()

        def adapted_loss(r):
            def loss(weight, task):
                return (task @ weight).tanh().square().sum()

            return loss(start - 0.1 * grad(loss)(start, r), r.flip(0))

        meta_loss = mapped(adapted_loss, checkpoint=True)
        return lambda x: torch.autograd.grad(meta_loss(x).sum(), start)[0]
    if job == "backward":
        forward = mapped(lambda r: f(r).sin().sum(), checkpoint=True)
        return lambda x: torch.autograd.grad(forward(x).sum(), w)[0]
    return mapped(f, reduce="sum") if is_ours else lambda x: mapped(f)(x).sum(0)


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_of(run, device):
    """In MiB, above what was held before, and the result."""
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before, result = torch.accelerator.memory_allocated(), run()
        return (torch.accelerator.max_memory_allocated() - before) / 2**20, result
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, result = resident("VmRSS"), run()
    return resident("VmHWM") - before, result


def measure(job, library, device, chunk):
    torch.set_default_device(device)
    torch.manual_seed(0)
    make(job, library, chunk)(torch.randn(4, 64))  # loads the code that the job needs
    torch.manual_seed(0)
    run, x = make(job, library, chunk), torch.randn(81920 if job == "sum10" else 8192, 64)
    peak, result = peak_of(lambda: run(x), device)
    return {"peak": peak, "norm": result.double().norm().item()}


def in_new_process(job, library, device, chunk=128, mmap_threshold=True):
    environment = {k: v for k, v in os.environ.items() if k != "MALLOC_MMAP_THRESHOLD_"}
    if mmap_threshold:
        environment["MALLOC_MMAP_THRESHOLD_"] = "131072"
    command = [sys.executable, "-m", "benchmarks.memory", job, library, device, str(chunk)]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)


SIZES = (8, 32, 128, 512, 2048, 8192)


def sums_by_size():
    x = torch.randn(8192, 64)
    for size in SIZES:
        contenders = {}
        for name, library in (("treevmap", "treevmap"), ("torch.vmap", "torch")):
            torch.manual_seed(0)
            contenders[name] = functools.partial(make("sum", library, size), x)
        yield Workload(str(size), contenders, tolerance=1e-2)


def peaks(job, device, chunk=128, mmap_threshold=True):
    """The peaks of treevmap and torch.vmap in MiB, once their results are seen to agree."""
    ours, theirs = (
        in_new_process(job, library, device, chunk, mmap_threshold)
        for library in ("treevmap", "torch")
    )
    torch.testing.assert_close(ours["norm"], theirs["norm"], rtol=1e-3, atol=0)
    return ours["peak"], theirs["peak"]


if __name__ == "__main__":
    job, library, device, *chunk = sys.argv[1:]
    print(json.dumps(measure(job, library, device, int(chunk[0]) if chunk else 128)))
