"""Continuous batching under one token budget: by priority, and then first come first served."""

import bisect
import itertools
import math
import operator
from collections import abc
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from .blocks import BlockPool
from .cost import CostModel, Shape
from .plan import Plan, Span
from .sequence import Sequence, SortKey
from .waiting import Waiting

MAX_EXTRA_ROWS = 256  # of logits in one step, for scoring prompts and verifying drafts
MIN_PACED_CHUNK = 16  # tokens, so that prefill advances whatever `max_step_ms` is
_SHORT = 4  # a prompt this many times shorter than what is left of another need not wait for it
_PACE_MARGIN = 0.9  # the share of `max_step_ms` to aim at, which leaves a little for noise

_sort_key = operator.attrgetter("sort_key")


class _HasToken(Protocol):
    @property
    def token(self) -> int: ...


S = TypeVar("S", bound=Sequence)
T = TypeVar("T", bound=_HasToken)


class Scheduler(Generic[S, T]):
    """Plans each step, and commits its samples to the sequences.

    `accept(sequence, sample)` appends a sampled token and returns whether that ends the sequence.
    A step need not be committed before the next is planned. The next is then planned as if all of
    its drafts stand, and whoever runs that plan must move a span back by those that did not.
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
        self.pool = pool
        self.cost = CostModel()
        self.budget = max_num_batched_tokens
        self.step_seconds = _PACE_MARGIN * (max_step_ms or math.inf) / 1000
        self._max_num_seqs = max_num_seqs
        self._accept = accept
        self._on_finish = on_finish

        self.running: list[S] = []  # sorted by `sort_key`
        self.waiting: Waiting[S] = Waiting()
        self._free_state_slots: list[int] = []
        self._arrivals = itertools.count()

        self.num_preemptions = 0
        self.num_prompt_tokens = 0
        self.num_cached = 0
        self.num_drafted = 0
        self.num_accepted = 0

    @property
    def unfinished(self) -> list[S]:
        return [*self.running, *self.waiting]

    def add(self, sequence: S) -> None:
        sequence.sort_key = SortKey(sequence.sort_key.priority, next(self._arrivals))
        self.waiting.add(sequence)

    def plan(self, resting: abc.Container[S] = ()) -> list[Span[S]]:
        """Plans the next step: one token for each decoding sequence, then chunks of prompts.

        A prompt is admitted only with budget left over, so neither kind crowds the other out.
        The `resting` sit this step out, as does a sequence that awaits something.
        """
        plan: list[Span[S]] = []
        prompts: list[S] = []
        for sequence in self.running:  # preemption shortens the list, but only from here on
            length = len(sequence.token_ids) + sequence.num_pending
            if length >= sequence.max_length:  # its last token is pending
                continue
            if sequence in resting or (sequence.awaited and not sequence.is_ready):
                continue
            if not (self.pool.reserve(sequence, length) or self._preempt_for(sequence)):
                continue
            if sequence.num_computed == length - 1 and len(plan) < self.budget:
                plan.append(Span(sequence, length - 1, length, length, sequence.num_admissions))
                sequence.num_computed = length
                sequence.num_pending += 1
            else:
                prompts.append(sequence)
        self._admit(prompts, self.budget - len(plan))
        if prompts:
            plan += self._chunks(prompts, self._spare_tokens(plan, prompts))
        return self.pool.prepare(plan)

    def reserve_drafts(self, span: Span[S], count: int) -> int:
        """Returns how many of `count` drafts a decoding span may carry, and gives them blocks.

        Drafts never cause a preemption.
        """
        sequence = span.sequence
        count = min(count, sequence.max_length - span.length - 1)
        self.pool.reserve(sequence, span.length + count, spare=len(self.running))
        return min(count, len(sequence.blocks) * self.pool.block_size - span.length)

    def add_drafts(self, span: Span[S], drafts: abc.Sequence[int]) -> Span[S]:
        """Returns a decoding span lengthened to verify `drafts`, which have been reserved."""
        span.sequence.num_computed += len(drafts)
        span.sequence.num_pending += len(drafts)
        (longer,) = self.pool.prepare(
            [replace(span, end=span.end + len(drafts), drafts=tuple(drafts))]
        )
        return longer

    def commit(self, plan: Plan[S], samples: abc.Sequence[T]) -> None:
        """Gives a step's samples to its sequences. There is one for each position drawn from."""
        row = 0
        for span in plan:
            sequence = span.sequence
            end = span.end
            taken = 0
            over = False
            if end >= span.length:
                end = len(sequence.token_ids)  # the span's true end, drafts aside
                sequence.num_pending -= 1
                over = sequence.finished or self._accept(sequence, samples[row])
                if span.drafts:
                    taken, over = self._verify_drafts(span, samples, row, over)
                    end += taken
                    sequence.num_computed -= len(span.drafts) - taken
                    sequence.num_pending -= len(span.drafts)
                    row += len(span.drafts)
                row += 1
            # A sequence that was preempted after this plan no longer has the plan's blocks.
            if sequence.blocks and span.admission == sequence.num_admissions:
                self.pool.publish(sequence, end)
                if span.save_to is not None:
                    self.pool.keep_state(span, range(end - taken, end + 1))
            if over:
                self.finish(sequence)

    def rewind(self, plan: Plan[S]) -> None:
        """Takes back the latest plan, which did not run to its end."""
        for span in plan:
            span.sequence.num_computed = span.start
            span.sequence.num_unscored += len(span.scored)
            if span.samples:
                span.sequence.num_pending -= 1 + len(span.drafts)
            self.pool.take_back(span.sequence)

    def finish(self, sequence: S) -> None:
        """Ends a sequence in any state. It is safe to repeat."""
        if sequence.finished:
            return
        if sequence.blocks:
            self._stop_running(sequence)
        self.waiting.discard(sequence)
        sequence.finished = True
        self._on_finish(sequence)

    def _verify_drafts(
        self, span: Span[S], samples: abc.Sequence[T], row: int, over: bool
    ) -> tuple[int, bool]:
        """Accepts the sample after each draft that equals the sample before it.

        Returns how many drafts stood, and whether the sequence is over.
        """
        taken = 0
        for draft in span.drafts:
            if over or samples[row + taken].token != draft:
                break
            taken += 1
            over = self._accept(span.sequence, samples[row + taken])
        self.num_drafted += len(span.drafts)
        self.num_accepted += taken
        return taken, over

    def _preempt_for(self, sequence: S) -> bool:
        """Preempts the last in order until `sequence` fits. Returns False if it was the last."""
        while not self.pool.reserve(sequence, sequence.length):
            victim = self.running[-1]
            self._stop_running(victim)
            self.waiting.add(victim)
            self.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self, prompts: list[S], spare_tokens: int) -> None:
        """Starts waiting sequences while the step has room for them, and adds them to `prompts`."""
        backlog = sum(prompt.num_left for prompt in prompts)
        line = self.waiting.by_arrival
        # These wait for their prefix or for a step in flight, and keep their places meanwhile.
        deferred: set[S] = set()
        while self.waiting and len(self.running) + len(deferred) < self._max_num_seqs:
            full = backlog >= spare_tokens
            if full and line is not self.waiting.by_length:  # only short prompts may still start
                line = self.waiting.by_length
                self.waiting.measure(self.pool)
            sequence = line.first()
            if sequence is None:
                break
            hits = self.pool.find(sequence)
            # While it has drafts in flight, the length of its text is not known.
            unsettled = sequence.num_pending > 1 or sequence.length >= sequence.max_length
            if hits is None or unsettled or not sequence.is_ready:
                deferred.add(sequence)
                line.pass_over()
                continue
            num_cached = len(hits) * self.pool.block_size
            if full and not _may_overtake(sequence.length - num_cached, prompts, spare_tokens):
                break
            # Without a spare block for each running sequence, the newcomer would soon be preempted.
            if not self.pool.admit(sequence, hits, spare=len(self.running)):
                break
            self._start_running(sequence, num_cached)
            prompts.append(sequence)
            backlog += sequence.num_left
        self.waiting.by_arrival.restore()
        self.waiting.by_length.restore()

    def _start_running(self, sequence: S, num_cached: int) -> None:
        if sequence.num_admissions == 0:
            sequence.num_cached = num_cached
            self.num_cached += num_cached
            self.num_prompt_tokens += sequence.prompt_length
        sequence.num_computed = num_cached
        sequence.num_admissions += 1
        if self._free_state_slots:
            sequence.state_slot = self._free_state_slots.pop()
        else:
            sequence.state_slot = len(self.running)
        self.waiting.discard(sequence)
        bisect.insort(self.running, sequence, key=_sort_key)

    def _stop_running(self, sequence: S) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
        self._free_state_slots.append(sequence.state_slot)

    def _spare_tokens(self, decodes: Plan[S], prompts: abc.Sequence[S]) -> int:
        """Returns how many prompt tokens fit beside `decodes`, in the budget and in the pace."""
        spare = self.budget - len(decodes)
        if not decodes or self.step_seconds == math.inf:
            return spare
        shape = Shape.of(decodes)
        start = max(prompt.num_computed for prompt in prompts)
        counts = range(1, min(spare, 2 * self.cost.most_tokens) + 1)
        fitting = bisect.bisect(
            counts,
            self.step_seconds,
            key=lambda count: self.cost.seconds(shape.with_chunk(start, count)),
        )
        return min(spare, max(fitting, MIN_PACED_CHUNK))

    def _chunks(self, prompts: list[S], budget: int) -> list[Span[S]]:
        """Shares `budget` tokens among the prompts: up to half to short ones, the rest in order."""
        prompts.sort(key=_sort_key)
        shares = _shares_of_the_short(prompts, budget // 2)
        held_back = sum(shares.values())

        chunks = []
        spare_rows = MAX_EXTRA_ROWS
        for sequence in prompts:
            held_back -= shares.get(sequence, 0)
            chunk = self._chunk(sequence, budget - held_back, spare_rows)
            if chunk is not None:
                chunks.append(chunk)
                budget -= chunk.end - chunk.start
                spare_rows -= len(chunk.scored)
        return chunks

    def _chunk(self, sequence: S, max_tokens: int, max_scored: int) -> Span[S] | None:
        """Plans the next part of one prompt, if the limits leave room for any."""
        start = sequence.num_computed
        length = sequence.length
        end = self.pool.chunk_end(sequence, start, min(length, start + max_tokens))
        first_scored = length - 1 - sequence.num_unscored
        if sequence.num_unscored > max_scored:
            end = min(end, first_scored + max_scored)
        if end <= start:
            return None
        scored = range(first_scored, min(end, length - 1))
        sequence.num_computed = end
        sequence.num_unscored -= len(scored)
        if end == length:
            sequence.num_pending += 1
        return Span(sequence, start, end, length, sequence.num_admissions, scored)


def _may_overtake(length: int, prompts: abc.Sequence[Sequence], budget: int) -> bool:
    """Returns whether a prompt is short beside those being read, and would get a share."""
    lengths = [prompt.num_left for prompt in prompts]
    no_longer = sum(other for other in lengths if other <= length)
    return _SHORT * length <= max(lengths, default=0) and no_longer < budget // 2


def _shares_of_the_short(prompts: abc.Sequence[S], budget: int) -> dict[S, int]:
    """Divides `budget` among the prompts that are behind a much longer one, shortest first."""
    short = []
    longest = 0
    for prompt in prompts:
        if _SHORT * prompt.num_left <= longest:
            short.append(prompt)
        longest = max(longest, prompt.num_left)

    shares = {}
    for prompt in sorted(short, key=lambda prompt: prompt.num_left):
        shares[prompt] = min(prompt.num_left, budget)
        budget -= shares[prompt]
    return shares
