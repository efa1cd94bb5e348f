"""Runs slow work on a request's input in a thread, and stops it once no one waits for it."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

T = TypeVar("T")

_abandoned: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")


async def in_thread(work: Callable[[], T], threads: Executor | None = None) -> T:
    """Returns the result of `work`. If this is cancelled, its next `stop_if_abandoned` raises."""
    abandoned = threading.Event()
    context = contextvars.copy_context()
    context.run(_abandoned.set, abandoned)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, context.run, work)
    finally:
        abandoned.set()


def stop_if_abandoned() -> None:
    abandoned = _abandoned.get(None)
    if abandoned is not None and abandoned.is_set():
        raise asyncio.CancelledError
