"""What the speculator asks of a source of drafts, and how a drafter keeps its score."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from ..core.request import Request
from ..core.scheduler.plan import Span
from ..core.scheduler.scheduler import Scheduler
from ..core.worker.runner import ModelRunner
from ..models.checkpoint import Checkpoint

LEAST_CHANCE = 0.05  # of a draft that could pay
_PRIOR_TRIALS = 4  # how many trials the prior counts for


class DrafterInputs(NamedTuple):
    """What a drafter may be made from."""

    scheduler: Scheduler[Any, Any]
    target: ModelRunner
    runner: ModelRunner | None  # of a draft model or an MTP head
    checkpoint: Checkpoint  # that `runner` was loaded from
    clock: Callable[[], float]


class Wanted(NamedTuple):
    """A decoding span and the most drafts that it should get. Its sequence has blocks for them."""

    span: Span[Request]
    num_drafts: int


class Drafter(Protocol):
    """Guesses the tokens that follow a sequence."""

    @property
    def sees_past_pending(self) -> bool:
        """Whether it can draft before the host has seen the latest tokens."""

    def chances(self, span: Span[Request], limit: int) -> Iterable[float]:
        """Returns, for up to `limit` drafts, the chance that all up to each are accepted."""

    def seconds(self, sequence: Request, depth: int, others: int) -> float:
        """Returns the time to make draft number `depth`, when `others` already draft that far."""

    def draft(self, wanted: Sequence[Wanted]) -> list[list[int]]:
        """Returns the drafts for each span."""

    def release(self, sequence: Request) -> None:
        """Forgets a sequence that has ended."""


class Acceptance:
    """Tracks how often recent drafts were right.

    With little evidence the rate stays near its prior, which is a number or a wider record.
    """

    def __init__(self, prior: "float | Acceptance", memory: int) -> None:
        """`memory` is about how many trials it remembers."""
        self._prior = prior
        self._kept = 1 - 1 / memory
        self._hits = 0.0
        self._trials = 0.0

    @property
    def rate(self) -> float:
        prior = self._prior.rate if isinstance(self._prior, Acceptance) else self._prior
        return (self._hits + _PRIOR_TRIALS * prior) / (self._trials + _PRIOR_TRIALS)

    def record(self, hit: bool) -> None:
        self._hits = self._hits * self._kept + hit
        self._trials = self._trials * self._kept + 1
        if isinstance(self._prior, Acceptance):
            self._prior.record(hit)

    def fade(self, kept: float) -> None:
        """Forgets a little, so that a drafter that stopped for a bad record can try again."""
        self._hits *= kept
        self._trials *= kept
