"""Each rank runs its share of the batch, and all get the whole result."""

import weakref
from collections.abc import Sequence

from treevmap.compat.dtensors import is_sharded_along
from treevmap.compat.transforms import current_level
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.pipeline.bind.function import bind
from treevmap.pipeline.collect.collector import Collector
from treevmap.ranks.collectives import Ranks, process_group
from treevmap.ranks.exchange import exchange, summary
from treevmap.ranks.guard import check_output, read_only
from treevmap.ranks.seeds import check_generators, seeded, states_to_share
from treevmap.runner import Runner
from treevmap.tree.search import tensors_in


class OnRanks:
    """Each stage runs in `ranks.round()`, so that an error on one rank is raised on all."""

    def __init__(self, group: object) -> None:
        # A group that outlives destroy_process_group keeps its threads, which can abort at exit.
        self.group = weakref.ref(process_group(group))

    def __call__(self, mapped: Runner, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if (group := self.group()) is None:
            raise Problem("its process group was destroyed. Call vmap again with a live one.")
        devices = (tensor.device for tensor in tensors_in((args, kwargs)))
        device = next((d for d in devices if d.type not in ("cpu", "meta")), None)
        ranks, binding = Ranks(group, device), mapped.options.binding
        randomness = binding.randomness if binding.seed is None else "error"  # torch's, that is
        with ranks.round() as start:
            if current_level() is not None:
                raise Problem("group= cannot be used inside another vmap or torch.func transform.")
            program = bind(mapped.func, args, kwargs, binding)
            _refuse_shards(program)
            collector = mapped.collector(program, Rows(0, program.size))
            start.send((program.size, states_to_share(ranks, randomness)))
        if len(set(sizes := [size for size, _ in start.received])) > 1:
            raise Problem(
                f"the ranks disagree on the batch size: {sizes}, in rank order. Every rank must "
                "pass the whole batch, and treevmap picks its share."
            )
        shares = ranks.shares(program.size)
        # A rank without a share repeats the first example, only to learn the output's structure.
        rows = shares[ranks.rank] if shares[ranks.rank].count else shares[0]
        with ranks.round() as work:
            with seeded(ranks, randomness, start.received[0][1]) as digests:
                local = _run_share(mapped, program, rows, (mapped.func, args, kwargs))
            work.send((digests, summary(local)))
        check_generators([digests for digests, _ in work.received])
        whole = exchange(ranks, shares, local, [found for _, found in work.received])
        if mapped.options.out is None:
            return whole.unflatten()
        with ranks.round():  # out= may be wrong on one rank only
            collector.add(whole)
        return collector.result()


def _refuse_shards(program: Program) -> None:
    for index, source in enumerate(program.sources):
        if is_sharded_along(source.tensors()[0], source.dim):
            text = "is a sharded DTensor, which is mapped shard by shard. Leave out group=."
            raise Problem(text, path=program.function.path_of(index))


def _run_share(mapped: Runner, program: Program, rows: Rows, held: object) -> ChunkOutput:
    collector = Collector(rows)

    def deliver(output: ChunkOutput) -> None:
        check_output(output)
        collector.add(output)

    with read_only(program, held) as guarded:
        mapped.run(guarded, rows, deliver)
    output = collector.output()
    return output
