"""Runs the requests of one API call, and writes their reply whole or in chunks."""

import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Sequence

import msgspec

from ..engine.request import Request
from ..engine.thread import Driver
from ..errors import InvalidInputError
from ..outputs import CompletionOutput, TokenLogprob, join_deltas
from .choices import ChoiceWriter
from .protocol import GenerationBody, Json, StreamOptions
from .wire import RequestFailedError


class Call:
    def __init__(
        self,
        driver: Driver,
        model: str,
        body: GenerationBody,
        requests: list[Request],
        writers: Sequence[ChoiceWriter],
    ) -> None:
        self.streamed, self.requests = body.stream, requests
        self._driver, self._writers, self._options = (
            driver,
            writers,
            body.stream_options or StreamOptions(),
        )
        self._head = {
            "id": f"{writers[0].id_prefix}-{uuid.uuid4().hex}",
            "object": writers[0].chunk_object if body.stream else writers[0].whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Json:
        parts: list[list[CompletionOutput]] = [[] for _ in self.requests]
        async with contextlib.aclosing(self._deltas()) as batches:
            async for batch in batches:
                for index, delta in batch:
                    parts[index].append(delta)
        choices = [
            writer.write(join_deltas(part))
            for writer, part in zip(self._writers, parts, strict=True)
        ]
        return self._head | {"choices": choices, "usage": self.usage()}

    async def chunks(self) -> AsyncGenerator[list[Json], None]:
        """Each list holds what became ready together."""
        head = self._head | {"usage": None} if self._options.include_usage else self._head
        async with contextlib.aclosing(self._deltas()) as batches:
            async for batch in batches:
                if self._options.continuous_usage_stats:
                    head = head | {"usage": self.usage()}
                choices = (self._writers[index].write(delta) for index, delta in batch)
                if chunks := [head | {"choices": [choice]} for choice in choices if choice]:
                    yield chunks
        if self._options.include_usage:
            yield [head | {"choices": [], "usage": self.usage()}]

    def usage(self) -> Json:
        firsts = [request for request in self.requests if request.sampling.choice == 0]
        prompt = sum(request.prompt_length for request in firsts)
        completion = sum(len(request.sampling.output) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(request.num_cached for request in firsts)
            },
        }

    async def _deltas(self) -> AsyncGenerator[list[tuple[int, CompletionOutput]], None]:
        """Only a prompt's first choice scores it, so the others wait for that and are given its scores."""
        scores: dict[int, list[TokenLogprob | None]] = {}
        held: list[tuple[int, CompletionOutput]] = []
        scoring, started = self.requests[0].sampling.params.prompt_logprobs is not None, set()
        async with contextlib.aclosing(self._driver.deltas(self.requests)) as batches:
            async for batch in batches:
                for index, delta in batch:
                    if delta.error is not None:
                        raise (
                            InvalidInputError
                            if self.requests[index].at_fault
                            else RequestFailedError
                        )(delta.error)
                    if delta.prompt_logprobs is not None:
                        scores[index] = delta.prompt_logprobs
                if scoring:
                    waiting, batch, held = held + batch, [], []
                    for index, delta in waiting:
                        if (own := scores.get(index - delta.index)) is None:
                            held.append((index, delta))
                        else:
                            shared = None if index in started else own
                            batch.append(
                                (index, msgspec.structs.replace(delta, prompt_logprobs=shared))
                            )
                            started.add(index)
                yield batch
