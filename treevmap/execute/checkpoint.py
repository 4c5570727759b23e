"""`checkpoint=True`: a chunk drops what autograd saved, and runs again in backward.

torch.utils.checkpoint would apply buffer updates twice, recompute from the updated buffers, and
not rewind the user's own generators.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from treevmap.chunks.machine import release_freed_memory
from treevmap.compat.generators import is_default
from treevmap.compat.kernels import within_call
from treevmap.compat.tensors import is_dense, storage_key
from treevmap.compat.transforms import current_level
from treevmap.compat.wording import forbids_hooks
from treevmap.core.errors import Problem
from treevmap.core.output import ChunkOutput
from treevmap.core.program import Chunk, Executor, Program
from treevmap.core.rows import Rows
from treevmap.effects.journal import Journal
from treevmap.effects.randomness import RngSnapshot
from treevmap.effects.writes import WriteTracker
from treevmap.execute.compiled import Compiled

_RELEASE_EVERY = 32 << 20  # bytes of activations
_UNSUPPORTED = (
    "checkpoint=True cannot run under torch.func.grad, another transform or an outer vmap, nor "
    "around grad, vjp or jacrev: torch cannot recompute saved tensors there. Put it on the "
    "outermost map and call .backward(), or leave it out (reduce= bounds the memory of grad)."
)


class _Slot:
    """The place of one saved tensor. Autograd holds it, and frees it after backward."""

    __slots__ = ("__weakref__", "is_stale", "kind", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor
        self.is_stale = False
        self.kind = (tensor.shape, tensor.dtype)


class _Recorder(Journal):
    """Also notes the tensors that a run reads, which must not change before it is repeated."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[int | None, Tensor] = {}
        self.views: set[tuple[Any, ...]] = set()
        self.announced: set[int | None] = set()  # made unseen, as by NumPy, on every run

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        super().before(op, inputs, written)
        for tensor in inputs:
            if op is torch.ops.aten.lift_fresh.default:
                self.announced.add(storage_key(tensor))
            elif (key := storage_key(tensor)) not in self.fresh and key not in self.announced:
                self.reads.setdefault(key, tensor)
                if key is not None:
                    self.views.add((key, tensor.storage_offset(), tensor.shape, tensor.dtype))

    def was_swapped(self, later: "_Recorder") -> bool:
        """Whether `later` read another tensor in place of one that this run read."""
        gone, new = self.views - later.views, later.views - self.views
        return not {view[2:] for view in gone}.isdisjoint(view[2:] for view in new)


def _norms(output: ChunkOutput) -> list[Tensor]:
    """Enough of a chunk's result to tell whether a second run gave the same."""
    tensors = [t for leaf in output.leaves for t in leaf.tensors() if t.is_floating_point()]
    return [
        torch.linalg.vector_norm(tensor.detach())
        for tensor in tensors
        if is_dense(tensor) and not tensor.is_meta
    ]


def _are_close(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    """Some kernels round differently from run to run."""
    return len(ours) == len(theirs) and all(
        torch.allclose(a, b, rtol=1e-4 if a.element_size() > 2 else 3e-2, atol=1e-6, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )


class _Trial:
    """Shows what compiled code reads and writes, by running one example eagerly and undoing it."""

    def __init__(self, execute: Executor, program: Program, example: Chunk) -> None:
        self.again = functools.cache(lambda: _Trial(execute, program, example))
        draws, self.journal = RngSnapshot(), _Recorder()
        try:
            with draws, self.journal, torch.no_grad():
                execute(program, example)
        finally:
            draws.rewind()
            self.journal.log.undo()
        own = [g for g, _ in draws.states.values() if not is_default(g)]
        self.has_side_effects = bool(self.journal.log or own)


class _Replay:
    """One chunk, with all that it takes to run it again as it first ran."""

    def __init__(
        self, owner: "Checkpointed", run: Callable[[], ChunkOutput], trial: _Trial | None
    ) -> None:
        self.owner, self.run, self.trial = owner, run, trial
        self.draws, self.journal = RngSnapshot(), _Recorder()
        devices = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
        self.autocasts = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in devices
        ]
        self.device = torch.get_default_device()
        self.slots: list[weakref.ref[_Slot]] = []
        self.is_running = False

    def forward(self) -> ChunkOutput:
        def pack(tensor: Tensor) -> _Slot:
            self.slots.append(weakref.ref(slot := _Slot(tensor.detach())))
            return slot

        output = self._run(pack, self._unpack, self.journal)
        self.norms = _norms(output)
        for reference in self.slots:
            if (slot := reference()) is not None:
                self.owner.dropped(slot.tensor)
                slot.tensor = None
        self.reads = WriteTracker([*(self.trial or self).journal.reads.values()])
        self.owner.written |= self.journal.log.storages()
        self.journal.fresh.clear()
        return output

    def _run(self, pack: Any, unpack: Any, journal: Journal) -> ChunkOutput:
        self.owner.release()
        self.is_running = True
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                if self.trial is not None:
                    with self.draws:
                        return self.run()
                with self.draws, journal:
                    return self.run()
        finally:
            self.is_running = False

    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            self._recompute()
        if slot.is_stale:  # hooks switch off autograd's own check
            raise RuntimeError(
                f"vmap: a tensor of shape {list(slot.kind[0])} that backward needs was modified by "
                "an inplace operation later in the function. Modify a clone instead."
            )
        tensor = slot.tensor
        assert tensor is not None
        if not self.is_running:  # else the function itself is taking a gradient
            self.owner.dropped(tensor)
            slot.tensor = None
        return tensor

    def _recompute(self) -> None:
        written = self.owner.written
        if any(storage_key(tensor) not in written for tensor in self.reads.written()):
            raise RuntimeError(
                "vmap: a tensor that the function reads was modified in place between forward and "
                "backward, so checkpoint=True cannot recompute it. Modify a clone instead."
            )
        saved: list[Tensor] = []
        trackers: list[WriteTracker] = []

        def pack(tensor: Tensor) -> Tensor:
            # What the function writes to is about to get its present values back.
            is_restored = storage_key(tensor) in written
            saved.append(tensor.detach().clone() if is_restored else tensor.detach())
            trackers.append(WriteTracker(saved[-1:]))
            return saved[-1]

        with self._as_it_was() as journal, within_call():
            norms = _norms(self._run(pack, lambda tensor: tensor, journal))
        slots = [reference() for reference in self.slots]
        trial = self.trial
        first, second = (trial.journal, trial.again().journal) if trial else (self.journal, journal)
        if (
            first.was_swapped(second)
            or not _are_close(self.norms, norms)
            or len(saved) != len(slots)
            or any(
                slot is not None and slot.kind != (tensor.shape, tensor.dtype)
                for slot, tensor in zip(slots, saved, strict=True)
            )
        ):
            raise RuntimeError(
                "vmap: with checkpoint=True the function ran differently in backward than in "
                "forward. What it reads must not change in between, as a loop variable or "
                "parameters under functional_call do. Run backward sooner, or pass such values "
                "as positional arguments."
            )
        for slot, tensor, tracker in zip(slots, saved, trackers, strict=True):
            if slot is not None:
                slot.tensor, slot.is_stale = tensor, bool(tracker.written())
        saved.clear()

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[_Recorder]:
        """Go back to the moment before forward, then return to the present."""
        journal = _Recorder()
        with contextlib.ExitStack() as stack:
            stack.callback(self.draws.now().rewind)
            stack.callback(self.journal.log.now().undo)
            stack.callback(journal.log.undo)
            self.draws.rewind(everything=True)
            self.journal.log.undo()
            for device, dtype, enabled in self.autocasts:
                stack.enter_context(torch.autocast(device, dtype, enabled))
            if self.device != torch.get_default_device():
                stack.enter_context(self.device)
            stack.enter_context(torch.enable_grad())
            yield journal


class Checkpointed:
    """Wraps an executor for one call. `compiled` replaces it if a trial finds that safe."""

    def __init__(self, execute: Executor, compiled: Compiled | None = None) -> None:
        if current_level() is not None:
            raise Problem(_UNSUPPORTED, RuntimeError)
        self.execute, self.compiled = execute, compiled
        self.trial: _Trial | None = None
        self.written: set[object] = set()
        self.dropped_bytes = 0

    def dropped(self, tensor: Any) -> None:
        if tensor.is_cpu and tensor.layout is torch.strided:
            self.dropped_bytes += tensor.nbytes

    def release(self) -> None:
        if self.dropped_bytes > _RELEASE_EVERY:
            self.dropped_bytes = 0
            release_freed_memory()

    def __call__(self, program: Program, chunk: Chunk) -> ChunkOutput:
        execute, trial = self.execute, None
        if self.compiled is not None and self.compiled.accepts(chunk):
            # A checkpoint cannot see, and so cannot undo, the side effects of compiled code.
            first = [
                t.narrow(dim, 0, 1) for t, dim in zip(chunk.tensors, program.dims, strict=True)
            ]
            example = Chunk(Rows(chunk.rows.start, 1), first)
            self.trial = self.trial or _Trial(execute, program, example)
            if not self.trial.has_side_effects:
                execute, trial = self.compiled, self.trial
        try:
            return _Replay(self, functools.partial(execute, program, chunk), trial).forward()
        except RuntimeError as error:
            if forbids_hooks(error):
                raise Problem(_UNSUPPORTED, RuntimeError) from error
            raise
