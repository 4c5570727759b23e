"""Makes `x[i]` with a mapped scalar `i` act as the view that it is in a loop.

A batch can only get a copy. So after each write to the copy or to `x`, the other one is updated.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treevmap.compat.dispatch import written_by
from treevmap.compat.operators import Op, aten_names, aten_op
from treevmap.compat.tensors import (
    has_no_views,
    is_held_only_by_python,
    requires_grad,
    storage_key,
    take_place,
)
from treevmap.compat.transforms import current_level, is_wrapped, vmap_levels, watch_top_level
from treevmap.core.frame import current_frame
from treevmap.core.installs import LOOKUPS
from treevmap.core.level import Level
from treevmap.core.switches import ON_DEMAND, add_switched_kernel, switch_on
from treevmap.watch.storages import tensors_among

_SHARED = (
    "vmap: the function writes to x[i], where i is a mapped scalar and all examples share x. In a "
    'loop that changes x. Write to x[i].clone(), or use mode="auto".'
)


@dataclass(slots=True, eq=False)
class Lookup:
    """`copy` holds `base.permute(order)[indices]`. User code gets only views of `copy`."""

    base: Tensor
    order: list[int]
    indices: Sequence[Tensor]
    copy: Tensor
    # If the lookup was made in an inner transform: tests whether that transform is still running.
    is_running: Callable[[], bool] | None = None

    def is_used(self) -> bool:
        return not has_no_views(self.copy) and (self.is_running is None or self.is_running())

    def can_write_base(self) -> bool:
        base, copy, *_ = self._remaining()
        return {*vmap_levels(copy)} <= {*vmap_levels(base)}

    def is_base_unreachable(self) -> bool:
        is_named = sys.getrefcount(self.base) > 2  # this field and the argument make 2
        return not (is_named or is_wrapped(self.base)) and is_held_only_by_python(self.base)

    def _remaining(self) -> list[Tensor]:
        tensors = [self.base, self.copy, *self.indices]
        for level in _levels():
            tensors = [*map(level.remaining, tensors)]
        return tensors

    def update(self, from_copy: bool) -> None:
        base, copy, *indices = self._remaining()
        if from_copy:
            base.permute(self.order).index_put_(tuple(indices), copy)
        else:
            copy.copy_(torch.ops.aten.index(base.permute(self.order), indices))


class Lookups:
    """The lookups of one level, each listed under the storage of its base and that of its copy."""

    def __init__(self) -> None:
        self.by_storage: dict[int | None, list[Lookup]] = {}
        self.count, self.next_sweep = 0, 1

    def add(self, lookup: Lookup) -> None:
        if self.count >= self.next_sweep:  # unused ones would keep their tensors in memory
            self.sweep()
        self._file(lookup)

    def sweep(self) -> None:
        found = {id(lookup): lookup for held in self.by_storage.values() for lookup in held}
        self.by_storage, self.count = {}, 0
        for lookup in filter(Lookup.is_used, found.values()):
            self._file(lookup)
        self.next_sweep = 2 * self.count

    def _file(self, lookup: Lookup) -> None:
        self.count += 1
        for tensor in (lookup.base, lookup.copy):
            self.by_storage.setdefault(storage_key(tensor), []).append(lookup)


def _levels() -> Iterator[Level]:
    level = current_frame().level
    while level is not None:
        yield level
        level = level.outer


def follow(lookup: Lookup) -> None:
    level = current_frame().level
    if level is None or storage_key(lookup.base) is None or storage_key(lookup.copy) is None:
        return
    LOOKUPS.install()
    switch_on(ON_DEMAND, level.switched)
    if (current_level() or 0) != level.number:
        lookup.is_running = watch_top_level()
    level.lookups = level.lookups or Lookups()
    level.lookups.add(lookup)


def _reached_from(key: int | None, last: Lookup | None = None) -> Iterator[tuple[Lookup, bool]]:
    """The lookups that a write to storage `key` affects, in order, each with its `from_copy`.

    `from_copy` is True if the write reaches the lookup's copy first, and False if its base.
    """
    for level in _levels():
        for lookup in level.lookups.by_storage.get(key, ()) if level.lookups else ():
            if lookup is last or not lookup.is_used():
                continue
            from_copy = storage_key(lookup.copy) == key
            if not (from_copy and lookup.is_base_unreachable()):
                yield lookup, from_copy
                other = storage_key(lookup.base if from_copy else lookup.copy)
                yield from _reached_from(other, lookup)


def with_aliases(targets: list[Tensor]) -> list[Tensor]:
    """`targets`, and the bases and copies of lookups that a write to them would also update."""
    if not any(level.lookups for level in _levels()):
        return targets
    steps = [step for target in targets for step in _reached_from(storage_key(target))]
    return targets + [lookup.base if from_copy else lookup.copy for lookup, from_copy in steps]


def replace_tensor(tensor: Tensor, other: Tensor) -> None:
    """`take_place`, for a tensor that may be the base of a lookup."""
    take_place(tensor, other)
    for level in _levels():
        if level.lookups:
            level.lookups.sweep()


def change_view(tensor: Tensor, view: Tensor) -> None:
    """Replace `tensor` in place by `view`, a view of it. Its lookups keep the earlier layout."""
    take_place(tensor, view)  # the two swap, so `view` now has the earlier layout
    for level in _levels():
        for lookup in level.lookups.by_storage.get(storage_key(view), ()) if level.lookups else ():
            if lookup.base is tensor:
                lookup.base = view


def _write(op: Op, *args: Any, **kwargs: Any) -> Any:
    targets = tensors_among(written_by(op, args, kwargs))
    steps = [step for target in targets for step in _reached_from(storage_key(target))]
    if not all(lookup.can_write_base() for lookup, from_copy in steps if from_copy):
        raise RuntimeError(_SHARED)
    result = op(*args, **kwargs)
    if steps:
        with torch.set_grad_enabled(torch.is_grad_enabled() and any(map(requires_grad, targets))):
            for lookup, from_copy in steps:
                lookup.update(from_copy)
    return result


@LOOKUPS.part
def _add_kernels() -> None:
    names = [name for name in aten_names() if name.partition(".")[0].endswith("_")]
    for op in filter(None, map(aten_op, [*names, "batch_norm", "instance_norm"])):
        if torch.Tag.inplace_view not in op.tags:
            add_switched_kernel(LOOKUPS, op, ON_DEMAND, _write)
