"""Drafts with a smaller model or an MTP head, which samples as the request does."""

import bisect
import math
import time
from collections.abc import Sequence

from msgspec.structs import replace

from microengine_kernels.rows import NO_TOKEN

from ..core.request import Request
from ..core.sampling.masks import MASK_TIMEOUT
from ..core.scheduler.cost import Shape
from ..core.scheduler.plan import Span
from ..core.scheduler.scheduler import MIN_PREFILL_CHUNK
from ..core.worker.runner import logit_rows
from .drafter import Acceptance, DrafterInputs, Wanted

_PAYBACK_STEPS = 64  # over which reading a sequence's text must pay for itself
_READING_SHARE = 1 / 3  # of `max_step_ms`


class _DraftState:
    """How far the draft model has followed one sequence."""

    def __init__(self, record: Acceptance, readable: bool) -> None:
        self.record = record
        self.readable = readable
        self.num_computed = 0  # tokens in the draft model's own cache
        self.num_noted = 0  # blocks of those that `_DraftCache` has been told of
        self.admission = 0  # the sequence's `num_admissions` when those were computed
        self.drafts: list[int] = []  # the latest
        self.drafted_at = 0  # the position of the first of them


class _DraftCache:
    """Knows whose keys and values the draft model's side of each block holds.

    The pool's cache says only what the target has computed. The draft model's side of a block
    changes only when that model writes to it, whoever has been given the block meanwhile.
    """

    def __init__(self, block_size: int, input_shift: int) -> None:
        self._block_size = block_size
        self._input_shift = input_shift
        self._key_of: dict[int, bytes] = {}  # the prefix cache's key for what a block holds

    def skip_known(self, sequence: Request, state: _DraftState) -> None:
        """Moves a sequence's state past the blocks that already hold its text.

        An MTP head's last position in a block takes the token after the block, which the key does
        not cover. So the head goes on from that position, and not from the next.
        """
        index = (state.num_computed - self._input_shift) // self._block_size
        while self._holds(sequence, index):
            index += 1
        state.num_computed = max(state.num_computed, index * self._block_size)

    def forget_overwritten(self, span: Span[Request]) -> None:
        """Forgets any other text in the blocks that a span is about to write."""
        first = (span.start - self._input_shift) // self._block_size
        last = (span.end - self._input_shift - 1) // self._block_size
        for index in range(first, last + 1):
            if not self._holds(span.sequence, index):
                self._key_of.pop(span.sequence.blocks[index], None)

    def note_filled(self, sequence: Request, state: _DraftState) -> None:
        """Notes the blocks that the model has filled with a sequence's text, drafts aside."""
        num_read = min(state.num_computed, len(sequence.token_ids)) - self._input_shift
        num_filled = min(num_read // self._block_size, len(sequence.block_keys))
        for index in range(state.num_noted, num_filled):
            self._key_of[sequence.blocks[index]] = sequence.block_keys[index]
        state.num_noted = num_filled

    def _holds(self, sequence: Request, index: int) -> bool:
        if index >= len(sequence.block_keys):
            return False
        return self._key_of.get(sequence.blocks[index]) == sequence.block_keys[index]


class DraftModel:
    """A `Drafter` with a KV cache of its own, which the target's block tables also page."""

    def __init__(self, given: DrafterInputs) -> None:
        assert given.runner
        self.runner = given.runner
        self._target = given.target
        # If the device samples, the drafts stay there, and the host plans with placeholders.
        self.sees_past_pending = self.runner.sampler.device.type != "cpu"
        self._checkpoint = given.checkpoint
        self._scheduler = given.scheduler
        self._clock = given.clock
        # Its time for a step, as a share of the target's. This first guess is then corrected.
        self._time_share = self.runner.model.weight_bytes / given.target.model.weight_bytes
        self._input_shift = self.runner.model.input_format.input_shift
        self._cache = _DraftCache(given.scheduler.pool.block_size, self._input_shift)
        self._overall = Acceptance(0.7, memory=200)
        self._states: dict[Request, _DraftState] = {}

    def chances(self, span: Span[Request], limit: int) -> list[float]:
        sequence = span.sequence
        state = self._catch_up(sequence)
        length = span.length
        if not state.readable or length <= self._input_shift:
            return []
        limit = min(limit, self._checkpoint.max_positions - length + 1)
        rate = state.record.rate
        return [rate**depth for depth in range(1, limit + 1)]

    def seconds(self, sequence: Request, depth: int, others: int) -> float:
        length = len(sequence.token_ids)
        seconds = self._decode_seconds(others + 1, length) - self._decode_seconds(others, length)
        start = self._states[sequence].num_computed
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
            deadline = time.monotonic() + MASK_TIMEOUT  # for the masks of the next drafts
            plan = [
                span
                for span in further
                if self.sees_past_pending
                or span.sequence.sampling.can_follow(span.drafts, deadline)
            ]
        return [self._states[span.sequence].drafts for span in spans]

    def sample(self, plan: list[Span[Request]]) -> list[int]:
        """Runs the model on a plan. Returns the drafts, or their placeholders on a device."""
        runner = self.runner
        pending = self._target.pending
        work = runner.sampler.prepare(*logit_rows(plan), for_drafts=True)
        batch = runner.build_batch(plan, work.uploads)
        previous = None
        if batch.host.token_ids.min() < 0:
            batch, previous = pending.resolve(batch, runner.cache.block_size)
        runner.ranks.announce(runner.index, batch)
        samples = runner.sampler.sample(runner.forward(batch), work, batch.extras, previous)
        if self.sees_past_pending and samples.tokens is not None:
            return pending.add_drafts(batch, samples.tokens, previous)
        return [sample.token for sample in samples.wait()]

    def release(self, sequence: Request) -> None:
        self._states.pop(sequence, None)

    def _catch_up(self, sequence: Request) -> _DraftState:
        """Scores the latest drafts, and drops what is no longer right from the model's cache."""
        if sequence not in self._states:
            # A prompt may use the target's padding ids, and its media suit only the target.
            readable = max(sequence.token_ids) < self._checkpoint.vocab_size and not sequence.media
            self._states[sequence] = _DraftState(Acceptance(self._overall, memory=24), readable)
        state = self._states[sequence]
        tokens = sequence.token_ids

        if not state.drafts:
            state.record.fade(0.9)
            self._overall.fade(0.99)
        if self.sees_past_pending:
            num_accepted, num_drafts = sequence.verified
            sequence.verified = 0, 0
            for depth in range(min(num_accepted + 1, num_drafts)):
                state.record.record(depth < num_accepted)
        else:
            self._score_drafts(tokens, state)
        state.drafts = []

        if state.admission != sequence.num_admissions:  # its blocks are new
            state.admission = sequence.num_admissions
            state.num_computed = self._input_shift
            state.num_noted = 0
        self._cache.note_filled(sequence, state)
        self._cache.skip_known(sequence, state)
        last_token = max(_sure_length(sequence) - 1, self._input_shift)
        state.num_computed = min(state.num_computed, last_token)
        return state

    def _score_drafts(self, tokens: list[int], state: _DraftState) -> None:
        for position, draft in enumerate(state.drafts, state.drafted_at):
            hit = position < len(tokens) and tokens[position] == draft
            state.record.record(hit)
            # An MTP head reads even a right draft again, with the target's true hidden state.
            if not hit or self._input_shift:
                state.num_computed = min(state.num_computed, position)
            if not hit:
                break

    def _decode_seconds(self, rows: int, length: int) -> float:
        """Returns the target's time to decode this many sequences of this length."""
        if rows == 0:
            return 0.0
        return self._scheduler.cost.seconds(Shape.of_decodes(rows, keys=rows * length))

    def _reading_plan(self, spans: list[Span[Request]]) -> list[Span[Request]]:
        """Plans the first step, in which the model reads what it has not seen of each text."""
        budget = self._reading_budget(len(spans), max(span.length for span in spans))
        block_size = self._scheduler.pool.block_size
        being_read: set[int] = set()
        plan = []
        for span in sorted(spans, key=lambda span: -self._states[span.sequence].num_computed):
            state = self._states[span.sequence]
            state.drafted_at = span.length
            start = state.num_computed
            end = min(span.length, start + 1 + budget)
            if end < span.length:  # pending tokens are read all together
                end = min(end, len(span.sequence.token_ids))
            if end == start:
                continue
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
        return min(len(counts), max(fitting, MIN_PREFILL_CHUNK))

    def _run(self, plan: list[Span[Request]]) -> list[Span[Request]]:
        """Runs one step of the draft model, and returns the spans that would draft one further."""
        for span in plan:
            self._cache.forget_overwritten(span)
        started = self._clock()
        tokens = self.sample(plan)
        if tokens and not self.sees_past_pending:
            self._learn_time_share(plan, self._clock() - started)
        for span in plan:
            state = self._states[span.sequence]
            state.num_computed = span.end
            if self.sees_past_pending:  # the host cannot tell which drafts are right
                state.num_computed = min(span.end, _sure_length(span.sequence))
            self._cache.note_filled(span.sequence, state)

        further = []
        sampled = [span for span in plan if span.samples]
        for span, token in zip(sampled, tokens, strict=True):
            if self.sees_past_pending or token != NO_TOKEN:
                self._states[span.sequence].drafts.append(token)
                drafts = (*span.drafts, token)
                further.append(replace(span, start=span.end, end=span.end + 1, drafts=drafts))
        return further

    def _learn_time_share(self, plan: list[Span[Request]], seconds: float) -> None:
        # Each span has one row of logits, whatever drafts came before it.
        shape = Shape.of([replace(span, drafts=()) for span in plan])
        expected = self._time_share * self._scheduler.cost.seconds(shape)
        if expected:
            self._time_share *= min(max(seconds / expected, 0.5), 2) ** 0.1


def _sure_length(sequence: Request) -> int:
    """Returns the least length after the step in flight."""
    is_in_flight = sequence.num_pending > 1  # one is of the step that is being planned
    return len(sequence.token_ids) + is_in_flight
