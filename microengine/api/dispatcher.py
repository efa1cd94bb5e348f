"""Carries deltas from the engine's thread to the callers on an event loop.

This runs for every token, so it wakes no task, and the engine's thread only appends to a queue.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence

from ..core.request import Request
from ..outputs import CompletionOutput

# The deltas that have become ready, each with the index of its request.
Deltas = list[tuple[int, CompletionOutput]]
Receiver = Callable[[Deltas], None]
# Takes a delta, when it was made, and when its request's last one was made, if there was one.
Observer = Callable[[Request, CompletionOutput, float, float | None], None]


class OutputCollector:
    """Gathers one caller's deltas, and hands them to its receiver. Only the event loop uses it."""

    def __init__(
        self, requests: Sequence[Request], receive: Receiver, observe: Observer | None
    ) -> None:
        self.requests = requests
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._receive = receive
        self._observe = observe
        self._deltas: Deltas = []
        self._latest_at: list[float | None] = [None] * len(requests)
        self._num_unfinished = len(requests)
        if not requests:
            self.ended.set_result(None)

    def put(self, index: int, delta: CompletionOutput, made_at: float) -> None:
        self._deltas.append((index, delta))
        if delta.finish_reason:
            self._num_unfinished -= 1
        if self._observe:
            self._observe(self.requests[index], delta, made_at, self._latest_at[index])
            self._latest_at[index] = made_at

    def flush(self) -> None:
        deltas = self._deltas
        self._deltas = []
        if self.ended.done():
            return
        try:
            self._receive(deltas)
        except Exception as error:
            self.ended.set_exception(error)
            return
        if not self._num_unfinished:
            self.ended.set_result(None)


class OutputDispatcher:
    """Takes the deltas of all the callers on one event loop to their collectors."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.collectors: set[OutputCollector] = set()  # those whose callers have not left
        self._loop = loop
        self._posted: deque[tuple[OutputCollector, int, CompletionOutput, float]] = deque()
        self._is_due = False

    def post(self, collector: OutputCollector, index: int, delta: CompletionOutput) -> None:
        self._posted.append((collector, index, delta, time.perf_counter()))

    def dispatch(self) -> bool:
        """Has the loop deliver what was posted. Returns False if the loop has closed."""
        # One delivery is due at a time, so a loop that falls behind takes several steps together.
        if self._posted and not self._is_due:
            self._is_due = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._deliver)
        return not self._loop.is_closed()

    def _deliver(self) -> None:
        self._is_due = False  # first, or a delta that is posted meanwhile could be left behind
        filled: dict[OutputCollector, None] = {}  # a set that keeps its order
        for _ in range(len(self._posted)):
            collector, index, delta, made_at = self._posted.popleft()
            collector.put(index, delta, made_at)
            filled[collector] = None
        for collector in filled:
            if collector in self.collectors:
                collector.flush()
