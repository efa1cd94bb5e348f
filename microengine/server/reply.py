"""What a protocol hands back to the app when a call needs the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from .service.generation import Generation
from .wire import Json

Write = Callable[[bytes], None]  # sends bytes to the client, and never waits


class Reply(ABC):
    """A generation that has yet to run, with the way to write its events in one protocol."""

    end_of_stream: bytes  # the last thing that a stream sends, even after an error

    def __init__(self, generation: Generation, *, streamed: bool) -> None:
        self.generation = generation
        self.streamed = streamed

    @abstractmethod
    async def whole(self) -> Json:
        """Runs the generation to its end, and returns the body of the response."""

    @abstractmethod
    async def stream(self, write: Write) -> None:
        """Runs the generation, and writes server-sent events as they become ready."""

    @abstractmethod
    def error_event(self, error: Exception) -> bytes:
        """Encodes an error that cut the stream short."""
