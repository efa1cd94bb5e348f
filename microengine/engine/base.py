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
from .adapters import Adapter, Adapters, LoraChoice, LoraChoices
from .control import Control
from .core import EngineCore
from .inputs import Conversation, EncodedPrompt, Prompt, Recipes, options_for
from .request import Request

Params = SamplingParams | Sequence[SamplingParams] | None
Tools = Sequence[Mapping[str, Any]] | None
GivenChoice = str | Mapping[str, Any]
Variables = Mapping[str, Any] | None
Settings = tuple[SamplingParams | None, Adapter | None]  # of one prompt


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
        options = {name: _as_text(value) for name, value in options.items()}
        if isinstance(modules := options.get("lora_modules"), Mapping):
            options["lora_modules"] = {name: _as_text(path) for name, path in modules.items()}
        self.config = EngineConfig(**options)
        self._core = EngineCore(self.config)
        self._control = Control(self._core)
        self._adapters = Adapters(
            self._control, self._core.inputs.tokenizer, not self.config.chat_template
        )
        try:
            self._load_adapters()
        except BaseException:
            self._core.close()
            raise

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

    def _load_adapters(self) -> None:
        if folder := self._core.checkpoint.lora_folder:
            self._adapters.load_default(folder)
        for name, path in (self.config.lora_modules or {}).items():
            self._adapters.load(name, path)

    def _prompt_jobs(
        self, prompts: Prompt | Sequence[Prompt], params: Params, lora: LoraChoices
    ) -> list[Job]:
        encoded = self._core.inputs.encode_all(prompts)
        return self._jobs(encoded, self._for_each_prompt(len(encoded), params, lora))

    def _chat_jobs(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params,
        options: ChatOptions,
        lora: LoraChoices,
    ) -> list[Job]:
        conversations: Sequence[Any] = messages
        if not _is_list_of(messages, list, tuple):
            conversations = [messages]
        settings = self._for_each_prompt(len(conversations), params, lora)
        prompts = []
        for conversation, (own, adapter) in zip(conversations, settings, strict=True):
            ids = self._core.inputs.encode_chat(conversation, options_for(options, own, adapter))
            prompts.append(EncodedPrompt(None, ids))
        return self._jobs(prompts, settings)

    def _for_each_prompt(self, count: int, params: Any, lora: LoraChoices) -> list[Settings]:
        if not isinstance(params, list | tuple):
            params = [params] * count
        if len(params) != count:
            message = f"params has {len(params)} entries for {count} prompts"
            raise InvalidInputError(message, "params")
        return list(zip(params, self._adapters.find_each(lora, count), strict=True))

    def _jobs(self, prompts: Sequence[EncodedPrompt], settings: Sequence[Settings]) -> list[Job]:
        inputs = self._core.inputs
        recipes: Recipes = {}
        return [
            Job(prompt, inputs.requests(prompt.token_ids, own, recipes=recipes, adapter=adapter))
            for prompt, (own, adapter) in zip(prompts, settings, strict=True)
        ]

    def _stream_requests(
        self, prompt: Any, params: SamplingParams | None, options: ChatOptions, lora: LoraChoice
    ) -> list[Request]:
        inputs = self._core.inputs
        adapter = self._adapters.find(lora)
        if _is_list_of(prompt, Mapping):
            token_ids = inputs.encode_chat(prompt, options_for(options, params, adapter))
        elif options.tools or options.variables or options.tool_choice.mode == "required":
            message = "tools and chat_template_kwargs go with messages, and not with a plain prompt"
            raise InvalidInputError(message, "prompt")
        else:
            token_ids = inputs.encode(prompt)
        return inputs.requests(token_ids, params, adapter=adapter)


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_list_of(value: object, *kinds: type) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kinds)
