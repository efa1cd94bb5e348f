"""The checks of the API key and of a web page's origin, and the request log.

All are plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects.
"""

import hmac
import ipaddress
import logging
import time
from collections.abc import Collection
from urllib.parse import quote, urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .protocols import error_response
from .service.events import Usage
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


class RefuseForeignOrigins:
    """Refuses a request from a web page whose origin has not been allowed.

    CORS only hides the reply: a page can still send a POST as text/plain, with no preflight. But a
    browser names the page in the `Origin` of every POST, and other clients send no such header.
    """

    def __init__(self, app: ASGIApp, allowed: Collection[str]) -> None:
        self._app = app
        self._allowed = allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_allowed(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return

        origin = Headers(scope=scope)["origin"]
        message = f"the origin {origin!r:.200} may not call this server: see --allowed-origins"
        await error_response(scope, HTTPException(403, message))(scope, receive, send)

    def _is_allowed(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        if origin is None or origin in self._allowed or "*" in self._allowed:
            return True
        # A proxy may serve a page and these routes at one address, and may rewrite `Host`.
        _, _, address = origin.partition("://")
        is_same = address == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"
        return is_same and _is_safe_from_rebinding(origin)


def _is_safe_from_rebinding(origin: str) -> bool:
    """In DNS rebinding, a site points its own name at this server, and so shares its origin.

    That fails for an address, for localhost, and where the browser checks a certificate.
    """
    try:
        url = urlsplit(origin)
        if url.scheme != "https" and url.hostname != "localhost":
            ipaddress.ip_address(url.hostname or "")
    except ValueError:
        return False
    return True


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
