"""Orders pauses, sleep and changes of weights among the requests.

A change that must not meet a reply halfway waits for the earlier requests to end. Later requests
are blocked on its barrier. So requests and changes take effect in the order of their arrival.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core.engine import EngineCore
from ..core.request import Request
from ..errors import EngineUnavailableError, InvalidInputError, RequestFailedError
from ..options import checked
from .commands import TAGS, Rewrite, Sleep, Tag, Wake
from .config import require_same_config
from .given import NewWeights, read_given, without_unchanged
from .identity import Identity
from .weights import refuse
from .worker import Worker, WorkerCommand

# What becomes of the replies in progress: they fail, they end first, or they are suspended.
PauseMode = Literal["abort", "wait", "keep"]

_ABORTED = "the reply was aborted, because the engine was paused or put to sleep"
_ASLEEP = "the engine is asleep: wake it up first"
_KEPT = "the engine is paused in the middle of replies: resume it, or abort them"

T = TypeVar("T")


class _Change(NamedTuple):
    work: Callable[[], Any]
    result: Future[Any]
    barrier: Future[None]  # of the requests that came after it, and before the next
    is_pause: bool


class Control:
    """Any thread may call a public method. It checks its input, and returns the change's future."""

    def __init__(self, core: EngineCore, worker: Worker) -> None:
        self.core = core
        self.weights_version = 0  # how often they have been updated
        self.identity = Identity(worker)
        self.is_paused = False
        self.on_pause: Callable[[], None] = lambda: None
        self.on_reset: Callable[[], None] = lambda: None  # when a user empties the prefix cache
        self.has_thread = False  # whether a thread of the engine's own runs the steps
        self._worker: Worker | None = worker
        self._changes: deque[_Change] = deque()  # which wait for replies to end
        self._held: list[Future[None]] = []  # the barriers that only a pause still keeps shut
        self._kept: dict[Request, Future[Any] | None] = {}  # with what each was blocked on before
        self._when_awake: list[Callable[[], None]] = []

    @property
    def worker(self) -> Worker:
        self.core.require_running()
        assert self._worker
        return self._worker

    @property
    def is_sleeping(self) -> bool:
        return bool(self.worker.offloaded)

    def close(self) -> None:
        self._worker = None

    def wait(self, future: Future[T]) -> T:
        """Returns a future's result. If no other thread runs the steps, this one does."""
        try:
            self.core.require_outside_step()
            if not self.has_thread:
                self.core.run_until(future.done)
            return future.result()
        finally:
            future.cancel()  # if the wait was interrupted

    def update_weights(self, weights: NewWeights) -> Future[int]:
        """The result is the version of these weights."""
        worker = self.worker
        given = read_given(weights)
        if given.folder and worker.has_media:
            refuse("the media encoders cannot take new weights: give the decoder's tensors alone")
        worker.weights.require_writable()
        if given.folder:
            require_same_config(worker.checkpoint, given.folder)
        tensors = given.tensors
        if given.folder is None:
            of_decoder = worker.weights.map_for(tensors).shapes
            tensors = without_unchanged(tensors, worker.checkpoint.weight_files, of_decoder)
        tensors = worker.weights.checked(tensors, whole=given.folder is not None)
        update = self.identity.digest_update(given, tensors)
        return self._after_replies(functools.partial(self._rewrite, tensors, update))

    def reset_prefix_cache(self) -> Future[None]:
        return self.core.call(self._reset_cache)

    def pause(self, mode: PauseMode, *, clear_cache: bool = False) -> Future[None]:
        """New requests wait until `resume`, which cancels a pause that is still pending."""
        work = functools.partial(self._pause, mode, clear_cache)
        return self._after_replies(work, is_pause=True) if mode == "wait" else self.core.call(work)

    def resume(self) -> Future[None]:
        return self.core.call(self._resume)

    def sleep(self, level: int, *, abort: bool = False) -> Future[None]:
        drops_weights = checked("level", level, Literal[1, 2]) == 2
        if drops_weights:
            self.worker.weights.require_writable()
        work = functools.partial(self._sleep, drops_weights)
        return self.core.call(work) if abort else self._after_replies(work)

    def wake_up(self, tags: Sequence[str] | None) -> Future[None]:
        wanted = TAGS if tags is None else checked("tags", tags, tuple[Tag, ...])
        return self.core.call(functools.partial(self._wake, wanted))

    def when_awake(self, work: Callable[[], None]) -> None:
        """Has `work` done between steps, as soon as the engine is awake. It never blocks."""
        self.core.call(lambda: self._when_awake.append(work) if self.is_sleeping else work())

    # The rest runs between steps.

    def require_awake(self) -> None:
        if self.is_sleeping:
            raise InvalidInputError(_ASLEEP)

    def apply(self, command: WorkerCommand, tensors: Mapping[str, Tensor] | None = None) -> Any:
        """Applies a command on every rank. One that leaves the model half changed stops it."""
        worker = self.worker
        try:
            return worker.collective_rpc(command, tensors or {})
        except BaseException as error:
            is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if not (is_full and command.can_retry) or worker.ranks.collectives.shard.size > 1:
                reason = f"the engine stopped: {worker.ranks.step_failed(error)}"
                self.core.stop(RequestFailedError(reason))
            raise

    def _after_replies(self, work: Callable[[], T], is_pause: bool = False) -> Future[T]:
        change = _Change(work, result=Future(), barrier=Future(), is_pause=is_pause)
        change.result.add_done_callback(lambda _: self._advance_soon())  # it may be cancelled
        self._advance_soon(change)
        return change.result

    def _advance_soon(self, *new_changes: _Change) -> None:
        def advance() -> None:
            self._changes += new_changes
            self._advance()

        def fail_if_stopped(call: Future[None]) -> None:
            if error := call.exception():
                for change in (*self._changes, *new_changes):
                    with contextlib.suppress(InvalidStateError):  # it has ended already
                        change.result.set_exception(error)

        self.core.call(advance).add_done_callback(fail_if_stopped)

    def _advance(self) -> None:
        """Makes the changes that are due, and lets through the requests that waited for them."""
        self._open_barriers()
        while self._changes:
            change = self._changes[0]
            replies = [] if change.result.cancelled() else self._replies()
            if replies and not self.is_paused:
                replies[-1].on_finish = self._advance_soon
                return
            self._changes.popleft()
            self._held.append(change.barrier)
            if change.result.set_running_or_notify_cancel():
                self._make(change, meets_replies=bool(replies))
            self._open_barriers()

    def _make(self, change: _Change, meets_replies: bool) -> None:
        try:
            if meets_replies:
                raise InvalidInputError(_KEPT)
            result = change.work()
            self._open_barriers()  # first, so that its caller's next request meets the new state
            change.result.set_result(result)
        except Exception as error:
            change.result.set_exception(error)

    def _replies(self) -> list[Request]:
        """Returns the requests that have been let through."""
        barriers = {*self._held, *(change.barrier for change in self._changes)}
        unfinished = self.core.scheduler.unfinished
        return [each for each in unfinished if each.blocked_on not in barriers]

    def _open_barriers(self) -> None:
        """Opens those that nothing keeps shut, and chooses the one for new requests."""
        if self.core.stop_reason:
            return
        refusal = self._refusal()
        if not self.is_paused:
            while self._held:
                _open(self._held.pop(), refusal)

        barrier: Future[None] | None = None
        if self._changes:
            barrier = self._changes[-1].barrier
        elif refusal:
            _open(barrier := Future(), refusal)
        elif self.is_paused:
            self._held.append(barrier := Future())
        self.core.barrier = barrier

    def _refusal(self) -> Exception | None:
        if self.is_sleeping:
            return EngineUnavailableError(_ASLEEP)
        if dropped := self.worker.dropped:
            name = min(dropped.values())
            return EngineUnavailableError(
                f"sleep at level 2 dropped the weights, and no update has yet given {name}"
            )
        return None

    def _reset_cache(self) -> None:
        self.core.scheduler.pool.reset_cache()
        self.on_reset()

    def _pause(self, mode: PauseMode, clear_cache: bool) -> None:
        if mode == "abort":
            self.core.fail(self._replies(), EngineUnavailableError(_ABORTED))
        for request in self._replies():
            self._kept.setdefault(request, request.blocked_on)
            self.core.block(request, Future())  # `_resume` replaces it
        if clear_cache:
            self._reset_cache()
        self.is_paused = True
        self.on_pause()
        self._advance()

    def _resume(self) -> None:
        self.is_paused = False
        for change in self._changes:
            if change.is_pause:
                change.result.cancel()
        for request, earlier in self._kept.items():
            if not request.finished:
                self.core.block(request, earlier)
        self._kept.clear()
        self._advance()

    def _sleep(self, drops_weights: bool) -> None:
        self.core.fail(self._replies(), EngineUnavailableError(_ABORTED))
        self.core.scheduler.pool.reset_cache()
        self.apply(Sleep(drops_weights))
        self._open_barriers()

    def _wake(self, wanted: Sequence[Tag]) -> None:
        self._restore(wanted)
        self._open_barriers()

    def _restore(self, wanted: Sequence[Tag]) -> None:
        if tags := tuple(tag for tag in self.worker.offloaded if tag in wanted):
            self.apply(Wake(tags))
        while self._when_awake and not self.is_sleeping:
            self._when_awake.pop()()

    def _rewrite(self, tensors: Mapping[str, Tensor], update: tuple[str, bool]) -> int:
        self._restore(["weights"])
        self.core.scheduler.pool.reset_cache()
        self.identity.record_update(self.core.scheduler.pool.epoch, *update)
        self.weights_version += 1
        dtypes = {name: str(each.dtype).removeprefix("torch.") for name, each in tensors.items()}
        self.apply(Rewrite(dtypes), tensors)
        return self.weights_version


def _open(barrier: Future[None], refusal: Exception | None) -> None:
    """Lets a barrier's requests run, or fails them."""
    if refusal:
        barrier.set_exception(refusal)
    else:
        barrier.set_result(None)
