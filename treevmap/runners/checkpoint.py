"""`checkpoint=True`: a chunk drops what autograd saved, and runs again in backward.

torch.utils.checkpoint would apply buffer updates twice, recompute from the updated buffers, and
not rewind the user's own generators.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treevmap.chunks.job import Runner
from treevmap.errors import Problem
from treevmap.internals import current_level, storage_key, version
from treevmap.randomness import Draws
from treevmap.runners.journal import Journal
from treevmap.tree.piece import Piece

_UNSUPPORTED = (
    "checkpoint=True cannot run under torch.func.grad, another transform or an outer vmap, nor "
    "around grad, vjp or jacrev: torch cannot recompute saved tensors there. Put it on the "
    "outermost map and call .backward(), or leave it out (reduce= bounds the memory of grad)."
)


class _Slot:
    """The place of one saved tensor. Autograd holds it, and frees it after backward."""

    __slots__ = ("__weakref__", "kind", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor
        self.kind = (tensor.shape, tensor.dtype)


class _Recorder(Journal):
    """Also notes the tensors that a run reads, which must not change before it is repeated."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[int | None, Tensor] = {}

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        super().before(op, inputs, written)
        for tensor in inputs:
            if (key := storage_key(tensor)) not in self.fresh:
                self.reads.setdefault(key, tensor)


class _Replay:
    """One chunk, with all that it takes to run it again as it first ran."""

    def __init__(self, owner: "Checkpointed", tensors: list[Tensor], rows: Sequence[int]) -> None:
        self.owner, self.tensors, self.rows = owner, list(tensors), rows
        self.draws, self.journal = Draws(), _Recorder()
        devices = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
        self.autocasts = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in devices
        ]
        self.slots: list[weakref.ref[_Slot]] = []
        self.is_running = False

    def forward(self) -> Piece:
        def pack(tensor: Tensor) -> _Slot:
            self.slots.append(weakref.ref(slot := _Slot(tensor.detach())))
            return slot

        piece = self._run(pack, self._unpack, self.journal)
        for reference in self.slots:
            if (slot := reference()) is not None:
                slot.tensor = None
        reads = self.journal.reads or {storage_key(t): t for t in self.tensors}
        self.versions = [(key, tensor, version(tensor)) for key, tensor in reads.items()]
        self.owner.written |= self.journal.storages()
        self.journal.fresh.clear()
        if not self.draws.moved():
            self.draws.states.clear()
        return piece

    def _run(self, pack: Any, unpack: Any, journal: Journal) -> Piece:
        self.is_running = True
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                if not self.owner.watches:
                    return self.owner.run(list(self.tensors), self.rows)
                with self.draws, journal:
                    return self.owner.run(list(self.tensors), self.rows)
        finally:
            self.is_running = False

    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            self._recompute()
        tensor = slot.tensor
        assert tensor is not None
        if not self.is_running:  # else the function itself is taking a gradient
            slot.tensor = None
        return tensor

    def _recompute(self) -> None:
        written = self.owner.written
        if any(version(t) != known and key not in written for key, t, known in self.versions):
            raise RuntimeError(
                "vmap: a tensor that the function reads was modified in place between forward and "
                "backward, so checkpoint=True cannot recompute it. Modify a clone instead."
            )
        saved: list[Tensor] = []

        def pack(tensor: Tensor) -> Tensor:
            # What the function writes to is about to get its present values back.
            is_restored = storage_key(tensor) in written
            saved.append(tensor.detach().clone() if is_restored else tensor.detach())
            return saved[-1]

        with self._as_it_was() as journal:
            self._run(pack, lambda tensor: tensor, journal)
        slots = [reference() for reference in self.slots]
        if len(saved) != len(slots) or any(
            slot is not None and slot.kind != (tensor.shape, tensor.dtype)
            for slot, tensor in zip(slots, saved, strict=True)
        ):
            raise RuntimeError(
                "vmap: with checkpoint=True the function ran differently in backward than in "
                "forward. It must not depend on Python state that changes in between."
            )
        for slot, tensor in zip(slots, saved, strict=True):
            if slot is not None:
                slot.tensor = tensor
        saved.clear()

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[Journal]:
        """Go back to the moment before forward, then return to the present."""
        journal = Journal()
        with contextlib.ExitStack() as stack:
            stack.callback(self.draws.now().rewind)
            stack.callback(self.journal.now().undo)
            stack.callback(journal.undo)
            self.draws.rewind()
            self.journal.undo()
            for device, dtype, enabled in self.autocasts:
                stack.enter_context(torch.autocast(device, dtype, enabled))
            stack.enter_context(torch.enable_grad())
            yield journal


class Checkpointed:
    """Wraps a runner, for one call. Without `watches`, the runner must write to nothing."""

    def __init__(self, run: Runner, watches: bool = True) -> None:
        if current_level() is not None:
            raise Problem(_UNSUPPORTED, RuntimeError)
        self.run, self.watches = run, watches
        self.written: set[int | None] = set()

    def __call__(self, tensors: list[Tensor], rows: Sequence[int]) -> Piece:
        try:
            return _Replay(self, tensors, rows).forward()
        except RuntimeError as error:
            if "saved tensor hooks" in str(error):
                raise Problem(_UNSUPPORTED, RuntimeError) from error
            raise


def has_side_effects(run: Runner, tensors: list[Tensor], rows: Sequence[int]) -> bool:
    """Whether `run` writes to tensors or draws from the user's generators. It leaves no trace."""
    draws, journal = Draws(), Journal()
    defaults = len(draws.states)
    try:
        with draws, journal, torch.no_grad():
            run(tensors, rows)
    finally:
        draws.rewind()
        journal.undo()
    return bool(journal.tensors or journal.buffers or len(draws.states) > defaults)
