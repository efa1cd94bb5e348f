"""A reply that is a series of blocks, as it is in the Responses and Messages APIs."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Literal

from ...outputs import ToolCall
from ..reply import Reply, Write
from ..service.events import Event
from ..service.generation import Generation
from ..wire import Json, named_event, new_id

Kind = Literal["reasoning", "text", "call"]


class Block:
    """A run of reasoning or of text, or one call."""

    def __init__(self, index: int, kind: Kind, call: ToolCall | None) -> None:
        self.index = index
        self.kind = kind
        self.id = new_id("")  # each protocol puts its own prefix before it
        self.call_index = call.index if call else None
        self.name = call.name if call else ""
        self.parts: list[str] = []

    @property
    def text(self) -> str:
        """All of it so far. For a call, that is its arguments."""
        return "".join(self.parts)


class BlockReply(Reply):
    """Gathers one choice's events into blocks. A whole reply is gathered just as a stream is."""

    end_of_stream = b""
    last_event: Event  # once the generation has ended

    def __init__(self, generation: Generation, *, streamed: bool) -> None:
        super().__init__(generation, streamed=streamed)
        self.blocks: list[Block] = []

    @abstractmethod
    def body(self) -> Json:
        """Returns the whole reply, after the generation has ended."""

    @abstractmethod
    def reply_started(self) -> list[Json]:
        """Returns the stream's events for this moment, as do the methods below."""

    @abstractmethod
    def block_started(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def block_grew(self, block: Block, part: str) -> list[Json]: ...

    @abstractmethod
    def block_ended(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def reply_ended(self) -> list[Json]: ...

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(map(named_event, events))

    async def whole(self) -> Json:
        await self.generation.stream(lambda events: self._gather(events, None))
        return self.body()

    async def stream(self, write: Write) -> None:
        def pass_on(events: list[Event]) -> None:
            written: list[Json] = []
            self._gather(events, written)
            if written:
                write(self.encode(written))

        write(self.encode(self.reply_started()))
        await self.generation.stream(pass_on)
        ended = self.block_ended(self.blocks[-1]) if self.blocks else []
        write(self.encode(ended + self.reply_ended()))

    def _gather(self, events: list[Event], written: list[Json] | None) -> None:
        """Adds events to the blocks, and what a stream says of that to `written`."""
        for event in events:
            self.last_event = event
            for kind, part, call in self._parts_of(event):
                last = self.blocks[-1] if self.blocks else None
                if last and (last.kind, last.call_index) == (kind, call.index if call else None):
                    block = last
                else:
                    block = Block(len(self.blocks), kind, call)
                    self.blocks.append(block)
                    if written is not None:
                        written += self.block_ended(last) if last else []
                        written += self.block_started(block)
                block.parts.append(part)
                if written is not None:
                    written += self.block_grew(block, part)

    def _parts_of(self, event: Event) -> Iterator[tuple[Kind, str, ToolCall | None]]:
        """One token may end a call and begin a text, so the open call's part goes first."""
        calls = list(event.tool_calls)
        if calls and self.blocks and self.blocks[-1].call_index == calls[0].index:
            call = calls.pop(0)
            yield "call", call.arguments, call
        if event.reasoning:
            yield "reasoning", event.reasoning, None
        if event.text:
            yield "text", event.text, None
        for call in calls:
            yield "call", call.arguments, call
