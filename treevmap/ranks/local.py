"""This rank's plain tensors, which the function gets in place of DTensors."""

import dataclasses
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from treevmap.compat.dispatch import no_function_modes, without_dispatch_modes
from treevmap.compat.dtensors import (
    arrived,
    edges_since,
    is_to_local,
    mixes_dtensors,
)
from treevmap.compat.graph import next_node_number
from treevmap.compat.transforms import current_level, outside_transforms
from treevmap.containers.flatten import flatten
from treevmap.containers.search import tensors_in
from treevmap.core.errors import Refused
from treevmap.core.frame import current_frame, frame_with
from treevmap.core.program import Program, Source
from treevmap.core.rows import Rows
from treevmap.pipeline.bind.arguments import Arguments
from treevmap.pipeline.chunks.sources import Dense, Sources
from treevmap.watch.interception import Apply, Caller
from treevmap.watch.writes import WriteTracker

_AS_ARGUMENT = "Pass it as an argument, with None in in_dims"
_CONVERSION = ("converts or redistributes a DTensor", "Do that outside the function")


def _not_local(action: str, remedy: str) -> Refused:
    """The error for a function that needs more than this rank's tensors."""
    return Refused(
        f"treevmap: the function {action}, which it cannot do while each rank maps its own shard "
        f"of the batch. {remedy}."
    )


def as_dtensor(local: Tensor, mesh: DeviceMesh, placement: Placement, size: int = 0) -> DTensor:
    """Wrap `local`. `size` is the sharded dim's full length, which an uneven shard cannot tell."""
    shape = [*local.shape]
    if isinstance(placement, Shard):
        shape[placement.dim] = size
    whole = torch.empty(shape, device="meta")
    placed = DTensor.from_local(
        local.contiguous(), mesh, [placement], shape=whole.shape, stride=whole.stride()
    )
    if placed.grad_fn is not None:
        # Redistribute the gradient here. `from_local` would do it unseen by autograd, which makes
        # second derivatives wrong.
        wanted = [placement if isinstance(placement, Shard) else Replicate()]
        placed.grad_fn.register_prehook(
            lambda grads: None if grads[0] is None else (grads[0].redistribute(mesh, wanted),)
        )
    return placed


class _ToLocal(torch.autograd.Function):
    """Like `to_local`, but a rank that has no gradient gives zeros, as the others may have one."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.mesh, (placement,) = tensor.device_mesh, tensor.placements
        is_shard = isinstance(placement, Shard)
        ctx.place = (
            (placement, tensor.shape[cast(Shard, placement).dim]) if is_shard else (Partial(),)
        )
        # Return a view, so that autograd refuses in-place writes, which it would otherwise miss.
        return arrived(tensor.to_local())[...]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> DTensor:
        with no_function_modes():
            return as_dtensor(grad.to_dense(), ctx.mesh, *ctx.place)


@dataclasses.dataclass(slots=True, eq=False)
class Local:
    whole: DTensor
    tensor: Tensor
    writes: WriteTracker


class Locals:
    """The local tensor of each DTensor that a call has met."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.has_graph = mesh, torch.is_grad_enabled()
        self.met: dict[int, Local] = {}  # by the id of the DTensor
        self.replica_ids: set[int] = set()  # of the local tensors of replicated DTensors
        # Whether a mapped DTensor has a `.grad` that its local tensor lacks.
        self.hides_gradients = False

    def of(self, whole: DTensor) -> Tensor:
        if id(whole) not in self.met:
            # Hide these ops: a checkpoint or recorder must take the tensor for one that the run
            # did not make.
            with no_function_modes(), without_dispatch_modes(), outside_transforms():
                with torch.inference_mode(whole.is_inference()), torch.no_grad():
                    tensor = arrived(whole.to_local()).detach().requires_grad_(whole.requires_grad)
                    if whole.requires_grad and self.has_graph:
                        with torch.enable_grad():
                            tensor = _ToLocal.apply(whole)  # type: ignore[no-untyped-call]
                self.met[id(whole)] = Local(whole, tensor, WriteTracker([tensor]))
            if is_replicated(whole, self.mesh):
                self.replica_ids.add(id(tensor))
        return self.met[id(whole)].tensor

    def has_written_replica(self) -> bool:
        written = (met.tensor for met in self.met.values() if met.writes.written())
        return not self.replica_ids.isdisjoint(map(id, written))

    def count_writes(self) -> None:
        """Bump the version of each DTensor whose local tensor was written, so autograd notices."""
        for met in self.met.values():
            if met.writes.written() and not met.whole.is_inference():
                torch.autograd.graph.increment_version(met.whole)

    def replaced(self, value: Any) -> Any:
        """An argument of a torch call, with local tensors for the replicated ones."""
        if type(value) is DTensor:
            if not is_replicated(value, self.mesh):
                action = f"uses a captured DTensor with {describe(value)}"
                raise _not_local(action, f"{_AS_ARGUMENT}, or replicate it on the batch's mesh")
            return self.of(value)
        if type(value) in (list, tuple):
            items = [*map(self.replaced, value)]
            return value if [*map(id, items)] == [*map(id, value)] else type(value)(items)
        return value

    def refuse_bypass(self, results: Sequence[Tensor], first_node: int) -> None:
        """Raise if the graph of `results` reaches a DTensor other than through its local tensor.

        In a loop no mode sees `Function.apply`, so a Function can get the DTensor itself. This
        rank's part of the gradient would then be taken for the whole.
        """
        with no_function_modes():
            theirs = {met.whole.grad_fn for met in self.met.values()} - {None}
            ours = {met.tensor.grad_fn for met in self.met.values()}
            for node, following in edges_since(results, first_node):
                is_leaf = type(getattr(following, "variable", None)) is DTensor
                if node not in ours and (is_leaf or following in theirs or is_to_local(node)):
                    action = "hands a captured DTensor to an autograd.Function"
                    raise _not_local(action, _AS_ARGUMENT)

    def within(self, tree: Any, among: Iterable[Tensor]) -> Any:
        """Swap the DTensors in `tree` that are also in `among` for local tensors. Skip modules."""
        ids = {id(tensor) for tensor in among if type(tensor) is DTensor}
        if not ids:
            return tree
        leaves, spec = flatten(tree, is_leaf=lambda leaf: isinstance(leaf, nn.Module))
        if ids.isdisjoint(map(id, leaves)):
            return tree
        return spec.unflatten([self.replaced(x) if id(x) in ids else x for x in leaves])


def is_replicated(tensor: DTensor, mesh: DeviceMesh) -> bool:
    return tensor.device_mesh == mesh and tensor.placements[0].is_replicate()


def with_leaves(program: Program, leaves: Sequence[Tensor | Source]) -> Program:
    sources = Sources(leaves, program.dims, cast(Sources, program.sources).is_strict)
    return dataclasses.replace(program, sources=sources, whole=None)


def describe(tensor: DTensor) -> str:
    return f"placements {tensor.placements} on ranks {tensor.device_mesh.mesh.tolist()}"


class _Localizer(Caller):
    """Swaps in local tensors at each torch call, for captured DTensors and module parameters."""

    def __init__(self, local: Locals) -> None:
        super().__init__()
        self.local = local

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if type(func) is Apply and func.apply.__self__.__module__ == DTensor.from_local.__module__:
            raise _not_local(*_CONVERSION)
        args = self.local.replaced(args)
        is_gradient = getattr(func, "__self__", None) is Tensor.grad and current_frame().local
        if is_gradient and (self.local.hides_gradients or id(args[0]) in self.local.replica_ids):
            remedy = "Use .grad outside the function, or take gradients with treevmap.grad"
            raise _not_local("uses a .grad that is spread over the ranks", remedy)
        return func(*args, **{key: self.local.replaced(v) for key, v in (kwargs or {}).items()})


def _refusal_behind(error: Exception) -> Refused | None:
    """Our own error for `error`, if a use of DTensors that `_Localizer` cannot see caused it."""
    conversions = (DTensor.from_local, DTensor.to_local, DTensor.redistribute)
    running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_ours = Locals.of.__code__ in running
    if not is_ours and any(method.__code__ in running for method in conversions):
        return _not_local(*_CONVERSION)
    if mixes_dtensors(error):
        return _not_local("hands a captured DTensor to a transform", _AS_ARGUMENT)
    is_of_tensor = isinstance(error, AttributeError) and isinstance(error.obj, Tensor)
    if is_of_tensor and hasattr(DTensor, name := cast(AttributeError, error).name or ""):
        return _not_local(f"uses DTensor.{name}", "Do that outside the function")
    return None


class LocalArguments(Arguments):
    """Calls the function with `local` in effect, also when a checkpoint repeats it in backward."""

    def __init__(self, arguments: Arguments, local: Locals) -> None:
        super().__init__(*[getattr(arguments, f.name) for f in dataclasses.fields(arguments)])
        self.local = local

    def call(self, leaves: Sequence[object], has_stream: bool = False) -> object:
        if has_stream:  # re-entered through `Keys.call`, so `local` is already in effect
            return super().call(leaves, has_stream)
        first_node = next_node_number()
        try:
            with frame_with(local=self.local), _Localizer(self.local):
                value = super().call(leaves)
        except (RuntimeError, AttributeError) as error:
            if (refusal := _refusal_behind(error)) is not None:
                raise refusal from error
            raise
        tensors = tensors_in(value)
        if self.local.has_graph and current_level() is None:
            self.local.refuse_bypass(tensors, first_node)
        return self.local.within(value, tensors)


class Shifted(Dense):
    """A rank's shard, whose first row is row `offset` of the whole batch."""

    def __init__(self, shard: Tensor, dim: int, offset: int) -> None:
        super().__init__(shard, dim)
        self.offset = offset

    def _local(self, rows: Rows) -> Rows:
        return Rows(rows.start - self.offset, rows.count, rows.picked)

    def views(self, rows: Rows, size: int) -> Iterator[Tensor]:
        return super().views(self._local(rows), size)

    def write_back(self, rows: Rows, value: Tensor) -> None:
        super().write_back(self._local(rows), value)
