"""The check of the API key, and the request log.

Both are plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects.
"""

import hmac
import logging
import time
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .core.events import Usage
from .protocols import error_response
from .transport import CLIENT_LEFT

_log = logging.getLogger(__name__)

_MAX_LOGGED_PATH = 100
_POLLED_PATHS = ("/health", "/metrics")


class RequireKey:
    """Refuses a request that lacks the API key, on every route but `/health`."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
            return

        error = HTTPException(
            401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"}
        )
        await error_response(scope, error)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        is_bearer = hmac.compare_digest(token, self._key) and scheme.lower() == b"bearer"
        return is_bearer or hmac.compare_digest(headers.get(b"x-api-key", b""), self._key)


class LogRequests:
    """Logs one line for each request when it ends, and never its text."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        exchange = _Exchange(scope, send)
        try:
            await self._app(scope, receive, exchange.send)
        finally:
            exchange.log()


class _Exchange:
    """Watches one response go out, to learn its status and whether all of it was sent."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope = scope
        self._send = send
        self._state = scope.setdefault("state", {})  # where a reply leaves its usage
        self._started_at = time.perf_counter()
        self._status = 0
        self._is_complete = False

    async def send(self, message: Message) -> None:
        await self._send(message)
        self._status = message.get("status", self._status)
        self._is_complete = message["type"] == "http.response.body" and not message.get("more_body")

    def log(self) -> None:
        path = self._scope["path"]
        status = self._status if self._is_complete else CLIENT_LEFT
        line = f"{self._scope['method']} {quote(path[:_MAX_LOGGED_PATH])} {status}"

        usage: Usage | None = self._state.get("usage")
        if usage is not None:
            line += f" {usage.prompt_tokens}+{usage.completion_tokens} tokens"

        level = logging.INFO
        if self._status == 200 and path in _POLLED_PATHS:
            level = logging.DEBUG
        _log.log(level, "%s %.3f s", line, time.perf_counter() - self._started_at)
