"""What the speculator asks of a source of drafts."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from ..engine.request import Request
from ..scheduler.plan import Span


class Drafter(Protocol):
    def chances(self, request: Request, limit: int) -> Iterable[float]:
        """For each of up to `limit` drafts that it could make, the chance that it and those before it are accepted."""

    def seconds(self, request: Request, depth: int, others: int) -> float:
        """The time to make the request's draft number `depth`, when `others` already draft that far."""

    def draft(self, orders: Sequence[tuple[Span[Request], int]]) -> list[list[int]]:
        """Up to that many drafts for each span, whose sequence has blocks for them."""

    def release(self, request: Request) -> None: ...


class Acceptance:
    """How often recent drafts were right. With little evidence it stays near its prior, a number or a wider record."""

    def __init__(self, prior: "float | Acceptance", memory: int) -> None:
        self._prior, self._kept = prior, 1 - 1 / memory
        self._hits = self._trials = 0.0

    @property
    def rate(self) -> float:
        prior = self._prior.rate if isinstance(self._prior, Acceptance) else self._prior
        return (self._hits + 4 * prior) / (self._trials + 4)

    def record(self, hit: bool) -> None:
        self._hits, self._trials = self._hits * self._kept + hit, self._trials * self._kept + 1
        if isinstance(self._prior, Acceptance):
            self._prior.record(hit)

    def fade(self, kept: float) -> None:
        """Without this, a drafter that stopped for a bad record could never earn a better one."""
        self._hits, self._trials = self._hits * kept, self._trials * kept
