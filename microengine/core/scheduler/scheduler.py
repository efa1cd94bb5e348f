"""Continuous batching under one token budget: by priority, and then first come first served."""

import bisect
import copy
import itertools
import math
import operator
from collections import abc
from concurrent.futures import Future
from typing import Any, Generic, Protocol, TypeVar

from msgspec.structs import replace

from .blocks import BlockPool
from .chunks import may_overtake, plan_chunks
from .cost import CostModel, Shape
from .plan import Plan, Span
from .sequence import Sequence, SortKey
from .waiting import WaitingQueue

MIN_PREFILL_CHUNK = 16  # tokens, so that prefill advances whatever `max_step_ms` is
_LATENCY_MARGIN = 0.9  # the share of `max_step_ms` to aim at, which leaves a little for noise
_SMALL_CALL = 8  # sequences, at most; also the fewest rows that large calls get in a step
_RESERVED_SHARE = 1 / 8  # of `max_num_seqs`, which large calls leave to small ones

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
    its drafts are accepted, and the runner must move a span back by those that were not.
    """

    def __init__(
        self,
        pool: BlockPool,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        accept: abc.Callable[[S, T], bool],
        max_step_ms: float | None = None,
    ) -> None:
        self.pool = pool
        self.cost = CostModel()
        self.budget = max_num_batched_tokens
        self.step_seconds = _LATENCY_MARGIN * (max_step_ms or math.inf) / 1000
        self._max_num_seqs = max_num_seqs
        self._num_reserved = min(math.ceil(_RESERVED_SHARE * max_num_seqs), max_num_seqs - 1)
        self._accept = accept
        self.on_finish: abc.Callable[[S], None] = lambda _: None
        self.starts_load: abc.Callable[[S], bool] = lambda _: False  # which then blocks it

        self.running: list[S] = []  # sorted by `sort_key`
        self.waiting: WaitingQueue[S] = WaitingQueue()
        self.blocked: set[S] = set()  # those that neither run nor may start
        self._loading: set[S] = set()  # those of them whose places are kept
        self._free_state_slots: list[int] = []
        self._arrivals = itertools.count()
        self._turn = 0  # of the latest call, or of the latest sequence to start
        self._num_large = 0  # the running sequences of large calls
        self._caps_large_calls = False  # until they have ended, once they have kept another out

        self.num_preemptions = 0
        self.num_prompt_tokens = 0
        self.num_cached = 0
        self.num_drafted = 0
        self.num_accepted = 0

    @property
    def unfinished(self) -> list[S]:
        return [*self.running, *self.waiting, *self.blocked]

    def add(self, call: abc.Sequence[S]) -> None:
        """Queues the sequences of one call.

        Each of a large call's has a later turn than the one before it. So within a priority, a
        later call need not wait for all of them.
        """
        is_large = len(call) > max(1, min(_SMALL_CALL, self._num_reserved))
        number = next(self._arrivals)
        self._turn += 1
        for index, sequence in enumerate(call):
            turn = self._turn + (index if is_large else 0)
            sequence.sort_key = SortKey(sequence.sort_key.priority, turn, next(self._arrivals))
            sequence.call = number
            sequence.in_large_call = is_large
            self._enqueue(sequence)

    def block(self, sequence: S, future: Future[Any] | None) -> None:
        """Keeps a sequence out of the steps, with its blocks, until this is called with None."""
        was_blocked = sequence.blocked_on is not None
        sequence.blocked_on = future
        self._loading.discard(sequence)
        if not sequence.blocks and was_blocked != (future is not None):
            self.waiting.discard(sequence)
            self.blocked.discard(sequence)
            self._enqueue(sequence)

    def schedule(self) -> list[Span[S]]:
        """Plans the next step: one token for each decoding sequence, then chunks of prompts.

        A prompt is admitted only with budget left over, so neither kind crowds the other out.
        """
        self._cap_large_calls()
        throttled = self._throttled()
        plan: list[Span[S]] = []
        prompts: list[S] = []
        for sequence in self.running:  # preemption shortens the list, but only from here on
            length = len(sequence.token_ids) + sequence.num_pending
            if length >= sequence.max_length:  # its last token is pending
                continue
            if sequence.blocked_on or sequence in throttled:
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
            plan += plan_chunks(self.pool, prompts, self._spare_tokens(plan, prompts))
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
        """Gives a step's samples to its sequences. There is one for each sampled position."""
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

    def withdraw(self, span: Span[S]) -> Span[S]:
        """Takes a sequence out of a step that has run. It is preempted, and computes that again.

        Returns the span of an ended copy, which takes the samples.
        """
        sequence = span.sequence
        sequence.num_pending -= 1 + len(span.drafts)
        if sequence.blocks:
            self._preempt(sequence)
        ended = copy.copy(sequence)
        ended.finished = True
        ended.blocked_on = None
        return replace(span, sequence=ended)

    def finish(self, sequence: S) -> None:
        """Ends a sequence in any state. It is safe to repeat."""
        if sequence.finished:
            return
        if sequence.blocks:
            self._stop_running(sequence)
        self.waiting.discard(sequence)
        self.blocked.discard(sequence)
        self._loading.discard(sequence)
        sequence.blocked_on = None
        sequence.finished = True
        self.on_finish(sequence)

    def _verify_drafts(
        self, span: Span[S], samples: abc.Sequence[T], row: int, over: bool
    ) -> tuple[int, bool]:
        """Accepts the sample after each draft that equals the sample before it.

        Returns how many drafts were accepted, and whether the sequence is over.
        """
        taken = 0
        for draft in span.drafts:
            if over or samples[row + taken].token != draft:
                break
            taken += 1
            over = self._accept(span.sequence, samples[row + taken])
        span.sequence.verified = taken, len(span.drafts)
        self.num_drafted += len(span.drafts)
        self.num_accepted += taken
        return taken, over

    def _enqueue(self, sequence: S) -> None:
        (self.blocked if sequence.blocked_on else self.waiting).add(sequence)

    def _cap_large_calls(self) -> None:
        """Large calls may fill the batch while they are alone. Others get the reserved places."""
        if not self._num_large:
            self._caps_large_calls = False
        elif len(self.running) == self._max_num_seqs and (first := self.waiting.first_small()):
            self._caps_large_calls = True
            large = [sequence for sequence in self.running if sequence.in_large_call]
            is_over = len(large) > self._max_num_seqs - self._num_reserved
            if is_over and large[-1].sort_key.priority >= first.sort_key.priority:
                self._preempt(large[-1])

    def _throttled(self) -> set[S]:
        """Returns the rows of large calls that would make a step too slow for another call."""
        if self._num_large <= _SMALL_CALL or self.step_seconds == math.inf:
            return set()
        if len({sequence.call for sequence in self.running}) == 1:
            return set()
        decoding = [each for each in self.running if each.num_left == 1 and not each.blocked_on]
        large = [sequence for sequence in decoding if sequence.in_large_call]
        keys = sum(sequence.length for sequence in decoding)
        throttled: set[S] = set()
        while len(large) > _SMALL_CALL:
            shape = Shape.of_decodes(len(decoding) - len(throttled), keys)
            if self.cost.seconds(shape) <= self.step_seconds:
                break
            last = large.pop()
            throttled.add(last)
            keys -= last.length
        return throttled

    def _preempt_for(self, sequence: S) -> bool:
        """Preempts the last in order until `sequence` fits. Returns False if it was the last."""
        while not self.pool.reserve(sequence, sequence.length):
            victim = self.running[-1]
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: S) -> None:
        self._stop_running(sequence)
        self._enqueue(sequence)
        self.num_preemptions += 1

    def _admit(self, prompts: list[S], spare_tokens: int) -> None:
        """Starts waiting sequences while the step has room for them, and adds them to `prompts`."""
        backlog = sum(prompt.num_left for prompt in prompts)
        places = self._max_num_seqs
        most_large = places - (self._num_reserved if self._caps_large_calls else 0)
        full = False  # if so, only short prompts may still start
        # These wait for their prefix or for a step in flight, and keep their places meanwhile.
        deferred: set[S] = set()
        while self.waiting and sum(map(len, (self.running, deferred, self._loading))) < places:
            if not full and backlog >= spare_tokens:
                full = True
                self.waiting.measure(self.pool)
            queue = self.waiting.next_queue(by_length=full, large=self._num_large < most_large)
            if queue is None:
                break
            sequence = queue.first()
            hits = self.pool.find(sequence)
            # While it has drafts in flight, the length of its text is not known.
            unsettled = sequence.num_pending > 1 or sequence.length >= sequence.max_length
            if hits is None or unsettled:
                deferred.add(sequence)
                queue.skip_first()
                continue
            if not sequence.num_pending and self.starts_load(sequence):
                self._loading.add(sequence)
                continue
            num_cached = len(hits) * self.pool.block_size
            if full and not may_overtake(sequence.length - num_cached, prompts, spare_tokens):
                break
            # Without a spare block for each running sequence, the newcomer would soon be preempted.
            if not self.pool.admit(sequence, hits, spare=len(self.running)):
                break
            self._start_running(sequence, num_cached)
            prompts.append(sequence)
            backlog += sequence.num_left
        if deferred:
            self.waiting.restore_skipped()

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
        self._num_large += sequence.in_large_call
        self._turn = max(self._turn, sequence.sort_key.turn)

    def _stop_running(self, sequence: S) -> None:
        self.running.remove(sequence)
        self._num_large -= sequence.in_large_call
        self.pool.release(sequence)
        self._free_state_slots.append(sequence.state_slot)

    def _spare_tokens(self, decodes: Plan[S], prompts: abc.Sequence[S]) -> int:
        """Returns how many prompt tokens fit beside `decodes`, in the budget and `max_step_ms`."""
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
        return min(spare, max(fitting, MIN_PREFILL_CHUNK))
