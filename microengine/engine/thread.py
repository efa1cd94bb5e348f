"""Runs an engine's steps on a thread of its own, for asyncio callers."""

import asyncio
import atexit
import functools
import logging
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence

from ..errors import one_line
from ..outputs import CompletionOutput
from .core import EngineCore
from .request import Request

_log = logging.getLogger(__name__)


class Driver:
    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.observe: Callable[[Request, CompletionOutput], None] | None = None
        self._to_tell: deque[tuple[asyncio.AbstractEventLoop, asyncio.Event, Sequence[Request]]] = (
            deque()
        )
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._drive, name="microengine", daemon=True)
        self._thread.start()
        # A daemon thread that is still inside a kernel when the interpreter ends would crash it.
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self.core.close()
        self._wake.set()
        self._thread.join()
        self._tell_callers()

    async def deltas(
        self,
        requests: Sequence[Request],
        observe: Callable[[Request, CompletionOutput], None] | None = None,
    ) -> AsyncGenerator[list[tuple[int, CompletionOutput]], None]:
        """Runs the requests together, and yields the deltas that are ready, each with its request's index."""
        loop, news = asyncio.get_running_loop(), asyncio.Event()
        ready: deque[tuple[int, CompletionOutput]] = deque()

        def listen(index: int, delta: CompletionOutput) -> None:
            ready.append((index, delta))
            self._to_tell.append((loop, news, requests))
            if observer := observe or self.observe:
                observer(requests[index], delta)

        try:
            for index, request in enumerate(requests):
                self.core.submit(request, functools.partial(listen, index))
            self._wake.set()
            unfinished = len(requests)
            while unfinished:
                await news.wait()
                news.clear()
                batch = [ready.popleft() for _ in range(len(ready))]
                unfinished -= sum(delta.finish_reason is not None for _, delta in batch)
                yield batch
        finally:
            self.core.abort(requests)
            self._wake.set()

    def _drive(self) -> None:
        try:
            while not self.core.closed:
                busy = self.core.step()
                self._tell_callers()
                if not busy:
                    self._wake.wait()
                    self._wake.clear()
        except BaseException as error:
            _log.exception("the engine stopped")
            self.core.close(f"the engine stopped: {one_line(error)}")
            self._tell_callers()

    def _tell_callers(self) -> None:
        """Once a step and not once a token, since each wake-up of a loop takes the GIL from the step."""
        callers: dict[asyncio.AbstractEventLoop, dict[asyncio.Event, Sequence[Request]]] = {}
        while self._to_tell:
            loop, news, requests = self._to_tell.popleft()
            callers.setdefault(loop, {})[news] = requests
        for loop, waiting in callers.items():
            try:
                loop.call_soon_threadsafe(_set_all, list(waiting))
            except RuntimeError:  # the callers' loop has closed
                self.core.abort(request for requests in waiting.values() for request in requests)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
