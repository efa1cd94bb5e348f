"""Runs an engine's steps on a thread of its own, and passes the deltas to asyncio callers."""

import asyncio
import atexit
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Iterator, Sequence

from ..core.request import Request
from ..errors import RequestFailedError, one_line
from ..outputs import CompletionOutput
from .dispatcher import Observer, OutputCollector, OutputDispatcher, Receiver
from .internals import Internals

_log = logging.getLogger(__name__)


class EngineThread:
    def __init__(self, internals: Internals) -> None:
        self._internals = internals
        self._core = internals.core
        self._dispatchers: dict[asyncio.AbstractEventLoop, OutputDispatcher] = {}
        self._process_id = os.getpid()
        internals.control.has_thread = True
        self._thread = threading.Thread(target=self._run, name="microengine", daemon=True)
        self._thread.start()
        # A daemon thread that is still inside a kernel when the interpreter ends would crash it.
        atexit.register(self.close)

    def close(self) -> None:
        """Stops the engine, and waits for the thread. In a forked child, there is none."""
        self._core.stop()
        if self._process_id == os.getpid() and threading.current_thread() is not self._thread:
            self._thread.join()

    def require_reachable(self) -> None:
        """Refuses a caller that would wait for the steps for ever."""
        if self._process_id != os.getpid():
            raise RuntimeError(
                "this AsyncEngine was made before a fork, and its thread stayed in the parent: "
                "make the engine in the process that uses it"
            )
        self._core.require_outside_step()

    @contextlib.contextmanager
    def running(
        self, requests: Sequence[Request], receive: Receiver, observe: Observer | None = None
    ) -> Iterator[asyncio.Future[None]]:
        """Runs one call's requests within the block. The future is done once they have ended.

        `receive` gets the deltas after each step, on this event loop, and `observe` sees each one
        first. An error in `receive` goes to the future.
        """
        self.require_reachable()
        loop = asyncio.get_running_loop()
        dispatcher = self._dispatchers.setdefault(loop, OutputDispatcher(loop))
        collector = OutputCollector(requests, receive, observe)
        dispatcher.collectors.add(collector)
        try:
            for index, request in enumerate(requests):
                request.listener = functools.partial(dispatcher.post, collector, index)
            self._core.submit(requests)
            yield collector.ended
        finally:
            self._core.abort(requests)
            dispatcher.collectors.remove(collector)
            # This breaks a cycle, so that their memory does not wait for the garbage collector.
            for request in requests:
                request.listener = _discard

    def _run(self) -> None:
        failure = None
        try:
            self._core.run_until(self._dispatch_and_check)
        except BaseException as error:
            _log.exception("the engine stopped")
            failure = RequestFailedError(f"the engine stopped: {one_line(error)}")
        self._internals.close(failure)
        self._dispatch_and_check()
        atexit.unregister(self.close)

    def _dispatch_and_check(self) -> bool:
        """Wakes each event loop once a step, since every wake-up takes the GIL from the step.

        Returns whether the engine has stopped.
        """
        for loop, dispatcher in self._dispatchers.copy().items():
            if not dispatcher.dispatch():
                self._dispatchers.pop(loop, None)
                for collector in dispatcher.collectors.copy():
                    self._core.abort(collector.requests)
        return self._core.stop_reason is not None


def _discard(_: CompletionOutput) -> None:
    pass
