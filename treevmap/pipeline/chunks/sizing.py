"""Automatic chunk sizes: a memory budget, or "auto"."""

import logging
import math
import re
from typing import NamedTuple

import torch

from treevmap.compat.devices import autocast_is_on
from treevmap.compat.transforms import physical
from treevmap.compat.wording import is_out_of_memory
from treevmap.core.backoff import Backoff, remember
from treevmap.core.errors import MemoryBudgetWarning, Problem
from treevmap.core.lines import warn_user
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program, Source
from treevmap.pipeline.chunks.job import Job
from treevmap.pipeline.chunks.meter import Cost, Meter, free_memory
from treevmap.watch.writes import WriteTracker

log = logging.getLogger("treevmap")

_MIB = 1 << 20
_CACHE_BYTES = 18 * _MIB  # a working set that stays in a CPU's last-level cache
_AMORTIZED = 6
_BYTES_PER_OP = 96 << 10
_ALWAYS_FREE = 64 * _MIB  # assume that this much is free: asking the system is slow
_SMALL = _MIB
_SECOND_PROBE = 4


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


class Budget(NamedTuple):
    limit: int | None  # in bytes, or None for "auto"


Signature = tuple[object, ...]


def _signature(program: Program) -> Signature:
    """What a chunk's memory depends on, as far as the arguments show. It holds no user object."""
    parts = [torch.is_grad_enabled(), autocast_is_on(), *program.function.settings()]
    for source in program.sources:
        tensor = source.tensors()[0]
        if tensor.is_nested:  # its rows have no common shape
            parts.append((tensor.dim(), tensor.dtype, tensor.device, tensor.requires_grad))
            continue
        shape = [0, *tensor.shape] if source.gathers else [*tensor.shape]
        # Leave out the batch size, but count the size of any outer maps.
        shape[source.dim] = physical(tensor).numel() // max(1, tensor.numel())
        parts.append((*shape, tensor.dtype, tensor.device, tensor.requires_grad))
    for tensor in program.function.shared_tensors():
        parts.append((physical(tensor).shape, tensor.dtype, tensor.requires_grad))
    return tuple(parts)


class Sizer:
    """Belongs to one mapped function, and remembers the cost of each input signature."""

    def __init__(self, budget: Budget, scale: int = 1) -> None:
        self.budget = budget.limit
        self.scale = scale  # multiplies measured costs, to leave room for later work like backward
        self.costs: dict[Signature, Cost] = {}
        self.ceilings = Backoff(shortest=1)  # caps on the chunk size, set on running out of memory
        self.small: dict[Signature, int] = {}
        self.warned = False

    def is_small(self, program: Program) -> bool:
        """Whether the whole batch is known to be so small that planning chunks would not pay."""
        return 0 < program.size <= self.small.get(_signature(program), 0)

    def run(self, job: Job, execute: Executor, eager: Executor) -> None:
        """`eager` is `execute` without compilation, which would hide the allocations."""
        program = job.program
        signature = _signature(program)
        cost = self.costs.get(signature) or self._learn(job, eager, signature)
        size, ceilings = min(self._size(cost, program), job.rows.count), self.ceilings.setbacks
        before, ceiling = ceilings.get(signature), self.ceilings.begin_call(signature)
        size = size if ceiling is None else min(size, ceiling)
        title = program.function.title()
        log.debug("%s: chunks of %d examples, %.1f MiB each", title, size, cost.of(size) / _MIB)
        while job.left:
            size = self._advance(job, execute, size, job.left, signature)
        if ceiling is None and ceilings.get(signature) is before:  # the shortage is over
            ceilings.pop(signature, None)
        if signature in self.costs and signature not in ceilings:
            small = cost.largest_size(min(_SMALL, self.budget or _SMALL))
            remember(self.small, signature, small)

    def _learn(self, job: Job, eager: Executor, signature: Signature) -> Cost:
        """Measure the cost on two small chunks. They are real work, and their results are kept."""
        meters: list[tuple[Meter, int]] = []
        gathered = [source.tensors()[0] for source in job.program.sources if source.gathers]
        copied_each = sum(tensor.numel() * tensor.element_size() for tensor in gathered)

        def measured(program: Program, chunk: Chunk) -> ChunkOutput:
            with Meter(chunk.tensors) as meter:
                output = eager(program, chunk)
            meters.append((meter, chunk.rows.count))
            return output

        self._advance(job, measured, 1, 1, signature)
        cost = meters[0][0].cost(1, copied_each, None)
        size = min(self._size(cost, job.program), _SECOND_PROBE, job.left)
        if size > 1:
            self._advance(job, measured, size, size, signature)
            cost = meters[-1][0].cost(meters[-1][1], copied_each, meters[0])
        if size > 1 or job.left > 1:  # else the batch was too small to learn from
            remember(self.costs, signature, cost)
        return cost

    def _size(self, cost: Cost, program: Program) -> int:
        if self.budget is None:
            return max(1, self._fast_size(cost, program))
        size = cost.largest_size(self.budget / self.scale)
        if size < 1 and not self.warned:
            self.warned = True
            warn_user(
                MemoryBudgetWarning(
                    f"{program.function.title()}: one example needs "
                    f"{cost.of(1) * self.scale / _MIB:.3g} MiB, which is over the budget of "
                    f"{self.budget / _MIB:.3g} MiB. Running one example at a time."
                )
            )
        return max(1, size)

    def _fast_size(self, cost: Cost, program: Program) -> int:
        device, size = cost.device, program.size
        if device.type == "cpu":
            # Each chunk pays again for fixed work, for reading weights and for calling each op.
            # Keep that overhead a small share of the work, even if the chunk outgrows the cache.
            fixed = cost.of(0)
            repeated = _AMORTIZED * (fixed + cost.shared_reads) + _BYTES_PER_OP * cost.ops
            size = min(size, cost.largest_size(fixed + max(_CACHE_BYTES, repeated)))
            size = math.ceil(program.size / math.ceil(program.size / max(1, size)))  # even chunks
        if cost.of(size) > _ALWAYS_FREE:
            size = min(size, cost.largest_size(free_memory(device) / 2 / self.scale))
        return size

    def _advance(
        self, job: Job, execute: Executor, size: int, count: int, signature: Signature
    ) -> int:
        """Run `count` more rows. On running out of memory, stop and return half the size."""
        shared = job.program.function.shared_tensors()
        stop = job.left - count
        spoiled: int | None = None  # `job.left` when the last chunk that is unsafe to retry began

        def guarded(program: Program, chunk: Chunk) -> ChunkOutput:
            nonlocal spoiled
            tracker, spoiled = WriteTracker([*chunk.tensors, *shared]), job.left
            try:
                return execute(program, chunk)
            except Exception as error:
                if is_out_of_memory(error) and chunk.rows.count > 1:
                    writes = signature in self.costs and self.costs[signature].writes
                    if not writes and not tracker.written():
                        spoiled = None
                    else:
                        error.add_note(
                            "treevmap did not retry with a smaller chunk, as the function had "
                            "already written to an input. Give a smaller chunk_size."
                        )
                raise

        try:
            job.advance(guarded, size, count, wants_copy=_hides_writes)
        except Exception as error:  # from the function, or from stacking a chunk for it
            size = min(size, job.left - stop) // 2
            if spoiled == job.left or not size or not is_out_of_memory(error):
                raise
            self.ceilings.note(signature, size)
            log.debug("%s: out of memory, now chunks of %d", job.program.function.title(), size)
        return size


def _hides_writes(source: Source) -> bool:
    return source.tensors()[0].is_inference()
