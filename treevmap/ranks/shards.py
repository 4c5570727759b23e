"""Maps a DTensor that is sharded along the mapped dim: each rank runs the rows that it holds."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from treevmap.compat.transforms import current_level, forward_ad_is_on
from treevmap.containers.flatten import flatten
from treevmap.containers.search import is_tensor, tensors_in
from treevmap.containers.spec import Constant
from treevmap.core.errors import Problem
from treevmap.core.frame import frame_with
from treevmap.core.output import ChunkOutput, PerRow, Stacked
from treevmap.core.program import Program
from treevmap.core.rows import Rows
from treevmap.pipeline.bind.function import BoundFunction, bind
from treevmap.pipeline.chunks.sources import Dense, Sources
from treevmap.pipeline.collect.reductions import Reduction
from treevmap.pipeline.out import Buffers
from treevmap.ranks.backward import Uses, tied, trainable_in, used_anywhere, used_by, uses_of
from treevmap.ranks.collectives import Ranks
from treevmap.ranks.driver import BatchPlacement
from treevmap.ranks.exchange import MatchedLeaf
from treevmap.ranks.guard import refuse_gradients, refused_write
from treevmap.ranks.local import (
    Local,
    LocalArguments,
    Locals,
    Shifted,
    as_dtensor,
    describe,
    is_replicated,
    with_leaves,
)
from treevmap.runner import Runner
from treevmap.watch.writes import WriteTracker


def obstacle_to_shards(program: Program) -> str | None:
    """Why the call cannot run shard by shard. All ranks find the same, before anything has run."""
    if current_level() is not None or forward_ad_is_on():
        return "it is inside another vmap or a torch.func transform"
    shards = _shards_of(program)
    meshes = [tensor.device_mesh for tensor in shards.values()][:1]
    for index, tensor in _mapped_dtensors(program).items():
        is_whole = tensor.placements[0].is_replicate() and not program.sources[index].gathers
        if tensor.device_mesh not in meshes or not (is_whole or index in shards):
            return f"{program.function.path_of(index)} has {describe(tensor)}"
    for shared in program.function.shared_tensors():
        if type(shared) is DTensor and not is_replicated(shared, meshes[0]):
            return f"a shared argument has {describe(shared)}"
    return None


class ShardedBatch(BatchPlacement):
    """A batch that passes `obstacle_to_shards`. Results are DTensors, and backward works."""

    gathers_rows = False
    size_remedy = "For uneven shards, pass shape and stride to DTensor.from_local."

    def __init__(
        self, runner: Runner, program: Program, args: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        first = next(iter(_shards_of(program).values()))
        super().__init__(_ranks_of(first), runner, args, kwargs)
        self.local = Locals(first.device_mesh)
        self.program = self._with_local_arguments(program)
        self.own_sources = self.shards = _shards_of(self.program)
        self.share = self.shares(program.size)[self.ranks.rank]
        self.is_idle = self.share.count == 0 < program.size
        self.trainable = trainable_in(self.held) if torch.is_grad_enabled() else []
        self.live: list[Tensor] = []  # the tensors of this rank's output that require grad
        self.used: list[Local] = []  # the DTensors that they depend on

    def _with_local_arguments(self, program: Program) -> Program:
        """Bind again, with local tensors for shared DTensors and without misplaced gradients.

        `_Localizer` is not enough: no torch mode sees the arguments of `torch.func.grad` and other
        transforms.
        """
        local, shared = self.local, program.function.shared_tensors()
        owners = _misplaced_gradients(program).values()
        hidden = [tensor for owner in owners for tensor in program.sources[owner].tensors()]
        if not hidden and DTensor not in map(type, shared):
            return program
        local.hides_gradients = bool(hidden)
        args = [local.within(arg, shared) for arg in self.args]
        kwargs = {name: local.within(arg, shared) for name, arg in self.kwargs.items()}
        with _without_gradients(hidden):
            return bind(self.runner.func, args, kwargs, self.runner.options.binding)

    def checked_program(self) -> Program:
        for index, shard in self.shards.items():
            if (count := self.local.of(shard).size(self.program.dims[index])) != self.share.count:
                raise Problem(
                    f"has {count} rows on this rank, but DTensor expects {self.share.count} of its "
                    f"{self.program.size} here. Cut the shards as torch.chunk does.",
                    path=self.program.function.path_of(index),
                )
        return self.program

    def shares(self, size: int) -> list[Rows]:
        each = -(-size // self.ranks.count)  # as torch.chunk cuts
        starts = [min(size, each * rank) for rank in range(self.ranks.count)]
        return [Rows(start, min(each, size - start)) for start in starts]

    def local_program(self, program: Program) -> Program:
        has_idle_ranks = self.shares(program.size)[-1].count == 0 < program.size
        sources = [*program.sources]
        for index, source in enumerate(sources):
            if index in self.shards:
                shard, dim = self.local.of(self.shards[index]), source.dim
                if has_idle_ranks:
                    row = self.ranks.first_row(shard.detach(), dim)
                    shard = torch.cat([shard, row], dim) if self.is_idle else shard
                sources[index] = Shifted(shard, dim, 0 if self.is_idle else self.share.start)
            elif type(tensor := source.tensors()[0]) is DTensor:
                sources[index] = Dense(self.local.of(tensor), source.dim)
        function = cast(BoundFunction, program.function)
        arguments = LocalArguments(function.arguments, self.local)
        function = dataclasses.replace(function, arguments=arguments)
        return dataclasses.replace(program, function=function, sources=sources)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        captured = filter(is_tensor, self.program.function.captured())
        writes = WriteTracker([tensor for tensor in captured if type(tensor) is not DTensor])
        try:
            with frame_with(local=self.local):
                yield
        finally:
            self.local.count_writes()
        if writes.written() or self.local.has_written_replica():
            raise refused_write("a tensor that the examples share")

    def report(self, part: ChunkOutput) -> Uses:
        self._check_output(part)
        self.live = [t for leaf in part.leaves for t in leaf.tensors() if t.requires_grad]
        self.used = used_by(self.live, self.local)
        return uses_of(self.used, self.trainable)

    def _check_output(self, output: ChunkOutput) -> None:
        for index, leaf in enumerate(output.leaves):
            if isinstance(leaf, PerRow):
                refuse_gradients(output, index)
        if not (self.local.replica_ids and torch.is_grad_enabled()):
            return
        for path, spec in output.spec.walk("output"):
            if isinstance(spec, Constant) and any(t.requires_grad for t in tensors_in(spec.value)):
                raise Problem(
                    "requires grad and has None in out_dims, so its gradient would count once for "
                    "each rank. Compute it outside the function, or detach it.",
                    RuntimeError,
                    path,
                )

    def result(
        self, whole: ChunkOutput, leaves: Sequence[MatchedLeaf], reports: Sequence[Uses]
    ) -> object:
        results = whole.results()
        # The tensors of each result that becomes a DTensor. topk has values and their numbers.
        parts: dict[int, list[Tensor]] = {}
        for index, _, _ in leaves:
            if isinstance(leaf := whole.leaves[index], Stacked):
                parts[index] = [leaf.emptied().tensor if self.is_idle else leaf.tensor]
            elif isinstance(leaf, Reduction):
                parts[index] = flatten(results[index])[0]

        # If a result requires grad on any rank, make it do so on all, and reach the same DTensors.
        live = [leaf.position for leaf in leaves if leaf.requires_grad and leaf.position in parts]
        inputs = [*map(self.local.of, used_anywhere(reports, self.trainable))]
        inputs += [met.tensor for met in self.used]
        attached = tied([parts[i][0] for i in live], self.live if self.is_idle else [], inputs)
        for index, tensor in zip(live, attached, strict=True):
            parts[index][0] = tensor

        for index, tensors in parts.items():
            leaf = whole.leaves[index]
            placement = Shard(leaf.dim) if isinstance(leaf, Stacked) else Replicate()
            placed = [as_dtensor(t, self.local.mesh, placement, whole.rows.count) for t in tensors]
            is_pair = len(placed) > 1
            results[index] = cast(Any, type(results[index]))(placed) if is_pair else placed[0]
        result, out = whole.spec.unflatten(results, whole.rows.count), self.runner.options.out
        return result if out is None else _filled(self.ranks, out, result)


def call_within_shard(
    local: Locals, runner: Runner, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Run a map nested in a sharded one. It uses no collectives: other ranks may never get here."""
    with frame_with(local=None):  # lift the ban on reading `.grad`, which `bind` does
        program = bind(runner.func, args, kwargs, runner.options.binding)
        if shared := [t for t in program.function.shared_tensors() if type(t) is DTensor]:
            args, kwargs = local.within((args, kwargs), shared)
            program = bind(runner.func, args, kwargs, runner.options.binding)
    if DTensor in map(type, leaves := [*cast(Sources, program.sources).leaves]):
        local.hides_gradients = True
        program = with_leaves(program, local.replaced(leaves))
    return runner.result(program)


def tell_other_ranks(error: Exception, arguments: object) -> None:
    """Raise an error from `bind` on all ranks, or those without one would wait in a collective."""
    if current_level() is None:
        for tensor in tensors_in(arguments):
            if type(tensor) is DTensor and _is_sharded(tensor, None):
                with _ranks_of(tensor).round():
                    raise error


def _is_sharded(tensor: DTensor, dim: int | None) -> bool:
    mesh, placement = tensor.device_mesh, tensor.placements[0]
    if mesh.ndim != 1 or type(placement) is not Shard or dim not in (None, placement.dim):
        return False
    # Shards follow the mesh's order of ranks and collectives the group's, so the two must agree.
    is_member = mesh.get_coordinate() is not None
    return is_member and mesh.mesh.tolist() == dist.get_process_group_ranks(mesh.get_group())


def _ranks_of(tensor: DTensor) -> Ranks:
    return Ranks(tensor.device_mesh.get_group(), None if tensor.is_cpu else tensor.device)


def _misplaced_gradients(program: Program) -> dict[int, int]:
    """Find the `.grad` sources whose placements differ from their tensor's, as a partial sum's do.

    Maps the index of each such gradient to the index of its tensor.
    """
    gradients = cast(BoundFunction, program.function).gradients
    if gradients is None:
        return {}
    places = [getattr(leaf, "placements", None) for leaf in gradients.leaves]
    return {i: owner for owner, i in gradients.index_of.items() if places[i] != places[owner]}


@contextlib.contextmanager
def _without_gradients(tensors: Sequence[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            stack.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        yield


def _mapped_dtensors(program: Program) -> dict[int, DTensor]:
    """The mapped DTensors by source index, except misplaced gradients: the function gets none."""
    misplaced = _misplaced_gradients(program)
    return {
        index: tensor
        for index, source in enumerate(program.sources)
        for tensor in source.tensors()
        if type(tensor) is DTensor and index not in misplaced
    }


def _shards_of(program: Program) -> dict[int, DTensor]:
    """The DTensors that are sharded along their mapped dim, by the index of their source."""
    return {
        index: tensor
        for index, tensor in _mapped_dtensors(program).items()
        if not program.sources[index].gathers and _is_sharded(tensor, program.dims[index])
    }


def _filled(ranks: Ranks, out: object, result: object) -> object:
    """Copy `result` into `out` whole. `Target` copies into slices, which DTensor would gather."""
    with ranks.round():  # out= may be wrong on one rank only
        buffers = Buffers(out)
        pairs = buffers.paired(buffers.spec, result, "out")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(result)):
            text = "out= would lose gradients. Call under torch.no_grad(), or leave it out."
            raise Problem(text, RuntimeError)
    # Clone first: a result may be a view of an input that writing another result would overwrite.
    pairs = [(t, value.clone() if isinstance(value, Tensor) else value) for t, value in pairs]
    for target, value in pairs:
        is_gathered = type(value) is DTensor and type(target) is not DTensor
        target.copy_(value.full_tensor() if is_gathered else value)
    return out
