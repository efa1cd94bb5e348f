"""Makes a grammar's masks beside the steps. llguidance releases the GIL while it works."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

PATIENCE_SECONDS = 0.05  # that a step waits for masks, before their rows sit it out

_SLOW_SECONDS = 0.02  # of CPU time for one job
_IDLE_SECONDS = 0.25  # after which a lane's thread ends

# However many slow grammars there are, most cores are left to the steps.
_cores_for_the_slow = threading.Semaphore(max(1, (os.cpu_count() or 1) // 4))

T = TypeVar("T")


class Lane:
    """Runs one call's jobs in order, on a thread that lives only while there are any.

    Each call has a lane of its own, so that it never queues behind another's masks.
    """

    def __init__(self) -> None:
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._has_thread = False
        self._recent_seconds = 0.0

    @property
    def is_slow(self) -> bool:
        """Whether a recent job took so long that no step should wait for the next."""
        return self._recent_seconds > _SLOW_SECONDS

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._jobs.append((future, job))
            self._changed.notify()
            if not self._has_thread:
                threading.Thread(target=self._work, name="microengine-masks").start()
                self._has_thread = True
        return future

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS):
                    self._has_thread = False
                    return
                future, job = self._jobs.popleft()
            with _cores_for_the_slow if self.is_slow else contextlib.nullcontext():
                if future.set_running_or_notify_cancel():
                    self._run(job, future)

    def _run(self, job: Callable[[], T], future: Future[T]) -> None:
        started = time.thread_time()
        try:
            result = job()
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(error)
            return
        self._recent_seconds = max(time.thread_time() - started, self._recent_seconds / 2)
        future.set_result(result)
