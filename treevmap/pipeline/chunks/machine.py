"""How much memory is really free, and how to hand some back."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from treevmap.compat.devices import device_types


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
    """Small objects that outlive a chunk pin glibc's heap around its large, freed tensors."""
    if (trim := _malloc_trim()) is not None:
        trim(0)
