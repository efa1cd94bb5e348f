"""The blocking interface. The calling thread runs the steps."""

import functools
import time
from collections import deque
from collections.abc import Generator, Sequence
from typing import Self

from tqdm import tqdm

from ..outputs import CompletionOutput, RequestOutput
from ..sampling.params import SamplingParams
from .base import Front, Job, Params
from .inputs import Conversation, Prompt
from .request import Request


class Engine(Front):
    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, progress: bool = True
    ) -> list[RequestOutput]:
        """Completes a text, a list of ids, or a list of either. Results are in input order.

        All input is checked before any of it runs. `progress` shows a bar if stderr is a terminal.
        """
        return self._run(self._prompt_jobs(prompts, params), progress)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Like `generate`, for a list of messages or a list of such lists."""
        return self._run(self._chat_jobs(messages, params), progress)

    def stream(
        self, prompt: Prompt | Conversation, params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """Yields the reply to a text, a list of ids or a list of messages in deltas. Closing it aborts the request."""
        return self._deltas(self._stream_requests(prompt, params))

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, jobs: list[Job], progress: bool) -> list[RequestOutput]:
        started, tokens, finished = time.perf_counter(), 0, 0

        def listen(job: Job, delta: CompletionOutput) -> None:
            nonlocal tokens, finished
            job.deltas.append(delta)
            tokens += len(delta.token_ids)
            finished += delta.finish_reason is not None

        requests = [(job, request) for job in jobs for request in job.requests]
        try:
            for job, request in requests:
                self._core.submit(request, functools.partial(listen, job))
            with tqdm(
                total=len(requests), unit="reply", miniters=0, disable=None if progress else True
            ) as bar:
                while finished < len(requests):
                    self._core.step()
                    if not bar.disable:
                        bar.set_postfix_str(
                            f"{tokens / (time.perf_counter() - started):.0f} tokens/s",
                            refresh=False,
                        )
                        bar.update(finished - bar.n)
        finally:
            self._core.abort(request for _, request in requests)
        return [job.result() for job in jobs]

    def _deltas(self, requests: list[Request]) -> Generator[CompletionOutput, None, None]:
        ready: deque[CompletionOutput] = deque()
        try:
            for request in requests:
                self._core.submit(request, ready.append)
            unfinished = len(requests)
            while unfinished:
                while not ready:
                    self._core.step()
                yield (delta := ready.popleft())
                unfinished -= delta.finish_reason is not None
        finally:
            self._core.abort(requests)
