"""Runs the application on uvicorn: closes idle connections, and ends streams at shutdown."""

import asyncio
import errno
import functools
import logging
import math
import resource
import signal
import socket
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..api.serving import ServingEngine
from ..errors import EngineStoppedError
from .errors import SHUTTING_DOWN
from .options import ServeOptions

_log = logging.getLogger(__name__)

IDLE_SECONDS = 30.0  # for a request's headers to arrive
CROWDED_SECONDS = 1.0  # the same, when few file descriptors are left
_CROWDED_SHARE = 0.8  # of the process's file descriptors
_LAST_EVENTS_SECONDS = 5  # after `shutdown_timeout`, for a step to end and errors to go out
_WARNING_SECONDS = 60


class _Connection(HttpToolsProtocol):
    """Remembers since when it has waited for a request. uvicorn's own timer ends at any byte."""

    waiting_since = math.inf

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.waiting_since = time.monotonic()
        super().connection_made(transport)

    def on_response_complete(self) -> None:
        self.waiting_since = time.monotonic()
        super().on_response_complete()

    def is_overdue(self, now: float, crowded: bool) -> bool:
        if self.cycle is None or self.cycle.response_complete:
            if self.transport.get_write_buffer_size():  # a reply is still going out
                return False
            return now - self.waiting_since > (CROWDED_SECONDS if crowded else IDLE_SECONDS)
        return False  # a body has a time limit of its own


class Server(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        engine: ServingEngine,
        options: ServeOptions,
        held: Iterable[socket.socket] = (),
    ) -> None:
        """`held` are connections that were accepted while the model loaded."""
        config = uvicorn.Config(
            app, loop="asyncio", http=_Connection, log_level="warning", lifespan="off"
        )
        super().__init__(config)
        self._engine = engine
        self._shutdown_timeout = options.shutdown_timeout
        self._held = list(held)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._warned_at = -math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(self._handle_exception)
        await super().startup(sockets)
        protocol = functools.partial(_Connection, self.config, self.server_state, app_state={})
        while self._held:
            await self._loop.connect_accepted_socket(protocol, self._held.pop())

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """At a second Ctrl-C, uvicorn would drop the streams with a traceback for each."""
        if self.should_exit and sig == signal.SIGINT and self._loop:
            self._loop.call_soon_threadsafe(self._end_replies)
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # there are ten ticks in a second
            self._close_overdue()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own time limit would cancel the streams, and tell their clients nothing."""
        if count := len(self.server_state.tasks):
            waiting = "waiting up to %d seconds for the open requests (%d): Ctrl-C ends them now"
            _log.info(waiting, self._shutdown_timeout, count)
        asyncio.get_running_loop().call_later(self._shutdown_timeout, self._end_replies)
        control = self._engine.internals.control
        control.on_pause = self._stop_engine  # no one could resume it, so they would never end
        if control.is_paused:
            self._stop_engine()
        await super().shutdown(sockets)

    def _stop_engine(self) -> None:
        self._engine.core.stop(EngineStoppedError(SHUTTING_DOWN))

    def _end_replies(self) -> None:
        self._stop_engine()
        asyncio.get_running_loop().call_later(_LAST_EVENTS_SECONDS, self._drop_connections)

    def _close_overdue(self) -> None:
        connections = list(self.server_state.connections)
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        crowded = 0 < _CROWDED_SHARE * limit < len(connections)
        now = time.monotonic()
        for connection in connections:
            if isinstance(connection, _Connection) and connection.is_overdue(now, crowded):
                connection.transport.close()

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _handle_exception(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio would log a traceback for each of thousands of attempts to accept."""
        error = context.get("exception")
        if not (isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)):
            loop.default_exception_handler(context)
        elif time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            _log.warning("new connections must wait: %s (see ulimit -n)", error.strerror)
