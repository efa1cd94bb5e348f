"""Sends replies and errors over HTTP."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..errors import ContextLengthError, InvalidInputError
from .api import UnknownModelError
from .call import Call, RequestFailedError
from .protocol import Json

_log = logging.getLogger(__name__)

PATIENCE_SECONDS = 60.0  # for a client that sends or reads nothing
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def describe_error(error: Exception) -> tuple[int, Json]:
    """The status, and what goes under "error"."""
    status, message, param, code = 500, str(error), None, None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    elif isinstance(error, UnknownModelError):
        status, param, code = 404, error.param, "model_not_found"
    elif isinstance(error, InvalidInputError):
        status, param = 400, error.param
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    elif not isinstance(error, RequestFailedError):
        _log.error("a request failed", exc_info=error)
        message = "internal error; see the log"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"message": message, "type": kind, "param": param, "code": code}


def error_response(error: Exception) -> Response:
    status, details = describe_error(error)
    return json_response({"error": details}, status, error.headers if isinstance(error, HTTPException) else None)


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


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
            with contextlib.suppress(OSError):  # a closed connection, or a client that stopped reading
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
                    await write(b"".join(map(_event, chunks)))
        except OSError:
            raise
        except Exception as error:
            await write(_event({"error": describe_error(error)[1]}))
        await write(b"data: [DONE]\n\n", more=False)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
