"""Gives memory back to the system after costly calls. The allocator would keep it for good."""

import contextlib
import ctypes
import gc
import threading
import time

import psutil

_LEAST_GROWTH = 32 << 20  # bytes since the last sweep, below which another is not worth its time
_SETTLE_SECONDS = 0.5  # for the step to let go of a call, and for calls to share a sweep


class Sweeper:
    """Sweeps on a thread that lives only while a sweep is due, so that no step waits for one."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._bytes_after_sweep = self._resident_bytes()
        self._is_due = False

    def sweep_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            threading.Thread(target=self._sweep, name="sweeper", daemon=True).start()

    def _sweep(self) -> None:
        time.sleep(_SETTLE_SECONDS)
        self._is_due = False
        if self._resident_bytes() - self._bytes_after_sweep > _LEAST_GROWTH:
            _release_memory()
            self._bytes_after_sweep = self._resident_bytes()

    def _resident_bytes(self) -> int:
        return int(self._process.memory_info().rss)


def _release_memory() -> None:
    gc.collect()  # an error's traceback can hold a whole body in a cycle
    with contextlib.suppress(AttributeError):  # only glibc has this function
        ctypes.CDLL(None).malloc_trim(0)
