"""`group=`: each rank has the whole batch, runs a share of it, and gets the whole result."""

import weakref
from collections.abc import Sequence

from treevmap.compat.dtensors import is_sharded_along
from treevmap.compat.transforms import current_level
from treevmap.containers.search import tensors_in
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.pipeline.bind.function import bind
from treevmap.ranks.collectives import Ranks, process_group
from treevmap.ranks.driver import BatchPlacement, call_on_ranks
from treevmap.ranks.exchange import MatchedLeaf
from treevmap.ranks.guard import refuse_gradients
from treevmap.runner import Runner


class OnRanks:
    """Makes the calls of a function that was mapped with `group=`."""

    def __init__(self, group: object) -> None:
        # Hold it weakly: a group that outlives destroy_process_group keeps its threads, which can
        # abort the process at exit.
        self.group = weakref.ref(process_group(group))

    def __call__(self, runner: Runner, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if (group := self.group()) is None:
            raise Problem("its process group was destroyed. Call vmap again with a live one.")
        devices = (tensor.device for tensor in tensors_in((args, kwargs)))
        device = next((d for d in devices if d.type not in ("cpu", "meta")), None)
        return call_on_ranks(WholeBatch(Ranks(group, device), runner, args, kwargs))


class WholeBatch(BatchPlacement):
    gathers_rows = True
    size_remedy = "Every rank must pass the whole batch, and treevmap picks its share."

    def checked_program(self) -> Program:
        if current_level() is not None:
            raise Problem("group= cannot be used inside another vmap or torch.func transform.")
        program = bind(self.runner.func, self.args, self.kwargs, self.runner.options.binding)
        for index, source in enumerate(program.sources):
            if is_sharded_along(source.tensors()[0], source.dim):
                text = "is a sharded DTensor, which is mapped shard by shard. Leave out group=."
                raise Problem(text, path=program.function.path_of(index))
        self.collector = self.runner.collector(program, Rows(0, program.size))  # it checks out=
        return program

    def shares(self, size: int) -> list[Rows]:
        each, extra = divmod(size, self.ranks.count)
        return [Rows(r * each + min(r, extra), each + (r < extra)) for r in range(self.ranks.count)]

    def check_chunk(self, output: ChunkOutput) -> None:
        for index in range(len(output.leaves)):
            refuse_gradients(output, index)

    def result(
        self, whole: ChunkOutput, leaves: Sequence[MatchedLeaf], reports: Sequence[None]
    ) -> object:
        if self.runner.options.out is None:
            return whole.unflatten()
        with self.ranks.round():  # out= may be wrong on one rank only
            self.collector.add(whole)
        return self.collector.result()
