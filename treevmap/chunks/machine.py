"""How much memory is really free, and how to hand some back."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

import torch

_UNKNOWN = 2 << 30


def _fields(path: Path) -> dict[str, int]:
    rows = [line.split() for line in path.read_text().splitlines()]
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1}


def _system(root: Path) -> int:
    try:
        return _fields(root / "proc/meminfo")["MemAvailable"] * 1024
    except (OSError, KeyError):
        pass
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    except (AttributeError, ValueError, OSError):
        return _UNKNOWN


# For cgroups v2 and v1: the mount, the limit, the usage, and the cache that can be dropped.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _cgroup_headrooms(root: Path) -> list[int]:
    """What is left under the limit of our cgroup and of each one above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, cache = _CGROUPS[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
            try:
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                found.append(left + _fields(folder / "memory.stat").get(cache, 0))
            except (OSError, ValueError):  # no such group here, or no limit ("max")
                continue
    return found


def free_memory(device: torch.device, root: Path = Path("/")) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([_system(root), *_cgroup_headrooms(root)])


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Small objects that outlive a chunk pin glibc's heap around its large, freed tensors."""
    if (trim := _malloc_trim()) is not None:
        trim(0)
