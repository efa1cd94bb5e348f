"""Decides, for each sequence and step, how many tokens to draft."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from ..config import EngineConfig
from ..sampling.lane import PATIENCE_SECONDS
from ..scheduler.cost import Shape
from ..scheduler.plan import Plan, Span
from ..scheduler.scheduler import MAX_EXTRA_ROWS, Scheduler
from ..worker.sequence import SampledSequence
from ..worker.startup import Started
from .draft_model import DraftModel
from .drafter import Drafter, Wanted
from .ngram import NgramDrafter

MAX_DRAFTS = 16
_LEAST_CHANCE = 0.05
_LEAST_GAIN = 1.03  # a smaller one is within the error of the estimates
_REST_STEPS = 8
_IDLE_SHARE = 0.8  # of the host's idle time, which the search may take


class _Offer(NamedTuple):
    """One draft that the drafter could make."""

    chance: float  # that it is accepted
    depth: int  # how many drafts of its sequence come before it
    span_index: int


class Speculator:
    """Takes the likeliest drafts, as many as raise the expected tokens a second."""

    def __init__(
        self,
        drafter: Drafter,
        scheduler: Scheduler[Any, Any],
        fixed_count: int | None,
        clock: Callable[[], float],
    ) -> None:
        """With `fixed_count`, every sequence gets that many drafts whether they pay or not."""
        self.drafter = drafter
        self._scheduler = scheduler
        self._fixed_count = fixed_count
        self._clock = clock
        self._steps_to_rest = 0
        self._search_seconds = 0.0  # that the latest search for drafts took

    def extend(self, plan: list[Span[Any]], idle_seconds: float = math.inf) -> None:
        """Adds drafts to the plan's decoding spans, from the token budget that is left.

        When steps overlap, `idle_seconds` is how long the host last waited for the device. Only
        such time is spent on the search, so that it never makes the device wait for the host.
        """
        if self._fixed_count is None and not all(span.decoding for span in plan):
            return  # a step with a prompt in it has no idle arithmetic for drafts to use
        if self._steps_to_rest:
            self._steps_to_rest -= 1
            return

        shape = Shape.of(plan)
        started = self._clock()
        deadline = math.inf
        if self._fixed_count is None:
            deadline = started + _IDLE_SHARE * (idle_seconds + self._search_seconds)
        offers = self._offers(plan, shape, deadline)
        self._search_seconds = self._clock() - started
        spare_tokens = self._scheduler.budget - shape.tokens
        spare_rows = MAX_EXTRA_ROWS - sum(len(span.scored) for span in plan)
        del offers[min(spare_tokens, spare_rows) :]
        if offers and self._fixed_count is None:
            del offers[self._best_number(plan, shape, offers) :]

        wanted: dict[int, Wanted] = {}
        for index, count in Counter(offer.span_index for offer in offers).items():
            count = self._scheduler.reserve_drafts(plan[index], count)
            if count:
                wanted[index] = Wanted(plan[index], count)
        if wanted:
            self._add_drafts(plan, wanted)

    def _add_drafts(self, plan: list[Span[Any]], wanted: dict[int, Wanted]) -> None:
        """Adds the drafter's guesses to the plan, unless their masks would make the step wait."""
        all_drafts = self.drafter.draft([*wanted.values()])
        deadline = time.monotonic() + PATIENCE_SECONDS
        for index, drafts in zip(wanted, all_drafts, strict=True):
            if plan[index].sequence.sampling.can_follow(drafts, deadline):
                plan[index] = self._scheduler.add_drafts(plan[index], drafts)

    def _offers(self, plan: Plan[SampledSequence], shape: Shape, deadline: float) -> list[_Offer]:
        """Returns the drafts that could pay, likeliest first."""
        least_chance = self._least_chance(shape)
        offers = []
        for index, span in enumerate(plan):
            sequence = span.sequence
            if not span.decoding or sequence.sampling.params.logits_processors:
                continue
            limit = min(self._fixed_count or MAX_DRAFTS, sequence.max_length - span.length - 1)
            for depth, chance in enumerate(self.drafter.chances(span, limit)):
                if chance < least_chance:
                    break
                offers.append(_Offer(chance, depth, index))
            if self._clock() > deadline:
                if not offers and len(plan) > 1:
                    self._steps_to_rest = _REST_STEPS
                break
        # The sort is stable, so a sequence's drafts stay in order.
        return sorted(offers, key=lambda offer: -offer.chance)

    def _least_chance(self, shape: Shape) -> float:
        """Returns the chance below which a draft cannot pay for its row, even if it comes free."""
        if self._fixed_count:
            return 0
        plain = self._scheduler.cost.seconds(shape)
        if plain == 0:  # no step has been timed yet
            return math.inf
        wider = self._scheduler.cost.seconds(shape.with_drafts(1, pairs=0))
        return max(_LEAST_CHANCE, shape.tokens * (wider / plain - 1))

    def _best_number(self, plan: Plan[SampledSequence], shape: Shape, offers: list[_Offer]) -> int:
        """Returns how many of the likeliest offers give the most expected tokens a second."""
        cost = self._scheduler.cost
        best_number = 0
        best_rate = _LEAST_GAIN * len(plan) / cost.seconds(shape)
        expected_tokens = float(len(plan))
        drafting_seconds = 0.0
        pairs = 0
        num_at_depth = [0] * MAX_DRAFTS
        for number, offer in enumerate(offers, 1):
            span = plan[offer.span_index]
            expected_tokens += offer.chance
            pairs += span.length
            others = num_at_depth[offer.depth]
            drafting_seconds += self.drafter.seconds(span.sequence, offer.depth, others)
            num_at_depth[offer.depth] += 1

            seconds = drafting_seconds + cost.seconds(shape.with_drafts(number, pairs))
            far_past_the_best = number > best_number + len(plan) + 1
            if seconds > self._scheduler.step_seconds or far_past_the_best:
                break
            if expected_tokens / seconds > best_rate:
                best_number = number
                best_rate = expected_tokens / seconds

        # A model that does not pay now will not a step later, and weighing it takes time.
        if drafting_seconds and best_number == 0:
            self._steps_to_rest = _REST_STEPS
        return best_number


def make_speculator(
    config: EngineConfig,
    started: Started,
    scheduler: Scheduler[Any, Any],
    clock: Callable[[], float],
) -> Speculator | None:
    """Returns the speculator that start-up chose, or None if speculation is off."""
    drafter: Drafter
    if started.draft_worker is not None:
        time_share = started.draft_worker.model.weight_bytes / started.worker.model.weight_bytes
        drafter = DraftModel(
            started.draft_worker, started.draft_checkpoint, scheduler, clock, time_share
        )
    elif started.limits.speculation == "ngram":
        drafter = NgramDrafter()
    else:
        return None
    return Speculator(drafter, scheduler, config.num_speculative_tokens, clock)
