"""The `AsyncEngine` that the server, the batch command and Ray run on."""

from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

import msgspec

from ..config import EngineConfig
from .async_engine import AsyncEngine
from .inputs import Inputs
from .request import Request
from .thread import Observer, Update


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
    def stopped(self) -> bool:
        """Whether the engine has closed or failed, so that no request can run."""
        return self._core.stopped

    def occupancy(self) -> Occupancy:
        scheduler = self._core.scheduler
        return Occupancy(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            prompt_tokens=scheduler.num_prompt_tokens,
        )

    def deltas(
        self, requests: Sequence[Request], observe: Observer | None = None
    ) -> AsyncGenerator[Update, None]:
        """Runs the requests, and yields the deltas that are ready, each with its request's index.

        `observe` sees each delta as it is made, on the engine's thread. Closing the generator
        aborts the requests.
        """
        return self._thread.deltas(requests, observe)
