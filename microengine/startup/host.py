"""Finds the memory and cores that this process may really use, container limits included.

Containers set limits through cgroups. Both versions are read, v2's files first. `root` stands in
for the file system's root in tests.
"""

import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")
_UNLIMITED = ("max", "-1")


def available_memory(root: Path = _ROOT) -> int:
    """Returns how many more bytes this process can take."""
    available = psutil.virtual_memory().available
    for cgroup in _cgroups("memory", root):
        headroom = _memory_headroom(cgroup)
        if headroom is not None:
            available = min(available, headroom)
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)  # as `ulimit -v` sets it
    if address_space != resource.RLIM_INFINITY:
        available = min(available, address_space - psutil.Process().memory_info().vms)
    return max(available, 0)


def total_memory(root: Path = _ROOT) -> int:
    """Returns the machine's bytes of memory, or the container's if that has fewer."""
    limits = filter(None, map(_memory_limit, _cgroups("memory", root)))
    return min([psutil.virtual_memory().total, *limits])


def usable_cores(root: Path = _ROOT) -> int:
    """Returns how many cores this process can keep busy.

    It counts physical cores, since two threads on one core share its vector units.
    """
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1

    physical = psutil.cpu_count(logical=False)
    if physical:
        cores = min(cores, physical)

    for cgroup in _cgroups("cpu", root):
        quota = _core_quota(cgroup)
        if quota is not None:
            cores = min(cores, quota)
    return max(cores, 1)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's cgroup folders and their ancestors, since a limit on any binds it."""
    for line in _read_words(root / "proc/self/cgroup"):
        # A line is "id:controllers:path". In v2 the controllers are left empty.
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if controllers and controller not in controllers.split(","):
            continue

        mount = root / "sys/fs/cgroup" / controllers
        cgroup = PurePosixPath(path.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):
            yield mount / folder


def _memory_limit(cgroup: Path) -> int | None:
    words = _read_words(cgroup / "memory.max") or _read_words(cgroup / "memory.limit_in_bytes")
    return int(words[0]) if words and words[0] not in _UNLIMITED else None


def _memory_headroom(cgroup: Path) -> int | None:
    """Returns the bytes left under a cgroup's memory limit, or None if it has no limit."""
    limit = _memory_limit(cgroup)
    usage = _read_words(cgroup / "memory.current") or _read_words(cgroup / "memory.usage_in_bytes")
    if limit is None or not usage:
        return None

    # Usage counts the page cache, the checkpoint just read among it, which the kernel gives back
    # on demand.
    return limit - int(usage[0]) + _page_cache_bytes(cgroup)


def _page_cache_bytes(cgroup: Path) -> int:
    words = _read_words(cgroup / "memory.stat")
    counters = dict(zip(words[::2], words[1::2], strict=False))

    total = 0
    for name in ("inactive_file", "active_file"):
        # In v1, only the counters named total_ include the cgroup's descendants.
        total += int(counters.get(f"total_{name}", counters.get(name, 0)))
    return total


def _core_quota(cgroup: Path) -> int | None:
    """Returns the whole cores that a cgroup's CPU quota allows, or None if it has no quota."""
    words = _read_words(cgroup / "cpu.max")
    if not words:
        words = _read_words(cgroup / "cpu.cfs_quota_us") + _read_words(cgroup / "cpu.cfs_period_us")
    if len(words) != 2:
        return None

    quota, period = words
    if quota in _UNLIMITED:
        return None
    return int(quota) // int(period)


def _read_words(path: Path) -> list[str]:
    """Returns the words in a file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []
