"""The step loop that `Engine` and `AsyncEngine` drive."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from ..batch import AttentionState
from ..config import EngineConfig
from ..distributed.launch import start_ranks
from ..outputs import EngineStats
from ..sampling.lane import PATIENCE_SECONDS
from ..scheduler.cost import Shape
from ..scheduler.plan import Plan, Span
from ..scheduler.scheduler import Scheduler
from ..speculation.speculator import make_speculator
from ..updates.upkeep import Upkeep
from ..worker.kv_cache import bytes_per_sequence
from ..worker.memory import release_unused_memory
from ..worker.ranks import Ranks
from ..worker.startup import start
from ..worker.worker import LaunchedStep
from .gate import Chore, Gate
from .inputs import Inputs
from .interrupts import deferred_signals
from .request import Listener, Request
from .trace import NoTrace, Trace
from .turnstile import Turnstile

_log = logging.getLogger(__name__)

CLOSED = "the engine is closed"

T = TypeVar("T")


class EngineCore:
    """Holds the scheduler and the worker, and passes each step from one to the other.

    Every method may be called from any thread. Steps run one at a time.
    """

    def __init__(
        self, config: EngineConfig, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._clock = clock
        self._trace = Trace(config.trace, clock) if config.trace else NoTrace()
        if config.tensor_parallel_size == 1:
            started = start(config, Ranks())
        else:
            started = start_ranks(config)
        limits = started.limits

        self._ranks = started.ranks
        self.inputs = Inputs(started, config.block_size)
        self.checkpoint = started.checkpoint
        self.worker = started.worker
        self.upkeep = Upkeep(started)
        self.scheduler = Scheduler(
            limits.new_pool(config.block_size),
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
            accept=Request.accept,
            on_finish=self._release,
            max_step_ms=config.max_step_ms,
        )
        self.gate = Gate()
        self.turnstile = Turnstile(self.scheduler, limits.max_num_seqs)
        self._speculator = make_speculator(config, started, self.scheduler, clock)
        # Whether a step may start before the host has seen the last one's tokens. A sampler on
        # the host needs those first, and so does a draft model.
        self.overlaps = self.worker.sampler.device.type != "cpu"
        if self._speculator and not self._speculator.drafter.sees_past_pending:
            self.overlaps = False

        self.wake: Callable[[], None] | None = None  # if a thread of its own runs the steps
        self.closed = False
        self._stop_reason: str | None = None  # why it has closed, or will at the next step
        self._step_began_at: float | None = None  # while one runs
        self._stepping_thread: int | None = None
        self._in_flight: LaunchedStep[Request] | None = None
        self._busy_since = 0.0  # when the device began the step that is committed next
        self._idle_seconds = 0.0  # how long the latest commit waited for the device
        self._steps = dict.fromkeys(AttentionState, 0)
        self._lock = threading.Lock()
        # Arrivals, aborts and chores wait here, so that none has to wait for a step.
        self._inbox: deque[tuple[Callable[[Any], None], Request | Chore]] = deque()

    @property
    def stopped(self) -> bool:
        """Whether the engine is closed, or will be at the next step."""
        return self.stop_reason is not None

    @property
    def stop_reason(self) -> str | None:
        return self._ranks.failure or self._stop_reason

    def seconds_in_step(self) -> float:
        """Returns how long the present step has run, or 0 between steps."""
        began_at = self._step_began_at
        return 0.0 if began_at is None else time.monotonic() - began_at

    def submit(self, request: Request, listener: Listener) -> None:
        """Queues a request, whose deltas will go to `listener`."""
        self.submit_together([(request, listener)])

    def submit_together(self, arrivals: Sequence[tuple[Request, Listener]]) -> None:
        """Queues requests at once, so that no change of weights can come between them."""
        if refusal := self.gate.refusal:
            raise RuntimeError(refusal)
        for request, listener in arrivals:
            request.listener = listener
            request.arrived_at = self._clock()
        self._inbox.extend([(self._add, request) for request, _ in arrivals])
        if self.stopped:
            raise RuntimeError(self.stop_reason)

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends requests without telling their listeners.

        It never blocks, since the garbage collector may close a stream in the middle of a step.
        """
        with deferred_signals():
            for request in requests:
                if not request.finished:
                    self._inbox.append((self.scheduler.finish, request))
            if self._lock.acquire(blocking=False):
                try:
                    self._read_inbox()
                finally:
                    self._lock.release()

    def post(self, work: Callable[[], T], *, after_replies: bool = False) -> futures.Future[T]:
        """Has `work` done between two steps, with none in flight. It never blocks."""
        chore = Chore(work, after_replies)
        self._inbox.append((self.gate.add_chore, chore))
        if self.stopped:
            chore = Chore(work)
            chore.fail(RuntimeError(self.stop_reason))
        elif self.wake:
            self.wake()
        return chore

    def between_steps(self, work: Callable[[], T], *, after_replies: bool = False) -> T:
        """Does the same, and waits for the result."""
        if self._stepping_thread == threading.get_ident():
            raise RuntimeError("the engine cannot be changed from within its own step")
        chore = self.post(work, after_replies=after_replies)
        try:
            while not (self.wake or chore.done()):
                self.step()
            return chore.result()
        finally:
            chore.cancel()  # if the wait was interrupted

    def fail_replies(self, error: str) -> None:
        """Ends every request that has passed the gate. It is for a chore to call."""
        self._fail(self.scheduler.unfinished + self.turnstile.held, error)

    def break_down(self, error: BaseException) -> None:
        """Stops the engine, because a chore has left the model half changed."""
        self.stop(f"the engine stopped: {self._ranks.step_failed(error)}")

    def step(self) -> bool:
        """Runs one step, and returns whether there was any work."""
        # In this order, a signal's handler runs once the lock is free, and may use the engine.
        with deferred_signals(), self._lock:
            had_work = False
            if not self.stopped:
                self._step_began_at = time.monotonic()
                self._stepping_thread = threading.get_ident()
                try:
                    had_work = self._step()
                finally:
                    self._step_began_at = None
                    self._stepping_thread = None
            if self.stopped:
                self._shut_down()
            return had_work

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

    def stop(self, reason: str = CLOSED) -> None:
        """Has the next step close the engine. It never blocks."""
        self._stop_reason = self._stop_reason or reason

    def close(self, reason: str = CLOSED) -> None:
        """Fails the requests that are left, and frees weights, cache and threads."""
        self.stop(reason)
        if self._stepping_thread != threading.get_ident():  # or else its own step will, as it ends
            self.step()

    def _step(self) -> bool:
        self._read_inbox()
        self._do_chores()
        if self.gate.paused or self.stopped:
            return False
        self._trace.begin_step()
        self._wait_for_masks()

        previous = self._in_flight
        self.turnstile.let_through()
        plan = self.scheduler.plan(self.turnstile.resting())
        step = self._in_flight = self._launch(plan, previous) if plan else None
        if previous:
            self._commit(previous)
        if step and not self._can_overlap(step):
            self._in_flight = None
            self._commit(step)

        if step:
            self._trace.end_step(plan, step.state)
        self._read_inbox()
        return bool(plan or previous) or self._wait_for_any()

    def _do_chores(self) -> None:
        """Does those that are due, and then lets in the requests that waited for them."""
        while not self.stopped and (chore := self.gate.next_chore(self._has_replies)):
            if self._in_flight:
                step, self._in_flight = self._in_flight, None
                self._commit(step)
            self._step_began_at = None  # new weights may take long, and that is no stall
            chore.do()
            self._step_began_at = time.monotonic()

        if self.gate.held and self.gate.is_open:
            held, self.gate.held = self.gate.held, {}
            for request in held:
                self._admit(request)

    def _has_replies(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.turnstile.num_held)

    def _wait_for_masks(self) -> None:
        """Gives masks a moment to be made, unless their grammar has proved slow."""
        soon = []
        for request in self.scheduler.running:
            grammar = request.sampling.grammar
            if grammar and request.awaited and not grammar.compiled.lane.is_slow:
                soon.append(request.awaited)
        if soon:
            futures.wait(soon, PATIENCE_SECONDS)

    def _wait_for_any(self) -> bool:
        """Waits a moment if every request is sitting out. Returns False if there are none."""
        requests = self.scheduler.unfinished
        awaited = [request.awaited for request in requests if request.awaited]
        futures.wait(awaited, PATIENCE_SECONDS, futures.FIRST_COMPLETED)
        if requests and not awaited:  # they wait for blocks that are lent to another server
            time.sleep(PATIENCE_SECONDS)
        return self._has_replies() or not self.gate.is_open

    def _shut_down(self) -> None:
        self._read_inbox()
        reason = self.stop_reason or CLOSED
        self.fail_replies(reason)
        self._fail(list(self.gate.held), reason)
        self.gate.fail_chores(reason)
        if self.closed:
            return
        self.closed = True
        self._trace.close()
        device = self.worker.placement.device
        del self.worker, self.upkeep, self._speculator, self._in_flight
        self.inputs.close()
        self._ranks.close()
        release_unused_memory(device)

    def _launch(
        self, plan: list[Span[Request]], previous: LaunchedStep[Request] | None
    ) -> LaunchedStep[Request] | None:
        """Adds drafts to a plan and starts it. Returns None if that failed its requests."""
        self._trace.plan(plan, self.scheduler.waiting)
        for span in plan:
            if span.sequence.started_at is None:
                span.sequence.started_at = self._clock()
        try:
            if self._speculator:
                self._trace.begin_phase("draft")
                self._speculator.extend(plan, self._idle_seconds if previous else math.inf)
            if previous is None:
                self._busy_since = self._clock()
            step = self.worker.launch(plan, previous, self._trace.begin_phase)
        except Exception as error:
            self._fail_step(plan, error)
            return None
        except BaseException as error:
            self._take_back(plan, error)
            raise
        self._steps[step.state] += 1
        return step

    def _can_overlap(self, step: LaunchedStep[Request]) -> bool:
        """Returns whether the next step can be planned without this one's tokens."""
        if not self.overlaps or step.samples.reads_tokens:
            return False
        # Until `min_tokens`, a mask depends on how many drafts stood.
        drafting = [span.sequence.sampling for span in step.plan if span.drafts]
        return all(len(state.output) >= state.params.min_tokens for state in drafting)

    def _commit(self, step: LaunchedStep[Request]) -> None:
        """Waits for a step's tokens, gives them to its requests, and learns from its time."""
        self._trace.begin_phase("wait")
        waiting_since = self._clock()
        try:
            samples = step.samples.wait()
        except Exception as error:
            self._fail_step(step.plan, error)
            return
        self._idle_seconds = self._clock() - waiting_since
        self._trace.begin_phase("commit")
        self.scheduler.commit(step.plan, samples)
        now = self._clock()
        self.scheduler.cost.observe(Shape.of(step.plan), now - self._busy_since)
        self._busy_since = now

    def _fail_step(self, plan: Plan[Request], error: Exception) -> None:
        _log.error("a step failed, and its requests with it", exc_info=error)
        self.worker.sampler.packer.resend_all()
        self._fail([span.sequence for span in plan], self._ranks.step_failed(error))

    def _take_back(self, plan: Plan[Request], interruption: BaseException) -> None:
        """Undoes a plan whose launch was interrupted, so that its requests can go on later."""
        self._ranks.step_failed(interruption)
        self.scheduler.rewind(plan)
        self.worker.sampler.packer.resend_all()
        if bytes_per_sequence(self.worker.model):  # recurrent state cannot be taken back
            self._fail([span.sequence for span in plan], "its step was interrupted")

    def _fail(self, requests: list[Request], error: str) -> None:
        for request in requests:
            if not request.finished:
                self.scheduler.finish(request)
                request.fail(error)

    def _read_inbox(self) -> None:
        while self._inbox:
            action, request = self._inbox.popleft()
            action(request)

    def _add(self, request: Request) -> None:
        self._trace.arrive(request)
        if self.gate.is_open and not self.gate.held:
            self._admit(request)
        else:
            self.gate.held[request] = None

    def _admit(self, request: Request) -> None:
        if self.gate.refusal:
            self._fail([request], self.gate.refusal)
            return
        request.cache_epoch = self.gate.cache_epoch
        self.turnstile.add(request)

    def _release(self, request: Request) -> None:
        self._trace.finish(request)
        self.gate.held.pop(request, None)
        self.turnstile.release(request)
        request.adapter = None
        on_finish, request.on_finish = request.on_finish, None
        if request.awaited:
            request.awaited.cancel()
        if self.closed:
            return
        if on_finish:
            on_finish()
        self.worker.sampler.packer.release(request.sampling)
        if self._speculator:
            self._speculator.drafter.release(request)
