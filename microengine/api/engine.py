"""The blocking engine. The calling thread runs the steps."""

import os
import sys
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from typing import Any, Self

from ..control.given import NewWeights
from ..core.request import Request
from ..core.sampling.params import SamplingParams
from ..lora.registry import LoraChoice, LoraChoices
from ..outputs import CompletionOutput, RequestOutput
from .base import BaseEngine, Params, ParentRequest
from .chat_inputs import Conversation, GivenChoice, Tools, Variables, chat_options
from .inputs import Prompt
from .internals import Internals
from .progress import ProgressBar


class Engine(BaseEngine):
    """Loads a model and generates text with it."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        progress: bool = True,
        lora_request: LoraChoices = None,
    ) -> list[RequestOutput]:
        """Completes a text, a list of ids, or a list of either. Results are in input order.

        All input is checked before any of it runs. `progress` shows a bar if stderr is a terminal.
        `lora_request` names an adapter for all the prompts, or is a list with one for each.
        """
        return run_call(self.internals, self._prompts_call(prompts, params, lora_request), progress)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        progress: bool = True,
        tools: Tools = None,
        tool_choice: GivenChoice = "auto",
        chat_template_kwargs: Variables = None,
        lora_request: LoraChoices = None,
    ) -> list[RequestOutput]:
        """Replies to a list of messages, or to a list of such lists, as `generate` does."""
        options = chat_options(tools, tool_choice, chat_template_kwargs)
        call = self._chats_call(messages, params, options, lora_request)
        return run_call(self.internals, call, progress)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        tool_choice: GivenChoice = "auto",
        chat_template_kwargs: Variables = None,
        lora_request: LoraChoice = None,
    ) -> Generator[CompletionOutput, None, None]:
        """Yields the reply to a text, a list of ids or a list of messages, in deltas.

        Closing the generator aborts the request.
        """
        options = chat_options(tools, tool_choice, chat_template_kwargs)
        return self._deltas(self._stream_call(prompt, params, options, lora_request).requests)

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Loads a PEFT adapter by name. For new requests, it replaces any of that name."""
        self.internals.adapters.load(name, path)

    def unload_lora(self, name: str) -> None:
        """Forgets an adapter. Its memory is freed once the replies that use it have ended."""
        self.internals.adapters.unload(name)

    def update_weights(self, weights: NewWeights) -> None:
        """Writes named tensors, or a checkpoint at a path, over the model's weights.

        Replies in progress end first, on the old weights. Bad input changes nothing.
        """
        self._wait(self.internals.control.update_weights(weights))

    def reset_prefix_cache(self) -> None:
        """Has later requests compute their whole prompts."""
        self._wait(self.internals.control.reset_prefix_cache())

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and moves the weights to the host, or at level 2 drops them."""
        self._wait(self.internals.control.sleep(level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes back the memory of "weights", of "kv_cache", or by default of both."""
        self._wait(self.internals.control.wake_up(tags))

    def close(self) -> None:
        """Fails the requests that are left, and frees the model."""
        self.internals.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait(self, change: Future[Any]) -> None:
        self.internals.control.wait(change)

    def _deltas(self, requests: list[Request]) -> Generator[CompletionOutput, None, None]:
        core = self.internals.core
        ready: deque[CompletionOutput] = deque()
        for request in requests:
            request.listener = ready.append
        try:
            core.submit(requests)
            num_unfinished = len(requests)
            while num_unfinished:
                core.run_until(lambda: ready)
                delta = ready.popleft()
                yield delta
                if delta.finish_reason:
                    num_unfinished -= 1
        finally:
            core.abort(requests)


def run_call(internals: Internals, call: ParentRequest, progress: bool) -> list[RequestOutput]:
    """Runs steps on this thread, until all of a call's replies have ended."""
    for request, deltas in zip(call.requests, call.deltas, strict=True):
        request.listener = deltas.append
    unfinished = call.deltas[::-1]
    bar = ProgressBar(call.requests) if progress and sys.stderr and sys.stderr.isatty() else None

    def is_done() -> bool:
        if bar:
            bar.catch_up()
        while unfinished and unfinished[-1] and unfinished[-1][-1].finish_reason:
            unfinished.pop()
        return not unfinished

    try:
        internals.core.submit(call.requests)
        internals.core.run_until(is_done)
    finally:
        internals.core.abort(call.requests)
        if bar:
            bar.close()
    return call.results()
