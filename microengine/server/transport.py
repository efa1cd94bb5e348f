"""Reads bodies and sends replies over HTTP, and gives up on a client that stalls or leaves."""

import asyncio
import contextlib
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .reply import Reply
from .wire import Json, json_pieces, json_response

CLIENT_TIMEOUT_SECONDS = 60.0  # for a body to arrive, and for a stream's client to read

CLIENT_LEFT = 499  # nginx's status for it

T = TypeVar("T")

_CHECK_SECONDS = 0.25
_BLOCK_BYTES = 1 << 20  # of one write, since each layer on the way to the socket copies it
_CHOICE_DEPTH = 3  # at which a choice's fields lie in a reply
_DIRECT_SEND = "microengine.direct_send"  # a key of the scope

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class StreamingApp(Starlette):
    """An application whose streams may write past its middleware.

    Each layer of middleware wraps `send`, but only cares for a response's first and last message.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_DIRECT_SEND] = send
        await super().__call__(scope, receive, send)


async def read_body(http: Request, max_bytes: int) -> bytes:
    """Reads a request's body, and refuses one that is too large or too slow."""
    too_large = HTTPException(413, f"the body is limited to {max_bytes} bytes")
    if int(http.headers.get("content-length", 0)) > max_bytes:
        raise too_large

    content = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            async for chunk in http.stream():
                if len(content) + len(chunk) > max_bytes:
                    raise too_large
                content += chunk
    except TimeoutError:
        message = f"the body did not arrive in {CLIENT_TIMEOUT_SECONDS:g} seconds"
        raise HTTPException(408, message) from None
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    return bytes(content)


async def while_wanted(work: Coroutine[Any, Any, T], http: Request, check: Callable[[], None]) -> T:
    """Returns the result of `work`. It is cancelled if the client leaves, or if `check` raises."""
    working = asyncio.create_task(work)
    watching = asyncio.create_task(_wait_for_disconnect(http.receive))
    try:
        while True:
            await asyncio.wait(
                [working, watching], timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if working.done():
                return working.result()
            if watching.done():
                raise HTTPException(CLIENT_LEFT, "the client left")
            check()
    finally:
        working.cancel()
        watching.cancel()


class ReplyResponse(Response):
    """A response that runs a reply until it ends or its client goes away."""

    def __init__(
        self,
        reply: Reply,
        *,
        error_response: Callable[[Exception], Response],
        on_end: Callable[[], None],
    ) -> None:
        super().__init__()
        self._reply = reply
        self._error_response = error_response
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A send that fails would tell too late that the client has left: a long prefill or an
        # unstreamed reply sends nothing for a while.
        try:
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(scope, receive, send))
                watching = tasks.create_task(_wait_for_disconnect(receive))
                answering.add_done_callback(lambda _: watching.cancel())
                watching.add_done_callback(lambda _: answering.cancel())
        finally:
            scope["state"]["generation"] = self._reply.generation  # for the request log
            self._on_end()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._reply.streamed:
            try:
                await self._stream(scope, send)
            except* OSError:
                pass  # a closed connection, or a client that stopped reading
            return

        try:
            content = await self._reply.whole()
            is_large = self._reply.generation.cost.is_high
            response = _LargeResponse(content) if is_large else json_response(content)
        except Exception as error:
            response = self._error_response(error)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async with asyncio.TaskGroup() as tasks:
            writer = _Writer(scope[_DIRECT_SEND], tasks, self._reply.generation.cost.limit)
            try:
                await self._reply.stream(writer.write)
            except OSError:
                raise
            except Exception as error:
                scope["state"]["cause"] = str(error)
                writer.write(self._reply.error_event(error))
        await _write(send, self._reply.end_of_stream, more=False)


class _LargeResponse(Response):
    """Sends JSON a block at a time, so that what its choices share is held only once."""

    def __init__(self, content: Json) -> None:
        self._pieces = list(json_pieces(content, _CHOICE_DEPTH))
        length = sum(map(len, self._pieces))
        super().__init__(headers={"content-length": str(length)}, media_type="application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        block = bytearray()
        with contextlib.suppress(OSError):  # a closed connection, or a client that stopped reading
            for piece in self._pieces:
                for start in range(0, len(piece), _BLOCK_BYTES):
                    if len(block) >= _BLOCK_BYTES:
                        await _write(send, bytes(block))
                        block.clear()
                        await asyncio.sleep(0)  # a write waits only if the client is behind
                    block += piece[start : start + _BLOCK_BYTES]
            await _write(send, bytes(block), more=False)


class _Writer:
    """Sends a stream's bytes at once, with no task or timer unless the client has fallen behind.

    ASGI's `send` is a coroutine, but it waits only while the connection's buffer is full. So it is
    started by hand, and a task takes it over if it does wait.
    """

    def __init__(self, send: Send, tasks: asyncio.TaskGroup, max_backlog: float) -> None:
        self._max_backlog = max_backlog
        self._send = send
        self._tasks = tasks
        self._is_behind = False
        self._backlog = bytearray()

    def write(self, data: bytes) -> None:
        if self._is_behind:
            self._backlog += data
            if len(self._backlog) > self._max_backlog:
                raise TimeoutError("the client reads too slowly")
            return

        message = {"type": "http.response.body", "body": data, "more_body": True}
        sending = self._send(message).__await__()
        for awaited in sending:  # which yields nothing unless it has to wait
            self._is_behind = True
            self._tasks.create_task(self._catch_up(sending, awaited))
            return

    async def _catch_up(self, sending: Generator[Any, Any, None], awaited: object) -> None:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            await _resume(sending, awaited)
        while self._backlog:
            data = bytes(self._backlog[:_BLOCK_BYTES])
            del self._backlog[:_BLOCK_BYTES]
            await _write(self._send, data)
        self._is_behind = False


@types.coroutine
def _resume(started: Generator[Any, Any, None], awaited: object) -> Generator[Any, Any, None]:
    """Awaits the rest of a coroutine that was started by hand, and has stopped at `awaited`."""
    yield awaited
    yield from started


async def _write(send: Send, data: bytes, *, more: bool = True) -> None:
    async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
        await send({"type": "http.response.body", "body": data, "more_body": more})


async def _wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
