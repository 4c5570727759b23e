"""Points the user to `map_over` when `vmap` gets a dataset, a loader or a list of examples."""

from collections.abc import Iterator, Sequence

from torch.utils.data import DataLoader, Dataset

from treevmap.containers.dims import Dims
from treevmap.containers.search import holds_data
from treevmap.core.errors import Problem


def advice_for(value: object) -> str | None:
    """What to do with `value`, if it looks like a collection of examples."""
    name = type(value).__name__
    if isinstance(value, DataLoader):
        return f"To map over the examples of a {name}, use treevmap.map_over(..., batched=True)."
    is_list = type(value) is list and len(value) > 1 and len({*map(type, value)}) == 1
    if isinstance(value, (Dataset, Iterator)) or (is_list and holds_data(value[0])):  # type: ignore[index]
        return f"To map over the items of a {name}, use treevmap.map_over(func, items)."
    return None


def advise(problem: Problem, arguments: Sequence[object]) -> None:
    advice = next(filter(None, map(advice_for, arguments)), None)
    if advice is not None and "map_over" not in problem.text:
        problem.text += ("\n" if "\n" in problem.text else " ") + advice


def refuse_dataset(value: object, dim: Dims) -> None:
    """Refuse a Dataset or DataLoader: once mapped, `dataset[i]` would index within one example.

    A Dataset is allowed if `dim` names its fields one by one, since that is deliberate.
    """
    if isinstance(value, DataLoader) or (isinstance(value, Dataset) and type(dim) is int):
        raise Problem(f"is a {type(value).__name__}, which is no batch. {advice_for(value)}")
