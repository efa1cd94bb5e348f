"""Keeps a call with many choices from crowding other clients out of the steps."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from ..scheduler.cost import Shape
from ..scheduler.scheduler import Scheduler
from .request import Request

_ORDINARY_CHOICES = 8  # of a call; its others are bulk
_KEPT_SHARE = 8  # one in so many of the running places is never given to bulk
_LEAST_BULK_ROWS = 8  # in a step, whatever its pace


def mark_as_one_call(requests: Sequence[Request]) -> None:
    call = object()
    for index, request in enumerate(requests):
        request.call = call
        request.is_bulk = index >= _ORDINARY_CHOICES


class Turnstile:
    """Stands before the scheduler. Bulk requests pass as places come free, and calls take turns."""

    def __init__(self, scheduler: Scheduler[Request, Any], max_num_seqs: int) -> None:
        self.num_held = 0
        self._scheduler = scheduler
        self._num_places = max_num_seqs - max_num_seqs // _KEPT_SHARE
        self._passed: set[Request] = set()
        self._lines: dict[object, deque[Request]] = {}  # by call; the first has the next turn

    @property
    def held(self) -> list[Request]:
        return [request for line in self._lines.values() for request in line]

    def add(self, request: Request) -> None:
        if request.is_bulk:
            self._lines.setdefault(request.call, deque()).append(request)
            self.num_held += 1
        else:
            self._scheduler.add(request)

    def release(self, request: Request) -> None:
        """Forgets a request that has ended."""
        if request in self._passed:
            self._passed.remove(request)
        elif request in self._lines.get(request.call, ()):
            self._take(request)

    def let_through(self) -> None:
        while self._lines and len(self._passed) < self._num_places:
            request = next(iter(self._lines.values()))[0]
            self._take(request)
            self._passed.add(request)
            self._scheduler.add(request)

    def resting(self) -> set[Request]:
        """Returns the bulk requests that would make the next step too slow for other clients."""
        if len(self._passed) <= _LEAST_BULK_ROWS:
            return set()
        running = self._scheduler.running
        if len({request.call for request in running}) < 2:
            return set()

        decoding = [each for each in running if each.num_left == 1 and each.is_ready]
        bulk = [request for request in decoding if request.is_bulk]
        keys = sum(request.length for request in decoding)
        resting: set[Request] = set()
        while len(bulk) > _LEAST_BULK_ROWS:
            rows = len(decoding) - len(resting)
            shape = Shape(tokens=rows, outputs=rows, keys=keys, pairs=keys)
            if self._scheduler.cost.seconds(shape) <= self._scheduler.step_seconds:
                break
            latest = bulk.pop()
            resting.add(latest)
            keys -= latest.length
        return resting

    def _take(self, request: Request) -> None:
        """Takes a request out of its call's line, and sends that to the back."""
        line = self._lines.pop(request.call)
        line.remove(request)
        self.num_held -= 1
        if line:
            self._lines[request.call] = line
