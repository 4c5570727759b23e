"""Automatic chunk sizes: a memory budget, or "auto"."""

import logging
import re
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.chunks.job import Job, Runner
from treevmap.chunks.machine import free_memory
from treevmap.chunks.meter import Cost, Meter
from treevmap.errors import MemoryBudgetWarning, Problem, is_out_of_memory, title_of, warn_user
from treevmap.internals import autocast_is_on, physical, version
from treevmap.tree.inputs import Batch
from treevmap.tree.members import Column
from treevmap.tree.piece import Piece

log = logging.getLogger("treevmap")

_MIB = 1 << 20
_CACHE_BYTES = 18 * _MIB  # a working set that stays in a CPU's last-level cache
_ALWAYS_FREE = 64 * _MIB  # below this, asking the system costs more than it is worth
_SMALL = _MIB
_SECOND_PROBE = 4
_REMEMBERED_SIGNATURES = 64


def parse_budget(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b\s*", text.lower())
    if match is not None:
        number, prefix, is_binary = match.groups()
        budget = int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " "))
        if budget > 0:
            return budget
    raise Problem(
        f'chunk_size={text!r} is not a size. Give a number of examples as an int, "auto", or a '
        'memory budget such as "500MB" or "2GiB".'
    )


def _signature(batch: Batch) -> tuple[Any, ...]:
    """What a chunk's memory depends on, as far as the arguments show. It holds no user object."""
    parts: list[Any] = [torch.is_grad_enabled(), autocast_is_on(), *batch.settings()]
    for leaf, dim in zip(batch.leaves, batch.dims, strict=True):
        shape, tensor = [*leaf.shape], leaf.tensors[0] if type(leaf) is Column else leaf
        # In place of the batch size goes the size of any outer maps.
        shape[dim] = physical(tensor).numel() // max(1, tensor.numel())
        parts.append((*shape, tensor.dtype, tensor.device, tensor.requires_grad))
    for tensor in batch.shared_tensors():
        parts.append((physical(tensor).shape, tensor.dtype, tensor.requires_grad))
    return tuple(parts)


class Sizer:
    """Belongs to one mapped function, and remembers the cost of each input signature."""

    def __init__(self, budget: int | None, scale: int = 1) -> None:
        self.budget = budget  # None for "auto"
        self.scale = scale  # for work that comes later and cannot be measured now
        self.costs: dict[Any, Cost] = {}
        self.ceilings: dict[Any, int] = {}  # sizes learned by running out of memory
        self.small: dict[Any, int] = {}
        self.warned = False
        self.lock = threading.Lock()

    def is_small(self, batch: Batch) -> bool:
        """Whether the whole batch is known to need so little that planning would be the cost."""
        return 0 < batch.size <= self.small.get(_signature(batch), 0)

    def run(self, job: Job, run: Runner, probe: Runner) -> None:
        """`probe` is `run` without compilation, which would hide the allocations."""
        batch = job.batch
        if not job.rows:
            job.advance(run, 1)
            return
        signature = _signature(batch)
        cost = self.costs.get(signature) or self._learn(job, probe, signature)
        size = min(self._size(cost, batch), self.ceilings.get(signature, len(job.rows)))
        log.debug("%s: chunks of %d examples, %.1f MiB each", job, size, cost.of(size) / _MIB)
        while job.left:
            size = self._advance(job, run, size, job.left, signature)
        if signature in self.costs and signature not in self.ceilings:
            small = cost.largest_size(min(_SMALL, self.budget or _SMALL))
            self._remember(self.small, signature, small)

    def _learn(self, job: Job, probe: Runner, signature: Any) -> Cost:
        """Measure the first two chunks, which are small and whose results count."""
        batch = job.batch
        meters: list[tuple[Meter, int]] = []
        columns = [leaf.tensors[0] for leaf in batch.leaves if type(leaf) is Column]
        copied_each = sum(tensor.numel() * tensor.element_size() for tensor in columns)

        def measured(tensors: list[Tensor], rows: Sequence[int]) -> Piece:
            with Meter(tensors) as meter:
                piece = probe(tensors, rows)
            meters.append((meter, len(rows)))
            return piece

        self._advance(job, measured, 1, 1, signature)
        cost = meters[0][0].cost(1, copied_each, None)
        size = min(self._size(cost, batch), _SECOND_PROBE, job.left)
        if size > 1:
            self._advance(job, measured, size, size, signature)
            cost = meters[-1][0].cost(meters[-1][1], copied_each, meters[0])
        if size > 1 or job.left > 1:  # else the batch was too small to learn from
            self._remember(self.costs, signature, cost)
        return cost

    def _remember(self, table: dict[Any, Any], signature: Any, value: Any) -> None:
        with self.lock:
            if signature not in table and len(table) >= _REMEMBERED_SIGNATURES:
                del table[next(iter(table))]
            table[signature] = value

    def _size(self, cost: Cost, batch: Batch) -> int:
        if self.budget is None:
            return max(1, self._fast_size(cost, batch))
        size = cost.largest_size(self.budget / self.scale)
        if size < 1 and not self.warned:
            self.warned = True
            warn_user(
                MemoryBudgetWarning(
                    f"{title_of(batch.func)}: one example needs "
                    f"{cost.of(1) * self.scale / _MIB:.3g} MiB, which is over the budget of "
                    f"{self.budget / _MIB:.3g} MiB. Running one example at a time."
                )
            )
        return max(1, size)

    def _fast_size(self, cost: Cost, batch: Batch) -> int:
        device, size = cost.device, batch.size
        if device.type == "cpu":
            # Each chunk pays again for fixed work and for reading weights: keep that a small part.
            fixed = cost.of(0)
            size = min(
                size, cost.largest_size(fixed + max(_CACHE_BYTES, 4 * (fixed + cost.shared_reads)))
            )
        if cost.of(size) > _ALWAYS_FREE:
            size = min(size, cost.largest_size(free_memory(device) / 2 / self.scale))
        return size

    def _advance(self, job: Job, run: Runner, size: int, count: int, signature: Any) -> int:
        """Run `count` more rows. On running out of memory, stop and return half the size."""
        shared = job.batch.shared_tensors()
        failed: list[int] = []

        def guarded(tensors: list[Tensor], rows: Sequence[int]) -> Piece:
            before = [version(tensor) for tensor in (*tensors, *shared)]
            try:
                return run(tensors, rows)
            except Exception as error:
                if is_out_of_memory(error) and len(rows) > 1:
                    writes = signature in self.costs and self.costs[signature].writes
                    if not writes and before == [version(tensor) for tensor in (*tensors, *shared)]:
                        failed.append(len(rows))
                    else:
                        error.add_note(
                            "treevmap did not retry with a smaller chunk, as the function had "
                            "already written to an input. Give a smaller chunk_size."
                        )
                raise

        try:
            job.advance(guarded, size, count, private=Tensor.is_inference)
        except Exception:
            if not failed:
                raise
            size = failed[0] // 2
            self._remember(self.ceilings, signature, size)
            log.debug("%s: out of memory, now chunks of %d examples", job, size)
        return size
