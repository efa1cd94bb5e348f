"""The asyncio interface. Concurrent callers share each step."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self

from ..config import DEFAULT_MODEL
from ..outputs import CompletionOutput, RequestOutput
from ..sampling.params import SamplingParams
from .base import Front, Job, Params
from .inputs import Conversation, Prompt
from .thread import Driver


class AsyncEngine(Front):
    """`Engine`'s methods as coroutines. Cancelling one aborts its requests."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        super().__init__(model, **options)
        self._driver = Driver(self._core)

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[RequestOutput]:
        return await self._run(await asyncio.to_thread(self._prompt_jobs, prompts, params))

    async def chat(
        self, messages: Conversation | Sequence[Conversation], params: Params = None
    ) -> list[RequestOutput]:
        return await self._run(await asyncio.to_thread(self._chat_jobs, messages, params))

    async def stream(
        self, prompt: Prompt | Conversation, params: SamplingParams | None = None
    ) -> AsyncGenerator[CompletionOutput, None]:
        requests = await asyncio.to_thread(self._stream_requests, prompt, params)
        async with contextlib.aclosing(self._driver.deltas(requests)) as batches:
            async for batch in batches:
                for _, delta in batch:
                    yield delta

    def close(self) -> None:
        self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _run(self, jobs: list[Job]) -> list[RequestOutput]:
        owners, requests = (
            [job for job in jobs for _ in job.requests],
            [each for job in jobs for each in job.requests],
        )
        async with contextlib.aclosing(self._driver.deltas(requests)) as batches:
            async for batch in batches:
                for index, delta in batch:
                    owners[index].deltas.append(delta)
        return [job.result() for job in jobs]
