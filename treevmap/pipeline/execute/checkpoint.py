"""`checkpoint=True`: a chunk drops its graph, and runs again in backward.

torch.utils.checkpoint would apply buffer updates twice, recompute from the updated buffers, and not
rewind the user's own generators. It also needs saved tensor hooks, which torch.func.grad refuses.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treevmap.compat.devices import back_on, device_types
from treevmap.compat.graph import after_backward, hooks_paused
from treevmap.compat.tensors import is_dense, storage_key
from treevmap.compat.transforms import current_level, forward_ad_is_on
from treevmap.core.errors import Problem
from treevmap.core.frame import in_new_frame
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.pipeline.chunks.meter import release_freed_memory
from treevmap.watch.draws import RngSnapshot
from treevmap.watch.journal import Journal
from treevmap.watch.writes import WriteTracker

_RELEASE_EVERY = 32 << 20  # bytes of activations
_UNSUPPORTED = (
    "checkpoint=True cannot run under torch.func.grad, another transform or an outer vmap. Put it "
    "on the outermost map and call .backward(), or leave it out."
)
_RAN_DIFFERENTLY = (
    "vmap: with checkpoint=True the function ran differently in backward than in forward. What it "
    "reads must not change in between, as a loop variable or parameters under functional_call do. "
    "Run backward sooner, or pass such values as positional arguments."
)


class _Recorder(Journal):
    """A `Journal` that also notes what a run reads, since that must not change before the rerun."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[int | None, Tensor] = {}
        self.views: set[tuple[Any, ...]] = set()
        self.bytes = 0
        self.made = WeakIdKeyDictionary()  # views that the run made, and tensors that it wrote to
        self.trainable: dict[int, Tensor] = {}  # those from before the run that require grad
        self.announced: set[int | None] = set()  # storages made outside torch, as by NumPy

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        super().before(op, inputs, written)
        for tensor in inputs:
            if op is torch.ops.aten.lift_fresh.default:
                self.announced.add(storage_key(tensor))
            elif (key := storage_key(tensor)) not in self.log.made and key not in self.announced:
                self.reads.setdefault(key, tensor)
                if tensor.requires_grad and tensor not in self.made:
                    self.trainable[id(tensor)] = tensor
                if key is not None:
                    self.views.add((key, tensor.storage_offset(), tensor.shape, tensor.dtype))

    def aliased(self, tensor: Tensor) -> None:
        if not self.log.has_made(tensor):
            self.made[tensor] = True

    def allocated(self, tensor: Tensor, is_marked: bool) -> None:
        self.bytes += tensor.nbytes if tensor.is_cpu and is_dense(tensor) else 0

    def was_swapped(self, later: "_Recorder") -> bool:
        """Whether `later` read another tensor in place of one that this run read."""
        gone, new = self.views - later.views, later.views - self.views
        return not {view[2:] for view in gone}.isdisjoint(view[2:] for view in new)


def _tensors_of(output: ChunkOutput) -> list[Tensor]:
    return [tensor for leaf in output.leaves for tensor in leaf.tensors()]


def _norms(output: ChunkOutput) -> list[Tensor]:
    """The norms of a chunk's results: a cheap way to tell whether a rerun gave the same."""
    tensors = [tensor for tensor in _tensors_of(output) if tensor.is_floating_point()]
    return [
        torch.linalg.vector_norm(tensor.detach())
        for tensor in tensors
        if is_dense(tensor) and not tensor.is_meta
    ]


class _Comparisons:
    """Checks that second runs gave what the first did, and waits for the device only once."""

    def __init__(self) -> None:
        self.are_close: list[Tensor] = []

    def add(self, ours: list[Tensor], theirs: list[Tensor]) -> None:
        after_backward(self.check)
        for a, b in zip(ours, theirs, strict=True):
            rtol = 1e-4 if a.element_size() > 2 else 3e-2  # kernels may round differently
            self.are_close.append(torch.isclose(a, b, rtol, atol=1e-6, equal_nan=True))

    def check(self) -> None:
        flags, self.are_close = self.are_close, []
        for device in {flag.device for flag in flags}:
            if not torch.stack([flag for flag in flags if flag.device == device]).all():
                raise RuntimeError(_RAN_DIFFERENTLY)


class _Replay:
    """One chunk, with all that it takes to run it again as it first ran."""

    def __init__(self, owner: "Checkpointed", program: Program, chunk: Chunk) -> None:
        self.owner, self.program, self.chunk = owner, program, chunk
        self.draws, self.journal = RngSnapshot(), _Recorder()
        self.autocasts = [
            (d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in device_types()
        ]
        self.device = torch.get_default_device()

    def forward(self) -> ChunkOutput:
        output, recorder = self._run(self.chunk, self.journal), self.journal
        inputs = {id(tensor): tensor for tensor in self.chunk.tensors if tensor.requires_grad}
        self.inputs = [*(inputs | recorder.trainable).values()]
        self.owner.written |= (written := self.journal.log.writes.storages())
        tensors = _tensors_of(output)
        # Keep the graph if an input was written to. The write may have changed the input's
        # `grad_fn`, and then only the graph still leads to the earlier one.
        is_rewritten = any(storage_key(tensor) in written for tensor in self.inputs)
        if is_rewritten or forward_ad_is_on() or not any(t.requires_grad for t in tensors):
            return output
        self.norms = _norms(output)
        self.is_first, self.owner.has_replays = not self.owner.has_replays, True
        self.kinds = [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors]
        self.reads = WriteTracker([*recorder.reads.values()])
        self.journal.log.made.clear()
        attached = iter(_Recomputed.apply(self, [tensors], *self.inputs))  # type: ignore[no-untyped-call]
        leaves = [
            leaf.with_tensors([next(attached) for _ in leaf.tensors()]) for leaf in output.leaves
        ]
        return ChunkOutput(
            output.rows, output.spec, leaves, output.assignments, output.ran_on_members
        )

    def _run(self, chunk: Chunk, journal: _Recorder) -> ChunkOutput:
        self.owner.release(self.journal.bytes)
        torch.clear_autocast_cache()  # a cached cast would hide the read of its weight
        with self.draws, journal:
            output = self.owner.execute(self.program, chunk)
        self.owner.allocated += journal.bytes if journal is self.journal else 0
        return output

    def backward(self, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if any(storage_key(tensor) not in self.owner.written for tensor in self.reads.written()):
            raise RuntimeError(
                "vmap: a tensor that the function reads was modified in place between forward and "
                "backward, so checkpoint=True cannot recompute it. Modify a clone instead."
            )
        keeps_graph = torch.is_grad_enabled()
        trainable = (
            [] if keeps_graph else [tensor for tensor in self.chunk.tensors if tensor.requires_grad]
        )
        cut = {id(tensor): tensor.detach().requires_grad_() for tensor in trainable}
        chunk = Chunk(self.chunk.rows, [cut.get(id(t), t) for t in self.chunk.tensors])
        inputs = [cut.get(id(tensor), tensor) for tensor in self.inputs]
        with self._as_it_was() as journal:
            pairs = zip(self._recompute(chunk, journal), grads, strict=True)
            live = [(y, grad) for y, grad in pairs if y.requires_grad and grad is not None]
            if not live:
                return [None] * len(inputs)
            with _stopping_at(inputs) as may_pass:
                outputs, seeds = zip(*live, strict=True)
                retains = keeps_graph or may_pass
                return torch.autograd.grad(
                    outputs, inputs, seeds, retains, keeps_graph, allow_unused=True
                )

    def _recompute(self, chunk: Chunk, journal: _Recorder) -> list[Tensor]:
        with contextlib.ExitStack() as stack:
            for device, dtype, enabled in self.autocasts:
                stack.enter_context(torch.autocast(device, dtype, enabled))
            with back_on(self.device), torch.enable_grad():
                output = self._run(chunk, journal)
        tensors = _tensors_of(output)
        kinds = [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors]
        if self.journal.was_swapped(journal) or kinds != self.kinds:
            raise RuntimeError(_RAN_DIFFERENTLY)
        self.owner.comparisons.add(self.norms, _norms(output))
        # Backward reaches the first chunk last. Check now, before a shared `.grad` is updated.
        if self.is_first:
            self.owner.comparisons.check()
        return tensors

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[_Recorder]:
        """Restore the state from before the forward pass, and afterwards the present state."""
        journal = _Recorder()
        with contextlib.ExitStack() as stack:
            stack.callback(self.draws.now().rewind)
            stack.callback(self.journal.log.writes.now().undo)
            stack.callback(journal.log.writes.undo)
            self.draws.rewind(everything=True)
            self.journal.log.writes.undo()
            yield journal


@contextlib.contextmanager
def _stopping_at(inputs: Sequence[Tensor]) -> Iterator[bool]:
    """Stop gradients at `inputs`. The outer backward pass runs their hooks and earlier nodes.

    Yields whether an input has a `grad_fn`. Autograd may then pass through that input's graph on
    the way to another input, so the graph must be retained.
    """
    with contextlib.ExitStack() as stack:
        nodes = {tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None}
        for node in nodes:
            stack.enter_context(node.register_prehook(lambda grads: (None,) * len(grads)))
        for tensor in inputs:
            stack.enter_context(hooks_paused(tensor))
        yield bool(nodes)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: _Replay, held: list[list[Tensor]], *inputs: Tensor) -> Any:
        ctx.replay, tensors = replay, held.pop()
        ctx.set_materialize_grads(False)
        outputs = tuple(tensor.detach() for tensor in tensors)
        pairs = zip(outputs, tensors, strict=True)
        ctx.mark_non_differentiable(*[new for new, old in pairs if not old.requires_grad])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *in_new_frame(True, ctx.replay.backward, grads)


class Checkpointed:
    """Wraps an executor for one call."""

    def __init__(self, execute: Executor) -> None:
        if current_level() is not None:
            raise Problem(_UNSUPPORTED, RuntimeError)
        self.execute = execute
        self.written: set[object] = set()
        self.comparisons, self.has_replays = _Comparisons(), False
        self.allocated = 0  # bytes, since the heap was last trimmed

    def release(self, coming: int) -> None:
        self.allocated += coming
        if self.allocated > _RELEASE_EVERY:
            self.allocated = 0
            release_freed_memory()

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        return _Replay(self, program, chunk).forward()
