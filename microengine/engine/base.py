"""What `Engine` and `AsyncEngine` share: loading, and making requests of a call's arguments."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..chat.encoder import ChatOptions
from ..chat.tools import read_choice, read_tools
from ..config import DEFAULT_MODEL, EngineConfig, checked
from ..errors import InvalidInputError
from ..outputs import CompletionOutput, EngineStats, RequestOutput, join_deltas
from ..sampling.params import SamplingParams
from .core import EngineCore
from .inputs import Conversation, EncodedPrompt, Prompt
from .recipe import Recipe
from .request import Request

Params = SamplingParams | Sequence[SamplingParams] | None
Tools = Sequence[Mapping[str, Any]] | None
GivenChoice = str | Mapping[str, Any]
Variables = Mapping[str, Any] | None


def chat_options(tools: Tools, tool_choice: GivenChoice, variables: Variables) -> ChatOptions:
    """Checks the keywords that go with messages."""
    return ChatOptions(
        tools=read_tools(tools),
        tool_choice=read_choice(tool_choice),
        variables=checked("chat_template_kwargs", variables or {}, dict[str, Any]),
    )


class Job:
    """A prompt whose whole replies are wanted, and their deltas so far."""

    def __init__(self, prompt: EncodedPrompt, requests: list[Request]) -> None:
        self._prompt = prompt
        self.requests = requests
        self.deltas: list[list[CompletionOutput]] = [[] for _ in self.requests]  # for each choice

    def result(self) -> RequestOutput:
        outputs = [join_deltas(deltas) for deltas in self.deltas]
        return RequestOutput(
            prompt=self._prompt.text,
            prompt_token_ids=list(self._prompt.token_ids),
            prompt_logprobs=outputs[0].prompt_logprobs,
            outputs=outputs,
        )


class BaseEngine:
    """A loaded model. Its subclasses differ in which thread runs the steps."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        """Loads `model`, a hub name or a folder. The options are the fields of `EngineConfig`."""
        options["model"] = model
        for name, value in options.items():
            if isinstance(value, os.PathLike):
                options[name] = os.fspath(value)
        self.config = EngineConfig(**options)
        self._core = EngineCore(self.config)

    @property
    def max_model_len(self) -> int:
        """The most tokens of prompt and reply in one request, which the KV pool may have cut."""
        return self._core.inputs.max_model_len

    @property
    def vocab_size(self) -> int:
        """The number of token ids. A prompt's ids must be below it."""
        return self._core.inputs.vocab_size

    @property
    def default_params(self) -> SamplingParams:
        """The parameters that the model's generation_config.json asks for."""
        return self._core.inputs.default_params

    def stats(self) -> EngineStats:
        """Returns what the engine has done since it started."""
        return self._core.stats()

    def _prompt_jobs(self, prompts: Prompt | Sequence[Prompt], params: Params) -> list[Job]:
        return self._jobs(self._core.inputs.encode_all(prompts), params)

    def _chat_jobs(
        self, messages: Conversation | Sequence[Conversation], params: Params, options: ChatOptions
    ) -> list[Job]:
        conversations: Sequence[Any] = messages
        if not _is_list_of(messages, list, tuple):
            conversations = [messages]
        encode = self._core.inputs.encode_chat
        return self._jobs(
            [EncodedPrompt(None, encode(each, options)) for each in conversations], params
        )

    def _jobs(self, prompts: Sequence[EncodedPrompt], params: Any) -> list[Job]:
        if not isinstance(params, list | tuple):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            message = f"params has {len(params)} entries for {len(prompts)} prompts"
            raise InvalidInputError(message, "params")
        recipes: dict[int, Recipe] = {}
        return [
            Job(prompt, self._core.inputs.requests(prompt.token_ids, own, recipes=recipes))
            for prompt, own in zip(prompts, params, strict=True)
        ]

    def _stream_requests(
        self, prompt: Any, params: SamplingParams | None, options: ChatOptions
    ) -> list[Request]:
        inputs = self._core.inputs
        if _is_list_of(prompt, Mapping):
            return inputs.requests(inputs.encode_chat(prompt, options), params)
        if options.tools or options.variables or options.tool_choice.mode == "required":
            message = "tools and chat_template_kwargs go with messages, and not with a plain prompt"
            raise InvalidInputError(message, "prompt")
        return inputs.requests(inputs.encode(prompt), params)


def _is_list_of(value: object, *kinds: type) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kinds)
