"""The API key and the request log. Plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects."""

import hmac
import logging
import time
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .wire import error_response

_log = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # nginx's status for it


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if not hmac.compare_digest(key, self._key) or scheme.lower() != b"bearer":
                app = error_response(
                    HTTPException(
                        401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"}
                    )
                )
        await app(scope, receive, send)


class LogRequests:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, state, status, complete = (
            time.perf_counter(),
            scope.setdefault("state", {}),
            0,
            False,
        )

        async def watch(message: Message) -> None:
            nonlocal status, complete
            await send(message)
            status = message.get("status", status)
            complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self._app(scope, receive, watch)
        finally:
            usage = state.get("usage")
            tokens = (
                f" {usage['prompt_tokens']}+{usage['completion_tokens']} tokens" if usage else ""
            )
            polled = status == 200 and scope["path"] in ("/health", "/metrics")
            line = f"{scope['method']} {quote(scope['path'][:100])} {status if complete else _CLIENT_LEFT}{tokens}"
            _log.log(
                logging.DEBUG if polled else logging.INFO,
                "%s %.3f s",
                line,
                time.perf_counter() - started,
            )
