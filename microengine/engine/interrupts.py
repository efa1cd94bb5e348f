"""Keeps Ctrl-C out of the engine's bookkeeping."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Holds a SIGINT back until the block has ended, so that no update is left half done."""
    handler = None
    if threading.current_thread() is threading.main_thread():  # no other thread gets signals
        handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield
        return

    interrupted_frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: interrupted_frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted_frames:
            handler(signal.SIGINT, interrupted_frames[0])
