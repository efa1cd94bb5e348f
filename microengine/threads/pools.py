"""Owns the threads that work beside an engine's steps."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from . import cancellation

T = TypeVar("T")


class ThreadPools:
    """A few named, bounded pools. A thread starts when it is first needed."""

    def __init__(self, num_cores: int) -> None:
        """`num_cores` is what the process may really use."""
        self.sizes = {
            "masks": min(max(4, num_cores), 16),
            "slow-masks": max(1, num_cores // 4),  # which leaves most cores to the steps
            "inputs": 4,
            "control": 4,
            "kv-transfer": 4,
            "disk-reads": 2,
            "disk-writes": 1,  # which keeps them in order
            # Costly work queues for one thread, since each more would take the GIL from the steps.
            "large-inputs": 1,
            "large-grammars": 1,
            "media": 1,
            "large-replies": 1,
            "heap": 1,
        }
        self._start_afresh()

    def __getitem__(self, name: str) -> ThreadPoolExecutor:
        if self._process_id != os.getpid():  # the threads stayed in the parent of a fork
            self._start_afresh()
        return self._pools[name]

    async def run(self, name: str, work: Callable[[], T]) -> T:
        """Returns `work`'s result. If this is cancelled, its next `raise_if_cancelled` raises."""
        cancelled = threading.Event()
        context = contextvars.copy_context()
        context.run(cancellation.cancelled.set, cancelled)
        try:
            return await asyncio.get_running_loop().run_in_executor(self[name], context.run, work)
        finally:
            cancelled.set()

    def close(self) -> None:
        """Lets each thread end once its work is done. It never blocks.

        Work that still comes gets new threads, so that it fails with the engine's own error.
        """
        self._start_afresh()  # a pool's threads end when nothing refers to it

    def _start_afresh(self) -> None:
        self._process_id = os.getpid()
        self._pools = {
            name: ThreadPoolExecutor(size, f"microengine-{name}")
            for name, size in self.sizes.items()
        }
