"""Continuous batching under one token budget, first come first served."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from .blocks import BlockPool
from .plan import Plan, Span
from .sequence import Sequence

S = TypeVar("S", bound=Sequence)
T = TypeVar("T")

MAX_SCORED_ROWS = 256  # of logits in one step, however long the prompts


class Scheduler(Generic[S, T]):
    """`accept(sequence, sample)` appends a sampled token to its sequence and returns whether that ends it.

    A step may be planned before the one before it is committed.
    """

    def __init__(
        self,
        pool: BlockPool,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        accept: Callable[[S, T], bool],
        on_finish: Callable[[S], None] = lambda _: None,
    ) -> None:
        self.pool = pool
        self.num_preemptions = 0
        self._max_num_seqs = max_num_seqs
        self._budget = max_num_batched_tokens
        self._accept, self._on_finish = accept, on_finish
        # Both are oldest first, and everything running is older than everything waiting.
        self._running: list[S] = []
        self._waiting: OrderedDict[S, None] = OrderedDict()

    @property
    def unfinished(self) -> list[S]:
        return [*self._running, *self._waiting]

    def add(self, sequence: S) -> None:
        self._waiting[sequence] = None

    def plan(self) -> Plan[S]:
        """A prompt is admitted only with budget left over, so its chunks never crowd out a decode."""
        plan: list[Span[S]] = []
        budget, scores, index = self._budget, MAX_SCORED_ROWS, 0
        while budget and scores and (index < len(self._running) or self._admit()):
            sequence = self._running[index]
            if sequence.length >= sequence.max_length:  # its last token is sampled and awaits commit
                index += 1
            elif not self.pool.reserve(sequence):
                self._preempt_youngest()
                self.num_preemptions += 1
            else:
                start, length = sequence.num_computed, sequence.length
                end, first = min(length, start + budget), length - 1 - sequence.num_unscored
                if sequence.num_unscored > scores:
                    end = min(end, first + scores)
                span = Span(sequence, start, end, length, range(first, min(end, length - 1)))
                sequence.num_unscored -= len(span.scored)
                scores -= len(span.scored)
                sequence.num_computed = span.end
                sequence.num_unseen += span.samples
                plan.append(span)
                budget -= span.end - start
                index += 1
        return plan

    def commit(self, plan: Plan[S], samples: Iterable[T]) -> None:
        """Takes one sample for each span that samples."""
        for sequence, sample in zip((span.sequence for span in plan if span.samples), samples, strict=True):
            sequence.num_unseen -= 1
            if not sequence.finished and self._accept(sequence, sample):
                self.finish(sequence)

    def rewind(self, plan: Plan[S]) -> None:
        """Takes back the latest plan, which did not run to its end."""
        for span in plan:
            span.sequence.num_computed = span.start
            span.sequence.num_unseen -= span.samples
            span.sequence.num_unscored += len(span.scored)

    def finish(self, sequence: S) -> None:
        """Ends a sequence in any state. Safe to repeat."""
        if sequence.blocks:
            self._running.remove(sequence)
            self.pool.release(sequence)
        self._waiting.pop(sequence, None)
        sequence.finished = True
        self._on_finish(sequence)

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) >= self._max_num_seqs:
            return False
        sequence = next(iter(self._waiting))
        # Without a block to spare for each running sequence, the newcomer would soon be preempted.
        if not self.pool.reserve(sequence, spare=len(self._running)):
            return False
        del self._waiting[sequence]
        self._running.append(sequence)
        return True

    def _preempt_youngest(self) -> None:
        sequence = self._running.pop()
        self.pool.release(sequence)
        sequence.num_computed = 0
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
