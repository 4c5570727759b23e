"""Maps a DTensor that is sharded along the mapped dim: each rank runs the rows that it holds."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from treevmap.compat.dtensors import is_sharded_along
from treevmap.compat.transforms import current_level, forward_ad_is_on, physical, physical_dim
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput, OutputLeaf, PerRow, Stacked
from treevmap.core.program import Program, Source
from treevmap.core.rows import Rows
from treevmap.pipeline.bind.function import BoundFunction, bind
from treevmap.pipeline.chunks.sources import Dense, Sources
from treevmap.pipeline.collect.collector import Collector
from treevmap.pipeline.collect.reductions import Reduction
from treevmap.ranks.backward import tied, trainable_in, used_anywhere, used_by, uses_of
from treevmap.ranks.collectives import Ranks
from treevmap.ranks.exchange import Entry, exchange, summary
from treevmap.ranks.guard import WRITE, check_leaf, read_only
from treevmap.ranks.local import (
    LocalArguments,
    Locals,
    Shifted,
    as_dtensor,
    describe,
    is_replicated,
)
from treevmap.ranks.seeds import check_generators, seeded, states_to_share
from treevmap.ranks.targets import filled
from treevmap.runner import Runner
from treevmap.runtime.frame import frame_with
from treevmap.tree.flatten import flatten
from treevmap.tree.search import is_tensor, tensors_in
from treevmap.tree.spec import Constant
from treevmap.watch.writes import WriteTracker, countable

_REMEDY = "Shard the batch along the mapped dim of one 1-D mesh, and replicate the other DTensors."


def call(
    mapped: Runner, program: Program, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """A call with a DTensor among its mapped leaves. What is not local is left to DTensor's ops."""
    if (reason := _obstacle(program)) is None:
        return _Call(mapped, program, args, kwargs).result()
    try:
        if not _is_sliced(mapped, program):
            return mapped.result(program)
        if current_level() is not None:
            return call_under_transform(mapped, program, args, kwargs)
        with _gathered(program) as gathered:
            return mapped.result(gathered)
    except Exception as error:
        error.add_note(f"treevmap: this did not run shard by shard, as {reason}. {_REMEDY}")
        raise


def _is_sliced(mapped: Runner, program: Program) -> bool:
    size = mapped.options.chunk_size or program.size
    is_chunked = not isinstance(size, int) or size < program.size
    return is_chunked or mapped.options.binding.mode != "strict"


def call_under_transform(
    mapped: Runner, program: Program, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Here a sharded dim cannot be gathered first, so a write to a slice of it would be lost."""
    sources = cast(Sources, program.sources)
    trackers = {
        index: WriteTracker([leaf])
        for index, (leaf, dim) in enumerate(zip(sources.leaves, sources.dims, strict=True))
        if isinstance(leaf, Tensor) and is_sharded_along(physical(leaf), physical_dim(leaf, dim))
    }
    result = mapped.result(program)
    for index, tracker in trackers.items():
        if tracker.written() and _is_sliced(mapped, program):
            raise Problem(
                "is sharded along the dim of an inner map, which loses writes to it unless it runs "
                "in strict mode and in one chunk. Return the new value instead.",
                RuntimeError,
                program.function.path_of(index),
            )
    return result


@contextlib.contextmanager
def _gathered(program: Program) -> Iterator[Program]:
    """DTensor would gather a sharded dim anew for each slice of it, and lose what is written."""
    sources = cast(Sources, program.sources)
    shards = {
        id(leaf): leaf
        for leaf, dim in zip(sources.leaves, sources.dims, strict=True)
        if type(leaf) is DTensor and is_sharded_along(leaf, dim)
    }
    wholes = {
        key: countable(partial(shard.redistribute, None, [Replicate()] * shard.device_mesh.ndim))
        for key, shard in shards.items()
    }
    writes = WriteTracker([*wholes.values()])
    leaves = [wholes.get(id(leaf), leaf) for leaf in sources.leaves]
    yield _with_leaves(program, leaves)
    for position, (key, shard) in enumerate(shards.items()):
        if writes.was_written(position):
            shard.copy_(wholes[key])


def _with_leaves(program: Program, leaves: Sequence[Tensor | Source]) -> Program:
    sources = Sources(leaves, program.dims, cast(Sources, program.sources).is_strict)
    return dataclasses.replace(program, sources=sources, whole=None)


def call_within(
    local: Locals, mapped: Runner, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """A map within a shard. It cannot call on the other ranks, which may never get here."""
    with frame_with(local=None):  # binding reads `.grad`, which the function may not
        program = bind(mapped.func, args, kwargs, mapped.options.binding)
        if shared := [t for t in program.function.shared_tensors() if type(t) is DTensor]:
            args, kwargs = local.within((args, kwargs), shared)
            program = bind(mapped.func, args, kwargs, mapped.options.binding)
    if DTensor in map(type, leaves := [*cast(Sources, program.sources).leaves]):
        local.hides_gradients = True
        program = _with_leaves(program, local.replaced(leaves))
    return mapped.result(program)


def tell_other_ranks(error: Exception, arguments: object) -> None:
    """The arguments may be wrong on this rank only. The others then wait in their first round."""
    if current_level() is None:
        for tensor in tensors_in(arguments):
            if type(tensor) is DTensor and _is_sharded(tensor, None):
                with _ranks_of(tensor).round():
                    raise error


def _is_sharded(tensor: DTensor, dim: int | None) -> bool:
    mesh, placement = tensor.device_mesh, tensor.placements[0]
    if mesh.ndim != 1 or type(placement) is not Shard or dim not in (None, placement.dim):
        return False
    # Shards follow the order of the mesh, and collectives that of its group.
    is_member = mesh.get_coordinate() is not None
    return is_member and mesh.mesh.tolist() == dist.get_process_group_ranks(mesh.get_group())


def _ranks_of(tensor: DTensor) -> Ranks:
    return Ranks(tensor.device_mesh.get_group(), None if tensor.is_cpu else tensor.device)


def _odd_gradients(program: Program) -> dict[int, int]:
    """The sources that are a `.grad` and are placed unlike its owner, as a partial sum is.

    Gives the owner's index by that of the gradient.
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
    """By the index of their source. The function never gets the odd gradients."""
    odd = _odd_gradients(program)
    return {
        index: tensor
        for index, source in enumerate(program.sources)
        for tensor in source.tensors()
        if type(tensor) is DTensor and index not in odd
    }


def _shards_of(program: Program) -> dict[int, DTensor]:
    """The DTensors that are sharded along their mapped dim, by the index of their source."""
    return {
        index: tensor
        for index, tensor in _mapped_dtensors(program).items()
        if not program.sources[index].gathers and _is_sharded(tensor, program.dims[index])
    }


def _obstacle(program: Program) -> str | None:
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


@dataclasses.dataclass(slots=True, eq=False)
class _Finished(OutputLeaf):
    value: object

    def result(self, rows: Rows) -> object:
        return self.value


class _Call:
    """Each stage runs in `ranks.round()`, so that an error on one rank is raised on all."""

    def __init__(
        self,
        mapped: Runner,
        program: Program,
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> None:
        self.mapped, self.program, self.held = mapped, program, (mapped.func, args, kwargs)
        owners = _odd_gradients(program)
        odd = [t for owner in owners.values() for t in program.sources[owner].tensors()]
        self.shards = _shards_of(program)
        first = next(iter(self.shards.values()))
        self.mesh: DeviceMesh = first.device_mesh
        self.ranks, self.local = _ranks_of(first), Locals(self.mesh)
        each = -(-program.size // self.ranks.count)  # as torch.chunk cuts
        starts = [min(program.size, each * rank) for rank in range(self.ranks.count)]
        self.shares = [Rows(start, min(each, program.size - start)) for start in starts]
        self.share = self.shares[self.ranks.rank]
        # A rank without examples runs the first one, only to learn the output's structure.
        self.is_idle = self.share.count == 0 < program.size
        shared = program.function.shared_tensors()
        for tensor in shared:  # before anything has run, and alike on all ranks
            self.local.replaced(tensor)
        # Transforms such as torch.func.grad take their arguments without a torch call.
        local_args = [self.local.within(arg, shared) for arg in args]
        local_kwargs = {name: self.local.within(arg, shared) for name, arg in kwargs.items()}
        if self.local.met or odd:
            self.local.hides_gradients = bool(odd)
            with _without_gradients(odd):
                self.program = bind(mapped.func, local_args, local_kwargs, mapped.options.binding)
            self.shards = _shards_of(self.program)

    def result(self) -> object:
        ranks, binding = self.ranks, self.mapped.options.binding
        randomness = binding.randomness if binding.seed is None else "error"  # torch's, that is
        with ranks.round() as start:
            self._check_shards()
            start.send((self.program.size, states_to_share(ranks, randomness)))
        if len(set(sizes := [size for size, _ in start.received])) > 1:
            raise Problem(
                f"the ranks disagree on the batch size: {sizes}, in rank order. For uneven shards, "
                "pass shape and stride to DTensor.from_local."
            )
        sources = self._sources()
        known = trainable_in(self.held) if torch.is_grad_enabled() else []
        with ranks.round() as work:
            try:
                with seeded(ranks, randomness, start.received[0][1]) as digests:
                    part = self._run(sources)
                live = [t for leaf in part.leaves for t in leaf.tensors() if t.requires_grad]
                used = used_by(live, self.local)
                work.send((digests, summary(part), uses_of(used, known)))
            finally:
                self._count_writes()
        all_digests, summaries, uses = zip(*work.received, strict=True)
        check_generators(all_digests)
        inputs = [*map(self.local.of, used_anywhere(uses, known)), *[met.tensor for met in used]]
        whole = exchange(ranks, self.shares, part, summaries, gathers=False)
        whole = self._placed(whole, summaries, live if self.is_idle else [], inputs)
        result = whole.unflatten()
        return result if (out := self.mapped.options.out) is None else filled(ranks, out, result)

    def _check_shards(self) -> None:
        for index, shard in self.shards.items():
            if (count := self.local.of(shard).size(self.program.dims[index])) != self.share.count:
                raise Problem(
                    f"has {count} rows on this rank, but DTensor expects {self.share.count} of its "
                    f"{self.program.size} here. Cut the shards as torch.chunk does.",
                    path=self.program.function.path_of(index),
                )

    def _sources(self) -> list[Source]:
        sources = [*self.program.sources]
        for index, source in enumerate(sources):
            if index in self.shards:
                shard, dim = self.local.of(self.shards[index]), source.dim
                if self.shares[-1].count == 0 < self.program.size:
                    row = self.ranks.first_row(shard.detach(), dim)
                    shard = torch.cat([shard, row], dim) if self.is_idle else shard
                sources[index] = Shifted(shard, dim, 0 if self.is_idle else self.share.start)
            elif type(tensor := source.tensors()[0]) is DTensor:
                sources[index] = Dense(self.local.of(tensor), source.dim)
        return sources

    def _run(self, sources: list[Source]) -> ChunkOutput:
        function = cast(BoundFunction, self.program.function)
        arguments = LocalArguments(function.arguments, self.local)
        function = dataclasses.replace(function, arguments=arguments)
        program = dataclasses.replace(self.program, function=function, sources=sources)
        collector = Collector(rows := Rows(0, 1) if self.is_idle else self.share)

        def deliver(output: ChunkOutput) -> None:
            if output.assignments:
                raise Problem(WRITE, RuntimeError, "a member of a stack, or a .grad,")
            collector.add(output)

        captured = [*filter(is_tensor, function.captured())]
        writes = WriteTracker([tensor for tensor in captured if type(tensor) is not DTensor])
        with read_only(program, self.held, self.shards) as guarded, frame_with(local=self.local):
            self.mapped.run(guarded, rows, deliver)
        if writes.written() or self.local.has_written_replica():
            raise Problem(WRITE, RuntimeError, "a tensor that the examples share")
        output = collector.output()
        self._check_output(output)
        return output

    def _check_output(self, output: ChunkOutput) -> None:
        for index, leaf in enumerate(output.leaves):
            if isinstance(leaf, PerRow):
                check_leaf(output, index)
        for path, spec in output.spec.walk("output"):
            # Each rank would add the whole of its gradient to the sum over the ranks.
            held = tensors_in(spec.value) if isinstance(spec, Constant) and self.local.ids else []
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in held):
                raise Problem(
                    "requires grad and has None in out_dims, so its gradient would count once for "
                    "each rank. Compute it outside the function, or detach it.",
                    RuntimeError,
                    path,
                )

    def _count_writes(self) -> None:
        """A DTensor has a version of its own, by which autograd notices writes."""
        for met in self.local.met.values():
            if met.writes.written() and not met.whole.is_inference():
                torch.autograd.graph.increment_version(met.whole)

    def _placed(
        self,
        whole: ChunkOutput,
        summaries: Sequence[dict[str, Entry]],
        discarded: Sequence[Tensor],
        inputs: Sequence[Tensor],
    ) -> ChunkOutput:
        """`whole` with DTensors, which require grad on all ranks if they do on any."""
        leaves, results = [*whole.leaves], whole.results()
        parts: dict[int, list[Tensor]] = {}  # topk has two: the values and their numbers
        live = []
        # Backward may communicate for each leaf, so rank 0 sets their order.
        for path in summaries[0]:
            index = summaries[self.ranks.rank][path].leaf
            if index is not None and isinstance(leaf := leaves[index], (Stacked, Reduction)):
                is_dropped = self.is_idle and isinstance(leaf, Stacked)
                parts[index] = flatten(leaf.emptied().tensors() if is_dropped else results[index])[
                    0
                ]
                live += [index] * any(table[path].requires_grad for table in summaries)
        attached = tied([parts[index][0] for index in live], discarded, inputs)
        for index, tensor in zip(live, attached, strict=True):
            parts[index][0] = tensor
        for index, tensors in parts.items():
            placement = Shard(x.dim) if isinstance(x := leaves[index], Stacked) else Replicate()
            placed = [as_dtensor(t, self.mesh, placement, self.program.size) for t in tensors]
            is_pair = len(placed) > 1
            leaves[index] = _Finished(
                cast(Any, type(results[index]))(placed) if is_pair else placed[0]
            )
        return ChunkOutput(whole.rows, whole.spec, leaves)
