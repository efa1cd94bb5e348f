"""What `Engine` and `AsyncEngine` share: construction, and turning a call's arguments into requests."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..config import DEFAULT_MODEL, EngineConfig
from ..errors import InvalidInputError
from ..outputs import CompletionOutput, EngineStats, RequestOutput, join_deltas
from ..sampling.params import SamplingParams
from .core import EngineCore
from .inputs import Conversation, Prompt
from .request import Request

Params = SamplingParams | Sequence[SamplingParams] | None


class Job(NamedTuple):
    """A prompt whose whole replies are wanted."""

    prompt: str | None
    requests: list[Request]
    deltas: list[CompletionOutput]

    def result(self) -> RequestOutput:
        choices: list[list[CompletionOutput]] = [[] for _ in self.requests]
        for delta in self.deltas:
            choices[delta.index].append(delta)
        first, outputs = self.requests[0], [join_deltas(deltas) for deltas in choices]
        return RequestOutput(
            prompt=self.prompt,
            prompt_token_ids=first.token_ids[: first.prompt_length],
            prompt_logprobs=outputs[0].prompt_logprobs,
            outputs=outputs,
        )


class Front:
    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        """Loads `model`, a hub name or a folder. The options are the fields of `EngineConfig`."""
        given = (options | {"model": model}).items()
        plain: dict[str, Any] = {
            name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in given
        }
        self.config = EngineConfig(**plain)
        self._core = EngineCore(self.config)

    @property
    def max_model_len(self) -> int:
        """The most tokens of prompt and reply in one request, after any cut to what the KV pool holds."""
        return self._core.inputs.max_model_len

    @property
    def vocab_size(self) -> int:
        """A prompt's ids must be below this."""
        return self._core.inputs.vocab_size

    @property
    def default_params(self) -> SamplingParams:
        """What the model's generation_config.json asks for."""
        return self._core.inputs.default_params

    def stats(self) -> EngineStats:
        return self._core.stats()

    def _prompt_jobs(self, prompts: Prompt | Sequence[Prompt], params: Params) -> list[Job]:
        return self._jobs(self._core.inputs.encode_all(prompts), params)

    def _chat_jobs(
        self, messages: Conversation | Sequence[Conversation], params: Params
    ) -> list[Job]:
        listed: Sequence[Any] = messages if _is_list_of(messages, list, tuple) else [messages]
        return self._jobs(
            [(None, self._core.inputs.encode_chat(conversation)) for conversation in listed], params
        )

    def _jobs(self, prompts: Sequence[tuple[str | None, list[int]]], params: Params) -> list[Job]:
        each: Sequence[Any] = (
            params if isinstance(params, list | tuple) else [params] * len(prompts)
        )
        if len(each) != len(prompts):
            raise InvalidInputError(
                f"params has {len(each)} entries for {len(prompts)} prompts", "params"
            )
        pairs = zip(prompts, each, strict=True)
        return [
            Job(text, self._core.inputs.requests(ids, prompt_params), [])
            for (text, ids), prompt_params in pairs
        ]

    def _stream_requests(self, prompt: Any, params: SamplingParams | None) -> list[Request]:
        inputs = self._core.inputs
        return inputs.requests(
            inputs.encode_chat(prompt) if _is_list_of(prompt, Mapping) else inputs.encode(prompt),
            params,
        )


def _is_list_of(value: object, *kinds: type) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kinds)
