"""Runs the sections, and writes each table between its markers in the docs."""

import argparse
import functools
import gc
import os
import platform
import re
import time
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

import treevmap
from benchmarks import (
    attribution,
    control_flow,
    draws,
    gradients,
    headline,
    jobs,
    loops,
    memory,
    ranks,
    speed,
)
from benchmarks.timing import Timing, Workload, race, seconds
from benchmarks.untouched import untouched

DOCS = Path(__file__).parent.parent / "docs"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def machine(device):
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    if device.startswith("cuda"):
        hardware = f"{torch.cuda.get_device_name(device)}; {hardware}"
    versions = [f"Python {platform.python_version()}"]
    for name in ("torch", "tensordict", "optree", "torchrl", "opacus", "jax", "equinox"):
        try:
            versions.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            continue
    return f"Device `{device}`: {hardware}, {platform.system()}. {', '.join(versions)}."


def races(workloads, device, header):
    rows = []
    with untouched(workloads, device) as timer:
        for workload in workloads():
            timings = race(workload, device, timer)
            ours, baseline = timings.pop("treevmap"), timings.pop(workload.baseline)
            ratio = f"**{baseline.median / ours.median:.2f}**"
            others = "; ".join(f"{name}: {timing}" for name, timing in timings.items())
            rows.append([workload.title, ours, baseline, ratio, others][: len(header)])
            print(*rows[-1], sep=" | ", flush=True)
    return table(header, rows)


def against_torch(device):
    header = ["Workload", "treevmap", "torch.vmap", "Ratio", "Other peers"]
    return races(speed.against_torch, device, header)


def whole_jobs(device):
    header = ["Workload", "treevmap", "Loop", "Ratio", "Other peers"]
    return races(jobs.against_loop, device, header)


def compiled_loops(device):
    rows = []
    for name in loops.JOBS:
        rows.append(loops.row(name, device))
        print(*rows[-1], sep=" | ", flush=True)
    header = ["Job", "compile=True", "JAX", "Ratio", "Ratio on two threads"]
    return table([*header, "Eager", "By hand", "First call"], rows)


def against_loop(device):
    header = ["Workload", 'mode="auto"', "Loop", "Ratio"]
    return races(control_flow.against_loop, device, header)


def bulk_draws(device):
    rows = [draws.bulk_row(shape, device) for shape in draws.SHAPES]
    return table(["Examples x draws", *draws.FAMILIES], rows)


def rejection_draws(device):
    rows = [draws.rejection_row(device, compile) for compile in (False, True)]
    return table(["20,000 x 1", *draws.REJECTED], rows)


def per_example_gradients(device):
    header = ["Job", "Batch gradient", "treevmap", "Loop", "Opacus, hooks", "Opacus, ghost"]
    return table([*header, "By hand"], [gradients.row(title) for title in gradients.JOBS])


def gradient_memory(device):
    rows = [gradients.memory_row(title) for title in gradients.JOBS if "clipped" in title]
    return table(["Job", "Batch gradient", "treevmap", "Ratio"], rows)


def uses_of_gradients(device):
    header = ["Job", "Batch gradient", "treevmap", "By hand", "Peak MiB", "Peak MiB by hand"]
    return table(header, attribution.rows(device))


def peak_memory(device):
    rows = []
    for job, title in memory.JOBS.items():
        peaks = [memory.peaks(job, device, mmap_threshold=on) for on in (True, False)]
        rows.append([title, *[f"{peak:.0f}" for pair in peaks for peak in pair]])
    header = ["Job", "treevmap", "torch.vmap"]
    return table([*header, "treevmap, default malloc", "torch.vmap, default malloc"], rows)


def automatic_size(device):
    _, clipped, examples = speed.clipping_job()
    gaussian, points, _ = speed.gaussian_job()
    cases = [
        ("clipped gradient sum", clipped, examples, "sum", (64, 256, 512, 1024)),
        ("Gaussian kernel sums", gaussian, points, None, (16, 32, 64, 128, 256, 512)),
        ("`sin` on 64x16", torch.sin, torch.randn(64, 16), None, (None,)),
    ]
    rows = []
    for title, func, x, reduce, sizes in cases:
        mapped = {
            size: treevmap.vmap(func, chunk_size=size, reduce=reduce) for size in (*sizes, "auto")
        }
        contenders = {size: functools.partial(run, x) for size, run in mapped.items()}
        timings = race(Workload(title, contenders, baseline="auto", tolerance=1e-3), device)
        auto, best = timings.pop("auto"), min(timings, key=lambda size: timings[size].median)
        ratio = f"**{auto.median / timings[best].median:.2f}**"
        rows.append([title, auto, f"{timings[best]} at {best or 'whole'}", ratio])
    rows += [gradients.size_row(title) for title in gradients.JOBS if "clipped" in title]
    return table(["Workload", '"auto"', "Best fixed size", "Time over the best"], rows)


def scaling(device):
    cases = {
        "leaves": lambda n: functools.partial(treevmap.vmap(lambda t: t), [torch.ones(2)] * n),
        "chunks": lambda n: functools.partial(
            treevmap.vmap(torch.sin, chunk_size=1), torch.ones(n)
        ),
    }
    rows = []
    for name, size in (("leaves", 100_000), ("chunks", 10_000)):
        runs = [cases[name](size // 10), cases[name](size)]
        gc.disable()  # as in timeit: a full collection depends on all that the process holds
        samples = [[seconds(run, 1, device) for run in runs] for _ in range(7)]
        gc.enable()
        small, large = (Timing(list(column)) for column in zip(*samples, strict=True))
        rows.append([f"{size:,} {name}", large, small, f"{large.median / small.median:.1f}"])
    return table(["Size", "Time", "Time at a tenth", "Ratio"], rows)


def two_ranks(device):
    rows = [
        [name, one, two, f"**{one.median / two.median:.2f}**"]
        for name, (one, two) in ranks.one_and_two().items()
    ]
    return table(["Workload", "One rank", "Two ranks", "Ratio"], rows)


def plot(device):
    from matplotlib.figure import Figure

    sizes, times, peaks = memory.SIZES, [], []
    with untouched(memory.sums_by_size, device) as timer:
        all_timings = [race(workload, device, timer) for workload in memory.sums_by_size()]
    for size, timings in zip(sizes, all_timings, strict=True):
        times.append([timing.median * 1e3 for timing in timings.values()])
        peaks.append(memory.peaks("sum", device, size))
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle("Summing (r @ w).tanh() over 8,192 examples")
    panels = zip(figure.subplots(1, 2), (times, peaks), ("time (ms)", "peak (MiB)"), strict=True)
    for axes, values, label in panels:
        axes.plot(sizes, values, "o-", label=['treevmap, reduce="sum"', "torch.vmap, then sum"])
        axes.set(xscale="log", xlabel="chunk_size", ylabel=label, ylim=(0, None))
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
    axes.legend()
    figure.savefig(DOCS / "chunk-size.png", dpi=100)
    return "![Time and peak memory against chunk size](chunk-size.png)"


def readme(device):
    rows = []
    for title, ratios in headline.speedups((DOCS / "performance.md").read_text()):
        (best, ratio), *others = ratios.items()
        rest = "; ".join(f"{name} {headline.factor(other)}" for name, other in others)
        rows.append(
            [title, best, f"**{headline.factor(ratio)}**" + " (a loss)" * (ratio < 1), rest]
        )
    return table(["Job", "Fastest alternative", "Against it", "Against others"], rows)


SECTIONS = [
    machine,
    compiled_loops,
    whole_jobs,
    against_torch,
    against_loop,
    bulk_draws,
    rejection_draws,
    per_example_gradients,
    gradient_memory,
    uses_of_gradients,
    peak_memory,
    automatic_size,
    scaling,
    two_ranks,
    plot,
    readme,
]


def main():
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("only", nargs="*", help=f"sections to run, of: {', '.join(sections)}")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.device != "cpu":  # a default device slows every torch call a little
        torch.set_default_device(arguments.device)
    start = time.perf_counter()
    for name in arguments.only or sections:
        torch.manual_seed(0)
        text = sections[name](arguments.device)
        print(f"\n{text}\n", flush=True)
        page = DOCS.parent / "README.md" if name == "readme" else DOCS / "performance.md"
        before, rest = page.read_text().split(opening := f"<!-- {name} -->\n")
        page.write_text(f"{before}{opening}{text}\n{rest[rest.index('<!-- end -->') :]}")
    print(f"Done in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
