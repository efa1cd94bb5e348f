"""Decides, for each sequence and step, how many tokens to draft."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.request import Request
from ..core.sampling.masks import MASK_TIMEOUT
from ..core.scheduler.cost import Shape
from ..core.scheduler.plan import MAX_EXTRA_ROWS, Plan, Span
from ..core.scheduler.scheduler import Scheduler
from .drafter import LEAST_CHANCE, Drafter, Wanted

MAX_DRAFTS = 16
_LEAST_GAIN = 1.03  # a smaller one is within the error of the estimates
_REST_STEPS = 8
_IDLE_SHARE = 0.8  # of the host's idle time, which the search may take


class _Candidate(NamedTuple):
    """One draft that the drafter could make."""

    chance: float  # that it is accepted
    depth: int  # how many drafts of its sequence come before it
    span_index: int


class CostSpeculator:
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
        self.sees_past_pending = drafter.sees_past_pending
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
        candidates = self._candidates(plan, shape, deadline)
        self._search_seconds = self._clock() - started
        spare_tokens = self._scheduler.budget - shape.tokens
        spare_rows = MAX_EXTRA_ROWS - sum(len(span.scored) for span in plan)
        del candidates[min(spare_tokens, spare_rows) :]
        if candidates and self._fixed_count is None:
            del candidates[self._best_number(plan, shape, candidates) :]

        wanted: dict[int, Wanted] = {}
        for index, count in Counter(candidate.span_index for candidate in candidates).items():
            count = self._scheduler.reserve_drafts(plan[index], count)
            if count:
                wanted[index] = Wanted(plan[index], count)
        if wanted:
            self._add_drafts(plan, wanted)

    def release(self, request: Request) -> None:
        self.drafter.release(request)

    def _add_drafts(self, plan: list[Span[Any]], wanted: dict[int, Wanted]) -> None:
        """Adds the drafter's guesses to the plan, unless their masks would make the step wait."""
        all_drafts = self.drafter.draft([*wanted.values()])
        deadline = time.monotonic() + MASK_TIMEOUT
        for index, drafts in zip(wanted, all_drafts, strict=True):
            span = plan[index]
            state = span.sequence.sampling
            # After tokens that are still on the device, masks are made during the forward pass.
            is_deferred = span.num_pending or min(drafts, default=0) < 0
            if not state.has_late_masks if is_deferred else state.can_follow(drafts, deadline):
                plan[index] = self._scheduler.add_drafts(span, drafts)

    def _candidates(self, plan: Plan[Request], shape: Shape, deadline: float) -> list[_Candidate]:
        """Returns the drafts that could pay, likeliest first."""
        least_chance = self._least_chance(shape)
        candidates = []
        for index, span in enumerate(plan):
            sequence = span.sequence
            if not span.decoding or sequence.sampling.params.logits_processors:
                continue
            limit = min(self._fixed_count or MAX_DRAFTS, sequence.max_length - span.length - 1)
            for depth, chance in enumerate(self.drafter.chances(span, limit)):
                if chance < least_chance:
                    break
                candidates.append(_Candidate(chance, depth, index))
            if self._clock() > deadline:
                if not candidates and len(plan) > 1:
                    self._steps_to_rest = _REST_STEPS
                break
        # The sort is stable, so a sequence's drafts stay in order.
        return sorted(candidates, key=lambda candidate: -candidate.chance)

    def _least_chance(self, shape: Shape) -> float:
        """Returns the chance below which a draft cannot pay for its row, even if it comes free."""
        if self._fixed_count:
            return 0
        plain = self._scheduler.cost.seconds(shape)
        if plain == 0:  # no step has been timed yet
            return math.inf
        wider = self._scheduler.cost.seconds(shape.with_drafts(1, pairs=0))
        return max(LEAST_CHANCE, shape.tokens * (wider / plain - 1))

    def _best_number(self, plan: Plan[Request], shape: Shape, candidates: list[_Candidate]) -> int:
        """Returns how many of the likeliest candidates give the most expected tokens a second."""
        cost = self._scheduler.cost
        best_number = 0
        best_rate = _LEAST_GAIN * len(plan) / cost.seconds(shape)
        expected_tokens = float(len(plan))
        drafting_seconds = 0.0
        pairs = 0
        num_at_depth = [0] * MAX_DRAFTS
        for number, candidate in enumerate(candidates, 1):
            span = plan[candidate.span_index]
            expected_tokens += candidate.chance
            pairs += span.length
            others = num_at_depth[candidate.depth]
            drafting_seconds += self.drafter.seconds(span.sequence, candidate.depth, others)
            num_at_depth[candidate.depth] += 1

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
