"""Zeroed host memory that takes no room until it is written."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20
_BYTES_BETWEEN_TRIMS = 32 << 20


def reserve(size: int, *, huge_from: int | None = None) -> Tensor:
    """Returns `size` zeroed bytes, which lie on huge pages from the offset `huge_from` on.

    Huge pages are faster, but take room 2 MiB at a time.
    """
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = torch.frombuffer(region, dtype=torch.uint8)

    # Skip as many bytes as puts that offset at the start of a huge page.
    unaligned = memory.data_ptr() + (huge_from or 0)
    start = -unaligned % _HUGE_PAGE

    # Only Linux takes this advice, and not every kernel.
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_NOHUGEPAGE)
        if huge_from is not None and huge_from < size:
            region.madvise(mmap.MADV_HUGEPAGE, start + huge_from)
    return memory[start : start + size]


def _trim_heap() -> None:
    """Returns freed memory to the system. glibc keeps what lies between live allocations."""
    with contextlib.suppress(AttributeError):  # only glibc has this function
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Lays allocations end to end on huge pages, so that small ones share a page."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)
        self._taken_since_trim = 0

    def take(self, size: int) -> Tensor:
        """Returns `size` zeroed bytes."""
        # The copies that earlier matrices were packed from would add a seventh to a 4-bit model.
        self._taken_since_trim += size
        if self._taken_since_trim > _BYTES_BETWEEN_TRIMS:
            self._taken_since_trim = 0
            _trim_heap()

        if size > len(self._unused):
            self._unused = reserve(max(size, _ARENA_BYTES), huge_from=0)

        taken = self._unused[:size]
        self._unused = self._unused[size:]
        return taken

    def copy(self, tensor: Tensor) -> Tensor:
        """Returns a contiguous copy. It takes whole cache lines, so the next is aligned too."""
        size = tensor.nbytes
        memory = self.take(size + -size % _CACHE_LINE)[:size]
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
