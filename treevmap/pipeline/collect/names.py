"""Finds the reduction that an entry of `reduce` asks for."""

from torch import Tensor

from treevmap.core.output import TopK
from treevmap.pipeline.collect.extremes import ArgMax, ArgMin, Largest, Smallest
from treevmap.pipeline.collect.reductions import LogSumExp, Max, Mean, Min, Reduction, Sum, Variance

REDUCTIONS: dict[str, type[Reduction]] = {
    kind.name: kind for kind in (Sum, Mean, Max, Min, LogSumExp, Variance, ArgMax, ArgMin)
}


def reduced(how: str | TopK, rows: Tensor) -> Reduction:
    """The state for rows that lie along dim 0."""
    if isinstance(how, TopK):
        return (Largest if how.largest else Smallest).of_best(rows, how.k)
    return REDUCTIONS[how].of_rows(rows)
