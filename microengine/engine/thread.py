"""Runs an engine's steps on a thread of its own, and passes the deltas to asyncio callers."""

import asyncio
import atexit
import contextlib
import functools
import logging
import os
import queue
import threading
from collections.abc import AsyncGenerator, Iterator, Sequence

from ..errors import one_line
from ..outputs import CompletionOutput
from .core import CLOSED, EngineCore
from .courier import Courier, Mailbox, Observer, Receiver, Update
from .request import Request

_log = logging.getLogger(__name__)


class EngineThread:
    """Steps an `EngineCore` whenever it has work."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._couriers: dict[asyncio.AbstractEventLoop, Courier] = {}
        self._process_id = os.getpid()
        # Unlike an Event, this may be used by a signal's handler or the garbage collector.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        core.wake = self.wake
        self._thread = threading.Thread(target=self._run, name="microengine", daemon=True)
        self._thread.start()
        # A daemon thread that is still inside a kernel when the interpreter ends would crash it.
        atexit.register(self.close)

    def wake(self) -> None:
        """Has the thread look for work."""
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def stop(self, reason: str = CLOSED) -> None:
        """Has the thread close the engine and end. It never blocks."""
        self._core.stop(reason)
        self.wake()

    def close(self) -> None:
        """Does the same, and waits for it. In a forked child, there is no thread to wait for."""
        self.stop()
        if self._process_id == os.getpid() and threading.current_thread() is not self._thread:
            self._thread.join()

    def require_own_process(self) -> None:
        if self._process_id != os.getpid():
            raise RuntimeError(
                "this AsyncEngine was made before a fork, and its thread stayed in the parent: "
                "make the engine in the process that uses it"
            )

    async def run(
        self, requests: Sequence[Request], receive: Receiver, observe: Observer | None = None
    ) -> None:
        """Runs the requests together, and calls `receive` on this event loop after each step.

        Cancelling this aborts the requests. So does an error in `receive`, which is raised here.
        """
        with self._submitted(requests, receive, observe) as ended:
            await ended

    async def deltas(self, requests: Sequence[Request]) -> AsyncGenerator[Update, None]:
        """Runs the requests together, and yields their deltas. Closing it aborts them."""
        updates: asyncio.Queue[Update] = asyncio.Queue()
        with self._submitted(requests, updates.put_nowait, observe=None) as ended:
            while not (ended.done() and updates.empty()):
                yield await updates.get()

    @contextlib.contextmanager
    def _submitted(
        self, requests: Sequence[Request], receive: Receiver, observe: Observer | None
    ) -> Iterator[asyncio.Future[None]]:
        """Keeps the requests running within the block. The future is done once they have ended."""
        self.require_own_process()
        loop = asyncio.get_running_loop()
        courier = self._couriers.setdefault(loop, Courier(loop))
        mailbox = Mailbox(requests, receive, observe)
        courier.mailboxes.add(mailbox)
        try:
            arrivals = [
                (request, functools.partial(courier.post, mailbox, index))
                for index, request in enumerate(requests)
            ]
            self._core.submit_together(arrivals)
            self.wake()
            yield mailbox.ended
        finally:
            self._core.abort(requests)
            self.wake()
            courier.mailboxes.remove(mailbox)
            # This breaks a cycle, so that their memory does not wait for the garbage collector.
            for request in requests:
                request.listener = _discard

    def _run(self) -> None:
        try:
            while not self._core.closed:
                was_busy = self._core.step()
                self._wake_callers()
                if not was_busy and not self._core.stopped:
                    self._wake_ups.get()
        except BaseException as error:
            _log.exception("the engine stopped")
            self._core.close(f"the engine stopped: {one_line(error)}")
            self._wake_callers()
        atexit.unregister(self.close)

    def _wake_callers(self) -> None:
        """Wakes each event loop once a step, since every wake-up takes the GIL from the step."""
        for loop, courier in self._couriers.copy().items():
            if not courier.dispatch():
                self._couriers.pop(loop, None)
                for mailbox in courier.mailboxes.copy():
                    self._core.abort(mailbox.requests)


def _discard(_: CompletionOutput) -> None:
    pass
