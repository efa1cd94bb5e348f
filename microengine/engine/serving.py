"""The `AsyncEngine` that the server, the batch command and Ray run on."""

from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

import msgspec

from ..config import EngineConfig
from .adapters import Adapters
from .async_engine import AsyncEngine
from .control import Control
from .core import EngineCore
from .courier import Observer, Receiver, Update
from .inputs import Inputs
from .request import Request


class Occupancy(NamedTuple):
    """How busy the scheduler is."""

    running: int
    waiting: int
    prompt_tokens: int  # of all the requests that have ever started


class ServingEngine(AsyncEngine):
    """An `AsyncEngine` that also lets its caller make requests first, and run them later.

    A server needs that to refuse a call before it sends a status. These members are kept off
    `AsyncEngine`, because whatever that offers can never change.
    """

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(**msgspec.structs.asdict(config))

    @property
    def inputs(self) -> Inputs:
        """Checks prompts and parameters, and makes requests of them."""
        return self._core.inputs

    @property
    def adapters(self) -> Adapters:
        return self._adapters

    @property
    def control(self) -> Control:
        return self._control

    def transfer_site(self) -> tuple[EngineCore, Control]:
        """Returns what `microengine.transfer` needs to move caches between engines."""
        return self._core, self._control

    @property
    def stopped(self) -> bool:
        """Whether the engine has closed or failed, so that no request can run."""
        return self._core.stopped

    @property
    def stop_reason(self) -> str | None:
        return self._core.stop_reason

    def stop(self, reason: str) -> None:
        """Fails every request with `reason` once the present step has ended. It does not wait."""
        self._thread.stop(reason)

    def seconds_in_step(self) -> float:
        """Returns how long the present step has run, or 0 between steps."""
        return self._core.seconds_in_step()

    def occupancy(self) -> Occupancy:
        scheduler = self._core.scheduler
        num_held = self._core.turnstile.num_held + len(self._core.gate.held)
        return Occupancy(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + num_held,
            prompt_tokens=scheduler.num_prompt_tokens,
        )

    async def run(
        self, requests: Sequence[Request], receive: Receiver, observe: Observer | None = None
    ) -> None:
        """Runs the requests, and calls `receive` with the deltas that are ready after each step.

        `observe` sees each delta first. Both are called on this event loop. Cancelling this aborts
        the requests. So does an error in `receive`, which is raised here.
        """
        await self._thread.run(requests, receive, observe)

    def deltas(self, requests: Sequence[Request]) -> AsyncGenerator[Update, None]:
        """Runs the requests, and yields the deltas that are ready. Closing it aborts them."""
        return self._thread.deltas(requests)
