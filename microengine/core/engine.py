"""The step loop. It takes token ids and gives token ids, and all that waits is in its scheduler."""

import copy
import functools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from ..errors import EngineStoppedError, RequestFailedError, describe
from ..outputs import EngineStats
from .batch import AttentionState
from .interfaces import KVConnector, Runner, Speculator, Tracer
from .request import Request
from .sampling.masks import MASK_TIMEOUT
from .sampling.sampler import Sample
from .scheduler.cost import Shape
from .scheduler.plan import Plan, Span
from .scheduler.scheduler import Scheduler
from .signals import deferred_signals
from .worker.pending import with_true_drafts
from .worker.runner import LaunchedStep

_log = logging.getLogger(__name__)

T = TypeVar("T")


class EngineCore:
    """Passes each step from the scheduler to the runner, and its tokens back.

    Any thread may run steps, one at a time, and may call the methods before `block`.
    """

    def __init__(
        self,
        scheduler: Scheduler[Request, Sample],
        runner: Runner,
        speculator: Speculator | None = None,
        tracer: Tracer | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.speculator = speculator
        self.barrier: Future[None] | None = None  # which every new request is blocked on
        # Whether a step may start before the host has seen the last one's tokens.
        self.overlaps = runner.is_asynchronous and (not speculator or speculator.sees_past_pending)
        self.in_flight: LaunchedStep | None = None
        # Arrivals, aborts, unblocked requests and calls, so that no sender waits for a step.
        self.inbox: deque[Callable[[], None]] = deque()
        self.closed = False
        scheduler.on_finish = self._release

        self._connectors: list[KVConnector] = []
        self._tracer = tracer
        self._clock = clock
        self._lock = threading.Lock()
        # Unlike an Event, a SimpleQueue may be used by a signal's handler or the garbage collector.
        self._sleepers: set[SimpleQueue[None]] = set()
        self._stop_error: Exception | None = None
        self._stepping_thread: int | None = None
        self._step_began_at: float | None = None
        self._busy_since = 0.0  # when the device began the step that is committed next
        self._idle_seconds = 0.0  # how long the latest commit waited for the device
        self._steps = dict.fromkeys(AttentionState, 0)

    def _step(self) -> bool:
        """Runs one step, and returns whether it did anything."""
        self._read_inbox()
        if self.stop_reason:
            return False
        previous = self.in_flight
        plan = self.scheduler.schedule()
        self.in_flight = self._launch(plan, previous) if plan else None
        if previous:
            self._commit(previous)
        if self.in_flight and not self.in_flight.samples:  # its masks needed those tokens
            self._sample(self.in_flight)
        if self.in_flight and not self._can_overlap(self.in_flight):
            self._commit_in_flight()
        return bool(plan or previous)

    def step(self) -> bool:
        # In this order, a signal's handler runs once the lock is free, and may use the engine.
        with deferred_signals(), self._lock:
            self._stepping_thread = threading.get_ident()
            try:
                return not self.stop_reason and self._step()
            finally:
                if self._tracer:
                    self._tracer.end_step()
                if self.stop_reason:
                    self._shut_down()
                self._stepping_thread = self._step_began_at = None

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Runs steps, and asks `is_done` after each. While there is no work, it blocks."""
        self.require_outside_step()
        wake_ups: SimpleQueue[None] = SimpleQueue()
        self._sleepers.add(wake_ups)
        try:
            has_work = True
            while not is_done():
                if not has_work:
                    wake_ups.get()
                has_work = self.step()
        finally:
            self._sleepers.remove(wake_ups)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues the requests of one call. No call between steps can come between them."""
        self.require_outside_step()
        if refusal := self.refusal:
            raise refusal
        for request in requests:
            request.arrived_at = self._clock()
        self._post(self._add, requests)
        self.require_running()

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends requests without telling their listeners.

        It never blocks, since the garbage collector may close a stream in the middle of a step.
        """
        unfinished = [request for request in requests if not request.finished]
        if not unfinished:
            return
        with deferred_signals():
            self._post(self._finish, unfinished)
            if self._lock.acquire(blocking=False):  # then their blocks are free on return
                try:
                    self._finish(unfinished)
                finally:
                    self._lock.release()

    def call(self, work: Callable[[], T]) -> Future[T]:
        """Has `work` done between two steps, with none in flight. It never blocks."""
        future: Future[T] = Future()
        self._post(self._call, work, future)
        if self.stop_reason:  # the inbox may have been read for the last time
            future = Future()
            self._call(work, future)
        return future

    def connect(self, connector: KVConnector) -> None:
        self._connectors.append(connector)
        self.scheduler.pool.on_cached.append(connector.on_cached)
        self.scheduler.starts_load = self._starts_load

    def stop(self, error: Exception | None = None) -> None:
        """Has the next step fail all requests with `error`, and free the model. It never blocks."""
        self._stop_error = self._stop_error or error or EngineStoppedError("the engine is closed")
        self._wake()

    def close(self, error: Exception | None = None) -> None:
        """Does the same, and runs that step."""
        self.stop(error)
        if self._stepping_thread != threading.get_ident():  # or else its own step will, as it ends
            self.step()

    @property
    def stop_reason(self) -> str | None:
        """Why the engine is closed, or will be at the next step."""
        return str(self._stop_error) if self._stop_error else self.runner.failure

    @property
    def refusal(self) -> BaseException | None:
        """Why new requests fail, if the barrier has failed."""
        barrier = self.barrier
        return copy.copy(barrier.exception()) if barrier and barrier.done() else None

    def require_running(self) -> None:
        if reason := self.stop_reason:
            raise EngineStoppedError(reason)

    def require_outside_step(self) -> None:
        if self._stepping_thread == threading.get_ident():
            raise RuntimeError("the engine cannot be called from within its own step")

    def seconds_in_step(self) -> float:
        """Returns how long the present step has run, or 0 between steps."""
        began_at = self._step_began_at
        return 0.0 if began_at is None else time.monotonic() - began_at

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

    # The rest is for the thread of the step, and for the work that `call` is given.

    def block(self, request: Request, future: Future[Any] | None) -> None:
        """Keeps a request out of the steps until `future` is done. If that fails, so does it."""
        if future is None and self._connectors and not request.has_loaded_kv:
            request.has_loaded_kv = True
            future = self._load(request, on_arrival=True)
        self.scheduler.block(request, future)
        if future:
            future.add_done_callback(functools.partial(self._post, self._unblock, request))

    def fail(self, requests: Iterable[Request], error: Exception) -> None:
        for request in requests:
            if not request.finished:
                self.scheduler.finish(request)
                request.fail(error)

    def _launch(
        self, plan: list[Span[Request]], previous: LaunchedStep | None
    ) -> LaunchedStep | None:
        """Adds drafts to a plan and starts it. Returns None if that failed its requests."""
        if self._tracer:
            self._tracer.plan(plan, self.scheduler.waiting)
        for span in plan:
            if span.sequence.started_at is None:
                span.sequence.started_at = self._clock()
        try:
            if self.speculator:
                self._begin_phase("draft")
                self.speculator.extend(plan, self._idle_seconds if previous else math.inf)
            if previous is None:
                self._busy_since = self._clock()
            step = self.runner.launch(plan, self._begin_phase)
        except Exception as error:
            self._fail_step(plan, error)
            return None
        except BaseException as interruption:  # such as Ctrl-C; its requests can go on later
            self.runner.recover(interruption)
            self.scheduler.rewind(plan)
            if not self.runner.can_rewind:
                requests = [span.sequence for span in plan]
                self.fail(requests, RequestFailedError("its step was interrupted"))
            raise
        self._steps[step.state] += 1
        return step

    def _sample(self, step: LaunchedStep) -> None:
        """Samples a step whose forward pass has been running. Rows with late masks leave it."""
        assert step.sample_later
        self._begin_phase("sample")
        self.in_flight = None
        started = self._clock()
        deadline = time.monotonic() + MASK_TIMEOUT
        try:
            plan = [
                self.scheduler.withdraw(span)
                if span.samples and span.sequence.is_late(span.drafts, deadline)
                else span
                for span in _true_plan(step)
            ]
            self.in_flight = LaunchedStep(plan, step.state, step.sample_later(plan))
        except BaseException as error:
            self._fail_step(step.plan, error)
            if not isinstance(error, Exception):
                raise
        self._idle_seconds += self._clock() - started

    def _can_overlap(self, step: LaunchedStep) -> bool:
        """Returns whether the next step can be planned without this one's tokens."""
        return self.overlaps and not any(
            span.sequence.sampling.has_late_masks for span in step.plan
        )

    def _commit_in_flight(self) -> None:
        step, self.in_flight = self.in_flight, None
        if step:
            self._commit(step)

    def _commit(self, step: LaunchedStep) -> None:
        """Waits for a step's tokens, gives them to its requests, and learns from its time."""
        self._begin_phase("wait")
        waiting_since = self._clock()
        try:
            assert step.samples
            samples = step.samples.wait()
            plan = _true_plan(step)
        except Exception as error:
            self._fail_step(step.plan, error)
            return
        self._idle_seconds = self._clock() - waiting_since
        self._begin_phase("commit")
        self.scheduler.commit(plan, samples)
        now = self._clock()
        self.scheduler.cost.observe(Shape.of(step.plan), now - self._busy_since)
        self._busy_since = now
        self._await_masks([span.sequence for span in step.plan if span.sequence.blocked_on])

    def _await_masks(self, requests: list[Request]) -> None:
        """Gives new masks one moment, or on a CPU their rows would miss every second step."""
        masks = []
        for request in requests:
            grammar = request.sampling.grammar
            if request.blocked_on and grammar and not grammar.is_slow:
                masks.append(request.blocked_on)
        if masks:
            futures.wait(masks, MASK_TIMEOUT)
        for request in requests:
            self.block(request, request.blocked_on)

    def _fail_step(self, plan: Plan[Request], error: BaseException) -> None:
        _log.error("a step failed, and its requests with it", exc_info=error)
        self.fail([span.sequence for span in plan], RequestFailedError(self.runner.recover(error)))

    def _begin_phase(self, name: str) -> None:
        if self._tracer:
            self._tracer.begin_phase(name)

    def _post(self, action: Callable[..., None], *arguments: object) -> None:
        self.inbox.append(functools.partial(action, *arguments))
        self._wake()

    def _wake(self) -> None:
        for wake_ups in tuple(self._sleepers):
            if wake_ups.empty():
                wake_ups.put(None)

    def _read_inbox(self) -> None:
        while self.inbox:
            self.inbox.popleft()()
        self._step_began_at = time.monotonic()  # only now, since new weights are no stall
        if self._tracer:
            self._tracer.begin_step()

    def _add(self, requests: Sequence[Request]) -> None:
        requests = [request for request in requests if not request.finished]
        self.scheduler.add(requests)
        for request in requests:
            if self._tracer:
                self._tracer.arrive(request)
            self.block(request, self.barrier)

    def _load(self, request: Request, on_arrival: bool) -> Future[Any] | None:
        keys = self.scheduler.pool.keys(request)
        due = [each for each in self._connectors if each.loads_on_arrival == on_arrival]
        return next(filter(None, (connector.load(request, keys) for connector in due)), None)

    def _starts_load(self, request: Request) -> bool:
        if future := self._load(request, on_arrival=False):
            self.block(request, future)
        return future is not None

    def _unblock(self, request: Request, future: Future[Any]) -> None:
        if request.blocked_on is not future:  # it has ended, or waits for something else now
            return
        if not future.cancelled() and (error := future.exception()):
            if not isinstance(error, RequestFailedError):
                error = RequestFailedError(describe(error))
            self.fail([request], error)
        else:
            self.block(request, None)

    def _call(self, work: Callable[[], T], future: Future[T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        if not self.stop_reason:
            self._commit_in_flight()
        try:
            self.require_running()
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    def _finish(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.scheduler.finish(request)

    def _release(self, request: Request) -> None:
        request.adapter = None
        if self._tracer:
            self._tracer.finish(request)
        if request.on_finish:
            request.on_finish()
        for connector in self._connectors:
            connector.on_finish(request)
        if self.speculator:
            self.speculator.release(request)
        self.runner.release(request)

    def _shut_down(self) -> None:
        self._stop_error = self._stop_error or RequestFailedError(self.stop_reason)
        self.in_flight = None
        while self.inbox or self.scheduler.unfinished:
            self._read_inbox()
            self.fail(self.scheduler.unfinished, self._stop_error)
        if not self.closed:
            self.closed = True
            self.speculator = None
            self.runner.close()
            if self._tracer:
                self._tracer.close()
        self._wake()


def _true_plan(step: LaunchedStep) -> Plan[Request]:
    return with_true_drafts(step.plan, step.token_ids) if step.token_ids else step.plan
