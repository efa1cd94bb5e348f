"""Checks a spec, and makes a generation of it."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ...api.arguments import as_batch
from ...api.chat_inputs import options_for
from ...api.dispatcher import Observer
from ...api.inputs import EncodedPrompt, Submission
from ...api.serving import ServingEngine
from ...core.sampling.params import SamplingParams
from ...errors import ContextLengthError, InvalidInputError
from ...kv_transfer.connector import RemoteConnector
from ...threads.cancellation import raise_if_cancelled
from ..limits import MAX_CHOICES, check_limits
from .cost import Cost
from .generation import Generation
from .models import ChosenModel, Models
from .specs import ChatSpec, CompletionSpec, FieldNames, Sampling


class Service:
    """A model as the protocols see it. It knows nothing of HTTP, so batch files use it too.

    `complete` and `chat` check everything, so that a call is refused before a status is sent.
    They may take a while: call them off the event loop.
    """

    def __init__(
        self,
        engine: ServingEngine,
        model_name: str,
        *,
        sampling_defaults: Sampling | None = None,
        observer: Observer | None = None,
        max_request_bytes: float = math.inf,
        connector: RemoteConnector | None = None,
    ) -> None:
        """`sampling_defaults` holds options for the specs that leave them out.

        `observer` sees every delta of every generation.
        """
        self.models = Models(model_name, engine.internals.adapters)
        self.inputs = engine.internals.inputs
        self._chats = engine.internals.chats
        self._engine = engine
        self._sampling_defaults = sampling_defaults or {}
        self._observer = observer
        self._connector = connector or RemoteConnector()
        self._max_request_bytes = max_request_bytes
        engine.internals.control.identity.track()

    def check_model(self, name: str | None) -> None:
        """Refuses a name that is not served, for a call that generates nothing."""
        self.models.choose(name)

    def complete(self, spec: CompletionSpec) -> Generation:
        model = self._ready_model(spec.model)
        default_max_tokens = spec.default_max_tokens
        min_tokens = spec.sampling.get("min_tokens")
        if isinstance(min_tokens, int):
            default_max_tokens = max(default_max_tokens, min_tokens)

        with _naming(spec.field_names):
            _check_prompt_count(spec.prompts)
            params = self._params(spec.sampling, default_max_tokens)
            given = spec.prompts
            if count := self._kept_tokens(spec, params):
                given = [self._ending(each, count, spec) for each in as_batch(given, str, list)]
            prompts = self.inputs.encode_all(given, add_special_tokens=spec.add_special_tokens)
            cost = self._admit([len(prompt.token_ids) for prompt in prompts], params, spec)
            return self._generation(model, prompts, params, cost, spec)

    def chat(self, spec: ChatSpec) -> Generation:
        model = self._ready_model(spec.model)
        with _naming(spec.field_names):
            check_limits({"tools": [tool.declaration for tool in spec.options.tools]})
            params = self._params(spec.sampling, spec.default_max_tokens)
            options = options_for(spec.options, params, model.adapter)
            chat = self._chats.tokenize(spec.messages, options, self._kept_tokens(spec, params))
            cost = self._admit([len(chat.token_ids)], params, spec)
            prompts = [self._chats.with_media(chat)]
            return self._generation(model, prompts, params, cost, spec)

    def chat_ids(self, spec: ChatSpec) -> list[int]:
        """Returns the prompt that `chat` would run."""
        adapter = self.models.choose(spec.model).adapter
        with _naming(spec.field_names):
            params = SamplingParams(structured_outputs=spec.sampling.get("structured_outputs"))
            options = options_for(spec.options, params, adapter)
            return self._chats.tokenize_any_length(spec.messages, options).token_ids

    def _kept_tokens(self, spec: ChatSpec | CompletionSpec, params: SamplingParams) -> int | None:
        if spec.keeps_last == -1:
            return max(1, self.inputs.max_model_len - (params.max_tokens or 1))
        return spec.keeps_last

    def _ending(self, prompt: Any, count: int, spec: CompletionSpec) -> Any:
        raise_if_cancelled()
        if isinstance(prompt, str):
            tokenizer = self.inputs.tokenizer
            prompt = tokenizer.encode(prompt, add_special_tokens=spec.add_special_tokens)
        return prompt[-count:] if isinstance(prompt, list) else prompt

    def _ready_model(self, name: str | None) -> ChosenModel:
        model = self.models.choose(name)
        if refusal := self._engine.core.refusal:
            raise refusal
        return model

    def _params(self, sampling: Sampling, default_max_tokens: int | None) -> SamplingParams:
        check_limits(sampling)
        options = {"max_tokens": default_max_tokens, **self._sampling_defaults, **sampling}
        defaults = self.inputs.default_params
        if isinstance(options["max_tokens"], int):  # the model's least length gives way
            options.setdefault(
                "min_tokens", max(0, min(defaults.min_tokens, options["max_tokens"]))
            )
        return defaults.replace(**options)

    def _admit(
        self, prompt_lengths: list[int], params: SamplingParams, spec: ChatSpec | CompletionSpec
    ) -> Cost:
        """Refuses a call that asks for too much, before its media or its grammar take any time."""
        num_choices = len(prompt_lengths) * params.n
        if num_choices > MAX_CHOICES:
            message = f"prompts times n is limited to {MAX_CHOICES}, got {num_choices}"
            raise InvalidInputError(message, "n")
        # A default is cut to fit the context, but a length that was asked for has to fit.
        if "max_tokens" in spec.sampling:
            self._check_reply_fits(max(prompt_lengths), params)

        has_tools = isinstance(spec, ChatSpec) and bool(spec.options.tools)
        return Cost(
            prompt_lengths,
            params,
            has_grammar=has_tools or params.structured_outputs is not None,
            streamed=spec.streamed,
            returns_ids=spec.returns_ids,
            max_num_seqs=self._engine.config.max_num_seqs,
            limit=self._max_request_bytes,
        )

    def _generation(
        self,
        model: ChosenModel,
        prompts: Sequence[EncodedPrompt],
        params: SamplingParams,
        cost: Cost,
        spec: ChatSpec | CompletionSpec,
    ) -> Generation:
        """Makes a request for each choice of each prompt."""
        param = "messages" if isinstance(spec, ChatSpec) else "prompt"
        call = [Submission(prompt, params, model.adapter) for prompt in prompts]
        generation = Generation(
            self._engine,
            prompts,
            self.inputs.requests(call, param),
            cost,
            self._observer,
            connector=self._connector,
            model_name=model.name,
            returns_ids=spec.returns_ids,
        )
        generation.set_transfer(spec.kv_transfer, streamed=spec.streamed)
        return generation

    def _check_reply_fits(self, longest: int, params: SamplingParams) -> None:
        limit = self.inputs.max_model_len
        if longest + (params.max_tokens or 0) > limit:
            raise ContextLengthError(
                f"the prompt has {longest} tokens and max_tokens is {params.max_tokens}, "
                f"but together they must fit in max_model_len={limit}",
                "max_tokens",
            )


@contextlib.contextmanager
def _naming(names: FieldNames) -> Iterator[None]:
    """Makes an error name the field that the client sent."""
    try:
        yield
    except InvalidInputError as error:
        ours = re.match(r"\w*", error.param or "")
        if not ours or ours.group() not in names:
            raise
        theirs = names[ours.group()]
        message = re.sub(rf"\b{ours.group()}\b(\[\d+\][\w.\[\]]*)?", theirs, str(error))
        raise type(error)(message, theirs) from None


def _check_prompt_count(prompts: str | Sequence[object]) -> None:
    """Refuses too many prompts before time is spent on tokenising them."""
    if len(as_batch(prompts, str, list)) > MAX_CHOICES:
        message = f"prompt is limited to {MAX_CHOICES} prompts, got {len(prompts)}"
        raise InvalidInputError(message, "prompt")
