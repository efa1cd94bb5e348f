"""Decides, for each request and step, how many tokens to draft."""

import math
from collections import Counter

from ..engine.request import Request
from ..sampling.sampler import Sample
from ..scheduler.cost import Shape
from ..scheduler.plan import Span
from ..scheduler.scheduler import MAX_EXTRA_ROWS, Scheduler
from .drafter import Drafter

MAX_DRAFTS = 16
_LEAST_GAIN = 1.03  # a smaller one is within the error of the estimates
_REST_STEPS = 8


class Speculator:
    def __init__(
        self, drafter: Drafter, scheduler: Scheduler[Request, Sample], fixed_count: int | None
    ) -> None:
        self.drafter, self._scheduler, self._fixed_count = drafter, scheduler, fixed_count
        self._resting = 0

    def extend(self, plan: list[Span[Request]]) -> None:
        """Adds drafts to the plan's decoding spans, from the token budget that is left."""
        if self._fixed_count is None and not all(span.decoding for span in plan):
            return  # a step with a prompt in it has no idle arithmetic for drafts to use
        if self._resting:
            self._resting -= 1
            return
        shape = Shape.of(plan)
        least = 0 if self._fixed_count else self._least_chance(shape)
        offers = []  # (chance, depth, the span's index)
        for index, span in enumerate(plan):
            if span.decoding and not span.sequence.sampling.params.logits_processors:
                limit = min(
                    self._fixed_count or MAX_DRAFTS, span.sequence.max_length - span.length - 1
                )
                for depth, chance in enumerate(self.drafter.chances(span.sequence, limit)):
                    if chance < least:
                        break
                    offers.append((chance, depth, index))
        if not offers:
            return
        offers.sort(key=lambda offer: -offer[0])  # stable, so a request's drafts stay in order
        extra_rows = MAX_EXTRA_ROWS - sum(len(span.scored) for span in plan)
        del offers[min(self._scheduler.budget - shape.tokens, extra_rows) :]
        if self._fixed_count is None:
            del offers[self._best_number(plan, shape, offers) :]

        wanted = Counter(index for _, _, index in offers)
        counts = {
            index: n
            for index in wanted
            if (n := self._scheduler.reserve_drafts(plan[index], wanted[index]))
        }
        if counts:
            orders = [(plan[index], count) for index, count in counts.items()]
            for index, drafts in zip(counts, self.drafter.draft(orders), strict=True):
                plan[index] = plan[index]._replace(
                    end=plan[index].end + len(drafts), drafts=tuple(drafts)
                )

    def _least_chance(self, shape: Shape) -> float:
        """Below this, a draft cannot pay for its row even if it comes free."""
        cost, wider = (
            self._scheduler.cost,
            Shape(shape.tokens + 1, shape.outputs + 1, shape.keys, shape.pairs),
        )
        plain = cost.seconds(shape)
        return max(0.05, shape.tokens * (cost.seconds(wider) / plain - 1)) if plain else math.inf

    def _best_number(
        self, plan: list[Span[Request]], shape: Shape, offers: list[tuple[float, int, int]]
    ) -> int:
        """How many of the likeliest offers give the most expected tokens a second."""
        cost = self._scheduler.cost
        best, best_rate = 0, _LEAST_GAIN * len(plan) / cost.seconds(shape)
        expected, drafting, pairs = float(len(plan)), 0.0, shape.pairs
        at_depth = [0] * MAX_DRAFTS
        for number, (chance, depth, index) in enumerate(offers, 1):
            expected += chance
            pairs += plan[index].length
            drafting += self.drafter.seconds(plan[index].sequence, depth, at_depth[depth])
            at_depth[depth] += 1
            seconds = drafting + cost.seconds(
                Shape(shape.tokens + number, shape.outputs + number, shape.keys, pairs)
            )
            if seconds > self._scheduler.step_seconds or number > best + len(plan) + 1:
                break
            if expected / seconds > best_rate:
                best, best_rate = number, expected / seconds
        if (
            drafting and not best
        ):  # a model that does not pay now will not a step later, and weighing it takes time
            self._resting = _REST_STEPS
        return best
