"""Drafts with a smaller model, which draws with the request's own options and noise."""

import bisect
from collections.abc import Callable, Sequence

from microengine_kernels.rows import NO_TOKEN

from ..engine.request import Request, logit_rows
from ..sampling.sampler import Sample, Sampler
from ..scheduler.cost import Shape
from ..scheduler.plan import Span
from ..scheduler.scheduler import MIN_PACED_CHUNK, Scheduler
from ..worker.runner import Runner
from .drafter import Acceptance

_PAYBACK_STEPS = 64  # over which reading a request's text must pay for itself


class _Progress:
    def __init__(self, record: Acceptance, readable: bool) -> None:
        self.record, self.readable = record, readable
        self.num_computed = self.admission = 0
        self.drafts: list[int] = []  # the latest, which start at position `drafted_at`
        self.drafted_at = 0


class DraftModel:
    """It has a KV cache of its own, paged by the target's block tables."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        scheduler: Scheduler[Request, Sample],
        clock: Callable[[], float],
        share: float,
    ) -> None:
        """`share` is a first guess at its time for a step, as a share of the target's."""
        self._runner, self._sampler, self._scheduler, self._clock, self._share = (
            runner,
            sampler,
            scheduler,
            clock,
            share,
        )
        self._overall = Acceptance(0.7, memory=200)
        self._progress: dict[Request, _Progress] = {}

    def chances(self, request: Request, limit: int) -> list[float]:
        if request not in self._progress:
            # A prompt may use the target's padding ids, and its media suit only the target.
            readable = max(request.token_ids) < self._runner.vocab_size and not request.media
            self._progress[request] = _Progress(Acceptance(self._overall, memory=24), readable)
        progress = self._progress[request]
        if not progress.drafts:
            progress.record.fade(0.9)
            self._overall.fade(0.99)
        for position, draft in enumerate(progress.drafts, progress.drafted_at):
            hit = position < len(request.token_ids) and request.token_ids[position] == draft
            progress.record.record(hit)
            if (
                not hit or self._runner.model.reads_ahead
            ):  # an MTP head rereads with the true hidden states
                progress.num_computed = min(progress.num_computed, position)
            if not hit:
                break
        progress.drafts = []
        if progress.admission != request.num_admissions:  # its blocks are new
            progress.admission, progress.num_computed = (
                request.num_admissions,
                int(self._runner.model.reads_ahead),
            )
        progress.num_computed = min(
            progress.num_computed, max(len(request.token_ids) - 1, self._runner.model.reads_ahead)
        )
        able = progress.readable and len(request.token_ids) > self._runner.model.reads_ahead
        limit = min(limit, self._runner.context - len(request.token_ids) + 1) if able else 0
        rate = progress.record.rate
        return [rate**depth for depth in range(1, limit + 1)]

    def seconds(self, request: Request, depth: int, others: int) -> float:
        cost, length = self._scheduler.cost, len(request.token_ids)

        def decoding(rows: int) -> float:
            return cost.seconds(Shape(rows, rows, rows * length, rows * length)) if rows else 0.0

        seconds = decoding(others + 1) - decoding(others)
        if depth == 0 and (start := self._progress[request].num_computed) < length - 1:
            reading = cost.seconds(Shape().with_chunk(start, length - start)) - decoding(1)
            seconds += reading / min(_PAYBACK_STEPS, (request.max_length - length) / 2)
        return self._share * seconds

    def draft(self, orders: Sequence[tuple[Span[Request], int]]) -> list[list[int]]:
        """A request whose text the model has not finished reading gets no drafts yet."""
        plan, budget = [], self._reading_budget(len(orders), max(span.length for span, _ in orders))
        for span, _ in sorted(
            orders, key=lambda order: -self._progress[order[0].sequence].num_computed
        ):
            progress = self._progress[span.sequence]
            progress.drafted_at, start = span.length, progress.num_computed
            plan.append(
                Span(span.sequence, start, min(span.length, start + 1 + budget), span.length)
            )
            budget -= plan[-1].end - start - 1
        counts = {span.sequence: count for span, count in orders}
        while plan:
            plan = [span for span in self._run(plan) if len(span.drafts) < counts[span.sequence]]
        return [self._progress[span.sequence].drafts for span, _ in orders]

    def release(self, request: Request) -> None:
        self._progress.pop(request, None)

    def _reading_budget(self, rows: int, length: int) -> int:
        """Tokens beyond one for each row. Reading may take a third of `max_step_ms`."""
        cost, counts = self._scheduler.cost, range(1, self._scheduler.budget - rows + 1)
        limit = self._scheduler.step_seconds / 3 / self._share
        fitting = bisect.bisect(
            counts, limit, key=lambda count: cost.seconds(Shape().with_chunk(length, count))
        )
        return min(len(counts), max(fitting, MIN_PACED_CHUNK))

    def _run(self, plan: list[Span[Request]]) -> list[Span[Request]]:
        """One step of the draft model. Returns the spans that would draft one token further."""
        started = self._clock()
        work = self._sampler.prepare(*logit_rows(plan))._replace(wanted={})
        batch = self._runner.build_batch(plan, work.uploads)
        samples = self._sampler(self._runner.forward(batch), work, batch.extras).wait()
        spans = [span._replace(drafts=()) for span in plan]
        if samples and (predicted := self._scheduler.cost.seconds(Shape.of(spans))):
            self._share *= (
                min(max((self._clock() - started) / predicted / self._share, 0.5), 2) ** 0.1
            )
        for span in plan:
            self._progress[span.sequence].num_computed = span.end
        further = []
        for span, (token, _) in zip((span for span in plan if span.samples), samples, strict=True):
            if token != NO_TOKEN:
                self._progress[span.sequence].drafts.append(token)
                further.append(
                    span._replace(start=span.end, end=span.end + 1, drafts=(*span.drafts, token))
                )
        return further
