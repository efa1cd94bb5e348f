"""The checks of the API key and of a web page's origin.

Both are plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects.
"""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from .protocols import error_response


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
