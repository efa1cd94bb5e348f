"""The blocking engine. The calling thread runs the steps."""

import os
import time
from collections import deque
from collections.abc import Generator, Sequence
from typing import Self

from tqdm import tqdm

from ..outputs import CompletionOutput, RequestOutput
from ..sampling.params import SamplingParams
from ..updates.given import NewWeights
from .adapters import LoraChoice, LoraChoices
from .base import BaseEngine, GivenChoice, Job, Params, Tools, Variables, chat_options
from .inputs import Conversation, Prompt
from .request import Request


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
        return self._run(self._prompt_jobs(prompts, params, lora_request), progress)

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
        return self._run(self._chat_jobs(messages, params, options, lora_request), progress)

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
        return self._deltas(self._stream_requests(prompt, params, options, lora_request))

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Loads a PEFT adapter by name. For new requests, it replaces any of that name."""
        self._adapters.load(name, path)

    def unload_lora(self, name: str) -> None:
        """Forgets an adapter. Its memory is freed once the replies that use it have ended."""
        self._adapters.unload(name)

    def update_weights(self, weights: NewWeights) -> None:
        """Writes named tensors, or a checkpoint at a path, over the model's weights.

        Replies in progress end first, on the old weights. Bad input changes nothing.
        """
        self._control.update_weights(weights)

    def reset_prefix_cache(self) -> None:
        """Has later requests compute their whole prompts."""
        self._control.reset_prefix_cache()

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and moves the weights to the host, or at level 2 drops them."""
        self._control.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes back the memory of "weights", of "kv_cache", or by default of both."""
        self._control.wake_up(tags)

    def close(self) -> None:
        """Fails the requests that are left, and frees the model."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, jobs: list[Job], progress: bool) -> list[RequestOutput]:
        requests = [request for job in jobs for request in job.requests]
        replies = [deltas for job in jobs for deltas in job.deltas]
        try:
            for request, deltas in zip(requests, replies, strict=True):
                self._core.submit(request, deltas.append)
            with _ProgressBar(requests, shown=progress) as bar:
                for deltas in replies:
                    while not (deltas and deltas[-1].finish_reason):
                        self._core.step()
                        bar.catch_up()
        finally:
            self._core.abort(requests)
        return [job.result() for job in jobs]

    def _deltas(self, requests: list[Request]) -> Generator[CompletionOutput, None, None]:
        ready: deque[CompletionOutput] = deque()
        try:
            for request in requests:
                self._core.submit(request, ready.append)
            num_unfinished = len(requests)
            while num_unfinished:
                while not ready:
                    self._core.step()
                delta = ready.popleft()
                yield delta
                if delta.finish_reason:
                    num_unfinished -= 1
        finally:
            self._core.abort(requests)


class _ProgressBar:
    """Shows how many replies have ended, and the speed, if stderr is a terminal."""

    _REDRAW_SECONDS = 0.1

    def __init__(self, requests: list[Request], shown: bool) -> None:
        self._requests = requests
        self._started = self._drawn_at = time.perf_counter()
        # To tqdm, None means "unless it is a terminal".
        disable = None if shown else True
        self._bar = tqdm(total=len(requests), unit="reply", miniters=0, disable=disable)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._draw()
        self._bar.close()

    def catch_up(self) -> None:
        if time.perf_counter() - self._drawn_at > self._REDRAW_SECONDS:
            self._draw()

    def _draw(self) -> None:
        self._drawn_at = time.perf_counter()
        if self._bar.disable:
            return
        tokens = sum(len(request.sampling.output) for request in self._requests)
        speed = tokens / (self._drawn_at - self._started)
        self._bar.set_postfix_str(f"{speed:.0f} tokens/s", refresh=False)
        self._bar.update(sum(request.finished for request in self._requests) - self._bar.n)
