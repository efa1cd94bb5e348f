"""The asyncio engine. A thread of its own runs the steps, which concurrent callers share."""

import asyncio
import contextlib
import functools
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Self, TypeVar

from ..config import DEFAULT_MODEL
from ..outputs import CompletionOutput, RequestOutput
from ..sampling.params import SamplingParams
from .abandonment import in_thread
from .base import BaseEngine, GivenChoice, Job, Params, Tools, Variables, chat_options
from .inputs import Conversation, Prompt
from .thread import EngineThread

T = TypeVar("T")


class AsyncEngine(BaseEngine):
    """Has `Engine`'s methods as coroutines. Cancelling one aborts its requests."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        super().__init__(model, **options)
        self._thread = EngineThread(self._core)
        weakref.finalize(self, self._thread.stop)  # if it is dropped without `close`

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[RequestOutput]:
        """Completes a text, a list of ids, or a list of either. Results are in input order."""
        return await self._run(await self._prepare(self._prompt_jobs, prompts, params))

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Tools = None,
        tool_choice: GivenChoice = "auto",
        chat_template_kwargs: Variables = None,
    ) -> list[RequestOutput]:
        """Replies to a list of messages, or to a list of such lists."""
        options = chat_options(tools, tool_choice, chat_template_kwargs)
        return await self._run(await self._prepare(self._chat_jobs, messages, params, options))

    async def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        tool_choice: GivenChoice = "auto",
        chat_template_kwargs: Variables = None,
    ) -> AsyncGenerator[CompletionOutput, None]:
        """Yields the reply to a text, a list of ids or a list of messages, in deltas."""
        options = chat_options(tools, tool_choice, chat_template_kwargs)
        requests = await self._prepare(self._stream_requests, prompt, params, options)
        async with contextlib.aclosing(self._thread.deltas(requests)) as updates:
            async for update in updates:
                for _, delta in update:
                    yield delta

    def close(self) -> None:
        """Fails the requests that are left, and frees the model."""
        self._thread.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _prepare(self, work: Callable[..., T], *arguments: object) -> T:
        """Checks and encodes a call's input off the event loop."""
        self._thread.require_own_process()
        return await in_thread(functools.partial(work, *arguments))

    async def _run(self, jobs: list[Job]) -> list[RequestOutput]:
        requests = [request for job in jobs for request in job.requests]
        replies = [deltas for job in jobs for deltas in job.deltas]
        async with contextlib.aclosing(self._thread.deltas(requests)) as updates:
            async for update in updates:
                for index, delta in update:
                    replies[index].append(delta)
        return [job.result() for job in jobs]
