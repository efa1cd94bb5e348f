"""Sends replies over HTTP."""

import asyncio
import contextlib
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .call import Call
from .wire import END_OF_STREAM, error_event, error_response, event, json_response

PATIENCE_SECONDS = 60.0  # for a client that sends or reads nothing
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Reply(Response):
    """Runs a call until it ends or its client goes away."""

    def __init__(self, call: Call, on_end: Callable[[], None]) -> None:
        super().__init__()
        self._call, self._on_end = call, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A send that fails would tell too late: a long prefill or an unstreamed reply sends nothing for a while.
        try:
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(scope, receive, send))
                watching = tasks.create_task(_disconnect(receive))
                answering.add_done_callback(lambda _: watching.cancel())
                watching.add_done_callback(lambda _: answering.cancel())
        finally:
            scope["state"]["usage"] = self._call.usage()
            self._on_end()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._call.streamed:
            with contextlib.suppress(
                OSError
            ):  # a closed connection, or a client that stopped reading
                await self._stream(send)
            return
        try:
            response = json_response(await self._call.whole())
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async with contextlib.aclosing(self._call.chunks()) as ready:
                async for chunks in ready:
                    await write(b"".join(map(event, chunks)))
        except OSError:
            raise
        except Exception as error:
            await write(error_event(error))
        await write(END_OF_STREAM, more=False)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
