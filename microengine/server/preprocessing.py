"""Decides how much work the server holds, and which thread checks each body."""

import functools
from collections.abc import Callable
from typing import TypeVar

from starlette.exceptions import HTTPException

from ..structured_output.compiler import LargeGrammarError, deferring_large_grammars
from ..threads.pools import ThreadPools
from .wire import decode_body

MAX_SMALL_BODY_BYTES = 32 * 1024
_CONVERSATION_FIELDS = ("messages", "input")
_PART_FIELDS = ("content", "output")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio_url", "input_audio", "video_url")

T = TypeVar("T")


class Capacity:
    """Counts something that the server's calls hold, and refuses a call that would pass a limit."""

    def __init__(self, limit: int, unit: str) -> None:
        self._limit = limit
        self._unit = unit
        self._held = 0

    def take(self, count: int) -> None:
        # An idle server takes any call, or one with more than the limit could never run.
        if count and self._held and self._held + count > self._limit:
            message = f"the server holds its limit of {self._limit} {self._unit}"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._held += count

    def release(self, count: int) -> None:
        self._held -= count


async def preprocess(threads: ThreadPools, content: bytes, handle: Callable[[object], T]) -> T:
    """Calls `handle` with the decoded body. Cancelling this stops the work.

    Large bodies, large grammars and media each queue for one thread, and hold up no others.
    """
    pool = "large-inputs" if len(content) > MAX_SMALL_BODY_BYTES else "inputs"
    try:
        return await threads.run(pool, functools.partial(_handle_if_quick, content, handle))
    except _HoldsMediaError:
        pool = "media"
    except LargeGrammarError:
        pool = "large-grammars"
    # It waits as bytes, which take less memory, and then starts afresh.
    return await threads.run(pool, lambda: handle(decode_body(content)))


class _HoldsMediaError(Exception):
    pass


def _handle_if_quick(content: bytes, handle: Callable[[object], T]) -> T:
    body = decode_body(content)
    if _holds_media(body, _CONVERSATION_FIELDS):
        raise _HoldsMediaError
    with deferring_large_grammars():
        return handle(body)


def _holds_media(holder: object, fields: tuple[str, ...]) -> bool:
    """Looks for a part that any protocol takes for a medium."""
    if not isinstance(holder, dict):
        return False
    if holder.get("type") in _MEDIA_TYPES:
        return True
    lists = [holder[name] for name in fields if isinstance(holder.get(name), list)]
    return any(_holds_media(item, _PART_FIELDS) for items in lists for item in items)
