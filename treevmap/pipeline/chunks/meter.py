"""Measures a chunk's working memory, predicts it for other sizes, and finds how much is free."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from treevmap.compat.devices import device_types
from treevmap.compat.tensors import is_dense, storage_key
from treevmap.core.frame import current_frame
from treevmap.watch.overlap import span_of
from treevmap.watch.storages import StorageWatcher


class Cost(NamedTuple):
    """The cost of a run. `moments` has its memory peaks, each as (fixed bytes, per example)."""

    moments: tuple[tuple[float, float], ...]
    shared_reads: int  # bytes of tensors, such as weights, that every chunk reads again
    ops: int  # how many ops ran. Every chunk pays Python's overhead for each
    writes: bool  # whether the run wrote to a tensor that it did not make
    device: torch.device  # where the work happens

    def of(self, size: int) -> float:
        return max(fixed + each * size for fixed, each in self.moments)

    def largest_size(self, budget: float) -> int:
        return int(min((budget - fixed) // max(each, 1) for fixed, each in self.moments))


class Meter(StorageWatcher):
    """Measures a run. Memory derived from mapped inputs grows with the chunk. The rest is fixed."""

    def __init__(self, mapped: Sequence[Tensor]) -> None:
        super().__init__()
        # In K(X, X) one storage is both mapped and shared, so only byte ranges tell the two apart.
        self.spans: dict[int | None, list[tuple[int, int]]] = {}
        for tensor in filter(is_dense, mapped):
            self.spans.setdefault(storage_key(tensor), []).append(span_of(tensor))
        self.marked = {storage_key(tensor) for tensor in mapped if not is_dense(tensor)}
        self.ops = 0
        self.alive = [0, 0, 0]  # bytes that seem fixed, that grow, and that are known to be fixed
        self.most_seemingly_fixed = 0
        self.most_growing = {0: 0}  # fixed bytes alive -> the most growing bytes beside them
        self.reads: dict[Any, int] = {}
        self.writes = False
        self.finalizers: list[Any] = []
        self.device = torch.device("cpu")

    def _is_mapped(self, tensor: Tensor, key: int | None) -> bool:
        if key not in self.spans:
            return key in self.marked
        start, end = span_of(tensor)
        return any(low <= start and end <= high for low, high in self.spans[key])

    def is_any_marked(self, inputs: list[Tensor], keys: set[int | None]) -> bool:
        is_mapped = any(self._is_mapped(tensor, storage_key(tensor)) for tensor in inputs)
        return is_mapped and not current_frame().is_fixed_size

    def before(self, op: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        self.ops += 1
        self.writes = self.writes or not all(map(self.log.has_made, written))
        for tensor in inputs:
            key = storage_key(tensor)
            if key is not None and key not in self.log.made and not self._is_mapped(tensor, key):
                size = min(
                    tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes()
                )
                self.reads[key] = max(size, self.reads.get(key, 0))

    def allocated(self, tensor: Tensor, is_marked: bool) -> None:
        if storage_key(tensor) is None:
            return
        if not tensor.is_cpu:
            self.device = tensor.device
        storage = tensor.untyped_storage()
        kind = 2 if current_frame().is_fixed_size else int(is_marked)
        self._count(kind, storage.nbytes())
        self.finalizers.append(weakref.finalize(storage, self._count, kind, -storage.nbytes()))
        self.most_seemingly_fixed = max(self.most_seemingly_fixed, self.alive[0])
        fixed, growing = self.alive[0] + self.alive[2], self.alive[1]
        self.most_growing[fixed] = max(growing, self.most_growing.get(fixed, 0))

    def _count(self, kind: int, size: int) -> None:
        self.alive[kind] += size

    def __exit__(self, *exception: Any) -> None:
        for finalizer in self.finalizers:
            finalizer.detach()
        super().__exit__(*exception)

    def cost(self, size: int, copied_each: float, earlier: "tuple[Meter, int] | None") -> Cost:
        """The cost of the measured chunk, which had `size` examples.

        `copied_each` is the bytes per example that were stacked from members before the run.
        `earlier` is the meter and the size of an earlier chunk, to compare with.
        """
        # Some memory grows with the chunk but does not derive from the inputs, such as random
        # draws. Estimate it from how much the seemingly fixed bytes grew since `earlier`.
        unexplained = 0.0
        if earlier is not None and size > earlier[1]:
            growth = self.most_seemingly_fixed - earlier[0].most_seemingly_fixed
            unexplained = max(0, growth) / (size - earlier[1])
        moments, largest = [], -1
        for fixed, growing in sorted(self.most_growing.items(), reverse=True):
            if growing > largest:  # else a moment with more fixed bytes covers this one
                largest = growing
                moved = min(fixed, unexplained * size)
                moments.append((fixed - moved, (growing + moved) / size + copied_each))
        return Cost(tuple(moments), sum(self.reads.values()), self.ops, self.writes, self.device)


# ---------------------------------------------------------------- free memory


def _fields(path: Path) -> dict[str, int]:
    rows = [line.split() for line in _text(path).splitlines()]
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1}


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


class _Cgroups(NamedTuple):
    mount: str
    limits: tuple[str, ...]
    usage: str
    caches: tuple[str, ...]  # the fields of memory.stat that the kernel can reclaim


_V2 = _Cgroups(
    "",
    ("memory.max", "memory.high"),
    "memory.current",
    ("inactive_file", "active_file", "slab_reclaimable"),
)
_V1 = _Cgroups(
    "memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    """What is left under the limits of our cgroup and of each one above it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        kind, cgroup = _V1 if controllers else _V2, Path(group.lstrip("/"))
        for folder in (
            root / "sys/fs/cgroup" / kind.mount / part for part in (cgroup, *cgroup.parents)
        ):
            texts = [_text(folder / name) for name in kind.limits]
            if limits := [int(text) for text in texts if text.isdigit()]:  # not "max"
                stat = _fields(folder / "memory.stat")
                cache = sum(stat.get(name, 0) for name in kind.caches)
                yield min(limits) - int(_text(folder / kind.usage) or 0) + cache


def _free_on_host(root: Path) -> int:
    kibibytes = _fields(root / "proc/meminfo").get("MemAvailable")
    available = psutil.virtual_memory().available if kibibytes is None else kibibytes * 1024
    return min([available, *_cgroup_headrooms(root)])


def _free_on_accelerator(device: torch.device) -> int:
    module = torch.get_device_module(device)
    if hasattr(module, "recommended_max_memory"):  # it shares the host's memory, up to this much
        return int(module.recommended_max_memory() - module.current_allocated_memory())
    free, total = torch.accelerator.get_memory_info(device)
    allocated = torch.accelerator.memory_allocated(device)
    cached = torch.accelerator.memory_reserved(device) - allocated
    fraction = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device)
    return min(free + cached, int(fraction * total) - allocated)


def free_memory(device: torch.device, root: Path = Path("/")) -> int:
    if device.type != "cpu" and device.type in device_types():
        with contextlib.suppress(RuntimeError):  # its backend cannot tell
            return _free_on_accelerator(device)
    return _free_on_host(root)


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Trim glibc's heap, where small objects that outlive a chunk pin freed memory."""
    if (trim := _malloc_trim()) is not None:
        trim(0)
