"""The cores and the memory that this process may really use."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_MAX_DEFAULT_THREADS = 16  # memory bandwidth runs out well before this


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """The process's control group and its ancestors, in both the v1 and the v2 layout."""
    for line in _words(_CGROUP_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / folder for folder in (group, *group.parents))


def usable_cores() -> int:
    """Physical cores, within the affinity mask and any container quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for folder in _cgroup_folders("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and all(word.isdigit() for word in quota):
            limits.append(int(quota[0]) // int(quota[1]))
    return max(1, min(limits))


def default_threads() -> int:
    return min(usable_cores(), _MAX_DEFAULT_THREADS)


def total_memory() -> int:
    """Bytes of memory, within any container limit."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def available_memory(mapped_bytes: int = 0) -> int:
    """Linux counts the pages of a mapped file as available, even those that are in constant use."""
    available = psutil.virtual_memory().available
    if sys.platform == "linux":
        available = max(available - mapped_bytes, available // 8)
    return max(0, min(available, total_memory() - psutil.Process().memory_info().rss))


def obtainable_memory() -> int:
    """The most that this process could still get, even if slowly. macOS and Windows grow their swap as they need it."""
    if total_memory() < psutil.virtual_memory().total:  # a container's limit
        return available_memory()
    return int(psutil.swap_memory().free) + (available_memory() if sys.platform == "linux" else total_memory())


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
