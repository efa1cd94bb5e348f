"""Gives each request an id, and logs one line when it ends."""

import contextlib
import logging
import re
import time
from datetime import datetime
from urllib.parse import quote

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .service.generation import Generation
from .transport import CLIENT_LEFT
from .wire import new_id

_log = logging.getLogger(__name__)

MAX_LOGGED_BODY = 4096  # bytes
_MAX_LOGGED_PATH = 100
_MAX_LOGGED_CAUSE = 300
_POLLED_PATHS = ("/health", "/metrics")
_PLAIN_NAME = re.compile(r"[\w.:\[\]-]{1,64}", re.ASCII)
# Where an error's message may hold what the client sent: in quotes, or in a library's words.
_CLIENTS_TEXT = re.compile(
    r"""(?<=^model ).*(?= is not served here)|(?<!\w)['"`].*['"`]"""
    r"|(?<=messages: ).*|(?<=invalid: )(?!expected).*",
    re.DOTALL,
)


class LogRequests:
    """Logs no text of the client's unless `with_text`, and never a character that is not plain."""

    def __init__(self, app: ASGIApp, with_text: bool) -> None:
        self._app = app
        self._with_text = with_text

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        exchange = _Exchange(scope, send)
        try:
            await self._app(scope, receive, exchange.send)
        finally:
            exchange.log(self._with_text)


class _Exchange:
    """Watches one response go out, to learn its status and whether all of it was sent."""

    def __init__(self, scope: Scope, send: Send) -> None:
        given_id = Headers(scope=scope).get("x-request-id", "")  # a router's, say
        self._id = given_id if _PLAIN_NAME.fullmatch(given_id) else new_id("req")
        self._scope = scope
        self._send = send
        self._state = scope.setdefault("state", {})  # where a handler leaves what is to be logged
        self._started_at = time.perf_counter()
        self._status = 0
        self._is_complete = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            # Anthropic's clients read the second.
            ids = [(name, self._id.encode()) for name in (b"x-request-id", b"request-id")]
            message = {**message, "headers": [*message.get("headers", ()), *ids]}
        elif self._status >= 400:
            with contextlib.suppress(msgspec.DecodeError, LookupError):  # CORS refuses in text
                error = msgspec.json.decode(message["body"])["error"]
                self._state.update(cause=error["message"], param=error.get("param"))
        await self._send(message)
        self._is_complete = message["type"] == "http.response.body" and not message.get("more_body")

    def log(self, with_text: bool) -> None:
        path = self._scope["path"]
        is_poll = self._status == 200 and path in _POLLED_PATHS
        level = logging.DEBUG if is_poll else logging.INFO
        if not _log.isEnabledFor(level):
            return

        now = datetime.now().astimezone().isoformat(timespec="seconds")
        status = self._status if self._is_complete else CLIENT_LEFT
        words = [now, self._id, self._scope["method"], quote(path[:_MAX_LOGGED_PATH]), str(status)]
        generation: Generation | None = self._state.pop("generation", None)
        if generation:
            usage = generation.usage()
            words.append(f"{usage.prompt_tokens}+{usage.completion_tokens} tokens")
        words.append(f"{time.perf_counter() - self._started_at:.3f} s")
        if generation:
            words.append(f"cached={usage.cached_tokens}")
            words.append(f"finish={','.join(sorted(generation.finish_reasons)) or 'none'}")
        if _PLAIN_NAME.fullmatch(self._state.get("param") or ""):
            words.append(f"param={self._state['param']}")
        if cause := self._state.get("cause"):
            cause = cause if with_text else _CLIENTS_TEXT.sub("...", cause)
            words.append(f"cause={cause[:_MAX_LOGGED_CAUSE]!a}")
        if with_text and "body" in self._state:
            words.append(f"body={self._state['body'].decode(errors='replace')!a}")
        _log.log(level, "%s", " ".join(words))
