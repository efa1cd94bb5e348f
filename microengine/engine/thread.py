"""Runs an engine's steps on a thread of its own, and passes the deltas to asyncio callers."""

import asyncio
import atexit
import functools
import logging
import threading
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence

from ..errors import one_line
from ..outputs import CompletionOutput
from .core import EngineCore
from .request import Request

_log = logging.getLogger(__name__)

Observer = Callable[[Request, CompletionOutput], None]
# The deltas that have become ready, each with the index of its request.
Update = list[tuple[int, CompletionOutput]]


class _Mailbox:
    """Holds one caller's deltas, which the engine's thread puts in and the caller takes out."""

    def __init__(
        self, requests: Sequence[Request], observe: Observer | None, to_wake: "deque[_Mailbox]"
    ) -> None:
        self.requests = requests
        self.loop = asyncio.get_running_loop()
        self.has_mail = asyncio.Event()
        self._observe = observe
        self._to_wake = to_wake
        self._ready: deque[tuple[int, CompletionOutput]] = deque()

    def put(self, index: int, delta: CompletionOutput) -> None:
        self._ready.append((index, delta))
        self._to_wake.append(self)
        if self._observe:
            self._observe(self.requests[index], delta)

    async def take(self) -> Update:
        await self.has_mail.wait()
        self.has_mail.clear()
        return [self._ready.popleft() for _ in range(len(self._ready))]


class EngineThread:
    """Steps an `EngineCore` whenever it has work."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._to_wake: deque[_Mailbox] = deque()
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

    async def deltas(
        self, requests: Sequence[Request], observe: Observer | None = None
    ) -> AsyncGenerator[Update, None]:
        """Runs the requests together, and yields their deltas. Closing it aborts them."""
        mailbox = _Mailbox(requests, observe, self._to_wake)
        try:
            for index, request in enumerate(requests):
                self._core.submit(request, functools.partial(mailbox.put, index))
            self._has_work.set()
            num_unfinished = len(requests)
            while num_unfinished:
                update = await mailbox.take()
                num_unfinished -= sum(delta.finish_reason is not None for _, delta in update)
                yield update
        finally:
            self._core.abort(requests)
            self._has_work.set()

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
        by_loop: defaultdict[asyncio.AbstractEventLoop, dict[_Mailbox, None]] = defaultdict(dict)
        while self._to_wake:
            mailbox = self._to_wake.popleft()
            by_loop[mailbox.loop][mailbox] = None  # a set that keeps its order
        for loop, mailboxes in by_loop.items():
            try:
                loop.call_soon_threadsafe(_signal_all, mailboxes)
            except RuntimeError:  # the callers' loop has closed
                self._core.abort(request for mailbox in mailboxes for request in mailbox.requests)


def _signal_all(mailboxes: Iterable[_Mailbox]) -> None:
    for mailbox in mailboxes:
        mailbox.has_mail.set()
