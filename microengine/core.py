"""The step loop that `Engine` and `AsyncEngine` drive."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable

from .config import EngineConfig
from .errors import one_line
from .inputs import Inputs
from .interrupts import deferred_interrupt
from .models.checkpoint import open_checkpoint
from .outputs import EngineStats
from .request import Listener, Request, logit_rows
from .runner.attention import AttentionState
from .runner.runner import Runner
from .sampling.sampler import Sampler
from .scheduler.blocks import BlockPool
from .scheduler.scheduler import Scheduler

_log = logging.getLogger(__name__)

CLOSED = "the engine is closed"


class EngineCore:
    """Every method may be called from any thread; steps run one at a time."""

    def __init__(self, config: EngineConfig) -> None:
        checkpoint = open_checkpoint(config.model, config.revision)
        self.runner = Runner(config, checkpoint)
        pool = BlockPool(self.runner.num_blocks, config.block_size)
        self.inputs = Inputs(checkpoint, self.runner.max_model_len, pool.num_blocks * pool.block_size)
        self.sampler = Sampler(self.inputs.num_tokens, self.runner.cpu_kernels, self.runner.device, self.runner.offload)
        self.scheduler = Scheduler(
            pool, config.max_num_seqs, config.max_num_batched_tokens, Request.accept, self._release
        )
        self.closed = False
        self._steps = dict.fromkeys(AttentionState, 0)
        self._lock = threading.Lock()
        # Arrivals and aborts wait here, so that neither has to wait for a step.
        self._inbox: deque[tuple[Callable[[Request], None], Request]] = deque()
        _log.info("%s", self.runner.summary)

    def submit(self, request: Request, listener: Listener) -> None:
        request.listener = listener
        self._inbox.append((self.scheduler.add, request))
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
            if self.closed or not (plan := self.scheduler.plan()):
                return False
            try:
                work = self.sampler.prepare(*logit_rows(plan))
                batch = self.runner.build_batch(plan, work.uploads)
                logits = self.runner.forward(batch)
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
            self.scheduler.commit(plan, samples)
            self._read_inbox()
            return True

    def stats(self) -> EngineStats:
        return EngineStats(
            steps={state.name: count for state, count in self._steps.items()},
            preemptions=self.scheduler.num_preemptions,
            # Every token is computed: there is no prefix cache and no drafter.
            cached_tokens=0,
            draft_tokens=0,
            accepted_tokens=0,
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
                del self.runner, self.sampler

    def _read_inbox(self) -> None:
        while self._inbox:
            action, request = self._inbox.popleft()
            action(request)

    def _release(self, request: Request) -> None:
        if not self.closed:
            self.sampler.packer.release(request.sampling)

    def _fail(self, requests: list[Request], error: str) -> None:
        for request in requests:
            self.scheduler.finish(request)
            request.fail(error)
