"""Runs an engine's steps on a thread of its own, for asyncio callers."""

import asyncio
import atexit
import functools
import logging
import threading
from collections.abc import AsyncGenerator, Sequence

from .core import EngineCore
from .errors import one_line
from .outputs import CompletionOutput
from .request import Request

_log = logging.getLogger(__name__)


class Driver:
    def __init__(self, core: EngineCore) -> None:
        self.core = core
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

    async def deltas(self, requests: Sequence[Request]) -> AsyncGenerator[tuple[int, CompletionOutput], None]:
        """Runs the requests together, and yields each delta with its request's index."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[int, CompletionOutput]] = asyncio.Queue()

        def listen(index: int, delta: CompletionOutput) -> None:
            try:
                loop.call_soon_threadsafe(queue.put_nowait, (index, delta))
            except RuntimeError:  # the caller's loop has closed
                self.core.abort(requests)

        try:
            for index, request in enumerate(requests):
                self.core.submit(request, functools.partial(listen, index))
            self._wake.set()
            unfinished = len(requests)
            while unfinished:
                index, delta = await queue.get()
                unfinished -= delta.finish_reason is not None
                yield index, delta
        finally:
            self.core.abort(requests)
            self._wake.set()

    def _drive(self) -> None:
        try:
            while not self.core.closed:
                if not self.core.step():
                    self._wake.wait()
                    self._wake.clear()
        except BaseException as error:
            _log.exception("the engine stopped")
            self.core.close(f"the engine stopped: {one_line(error)}")
