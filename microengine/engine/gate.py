"""Orders requests around the chores that are done between steps, such as a change of weights."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..errors import InvalidInputError
from .request import Request


class Chore(Future[Any]):
    """Work for the thread of the steps, and its result."""

    def __init__(self, work: Callable[[], object], waits_for_replies: bool = False) -> None:
        """One that waits is done once every earlier request has ended, and before any later."""
        super().__init__()
        self.waits_for_replies = waits_for_replies
        self._work: Callable[[], object] | None = work

    def do(self) -> None:
        work, self._work = self._work, None
        if work and self.set_running_or_notify_cancel():
            try:
                self.set_result(work())
            except Exception as error:
                self.set_exception(error)

    def fail(self, error: Exception) -> None:
        if self.set_running_or_notify_cancel():
            self.set_exception(error)


class Gate:
    """Holds new requests back while the engine is paused, or a chore waits for older ones."""

    def __init__(self) -> None:
        self.paused = False  # so that no step runs
        self.refusal: str | None = None  # why no request is taken, while the engine is asleep
        self.cache_epoch = 0  # of the requests that pass now
        self.held: dict[Request, None] = {}  # a set that keeps its order
        self._at_once: deque[Chore] = deque()
        self._after_replies: deque[Chore] = deque()

    @property
    def is_open(self) -> bool:
        return not (self.paused or self._after_replies)

    def add_chore(self, chore: Chore) -> None:
        (self._after_replies if chore.waits_for_replies else self._at_once).append(chore)

    def next_chore(self, has_replies: Callable[[], bool]) -> Chore | None:
        """Takes a chore that is due, if there is one."""
        if self._at_once:
            return self._at_once.popleft()
        while self._after_replies:
            if self._after_replies[0].cancelled() or not has_replies():
                return self._after_replies.popleft()
            if not self.paused:
                break
            message = "the engine is paused in the middle of replies: resume it, or abort them"
            self._after_replies.popleft().fail(InvalidInputError(message))
        return None

    def fail_chores(self, reason: str) -> None:
        for chores in (self._at_once, self._after_replies):
            while chores:
                chores.popleft().fail(RuntimeError(reason))
