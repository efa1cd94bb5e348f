"""What the step loop asks of its parts. The optional folders implement all but the first."""

from collections.abc import Callable, Container
from concurrent.futures import Future
from typing import Any, Protocol

from .request import Request
from .scheduler.plan import Plan, Span
from .worker.runner import LaunchedStep


class Runner(Protocol):
    """Runs a plan's tokens through the model, and samples. `ModelRunner` is the real one."""

    is_asynchronous: bool  # whether `launch` returns before the device has finished
    can_rewind: bool  # whether a step can be run again; recurrent state cannot be taken back

    @property
    def failure(self) -> str | None:
        """Why it can run no more steps, if that is so."""

    def launch(self, plan: Plan[Request], on_phase: Callable[[str], None]) -> LaunchedStep: ...

    def recover(self, error: BaseException) -> str:
        """Cleans up after a step that raised, and returns what to tell its requests."""

    def release(self, request: Request) -> None: ...

    def close(self) -> None: ...


class Speculator(Protocol):
    sees_past_pending: bool  # whether it can draft before the host has seen the latest tokens

    def extend(self, plan: list[Span[Request]], idle_seconds: float) -> None:
        """Adds drafts to a plan. `idle_seconds` is how long the host last waited for the device."""

    def release(self, request: Request) -> None: ...


class KVConnector(Protocol):
    """Fills the prefix cache from elsewhere. It is called between steps, and must not block."""

    @property
    def loads_on_arrival(self) -> bool:
        """Whether `load` is asked once, or else whenever a request is the next to start."""

    def load(self, request: Request, keys: list[bytes]) -> Future[Any] | None:
        """May start to cache the blocks with these keys. The request waits for the future."""

    def on_cached(self, request: Request, indices: range) -> None:
        """These blocks of a request have been computed, or the state that ends one."""

    def on_finish(self, request: Request) -> None:
        """A request has ended, and its blocks have not been reused yet."""


class Tracer(Protocol):
    def arrive(self, request: Request) -> None: ...

    def begin_step(self) -> None: ...

    def plan(self, plan: Plan[Request], waiting: Container[Request]) -> None: ...

    def begin_phase(self, name: str) -> None: ...

    def end_step(self) -> None: ...

    def finish(self, request: Request) -> None: ...

    def close(self) -> None: ...
