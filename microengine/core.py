"""The step loop that `Engine` and `AsyncEngine` drive."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from .config import EngineConfig
from .errors import one_line
from .interrupts import deferred_interrupt
from .loading import Loaded, load
from .outputs import EngineStats
from .request import Listener, Request, logit_rows
from .runner.attention import AttentionState
from .scheduler.blocks import BlockPool
from .scheduler.cost import Shape
from .scheduler.scheduler import Scheduler
from .speculation.draft_model import DraftModel
from .speculation.drafter import Drafter
from .speculation.ngram import NgramDrafter
from .speculation.speculator import Speculator
from .trace import Trace

_log = logging.getLogger(__name__)

CLOSED = "the engine is closed"


class EngineCore:
    """Every method may be called from any thread; steps run one at a time."""

    def __init__(self, config: EngineConfig, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._trace = Trace(config.trace, clock) if config.trace else None
        loaded = load(config)
        self.inputs, self.runner, self.sampler = loaded.inputs, loaded.runner, loaded.sampler
        pool = BlockPool(loaded.num_blocks, config.block_size, config.enable_prefix_caching)
        self.scheduler = Scheduler(
            pool, config.max_num_seqs, config.max_num_batched_tokens, Request.accept, self._release, config.max_step_ms
        )
        drafter = self._drafter(loaded)
        self._speculator = drafter and Speculator(drafter, self.scheduler, config.num_speculative_tokens)
        self.closed = False
        self._steps = dict.fromkeys(AttentionState, 0)
        self._lock = threading.Lock()
        # Arrivals and aborts wait here, so that neither has to wait for a step.
        self._inbox: deque[tuple[Callable[[Request], None], Request]] = deque()

    def submit(self, request: Request, listener: Listener) -> None:
        request.listener = listener
        self._inbox.append((self._add, request))
        if self.closed:
            raise RuntimeError(CLOSED)

    def abort(self, requests: Iterable[Request]) -> None:
        """Never blocks, since the garbage collector may close a stream in the middle of a step."""
        with deferred_interrupt():
            self._inbox.extend((self.scheduler.finish, request) for request in requests if not request.finished)
            if self._lock.acquire(blocking=False):
                try:
                    self._read_inbox()
                finally:
                    self._lock.release()

    def step(self) -> bool:
        """Returns whether there was anything to do."""
        with self._lock, deferred_interrupt():
            self._read_inbox()
            phases = [("plan", self._clock())]
            if self.closed or not (plan := self.scheduler.plan()):
                return False
            if self._trace:
                self._trace.plan(plan, self.scheduler.waiting, self._clock())
            try:
                if self._speculator:
                    phases.append(("draft", self._clock()))
                    self._speculator.extend(plan)
                phases.append(("batch", started := self._clock()))
                work = self.sampler.prepare(*logit_rows(plan))
                batch = self.runner.build_batch(plan, work.uploads)
                phases.append(("model", self._clock()))
                logits = self.runner.forward(batch)
                phases.append(("sample", self._clock()))
                samples = self.sampler(logits, work, batch.extras).wait()
            except Exception as error:
                _log.exception("a step failed, and its requests with it")
                self._fail([span.sequence for span in plan], f"{type(error).__name__}: {one_line(error)}")
                return True
            except BaseException:
                self.scheduler.rewind(plan)
                self.sampler.packer.forget()
                raise
            self._steps[batch.attention.state] += 1
            phases.append(("commit", self._clock()))
            self.scheduler.commit(plan, samples)
            phases.append(("end", self._clock()))
            self.scheduler.cost.observe(Shape.of(plan), phases[-1][1] - started)
            if self._trace:
                self._trace.step(plan, batch.attention.state.name, phases)
            self._read_inbox()
            return True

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
                del self.runner, self.sampler, self._speculator

    def _drafter(self, loaded: Loaded) -> Drafter | None:
        if loaded.draft_runner is None:
            return NgramDrafter() if loaded.speculation == "ngram" else None
        share = loaded.draft_runner.weight_bytes / self.runner.weight_bytes
        return DraftModel(loaded.draft_runner, self.sampler, self.scheduler, self._clock, share)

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
            self.scheduler.finish(request)
            request.fail(error)
