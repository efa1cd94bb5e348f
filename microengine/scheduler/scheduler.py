"""Continuous batching under one token budget: by priority, and then first come first served."""

import bisect
import heapq
import itertools
import math
import operator
from collections import abc
from typing import Generic, Protocol, TypeVar

from .blocks import BlockPool
from .cost import CostModel, Shape
from .plan import Plan, Span
from .sequence import Sequence

MAX_EXTRA_ROWS = 256  # of logits in one step, for scoring prompts and verifying drafts
MIN_PACED_CHUNK = 16  # tokens, so that prefill advances whatever `max_step_ms` is
_SHORT = 4  # a prompt this many times shorter than what is left of another need not wait for it


class _Sample(Protocol):
    @property
    def token(self) -> int: ...


S = TypeVar("S", bound=Sequence)
T = TypeVar("T", bound=_Sample)


class Scheduler(Generic[S, T]):
    """`accept(sequence, sample)` appends a sampled token to its sequence and returns whether that ends it.

    A step with no drafts need not be committed before the next is planned.
    """

    def __init__(
        self,
        pool: BlockPool,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        accept: abc.Callable[[S, T], bool],
        on_finish: abc.Callable[[S], None] = lambda _: None,
        max_step_ms: float | None = None,
    ) -> None:
        self.pool, self.cost, self.budget = pool, CostModel(), max_num_batched_tokens
        self.step_seconds = (
            0.9e-3 * max_step_ms if max_step_ms else math.inf
        )  # a little is left for noise
        self.num_preemptions = self.num_prompt_tokens = self.num_cached = self.num_drafted = (
            self.num_accepted
        ) = 0
        self.running: list[S] = []  # by rank
        self.waiting: set[S] = set()
        self._queue: list[
            tuple[tuple[int, int], S]
        ] = []  # a heap of the waiting, and of some that were aborted
        self._free_seats: list[int] = []
        self._arrivals = itertools.count()
        self._max_num_seqs, self._accept, self._on_finish = max_num_seqs, accept, on_finish

    @property
    def unfinished(self) -> list[S]:
        return [*self.running, *self.waiting]

    def add(self, sequence: S) -> None:
        sequence.rank = (sequence.rank[0], next(self._arrivals))
        self._enqueue(sequence)

    def plan(self) -> list[Span[S]]:
        """Decodes come first. A prompt is admitted only with budget left over, so neither crowds the other out."""
        plan: list[Span[S]] = []
        prompts: list[S] = []
        for sequence in self.running:  # preemption shortens the list, but only from here on
            length = sequence.length
            if length >= sequence.max_length or not self._make_room(sequence, length):
                continue
            if sequence.num_computed == length - 1 and len(plan) < self.budget:
                plan.append(Span(sequence, length - 1, length, length, sequence.num_admissions))
                sequence.num_computed = length
                sequence.num_unseen += 1
            else:
                prompts.append(sequence)
        self._admit(prompts, self.budget - len(plan))
        return plan + self._chunks(prompts, self.spare_tokens(plan, prompts)) if prompts else plan

    def spare_tokens(self, plan: Plan[S], prompts: abc.Sequence[S]) -> int:
        """How many tokens of `prompts` fit beside the decodes of `plan`, in the budget and in `max_step_ms`."""
        spare = self.budget - len(plan)
        if not plan or self.step_seconds == math.inf:
            return spare
        shape, start = Shape.of(plan), max(prompt.num_computed for prompt in prompts)
        counts = range(1, min(spare, 2 * self.cost.most_tokens) + 1)
        fitting = bisect.bisect(
            counts, self.step_seconds, key=lambda n: self.cost.seconds(shape.with_chunk(start, n))
        )
        return min(spare, max(fitting, MIN_PACED_CHUNK))

    def reserve_drafts(self, span: Span[S], count: int) -> int:
        """How many of `count` drafts a decoding span may carry. Drafts never cause a preemption."""
        sequence = span.sequence
        count = min(count, sequence.max_length - span.length - 1)
        self.pool.reserve(sequence, span.length + count, spare=len(self.running))
        return min(count, len(sequence.blocks) * self.pool.block_size - span.length)

    def commit(self, plan: Plan[S], samples: abc.Sequence[T]) -> None:
        """Takes a sample for each position that is drawn from. A draft stands if it equals the draw before it."""
        row = 0
        for sequence, _, end, length, admission, _, drafts in plan:
            over = False
            if end >= length:
                sequence.num_unseen -= 1
                over = sequence.finished or self._accept(sequence, samples[row])
                if drafts:
                    taken = 0
                    while (
                        not over
                        and taken < len(drafts)
                        and samples[row + taken].token == drafts[taken]
                    ):
                        taken += 1
                        over = self._accept(sequence, samples[row + taken])
                    sequence.num_computed = end = length + taken
                    self.num_drafted += len(drafts)
                    self.num_accepted += taken
                row += 1 + len(drafts)
            if (
                sequence.blocks and admission == sequence.num_admissions
            ):  # else it was preempted after this plan
                self.pool.publish(sequence, end)
            if over:
                self.finish(sequence)

    def rewind(self, plan: Plan[S]) -> None:
        """Takes back the latest plan, which did not run to its end."""
        for span in plan:
            span.sequence.num_computed = span.start
            span.sequence.num_unseen -= span.samples
            span.sequence.num_unscored += len(span.scored)

    def finish(self, sequence: S) -> None:
        """Ends a sequence in any state. Safe to repeat."""
        if sequence.finished:
            return
        if sequence.blocks:
            self._unseat(sequence)
        self.waiting.discard(sequence)
        if len(self._queue) > 2 * len(self.waiting):
            self._queue = sorted((waiting.rank, waiting) for waiting in self.waiting)
        sequence.finished = True
        self._on_finish(sequence)

    def _unseat(self, sequence: S) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
        self._free_seats.append(sequence.seat)

    def _enqueue(self, sequence: S) -> None:
        self.waiting.add(sequence)
        heapq.heappush(self._queue, (sequence.rank, sequence))

    def _make_room(self, sequence: S, length: int) -> bool:
        """Preempts the last in rank until `sequence` fits, or is itself the last."""
        while not self.pool.reserve(sequence, length):
            self._unseat(victim := self.running[-1])
            self._enqueue(victim)
            self.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self, prompts: list[S], spare_tokens: int) -> None:
        backlog = sum(prompt.num_left for prompt in prompts)
        # Followers keep their places, and their seats, while another computes their prefix.
        followers: list[tuple[tuple[int, int], S]] = []
        while self._queue and len(self.running) + len(followers) < self._max_num_seqs:
            full = backlog >= spare_tokens
            if full and (len(prompts) != 1 or spare_tokens < 2):
                break
            _, sequence = self._queue[0]
            if sequence.finished:
                heapq.heappop(self._queue)
            elif (
                sequence.length >= sequence.max_length or (hits := self.pool.find(sequence)) is None
            ):
                followers.append(heapq.heappop(self._queue))
            else:
                cached = len(hits) * self.pool.block_size
                if full and _SHORT * (sequence.length - cached) > backlog:
                    break
                # Without a block to spare for each running sequence, the newcomer would soon be preempted.
                if not self.pool.admit(sequence, hits, spare=len(self.running)):
                    break
                heapq.heappop(self._queue)
                self._start(sequence, cached)
                prompts.append(sequence)
                backlog += sequence.num_left
        for follower in followers:
            heapq.heappush(self._queue, follower)

    def _start(self, sequence: S, num_cached: int) -> None:
        if not sequence.num_admissions:
            sequence.num_cached = num_cached
            self.num_cached += num_cached
            self.num_prompt_tokens += sequence.prompt_length
        sequence.num_computed = num_cached
        sequence.num_admissions += 1
        sequence.seat = self._free_seats.pop() if self._free_seats else len(self.running)
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=operator.attrgetter("rank"))

    def _chunks(self, prompts: list[S], budget: int) -> list[Span[S]]:
        prompts.sort(key=operator.attrgetter("rank"))
        # Short prompts behind a long one get up to half of the step.
        behind = sum(prompt.num_left for prompt in prompts[1:])
        held_back = min(behind, budget // 2) if _SHORT * behind <= prompts[0].num_left else 0
        chunks, scores = [], MAX_EXTRA_ROWS
        for sequence in prompts:
            start, length = sequence.num_computed, sequence.length
            end, first_scored = (
                min(length, start + budget - held_back),
                length - 1 - sequence.num_unscored,
            )
            if sequence.num_unscored > scores:
                end = min(end, first_scored + scores)
            held_back = 0
            if end > start:
                scored = range(first_scored, min(end, length - 1))
                chunks.append(Span(sequence, start, end, length, sequence.num_admissions, scored))
                sequence.num_computed = end
                sequence.num_unseen += end == length
                sequence.num_unscored -= len(scored)
                budget, scores = budget - (end - start), scores - len(scored)
        return chunks
