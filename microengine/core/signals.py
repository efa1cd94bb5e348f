"""Keeps signal handlers, such as Ctrl-C's, out of the engine's bookkeeping."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# The signals that programs handle. To ask after every signal there is would slow each step.
_NAMES = "INT TERM HUP QUIT ALRM VTALRM PROF USR1 USR2 CHLD WINCH XCPU BREAK"
_SIGNALS = [each for each in signal.Signals if each.name.removeprefix("SIG") in _NAMES.split()]


class _Deferral:
    """Stands in for the program's handlers, and remembers the signals that come meanwhile."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[..., Any]] = {}
        self.caught: list[tuple[int, FrameType | None]] = []
        self.is_over = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_over:  # another handler raised before this one had been put back
            self.handlers[number](number, frame)
        else:
            self.caught.append((number, frame))


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Holds signal handlers back until the block has ended, so that nothing is left half done."""
    if threading.current_thread() is not threading.main_thread():  # no other thread runs them
        yield
        return

    deferral = _Deferral()
    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                deferral.handlers[number] = handler
                signal.signal(number, deferral)
        yield
    finally:
        deferral.is_over = True
        for handled, handler in deferral.handlers.items():
            signal.signal(handled, handler)
        with contextlib.ExitStack() as calls:  # which makes each call even if one raises
            for caught, frame in reversed(deferral.caught):
                calls.callback(deferral.handlers[caught], caught, frame)
