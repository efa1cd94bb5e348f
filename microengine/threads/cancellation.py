"""Lets long work on a thread stop early, once no one waits for it."""

import asyncio
import contextvars
import threading

cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancelled")


def raise_if_cancelled() -> None:
    event = cancelled.get(None)
    if event is not None and event.is_set():
        raise asyncio.CancelledError
