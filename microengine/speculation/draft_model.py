"""Drafts with a smaller model or an MTP head, which draws with the request's options and noise."""

import bisect
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from microengine_kernels.rows import NO_TOKEN

from ..models.checkpoint import Checkpoint
from ..sampling.lane import PATIENCE_SECONDS
from ..scheduler.cost import Shape
from ..scheduler.plan import Span
from ..scheduler.scheduler import MIN_PACED_CHUNK, Scheduler
from ..worker.sequence import SampledSequence
from ..worker.worker import Worker
from .drafter import Acceptance, Wanted

_PAYBACK_STEPS = 64  # over which reading a sequence's text must pay for itself
_READING_SHARE = 1 / 3  # of `max_step_ms`


class _Progress:
    """How far the draft model has followed one sequence."""

    def __init__(self, record: Acceptance, readable: bool) -> None:
        self.record = record
        self.readable = readable
        self.num_computed = 0  # tokens in the draft model's own cache
        self.num_noted = 0  # blocks of those that `_Contents` has been told of
        self.admission = 0  # the sequence's `num_admissions` when those were computed
        self.drafts: list[int] = []  # the latest
        self.drafted_at = 0  # the position of the first of them


class _Contents:
    """Knows whose keys and values the draft model's side of each block holds.

    The pool's cache says only what the target has computed. The draft model's side of a block
    changes only when that model writes to it, whoever has been given the block meanwhile.
    """

    def __init__(self, block_size: int, input_shift: int) -> None:
        self._block_size = block_size
        self._input_shift = input_shift
        self._key_of: dict[int, bytes] = {}  # the prefix cache's key for what a block holds

    def skip_known(self, sequence: SampledSequence, progress: _Progress) -> None:
        """Moves a sequence's progress past the blocks that already hold its text.

        An MTP head's last position in a block takes the token after the block, which the key does
        not cover. So the head goes on from that position, and not from the next.
        """
        index = (progress.num_computed - self._input_shift) // self._block_size
        while self._holds(sequence, index):
            index += 1
        progress.num_computed = max(progress.num_computed, index * self._block_size)

    def forget_overwritten(self, span: Span[SampledSequence]) -> None:
        """Forgets any other text in the blocks that a span is about to write."""
        first = (span.start - self._input_shift) // self._block_size
        last = (span.end - self._input_shift - 1) // self._block_size
        for index in range(first, last + 1):
            if not self._holds(span.sequence, index):
                self._key_of.pop(span.sequence.blocks[index], None)

    def note_filled(self, sequence: SampledSequence, progress: _Progress) -> None:
        """Notes the blocks that the model has filled with a sequence's text, drafts aside."""
        num_read = min(progress.num_computed, len(sequence.token_ids)) - self._input_shift
        num_filled = min(num_read // self._block_size, len(sequence.block_keys))
        for index in range(progress.num_noted, num_filled):
            self._key_of[sequence.blocks[index]] = sequence.block_keys[index]
        progress.num_noted = num_filled

    def _holds(self, sequence: SampledSequence, index: int) -> bool:
        if index >= len(sequence.block_keys):
            return False
        return self._key_of.get(sequence.blocks[index]) == sequence.block_keys[index]


class DraftModel:
    """A `Drafter` with a KV cache of its own, which the target's block tables also page."""

    sees_past_pending = False

    def __init__(
        self,
        worker: Worker,
        checkpoint: Checkpoint,
        scheduler: Scheduler[Any, Any],
        clock: Callable[[], float],
        time_share: float,
    ) -> None:
        """`time_share` is a first guess at its time for a step, as a share of the target's."""
        self._worker = worker
        self._checkpoint = checkpoint
        self._scheduler = scheduler
        self._clock = clock
        self._time_share = time_share
        self._input_shift = worker.model.input_format.input_shift
        self._contents = _Contents(scheduler.pool.block_size, self._input_shift)
        self._overall = Acceptance(0.7, memory=200)
        self._progress: dict[SampledSequence, _Progress] = {}

    def chances(self, span: Span[SampledSequence], limit: int) -> list[float]:
        sequence = span.sequence
        progress = self._catch_up(sequence)
        length = len(sequence.token_ids)
        if not progress.readable or length <= self._input_shift:
            return []
        limit = min(limit, self._checkpoint.max_positions - length + 1)
        rate = progress.record.rate
        return [rate**depth for depth in range(1, limit + 1)]

    def seconds(self, sequence: SampledSequence, depth: int, others: int) -> float:
        length = len(sequence.token_ids)
        seconds = self._decode_seconds(others + 1, length) - self._decode_seconds(others, length)
        start = self._progress[sequence].num_computed
        if depth == 0 and start < length - 1:  # it must read the text first
            reading = self._scheduler.cost.seconds(Shape().with_chunk(start, length - start))
            payback_steps = min(_PAYBACK_STEPS, (sequence.max_length - length) / 2)
            seconds += (reading - self._decode_seconds(1, length)) / payback_steps
        return self._time_share * seconds

    def draft(self, wanted: Sequence[Wanted]) -> list[list[int]]:
        """Returns the drafts. A sequence whose text the model has not yet read gets none."""
        spans = [each.span for each in wanted]
        counts = {each.span.sequence: each.num_drafts for each in wanted}
        plan = self._reading_plan(spans)
        while plan:
            further = [span for span in self._run(plan) if len(span.drafts) < counts[span.sequence]]
            deadline = time.monotonic() + PATIENCE_SECONDS  # for the masks of the next drafts
            plan = [
                span for span in further if span.sequence.sampling.can_follow(span.drafts, deadline)
            ]
        return [self._progress[span.sequence].drafts for span in spans]

    def release(self, sequence: SampledSequence) -> None:
        self._progress.pop(sequence, None)

    def _catch_up(self, sequence: SampledSequence) -> _Progress:
        """Scores the latest drafts, and drops what is no longer right from the model's cache."""
        if sequence not in self._progress:
            # A prompt may use the target's padding ids, and its media suit only the target.
            readable = max(sequence.token_ids) < self._checkpoint.vocab_size and not sequence.media
            self._progress[sequence] = _Progress(Acceptance(self._overall, memory=24), readable)
        progress = self._progress[sequence]
        tokens = sequence.token_ids

        if not progress.drafts:
            progress.record.fade(0.9)
            self._overall.fade(0.99)
        for position, draft in enumerate(progress.drafts, progress.drafted_at):
            hit = position < len(tokens) and tokens[position] == draft
            progress.record.record(hit)
            # An MTP head reads even a right draft again, with the target's true hidden state.
            if not hit or self._input_shift:
                progress.num_computed = min(progress.num_computed, position)
            if not hit:
                break
        progress.drafts = []

        if progress.admission != sequence.num_admissions:  # its blocks are new
            progress.admission = sequence.num_admissions
            progress.num_computed = self._input_shift
            progress.num_noted = 0
        self._contents.note_filled(sequence, progress)
        self._contents.skip_known(sequence, progress)
        last_token = max(len(tokens) - 1, self._input_shift)
        progress.num_computed = min(progress.num_computed, last_token)
        return progress

    def _decode_seconds(self, rows: int, length: int) -> float:
        """Returns the target's time to decode this many sequences of this length."""
        if rows == 0:
            return 0.0
        keys = rows * length
        return self._scheduler.cost.seconds(Shape(tokens=rows, outputs=rows, keys=keys, pairs=keys))

    def _reading_plan(self, spans: list[Span[SampledSequence]]) -> list[Span[SampledSequence]]:
        """Plans the first step, in which the model reads what it has not seen of each text."""
        budget = self._reading_budget(len(spans), max(span.length for span in spans))
        block_size = self._scheduler.pool.block_size
        being_read: set[int] = set()
        plan = []
        for span in sorted(spans, key=lambda span: -self._progress[span.sequence].num_computed):
            progress = self._progress[span.sequence]
            progress.drafted_at = span.length
            start = progress.num_computed
            end = min(span.length, start + 1 + budget)
            blocks = span.sequence.blocks[start // block_size : math.ceil(end / block_size)]
            if not being_read.isdisjoint(blocks):  # it will find them read in a later step
                continue
            being_read.update(blocks)
            plan.append(Span(span.sequence, start, end, span.length))
            budget -= end - start - 1
        return plan

    def _reading_budget(self, rows: int, length: int) -> int:
        """Returns how many tokens the first step may read, beyond one for each row."""
        cost = self._scheduler.cost
        counts = range(1, self._scheduler.budget - rows + 1)
        limit = _READING_SHARE * self._scheduler.step_seconds / self._time_share
        fitting = bisect.bisect(
            counts, limit, key=lambda count: cost.seconds(Shape().with_chunk(length, count))
        )
        return min(len(counts), max(fitting, MIN_PACED_CHUNK))

    def _run(self, plan: list[Span[SampledSequence]]) -> list[Span[SampledSequence]]:
        """Runs one step of the draft model, and returns the spans that would draft one further."""
        for span in plan:
            self._contents.forget_overwritten(span)
        started = self._clock()
        samples = self._worker.launch(plan, with_logprobs=False).samples.wait()
        if samples:
            self._learn_time_share(plan, self._clock() - started)
        for span in plan:
            progress = self._progress[span.sequence]
            progress.num_computed = span.end
            self._contents.note_filled(span.sequence, progress)

        further = []
        sampled = [span for span in plan if span.samples]
        for span, sample in zip(sampled, samples, strict=True):
            if sample.token != NO_TOKEN:
                self._progress[span.sequence].drafts.append(sample.token)
                drafts = (*span.drafts, sample.token)
                further.append(replace(span, start=span.end, end=span.end + 1, drafts=drafts))
        return further

    def _learn_time_share(self, plan: list[Span[SampledSequence]], seconds: float) -> None:
        # Each span has one row of logits, whatever drafts came before it.
        shape = Shape.of([replace(span, drafts=()) for span in plan])
        expected = self._time_share * self._scheduler.cost.seconds(shape)
        if expected:
            self._time_share *= min(max(seconds / expected, 0.5), 2) ** 0.1
