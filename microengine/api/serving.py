"""The `AsyncEngine` that the server, the batch command and Ray run on."""

import msgspec

from ..config import EngineConfig
from .async_engine import AsyncEngine


class ServingEngine(AsyncEngine):
    """Its users make requests through `internals`, and run them later on its `thread`.

    A server needs that to refuse a call before it sends a status.
    """

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(**msgspec.structs.asdict(config))
        self.core = self.internals.core
        self.thread = self._thread
