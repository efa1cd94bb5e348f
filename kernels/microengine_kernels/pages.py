"""Zeroed host memory that takes no room until it is written."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20


def reserve(size: int, *, huge_pages: bool = False) -> Tensor:
    """`size` bytes. Huge pages are faster to stream through, but come 2 MiB at a time."""
    padding = _HUGE_PAGE if huge_pages else 0
    region = mmap.mmap(-1, size + padding, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice, and not every kernel
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE if huge_pages else 0
    return memory[start : start + size]


class Arena:
    """Lays allocations end to end on huge pages, so that small ones share a page."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            self._rest = reserve(max(size, _ARENA_BYTES), huge_pages=True)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken
