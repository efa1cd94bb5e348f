"""Computes a grammar's masks beside the steps. llguidance releases the GIL while it works."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ..threads.pools import ThreadPools

_SLOW_SECONDS = 0.02  # of CPU time for one job
_TURN_SECONDS = 0.002  # for which one call may keep a thread, while it has more jobs

T = TypeVar("T")


class MaskExecutor:
    """Runs one call's jobs in order, on the shared pools.

    It takes one thread at most, and then in short turns, so that calls do not hold each other up.
    """

    def __init__(self, threads: ThreadPools) -> None:
        self.is_slow = False  # whether recent jobs took so long that no step should wait for one
        self._threads = threads
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()  # the first is running
        self._lock = threading.Lock()
        self._recent_seconds = 0.0

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((future, job))
            is_first = len(self._jobs) == 1
        if is_first:
            self._queue_turn()
        return future

    def _queue_turn(self) -> None:
        self._threads["slow-masks" if self.is_slow else "masks"].submit(self._take_turn)

    def _take_turn(self) -> None:
        ends_at = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < ends_at:
            self._run(*self._jobs[0])
            with self._lock:
                self._jobs.popleft()
                if not self._jobs:
                    return
        # A pool that cannot start one more thread has queued the work all the same.
        with contextlib.suppress(RuntimeError):
            self._queue_turn()

    def _run(self, future: Future[T], job: Callable[[], T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        started = time.thread_time()
        try:
            result = job()
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(error)
            return
        self._recent_seconds = max(time.thread_time() - started, self._recent_seconds / 2)
        self.is_slow = self._recent_seconds > _SLOW_SECONDS
        future.set_result(result)
