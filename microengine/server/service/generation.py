"""Runs the requests of one call on the engine, and turns their deltas into events."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from ...api.dispatcher import Deltas, Observer, Receiver
from ...api.inputs import EncodedPrompt
from ...api.serving import ServingEngine
from ...control.identity import digest_of
from ...core.request import Request
from ...kv_transfer.connector import RemoteConnector
from ...kv_transfer.messages import TransferParams
from ...outputs import CompletionOutput, TokenLogprob, join_deltas
from ...speculation.prediction import PredictionUse
from .cost import Cost
from .events import Event, Usage

_DELTAS_IN_A_RUN = 64
_FINGERPRINT_CHARS = 16


class Generation:
    """The checked requests of one call, one for each choice of each prompt.

    Nothing runs until `whole` or `stream` is used, and only one of them may be, once.
    Cancelling it aborts the requests.
    """

    def __init__(
        self,
        engine: ServingEngine,
        prompts: Sequence[EncodedPrompt],
        requests: Sequence[Request],
        cost: Cost,
        observer: Observer | None,
        *,
        connector: RemoteConnector,
        model_name: str,
        returns_ids: bool,
    ) -> None:
        self.threads = engine.internals.threads
        self.offered: TransferParams | None = None  # once a producer has run it
        self.finish_reasons: Counter[str] = Counter()  # of the choices that have ended
        self.model_name = model_name
        self.prompts = prompts
        self.cost = cost
        self.params = requests[0].sampling.params
        self.num_choices = len(requests)
        self.choices_per_prompt = len(requests) // len(prompts)
        self._engine = engine
        self._connector = connector
        self._transfer: TransferParams | None = None
        self._requests = requests
        self._observer = observer
        self._returns_ids = returns_ids
        self._num_collected = 0
        self._uses: list[PredictionUse] = []

        self._prompt_scores: _PromptScores | None = None
        if requests[0].sampling.params.prompt_logprobs is not None:
            self._prompt_scores = _PromptScores()

    def set_transfer(self, params: TransferParams | None, *, streamed: bool) -> None:
        self._connector.check(params, streamed=streamed)
        self._transfer = params

    async def whole(self) -> list[Event]:
        """Runs to the end, and returns one event for each choice, in order."""
        collected = [_Collected() for _ in self._requests]
        receive = functools.partial(self._collect, collected)
        await self._run(receive)
        return [
            _event(choice, each.whole(), self._returns_ids) for choice, each in enumerate(collected)
        ]

    async def stream(self, emit: Callable[[list[Event]], None]) -> None:
        """Runs to the end, and calls `emit` with the events that became ready together."""
        await self._run(functools.partial(self._pass_on, emit))

    async def prefill(self) -> dict[str, Any]:
        """Runs only the prompts, and returns the `kv_transfer_params` for another server."""
        self._requests = self._first_choices()
        self.choices_per_prompt = 1
        for request in self._requests:
            request.max_length = request.prompt_length + 1
        await self._run(lambda _: None)
        params: dict[str, Any] = msgspec.to_builtins(self.offered)
        return params

    def fingerprint(self) -> str:
        """Names its weights and its arithmetic, which are known once it has begun."""
        epochs = (each.cache_epoch for each in self._requests if each.cache_epoch is not None)
        model = self._engine.internals.control.identity.fingerprint(next(epochs, None))
        return "fp_" + digest_of([model, self._requests[0].lora_digest.hex()])[:_FINGERPRINT_CHARS]

    def usage(self) -> Usage:
        first_choices = self._first_choices()
        return Usage(
            prompt_tokens=sum(request.prompt_length for request in first_choices),
            cached_tokens=sum(request.num_cached for request in first_choices),
            completion_tokens=sum(len(request.sampling.output) for request in self._requests),
            reasoning_tokens=sum(each.output.num_reasoning_tokens for each in self._requests),
            predicted=self._predicted() if self._requests[0].sampling.prediction else None,
        )

    def _predicted(self) -> tuple[int, int]:
        self._uses = self._uses or list(map(PredictionUse, self._requests))
        accepted, rejected = zip(*(use.counts() for use in self._uses), strict=True)
        return sum(accepted), sum(rejected)

    def _first_choices(self) -> Sequence[Request]:
        return self._requests[:: self.choices_per_prompt]

    async def _run(self, receive: Receiver) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._transfer:
                stage = self._connector.stage(self._transfer, self._requests)
                self.offered = await stack.enter_async_context(stage)
            with self._engine.thread.running(self._requests, receive, self._observer) as ended:
                await ended

    def _collect(self, collected: list["_Collected"], batch: Deltas) -> None:
        for choice, delta in self._receive(batch):
            collected[choice].add(delta)
        self._num_collected += len(batch)
        self.cost.check_held(self._num_collected)

    def _pass_on(self, emit: Callable[[list[Event]], None], batch: Deltas) -> None:
        events = []
        for choice, delta in self._receive(batch):
            has_parts = delta.text or delta.reasoning or delta.tool_calls or self._returns_ids
            if has_parts or delta.logprobs or delta.prompt_logprobs or delta.finish_reason:
                events.append(_event(choice, delta, self._returns_ids))
        if events:
            emit(events)

    def _receive(self, batch: Deltas) -> Deltas:
        """Returns the deltas that can be passed on, or raises if a request has failed."""
        for choice, delta in batch:
            if delta.finish_reason:
                self.finish_reasons[delta.finish_reason] += 1
            if delta.error is not None and (error := self._requests[choice].error):
                raise copy.copy(error)  # several calls may have failed with the same

        if self._prompt_scores is None:
            return batch
        return self._prompt_scores.share(batch)


def _event(choice: int, delta: CompletionOutput, returns_ids: bool) -> Event:
    return Event(
        choice=choice,
        reasoning=delta.reasoning,
        text=delta.text,
        tool_calls=delta.tool_calls,
        token_ids=delta.token_ids if returns_ids else None,
        logprobs=delta.logprobs,
        prompt_logprobs=delta.prompt_logprobs,
        finish_reason=delta.finish_reason,
        stop_reason=delta.stop_reason,
    )


class _Collected:
    """One choice's deltas. They are joined in runs as they come, since each is large."""

    def __init__(self) -> None:
        self._runs: list[CompletionOutput] = []
        self._latest: list[CompletionOutput] = []

    def add(self, delta: CompletionOutput) -> None:
        self._latest.append(delta)
        if len(self._latest) == _DELTAS_IN_A_RUN:
            self._runs.append(join_deltas(self._latest))
            self._latest = []

    def whole(self) -> CompletionOutput:
        return join_deltas(self._runs + self._latest)


class _PromptScores:
    """Gives every choice its prompt's logprobs.

    Only a prompt's first choice scores it, so the deltas of the others wait for that one.
    """

    def __init__(self) -> None:
        self._scores: dict[int, list[TokenLogprob | None]] = {}  # by the prompt's first choice
        self._held: Deltas = []
        self._started: set[int] = set()

    def share(self, batch: Deltas) -> Deltas:
        """Returns the deltas that need wait no longer, with the scores on each choice's first."""
        for choice, delta in batch:
            if delta.prompt_logprobs is not None:
                self._scores[choice] = delta.prompt_logprobs

        waiting = self._held + batch
        self._held = []
        ready = []
        for choice, delta in waiting:
            first_choice = choice - delta.index
            if first_choice not in self._scores:
                self._held.append((choice, delta))
                continue
            if choice not in self._started:
                self._started.add(choice)
                delta = msgspec.structs.replace(delta, prompt_logprobs=self._scores[first_choice])
            ready.append((choice, delta))
        return ready
