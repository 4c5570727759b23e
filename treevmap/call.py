"""The way of a call: flatten, plan chunks, run them, collect, rebuild."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_compiling

from treevmap.chunks.collect import Collector
from treevmap.chunks.job import Job
from treevmap.chunks.ranks import run_on_ranks
from treevmap.chunks.target import Target
from treevmap.errors import Problem, title_of
from treevmap.internals import break_graph, dynamo_is_waiting
from treevmap.options import Options
from treevmap.runners.choose import Runners
from treevmap.runners.vectorized import vectorize
from treevmap.tree.arguments import read_arguments
from treevmap.tree.inputs import Batch

_LOOP_CHUNK = 256  # examples whose outputs a loop holds before they join the result


def call(options: Options, runners: Runners, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:  # a graph break in a try block makes Dynamo give up this whole frame
        if is_compiling():
            if options.needs_eager:
                break_graph()
        elif dynamo_is_waiting():
            return torch.compiler.disable(call)(options, runners, args, kwargs)
        if options.group is not None:
            return run_on_ranks(
                options.group,
                options.randomness,
                lambda: (batch := _flatten(options, args, kwargs), _collector(options, batch)),
                lambda job: _run(options, runners, job),
            )
        batch = _flatten(options, args, kwargs)
        if options.is_plain and _is_one_chunk(options, batch):  # nothing to split or collect
            return vectorize(options, batch, batch.leaves, batch.size).build(batch.size)
        collector = _collector(options, batch)
        _run(options, runners, Job(batch, range(batch.size), collector))
        return collector.result()
    except Problem as problem:
        raise problem.public(title_of(options.func)) from problem.__cause__


def _flatten(options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    batch = Batch(options.func, kwargs, options.compiler is not None, options.mode != "loop")
    read_arguments(batch, args, options.in_dims)
    batch.measure(options.batch_size)
    return batch


def _is_one_chunk(options: Options, batch: Batch) -> bool:
    if batch.stacks:
        return False
    if options.sizer is not None:
        return options.sizer.is_small(batch)
    return options.chunk_size is None or batch.size <= options.chunk_size


def _collector(options: Options, batch: Batch) -> Collector:
    return Collector(batch.size) if options.out is None else Target(options.out, batch)


def _run(options: Options, runners: Runners, job: Job) -> None:
    size = _chunk_size(options, len(job.rows))
    run, eager = runners.for_call(job.batch, options.sizer is not None or size < len(job.rows))
    with contextlib.nullcontext() if options.progress is False else _progress(options, job):
        if options.sizer is None:
            job.advance(run, size)
        else:
            options.sizer.run(job, run, eager)


def _chunk_size(options: Options, rows: int) -> int:
    if options.randomness == "same" and is_compiling():
        return max(1, rows)  # a trace cannot rewind a generator between chunks
    if options.chunk_size is not None:
        return options.chunk_size
    if options.mode == "loop":
        streams = options.reduces or options.out is not None or options.progress is not False
        return 1 if streams else _LOOP_CHUNK
    return max(1, rows)


@contextlib.contextmanager
def _progress(options: Options, job: Job) -> Iterator[None]:
    from tqdm.auto import tqdm

    label = options.progress if isinstance(options.progress, str) else None
    with tqdm(total=len(job.rows), desc=label, unit="example") as bar:
        job.on_rows = bar.update
        yield
