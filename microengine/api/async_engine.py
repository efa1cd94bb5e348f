"""The asyncio engine. A thread of its own runs the steps, which concurrent callers share."""

import asyncio
import functools
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from ..config import DEFAULT_MODEL
from ..control.given import NewWeights
from ..core.sampling.params import SamplingParams
from ..lora.registry import LoraChoice, LoraChoices
from ..outputs import CompletionOutput, RequestOutput
from .base import BaseEngine, Params, ParentRequest
from .chat_inputs import Conversation, GivenChoice, Tools, Variables, chat_options
from .dispatcher import Deltas
from .inputs import Prompt
from .thread import EngineThread

T = TypeVar("T")


class AsyncEngine(BaseEngine):
    """Has `Engine`'s methods as coroutines. Cancelling one aborts its requests."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        super().__init__(model, **options)
        self._thread = EngineThread(self.internals)
        weakref.finalize(self, self.internals.core.stop)  # if it is dropped without `close`

    async def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        lora_request: LoraChoices = None,
    ) -> list[RequestOutput]:
        """Completes a text, a list of ids, or a list of either. Results are in input order."""
        call = await self._prepare(self._prompts_call, prompts, params, lora_request)
        return await self._run(call)

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Tools = None,
        tool_choice: GivenChoice = "auto",
        chat_template_kwargs: Variables = None,
        lora_request: LoraChoices = None,
    ) -> list[RequestOutput]:
        """Replies to a list of messages, or to a list of such lists."""
        options = chat_options(tools, tool_choice, chat_template_kwargs)
        call = await self._prepare(self._chats_call, messages, params, options, lora_request)
        return await self._run(call)

    async def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        tool_choice: GivenChoice = "auto",
        chat_template_kwargs: Variables = None,
        lora_request: LoraChoice = None,
    ) -> AsyncGenerator[CompletionOutput, None]:
        """Yields the reply to a text, a list of ids or a list of messages, in deltas."""
        options = chat_options(tools, tool_choice, chat_template_kwargs)
        call = await self._prepare(self._stream_call, prompt, params, options, lora_request)
        ready: asyncio.Queue[Deltas] = asyncio.Queue()
        with self._thread.running(call.requests, ready.put_nowait) as ended:
            while not (ended.done() and ready.empty()):
                for _, delta in await ready.get():
                    yield delta

    async def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Loads a PEFT adapter by name. For new requests, it replaces any of that name."""
        await self._change(self.internals.adapters.load, name, path)

    async def unload_lora(self, name: str) -> None:
        """Forgets an adapter. Its memory is freed once the replies that use it have ended."""
        self.internals.adapters.unload(name)

    async def update_weights(self, weights: NewWeights) -> None:
        """Writes new weights once the replies in progress have ended. Later requests wait."""
        await self._change(self.internals.control.update_weights, weights)

    async def reset_prefix_cache(self) -> None:
        """Has later requests compute their whole prompts."""
        await self._change(self.internals.control.reset_prefix_cache)

    async def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and moves the weights to the host, or at level 2 drops them."""
        await self._change(self.internals.control.sleep, level)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes back the memory of "weights", of "kv_cache", or by default of both."""
        await self._change(self.internals.control.wake_up, tags)

    def close(self) -> None:
        """Fails the requests that are left, and frees the model."""
        self._thread.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _prepare(self, work: Callable[..., T], *arguments: object) -> T:
        """Checks and encodes a call's input off the event loop."""
        self._thread.require_reachable()
        return await self.internals.threads.run("inputs", functools.partial(work, *arguments))

    async def _change(self, begin: Callable[..., Future[Any] | None], *arguments: object) -> None:
        """Once begun, a change goes on even if this is cancelled."""
        self._thread.require_reachable()
        change = await self.internals.threads.run("control", functools.partial(begin, *arguments))
        if change:
            await asyncio.shield(asyncio.wrap_future(change))

    async def _run(self, call: ParentRequest) -> list[RequestOutput]:
        with self._thread.running(call.requests, call.receive) as ended:
            await ended
        return call.results()
