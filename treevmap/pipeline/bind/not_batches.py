"""Arguments that hold examples one by one. They are for `map_over`, and `vmap` says so."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, Dataset

from treevmap.core.errors import Problem
from treevmap.core.spec import TreeSpec
from treevmap.runtime.frame import is_in_call
from treevmap.tree.search import holds_data
from treevmap.tree.spec import Node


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


def refuse_loader(value: object) -> None:
    if isinstance(value, DataLoader):
        raise Problem(f"is a {type(value).__name__}, which is no batch. {advice_for(value)}")


def without_item_access(spec: TreeSpec) -> TreeSpec:
    """A Dataset maps field by field. Indexing its example would then index within that example."""
    if type(spec) is not Node or not issubclass(spec.cls, Dataset):
        return spec
    return _GuardedDataset(spec.container, spec.cls, spec.meta, spec.keys, spec.parts, spec.dim)


class _GuardedDataset(Node):
    __slots__ = ()

    def unflatten(self, leaves: Sequence[object], size: int | None = None) -> object:
        dataset = super().unflatten(leaves, size)
        if is_in_call():
            object.__setattr__(dataset, "__class__", _guarded(self.cls))
        return dataset


@functools.lru_cache(maxsize=64)
def _guarded(cls: Any) -> type:
    def guard(method: Callable[..., object]) -> Callable[..., object]:
        def guarded(self: object, *args: object) -> object:
            if is_in_call():
                raise Problem(f"a {cls.__name__} is no batch. {advice_for(self)}")
            return method(self, *args)

        return guarded

    names = [name for name in ("__getitem__", "__iter__") if hasattr(cls, name)]
    methods = {name: guard(getattr(cls, name)) for name in names}
    return type(cls)(cls.__name__, (cls,), {"__slots__": (), **methods})  # type: ignore[no-any-return]
