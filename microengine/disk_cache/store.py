"""Writes entries to the folder beside the steps. One that is still queued can be read already."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence

from ..outputs import DiskCacheStats
from ..threads.pools import ThreadPools
from .folder import CacheFolder

_log = logging.getLogger(__name__)

MOST_QUEUED_BYTES = 512 << 20  # a disk that is slower than the model misses entries


class Store:
    def __init__(self, folder: CacheFolder, threads: ThreadPools) -> None:
        self.stats = DiskCacheStats(
            hit_tokens=0, read_bytes=0, read_seconds=0, written_bytes=0, write_seconds=0
        )
        self._folder = folder
        self._threads = threads
        self._queued: dict[str, memoryview] = {}
        self._queued_bytes = 0
        self._lock = threading.Lock()  # for `_queued_bytes`
        self._has_warned = False

    @property
    def is_behind(self) -> bool:
        return self._queued_bytes > MOST_QUEUED_BYTES

    def has(self, key: str, size: int) -> bool:
        return key in self._queued or self._folder.has(key, size)

    def read(self, key: str, content: memoryview) -> bool:
        if (queued := self._queued.get(key)) is not None:
            content[:] = queued
            return True
        return self._folder.read(key, content)

    def write(self, entries: dict[str, memoryview]) -> None:
        self._queued |= entries
        with self._lock:
            self._queued_bytes += sum(map(len, entries.values()))
        self._in_order(lambda: self._write(entries))

    def touch(self, keys: Sequence[str]) -> None:
        self._in_order(lambda: self._folder.touch(keys))

    def clear(self) -> None:
        self.flush()
        try:
            self._folder.clear()
        except OSError as error:
            _log.warning("cannot empty %s: %s", self._folder.path, error.strerror)

    def flush(self) -> None:
        """Waits for all that has been queued."""
        is_done = threading.Event()
        self._in_order(is_done.set)
        is_done.wait()

    def _in_order(self, work: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # at exit, once the pool has finished its work
            self._threads["disk-writes"].submit(work)
            return
        work()

    def _write(self, entries: dict[str, memoryview]) -> None:
        started = time.perf_counter()
        try:
            for key, content in entries.items():
                self.stats["written_bytes"] += len(content) * self._folder.write(key, content)
        except OSError as error:
            if not self._has_warned:
                _log.warning("cannot write to %s: %s", self._folder.path, error.strerror)
            self._has_warned = True
        finally:
            self.stats["write_seconds"] += time.perf_counter() - started
            for key in entries:
                self._queued.pop(key, None)
            with self._lock:
                self._queued_bytes -= sum(map(len, entries.values()))
