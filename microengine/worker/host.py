"""The memory and cores that this process may really use, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, v1 or v2: a limit on any of them binds it."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            path = PurePosixPath(group.lstrip("/"))
            yield from (
                root / "sys/fs/cgroup" / controllers / folder for folder in (path, *path.parents)
            )


def available_memory(root: Path = _ROOT) -> int:
    available = psutil.virtual_memory().available
    for folder in _cgroups("memory", root):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        usage = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and usage and limit[0] != "max":
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Usage counts the page cache, the checkpoint just read among it, which the kernel gives back on demand.
            cache = sum(
                int(stat.get(f"total_{key}", stat.get(key, 0)))
                for key in ("inactive_file", "active_file")
            )
            available = min(available, int(limit[0]) - int(usage[0]) + cache)
    return max(available, 0)


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores, since two threads on one core share its vector units."""
    allowed = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    for folder in _cgroups("cpu", root):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(
            folder / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0] not in ("max", "-1"):
            cores = min(cores, math.floor(int(quota[0]) / int(quota[1])))
    return max(cores, 1)
