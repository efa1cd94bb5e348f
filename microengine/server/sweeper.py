"""Gives memory back to the system after costly calls. The allocator would keep it for good."""

import contextlib
import ctypes
import gc
import os
import threading
import time

_SETTLE_SECONDS = 0.5  # for the step to let go of a call, and for calls to share a sweep
_REST_SECONDS = 2  # between sweeps, so that a steady flow of grammars spends little time on them
_M_ARENA_MAX = -8  # from glibc's malloc.h


def limit_arenas() -> None:
    """Has threads share a few of glibc's heaps. Call this before they start.

    No sweep can take the free end of a thread's heap, which grows to 64 MiB. By default there may
    be 8 heaps for each core, and short-lived threads come to use them all.
    """
    if "MALLOC_ARENA_MAX" not in os.environ:
        with contextlib.suppress(AttributeError):  # only glibc has this function
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(2, (os.cpu_count() or 1) // 4))


class Sweeper:
    """Sweeps on a thread that lives only while a sweep is due, so that no step waits for one."""

    def __init__(self) -> None:
        self._is_due = False
        self._rests_until = 0.0

    def sweep_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            threading.Thread(target=self._sweep, name="sweeper", daemon=True).start()

    def _sweep(self) -> None:
        time.sleep(max(_SETTLE_SECONDS, self._rests_until - time.monotonic()))
        self._rests_until = time.monotonic() + _REST_SECONDS
        self._is_due = False
        _release_memory()


def _release_memory() -> None:
    gc.collect()  # an error's traceback can hold a whole body in a cycle
    with contextlib.suppress(AttributeError):  # only glibc has this function
        ctypes.CDLL(None).malloc_trim(0)
