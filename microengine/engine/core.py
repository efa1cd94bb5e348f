"""The step loop that `Engine` and `AsyncEngine` drive."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from ..config import EngineConfig
from ..distributed.roles import lead
from ..outputs import EngineStats
from ..sampling.sampler import Samples
from ..scheduler.blocks import BlockPool
from ..scheduler.cost import Shape
from ..scheduler.plan import Plan, Span
from ..scheduler.scheduler import Scheduler
from ..speculation.draft_model import DraftModel
from ..speculation.drafter import Drafter
from ..speculation.ngram import NgramDrafter
from ..speculation.speculator import Speculator
from ..weights.shard import Shard
from ..worker.attention import AttentionState
from ..worker.memory import release_unused_memory
from ..worker.startup import Loaded, load
from .interrupts import deferred_interrupt
from .request import Listener, Request, logit_rows
from .trace import Trace

_log = logging.getLogger(__name__)

CLOSED = "the engine is closed"


class _Step(NamedTuple):
    plan: Plan[Request]
    state: AttentionState
    samples: Samples
    started: float


class EngineCore:
    """Every method may be called from any thread; steps run one at a time."""

    def __init__(
        self, config: EngineConfig, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.clock = clock
        self._trace = Trace(config.trace, clock) if config.trace else None
        loaded = load(config, Shard()) if config.tensor_parallel_size == 1 else lead(config)
        self._shard = loaded.runner.model.shard
        self.inputs, self.runner, self.sampler = loaded.inputs, loaded.runner, loaded.sampler
        pool = BlockPool(loaded.num_blocks, config.block_size, loaded.caches_prefixes)
        self.scheduler = Scheduler(
            pool,
            loaded.max_num_seqs,
            loaded.token_budget,
            Request.accept,
            self._release,
            config.max_step_ms,
        )
        drafter = self._drafter(loaded)
        self._speculator = drafter and Speculator(
            drafter, self.scheduler, config.num_speculative_tokens
        )
        # Drafters and a sampler on the host need each step's tokens before the next.
        self.overlaps = self.sampler.device.type != "cpu" and not self._speculator
        self._in_flight: _Step | None = None
        self._phases: list[tuple[str, float]] = []
        self._committed_at = 0.0
        self.closed = False
        self._steps = dict.fromkeys(AttentionState, 0)
        self._lock = threading.Lock()
        # Arrivals and aborts wait here, so that neither has to wait for a step.
        self._inbox: deque[tuple[Callable[[Request], None], Request]] = deque()

    def submit(self, request: Request, listener: Listener) -> None:
        request.listener, request.arrived_at = listener, self.clock()
        self._inbox.append((self._add, request))
        if self.stopped:
            raise RuntimeError(self._shard.failure or CLOSED)

    @property
    def stopped(self) -> bool:
        """Closed, or about to be at the next step."""
        return self.closed or self._shard.failure is not None

    def abort(self, requests: Iterable[Request]) -> None:
        """Never blocks, since the garbage collector may close a stream in the middle of a step."""
        with deferred_interrupt():
            self._inbox.extend(
                (self.scheduler.finish, request) for request in requests if not request.finished
            )
            if self._lock.acquire(blocking=False):
                try:
                    self._read_inbox()
                finally:
                    self._lock.release()

    def step(self) -> bool:
        """Launches a step, then commits the one before it if that is still in flight. False when there was no work."""
        if failure := self._shard.failure:
            self.close(failure)
        with self._lock, deferred_interrupt():
            self._read_inbox()
            if self.closed:
                return False
            self._phases = [("plan", self.clock())]
            plan, earlier = self.scheduler.plan(), self._in_flight
            step = self._in_flight = (
                self._launch(plan, earlier.samples.tokens if earlier else None) if plan else None
            )
            if earlier:
                self._commit(earlier)
            if step and (
                not self.overlaps or any(span.sequence.sampling.reads_tokens for span in plan)
            ):
                self._in_flight = None
                self._commit(step)
            if step and self._trace:
                self._trace.step(plan, step.state.name, [*self._phases, ("end", self.clock())])
            self._read_inbox()
            return bool(plan or earlier)

    def stats(self) -> EngineStats:
        return EngineStats(
            steps={state.name: count for state, count in self._steps.items()},
            preemptions=self.scheduler.num_preemptions,
            cached_tokens=self.scheduler.num_cached,
            draft_tokens=self.scheduler.num_drafted,
            accepted_tokens=self.scheduler.num_accepted,
            free_blocks=self.scheduler.pool.num_free,
            total_blocks=self.scheduler.pool.num_blocks,
        )

    def close(self, reason: str = CLOSED) -> None:
        """Fails the requests that are left, and frees weights, cache and threads."""
        already_closed, self.closed = self.closed, True
        with self._lock, deferred_interrupt():
            if not already_closed:
                self._read_inbox()
                self._fail(self.scheduler.unfinished, reason)
                if self._trace:
                    self._trace.close()
                device = self.runner.placement.device
                del self.runner, self.sampler, self._speculator, self._in_flight
                self.inputs.media = None
                self._shard.close()
                release_unused_memory(device)

    def _launch(self, plan: list[Span[Request]], unseen: Tensor | None) -> _Step | None:
        if self._trace:
            self._trace.plan(plan, self.scheduler.waiting, self.clock())
        for span in plan:
            if span.sequence.started_at is None:
                span.sequence.started_at = self.clock()
        try:
            if self._speculator:
                self._begin("draft")
                self._speculator.extend(plan)
            started = self._begin("batch")
            work = self.sampler.prepare(*logit_rows(plan))
            batch = self.runner.build_batch(plan, work.uploads, unseen)
            self._begin("model")
            logits = self.runner.forward(batch)
            self._begin("sample")
            samples = self.sampler(logits, work, batch.extras, unseen)
        except Exception as error:
            self._fail_step(plan, error)
            return None
        except BaseException as error:
            self._shard.step_failed(error)
            self.scheduler.rewind(plan)
            if self.runner.model.seat_bytes:  # recurrent state cannot be taken back
                self._fail([span.sequence for span in plan], "its step was interrupted")
            self.sampler.packer.forget()
            raise
        for row, span in enumerate(span for span in plan if span.samples):
            span.sequence.unseen_row = row
        self._steps[batch.attention.state] += 1
        return _Step(plan, batch.attention.state, samples, started)

    def _commit(self, step: _Step) -> None:
        self._begin("wait")
        try:
            samples = step.samples.wait()
        except Exception as error:
            return self._fail_step(step.plan, error)
        self._begin("commit")
        self.scheduler.commit(step.plan, samples)
        since, self._committed_at = max(step.started, self._committed_at), self.clock()
        self.scheduler.cost.observe(Shape.of(step.plan), self._committed_at - since)

    def _begin(self, phase: str) -> float:
        self._phases.append((phase, now := self.clock()))
        return now

    def _fail_step(self, plan: Plan[Request], error: Exception) -> None:
        _log.error("a step failed, and its requests with it", exc_info=error)
        self._fail([span.sequence for span in plan], self._shard.step_failed(error))

    def _drafter(self, loaded: Loaded) -> Drafter | None:
        if loaded.draft_runner is None:
            return NgramDrafter() if loaded.speculation == "ngram" else None
        share = loaded.draft_runner.model.weight_bytes / self.runner.model.weight_bytes
        return DraftModel(loaded.draft_runner, self.sampler, self.scheduler, self.clock, share)

    def _read_inbox(self) -> None:
        while self._inbox:
            action, request = self._inbox.popleft()
            action(request)

    def _add(self, request: Request) -> None:
        self.scheduler.add(request)
        if self._trace:
            self._trace.arrive(request)

    def _release(self, request: Request) -> None:
        if self._trace:
            self._trace.finish(request)
        if not self.closed:
            self.sampler.packer.release(request.sampling)
            if self._speculator:
                self._speculator.drafter.release(request)

    def _fail(self, requests: list[Request], error: str) -> None:
        for request in requests:
            if not request.finished:
                self.scheduler.finish(request)
                request.fail(error)
