"""The reductions by the names that `reduce` gives them. They are strings, like "sum"."""

from torch import Tensor

from treevmap.pipeline.collect.extremes import ArgMax, ArgMin, Largest, Smallest
from treevmap.pipeline.collect.reductions import LogSumExp, Max, Mean, Min, Reduction, Sum, Variance

REDUCTIONS: dict[str, type[Reduction]] = {
    kind.name: kind for kind in (Sum, Mean, Max, Min, LogSumExp, Variance, ArgMax, ArgMin)
}


def name_of_topk(k: int, largest: bool) -> str:
    return f"topk({k}, largest={largest})"


def is_topk(name: object) -> bool:
    return type(name) is str and name.startswith("topk(") and name.endswith(("True)", "False)"))


def kind_named(name: str) -> type[Reduction]:
    return REDUCTIONS.get(name) or (Largest if name.endswith("True)") else Smallest)


def reduced(name: str, rows: Tensor) -> Reduction:
    """The state for rows that lie along dim 0."""
    if issubclass(kind := kind_named(name), Largest):
        return kind.of_best(rows, int(name.removeprefix("topk(").partition(",")[0]))
    return kind.of_rows(rows)
