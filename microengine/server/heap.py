"""Gives memory back to the system after costly calls. The allocator would keep it for good."""

import asyncio
import contextlib
import ctypes
import gc
import os
import time

import psutil

from ..startup.host import usable_cores
from ..threads.pools import ThreadPools

_SETTLE_SECONDS = 0.5  # for the step to let go of a call, and for calls to share a trim
_REST_SECONDS = 2  # between trims, so that a steady flow of grammars spends little time on them
_M_ARENA_MAX = -8  # from glibc's malloc.h


def limit_arenas() -> None:
    """Has threads share a few of glibc's heaps. Call this before they start.

    No trim can take the free end of a thread's heap, which grows to 64 MiB. By default there may
    be 8 heaps for each of the host's cores.
    """
    if "MALLOC_ARENA_MAX" not in os.environ:
        with contextlib.suppress(AttributeError):  # only glibc has this function
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(2, usable_cores() // 4))


class HeapTrimmer:
    """Trims on a thread, so that no step waits for it. Only the event loop uses it."""

    def __init__(self, threads: ThreadPools) -> None:
        self._threads = threads
        self._due_at = -float("inf")  # of the latest trim

    def trim_soon(self) -> None:
        now = time.monotonic()
        if self._due_at < now:
            self._due_at = max(now + _SETTLE_SECONDS, self._due_at + _REST_SECONDS)
            pool = self._threads["heap"]
            asyncio.get_running_loop().call_later(self._due_at - now, pool.submit, trim_heap)


def trim_heap() -> None:
    gc.collect()  # an error's traceback can hold a whole body in a cycle
    with contextlib.suppress(AttributeError):  # psutil has this only where the allocator can
        psutil.heap_trim()
