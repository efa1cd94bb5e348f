"""What `Engine` and `AsyncEngine` share: loading, and making requests of a call's arguments."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..chat.encoder import ChatOptions
from ..config import DEFAULT_MODEL, EngineConfig
from ..core.request import Request
from ..core.sampling.params import SamplingParams
from ..errors import InvalidInputError
from ..lora.registry import Adapter, LoraChoice, LoraChoices
from ..outputs import CompletionOutput, EngineStats, RequestOutput, join_deltas
from .arguments import as_batch, for_each_prompt
from .chat_inputs import Conversation, options_for
from .dispatcher import Deltas
from .inputs import EncodedPrompt, Prompt, Submission
from .internals import Internals

Params = SamplingParams | Sequence[SamplingParams] | None


class ParentRequest:
    """A call whose whole replies are wanted: its requests, and the deltas of each so far."""

    def __init__(self, call: Sequence[Submission], requests: list[Request]) -> None:
        self.requests = requests
        self.deltas: list[list[CompletionOutput]] = [[] for _ in requests]
        self._prompts = [each.prompt for each in call]

    def receive(self, deltas: Deltas) -> None:
        for index, delta in deltas:
            self.deltas[index].append(delta)

    def results(self) -> list[RequestOutput]:
        by_prompt: list[list[CompletionOutput]] = []
        for output in map(join_deltas, self.deltas):
            if output.index == 0:
                by_prompt.append([])
            by_prompt[-1].append(output)
        return [
            RequestOutput(
                prompt=prompt.text,
                prompt_token_ids=list(prompt.token_ids),
                prompt_logprobs=outputs[0].prompt_logprobs,
                outputs=outputs,
            )
            for prompt, outputs in zip(self._prompts, by_prompt, strict=True)
        ]


class BaseEngine:
    """A loaded model. Its subclasses differ in which thread runs the steps."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        """Loads `model`, a hub name or a folder. The options are the fields of `EngineConfig`."""
        options["model"] = model
        options = {name: _as_text(value) for name, value in options.items()}
        if isinstance(modules := options.get("lora_modules"), Mapping):
            options["lora_modules"] = {name: _as_text(path) for name, path in modules.items()}
        self.config = EngineConfig(**options)
        self.internals = Internals(self.config)

    @property
    def max_model_len(self) -> int:
        """The most tokens of prompt and reply in one request, which the KV pool may have cut."""
        return self.internals.inputs.max_model_len

    @property
    def vocab_size(self) -> int:
        """The number of token ids. A prompt's ids must be below it."""
        return self.internals.inputs.vocab_size

    @property
    def default_params(self) -> SamplingParams:
        """The parameters that the model's generation_config.json asks for."""
        return self.internals.inputs.default_params

    def stats(self) -> EngineStats:
        """Returns what the engine has done since it started."""
        return self.internals.stats()

    def _prompts_call(
        self, prompts: Prompt | Sequence[Prompt], params: Params, lora: LoraChoices
    ) -> ParentRequest:
        encoded = self.internals.inputs.encode_all(prompts)
        return self._call(encoded, *self._for_each_prompt(len(encoded), params, lora))

    def _chats_call(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params,
        options: ChatOptions,
        lora: LoraChoices,
    ) -> ParentRequest:
        conversations = as_batch(messages, list) or [messages]
        all_params, adapters = self._for_each_prompt(len(conversations), params, lora)
        prompts = [
            self.internals.chats.encode(conversation, options_for(options, own, adapter))
            for conversation, own, adapter in zip(conversations, all_params, adapters, strict=True)
        ]
        return self._call(prompts, all_params, adapters)

    def _stream_call(
        self, prompt: Any, params: SamplingParams | None, options: ChatOptions, lora: LoraChoice
    ) -> ParentRequest:
        adapter = self.internals.adapters.find(lora)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            encoded = self.internals.chats.encode(prompt, options_for(options, params, adapter))
        elif options.tools or options.variables or options.tool_choice.mode == "required":
            message = "tools and chat_template_kwargs go with messages, and not with a plain prompt"
            raise InvalidInputError(message, "prompt")
        else:
            encoded = self.internals.inputs.encode(prompt)
        return self._call([encoded], [params], [adapter])

    def _for_each_prompt(
        self, count: int, params: Params, lora: LoraChoices
    ) -> tuple[list[Any], list[Adapter | None]]:
        all_params = for_each_prompt("params", params, count)
        adapters = self.internals.adapters
        if lora is None:
            return all_params, [adapters.default] * count
        return all_params, adapters.find_each(for_each_prompt("lora_request", lora, count))

    def _call(
        self, prompts: list[EncodedPrompt], params: list[Any], adapters: list[Adapter | None]
    ) -> ParentRequest:
        call = list(map(Submission, prompts, params, adapters))
        return ParentRequest(call, self.internals.inputs.requests(call))


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
