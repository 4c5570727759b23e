"""Times the contenders of one workload against each other."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

ROUNDS = 9
SAMPLE_SECONDS = 0.05  # short calls repeat until a sample takes this long
SECONDS_EACH = 3.0  # slow contenders get fewer rounds, but at least three


@dataclass
class Workload:
    title: str
    contenders: dict[str, Callable[[], Any]]
    baseline: str = "torch.vmap"
    tolerance: float = 1e-4


@dataclass
class Timing:
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the interquartile range, relative to the median."""
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / 2 / self.median

    def __str__(self) -> str:
        scale, unit = (1e6, "µs") if self.median < 1e-3 else (1e3, "ms")
        value = self.median * scale
        return f"{value:.{0 if value >= 100 else 1}f} {unit} ±{self.spread:.0%}"


def comparable(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [comparable(item) for item in value]
    return (value if isinstance(value, torch.Tensor) else torch.tensor(value.tolist())).cpu()


def seconds(run: Callable[[], Any], repeats: int, device: str) -> float:
    synchronize = (lambda: None) if device == "cpu" else torch.accelerator.synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize()
    return (time.perf_counter() - start) / repeats


def race(workload: Workload, device: str, untouched: Any = None) -> dict[str, Timing]:
    """Check that all contenders agree, then time them in interleaved rounds.

    Those that are named after torch.vmap are timed by `untouched`.
    """

    def time_of(name: str, repeats: int) -> float:
        if str(name).endswith("torch.vmap"):
            return untouched(workload.title, name, repeats)
        return seconds(workload.contenders[name], repeats, device)

    want = comparable(workload.contenders[workload.baseline]())
    tolerance = {"rtol": workload.tolerance, "atol": workload.tolerance}
    estimates = {}
    for name, run in workload.contenders.items():
        torch.testing.assert_close(comparable(run()), want, **tolerance)
        estimates[name] = min(time_of(name, 1) for _ in range(1 + str(name).endswith("torch.vmap")))
    del want
    timings = {name: Timing() for name in workload.contenders}
    for number in range(ROUNDS):
        for name in workload.contenders:
            if number < 3 or number * estimates[name] < SECONDS_EACH:
                repeats = max(1, round(SAMPLE_SECONDS / estimates[name]))
                timings[name].samples.append(time_of(name, repeats))
    return timings
