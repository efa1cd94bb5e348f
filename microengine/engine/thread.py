"""Runs an engine's steps on a thread of its own, and passes the deltas to asyncio callers."""

import asyncio
import atexit
import contextlib
import functools
import logging
import threading
from collections.abc import AsyncGenerator, Iterator, Sequence

from ..errors import one_line
from ..outputs import CompletionOutput
from .core import EngineCore
from .courier import Courier, Mailbox, Observer, Receiver, Update
from .request import Request

_log = logging.getLogger(__name__)


class EngineThread:
    """Steps an `EngineCore` whenever it has work."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._couriers: dict[asyncio.AbstractEventLoop, Courier] = {}
        self._has_work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="microengine", daemon=True)
        self._thread.start()
        # A daemon thread that is still inside a kernel when the interpreter ends would crash it.
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._core.close()
        self._has_work.set()
        self._thread.join()
        self._wake_callers()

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
        loop = asyncio.get_running_loop()
        courier = self._couriers.setdefault(loop, Courier(loop))
        mailbox = Mailbox(requests, receive, observe)
        courier.mailboxes.add(mailbox)
        try:
            for index, request in enumerate(requests):
                self._core.submit(request, functools.partial(courier.post, mailbox, index))
            self._has_work.set()
            yield mailbox.ended
        finally:
            self._core.abort(requests)
            self._has_work.set()
            courier.mailboxes.remove(mailbox)
            # This breaks a cycle, so that their memory does not wait for the garbage collector.
            for request in requests:
                request.listener = _discard

    def _run(self) -> None:
        try:
            while not self._core.closed:
                was_busy = self._core.step()
                self._wake_callers()
                if not was_busy:
                    self._has_work.wait()
                    self._has_work.clear()
        except BaseException as error:
            _log.exception("the engine stopped")
            self._core.close(f"the engine stopped: {one_line(error)}")
            self._wake_callers()

    def _wake_callers(self) -> None:
        """Wakes each event loop once a step, since every wake-up takes the GIL from the step."""
        for loop, courier in self._couriers.copy().items():
            if not courier.dispatch():
                self._couriers.pop(loop, None)
                for mailbox in courier.mailboxes.copy():
                    self._core.abort(mailbox.requests)


def _discard(_: CompletionOutput) -> None:
    pass
