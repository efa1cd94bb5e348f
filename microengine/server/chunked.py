"""Writes replies with many logprobs off the event loop, a chunk at a time."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from .reply import Write
from .service.events import Event
from .service.generation import Generation

_MOST_ON_THE_LOOP = 2_000  # logprobs
_CHUNK = 50_000

T = TypeVar("T")


async def in_chunks(
    generation: Generation, events: list[Event], write: Callable[[list[Event]], T]
) -> AsyncIterator[T]:
    """Yields what `write` makes of the events. Other calls' chunks take turns with these."""
    if sum(map(_count_logprobs, events)) <= _MOST_ON_THE_LOOP:
        yield write(events)
        return
    for chunk in _chunks(events):
        yield await generation.threads.run("large-replies", functools.partial(write, chunk))


async def stream_in_chunks(
    generation: Generation, encode: Callable[[list[Event]], bytes], write: Write
) -> None:
    """Runs a generation, whose events wait in a queue while earlier ones are being encoded."""
    queue: asyncio.Queue[list[Event] | None] = asyncio.Queue()
    num_queued = 0

    def put(events: list[Event]) -> None:
        nonlocal num_queued
        num_queued += len(events)
        generation.cost.check_held(num_queued)
        queue.put_nowait(events)

    running = asyncio.create_task(generation.stream(put))
    running.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while events := await queue.get():
            async for data in in_chunks(generation, events, encode):
                write(data)
            num_queued -= len(events)
        await running
    finally:
        running.cancel()


def _chunks(events: list[Event]) -> Iterator[list[Event]]:
    start = 0
    size = 0
    for end, event in enumerate(events, start=1):
        size += _count_logprobs(event)
        if size >= _CHUNK or end == len(events):
            yield events[start:end]
            start = end
            size = 0


def _count_logprobs(event: Event) -> int:
    count = 0
    for entries in (event.logprobs, event.prompt_logprobs):
        if entries and entries[-1]:
            count += len(entries) * (1 + len(entries[-1].top_logprobs))
    return count
