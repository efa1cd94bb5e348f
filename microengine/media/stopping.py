"""Stops the work on a request's media when its client leaves."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torch import nn

# Raises if the client has left.
Check = Callable[[], None]

_POLL_SECONDS = 0.05


class _Stopped(BaseException):
    """Carries a check's exception past the handlers that blame any `Exception` on the media."""

    def __init__(self, reason: Exception) -> None:
        super().__init__()
        self.reason = reason


def never_stop() -> None:
    """The check of a caller that cannot leave."""


@contextlib.contextmanager
def shielded(check: Check) -> Iterator[Check]:
    """Yields a check whose exception nothing inside the block catches. It leaves unchanged."""

    def shielded_check() -> None:
        try:
            check()
        except Exception as reason:
            raise _Stopped(reason) from None

    try:
        yield shielded_check
    except _Stopped as stopped:
        raise stopped.reason from stopped.reason.__cause__


@contextlib.contextmanager
def holding(lock: threading.Lock, check: Check) -> Iterator[None]:
    """Holds a lock, and keeps calling `check` while it waits for it."""
    while not lock.acquire(timeout=_POLL_SECONDS):
        check()
    try:
        check()
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def checking_layers(model: nn.Module, check: Check) -> Iterator[None]:
    """Calls `check` before each of a model's modules runs."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: check()))
        yield
