"""Zeroed host memory that takes no room until it is written."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20


def reserve(size: int, *, huge_from: int | None = None) -> Tensor:
    """`size` bytes, on huge pages from that offset on. Those are faster, but come 2 MiB at a time."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = -(memory.data_ptr() + (huge_from or 0)) % _HUGE_PAGE
    with contextlib.suppress(
        AttributeError, OSError
    ):  # only Linux takes this advice, and not every kernel
        region.madvise(mmap.MADV_NOHUGEPAGE)
        if huge_from is not None and huge_from < size:
            region.madvise(mmap.MADV_HUGEPAGE, start + huge_from)
    return memory[start : start + size]


class Arena:
    """Lays allocations end to end on huge pages, so that small ones share a page."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            self._rest = reserve(max(size, _ARENA_BYTES), huge_from=0)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken
