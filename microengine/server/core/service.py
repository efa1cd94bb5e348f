"""Checks a spec, and makes a generation of it."""

import functools
import reprlib
from collections.abc import Callable, Sequence

from ...engine.courier import Observer
from ...engine.inputs import EncodedPrompt
from ...engine.request import Request
from ...engine.serving import ServingEngine
from ...errors import ContextLengthError, InvalidInputError
from ...sampling.grammar import JSON_LAYOUT
from ...sampling.params import SamplingParams
from ...text.reply_parser import ReplyParser, Thinking
from ...text.tools import call_grammar
from ..errors import UnknownModelError
from ..limits import MAX_CHOICES, check_limits
from .generation import Generation
from .specs import ChatSpec, CompletionSpec, Sampling, Tool, ToolChoice, constrained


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
    ) -> None:
        """`sampling_defaults` holds options for the specs that leave them out.

        `observer` sees every delta of every generation.
        """
        self.model_name = model_name
        self.inputs = engine.inputs
        self._engine = engine
        self._sampling_defaults = sampling_defaults or {}
        self._observer = observer

    def check_model(self, name: str | None) -> None:
        """Refuses a call that names another model. A call may also name none."""
        if name not in (None, self.model_name):
            message = f"model {reprlib.repr(name)} is not served here; use {self.model_name!r}"
            raise UnknownModelError(message, "model")

    def complete(self, spec: CompletionSpec) -> Generation:
        check_limits(spec.sampling)
        _check_prompt_count(spec.prompts)
        prompts = self.inputs.encode_all(spec.prompts, add_special_tokens=spec.add_special_tokens)

        default_max_tokens = spec.default_max_tokens
        min_tokens = spec.sampling.get("min_tokens")
        if isinstance(min_tokens, int):
            default_max_tokens = max(default_max_tokens, min_tokens)

        requests = self._requests(prompts, spec.sampling, default_max_tokens, param="prompt")
        return self._generation(prompts, requests, new_parser=None)

    def chat(self, spec: ChatSpec) -> Generation:
        check_limits(spec.sampling)
        token_ids = self.inputs.encode_chat(spec.prompt.messages, spec.prompt.template_options())
        prompts = [EncodedPrompt(text=None, token_ids=token_ids)]

        tools = _callable_tools(spec)
        sampling = _with_call_grammar(spec.sampling, tools, spec.tool_choice)
        new_parser = functools.partial(
            ReplyParser,
            thinking=self._thinking(spec, token_ids),
            tool_names=[tool.name for tool in tools],
        )

        requests = self._requests(prompts, sampling, default_max_tokens=None, param="messages")
        return self._generation(prompts, requests, new_parser)

    def _thinking(self, spec: ChatSpec, prompt_token_ids: list[int]) -> Thinking:
        # A reply of a set form is the answer from its first token, and so is one that continues
        # a message.
        has_set_form = "structured_outputs" in spec.sampling or spec.tool_choice.mode == "required"
        if has_set_form or spec.prompt.continue_final_message:
            return "never"
        return self.inputs.chat.thinking(prompt_token_ids)

    def _requests(
        self,
        prompts: Sequence[EncodedPrompt],
        sampling: Sampling,
        default_max_tokens: int | None,
        param: str,
    ) -> list[Request]:
        """Makes a request for each choice of each prompt. `param` names the prompts in errors."""
        options = {"max_tokens": default_max_tokens, **self._sampling_defaults, **sampling}
        params = self.inputs.default_params.replace(**options)

        num_choices = len(prompts) * params.n
        if num_choices > MAX_CHOICES:
            message = f"prompts times n is limited to {MAX_CHOICES}, got {num_choices}"
            raise InvalidInputError(message, "n")

        requests = []
        for prompt in prompts:
            requests += self.inputs.requests(prompt.token_ids, params, param)

        # A default is cut to fit the context, but a length that was asked for has to fit.
        if "max_tokens" in sampling:
            self._check_reply_fits(prompts, params)
        return requests

    def _check_reply_fits(self, prompts: Sequence[EncodedPrompt], params: SamplingParams) -> None:
        longest = max(len(prompt.token_ids) for prompt in prompts)
        limit = self.inputs.max_model_len
        if longest + (params.max_tokens or 0) > limit:
            raise ContextLengthError(
                f"the prompt has {longest} tokens and max_tokens is {params.max_tokens}, "
                f"but together they must fit in max_model_len={limit}",
                "max_tokens",
            )

    def _generation(
        self,
        prompts: Sequence[EncodedPrompt],
        requests: Sequence[Request],
        new_parser: Callable[[], ReplyParser] | None,
    ) -> Generation:
        return Generation(self._engine, prompts, requests, new_parser, self._observer)


def _check_prompt_count(prompts: str | Sequence[object]) -> None:
    """Refuses too many prompts before time is spent on tokenising them."""
    is_one_prompt = isinstance(prompts, str) or isinstance(prompts[0], int)
    if not is_one_prompt and len(prompts) > MAX_CHOICES:
        message = f"prompt is limited to {MAX_CHOICES} prompts, got {len(prompts)}"
        raise InvalidInputError(message, "prompt")


def _callable_tools(spec: ChatSpec) -> Sequence[Tool]:
    """Returns the tools that the reply may call. The prompt lists the others too."""
    choice = spec.tool_choice
    if choice.mode == "none":
        return ()

    tools = spec.prompt.tools
    if choice.name is not None:
        tools = [tool for tool in tools if tool.name == choice.name]

    if choice.mode == "required" and not tools:
        raise InvalidInputError("tool_choice asks for a tool that is not in tools", "tool_choice")
    if choice.mode == "auto" and tools and "structured_outputs" in spec.sampling:
        message = "tools cannot be called in a reply of a set form: set tool_choice to none"
        raise InvalidInputError(message, "tools")
    return tools


def _with_call_grammar(sampling: Sampling, tools: Sequence[Tool], choice: ToolChoice) -> Sampling:
    """Adds a grammar of calls to the options, unless the model may call as it likes."""
    required = choice.mode == "required"
    needs_grammar = required or not choice.parallel or any(tool.strict for tool in tools)
    if not tools or not needs_grammar:
        return sampling

    grammar = call_grammar(
        [tool.for_template()["function"] for tool in tools],
        required=required,
        several=choice.parallel and choice.name is None,
        json_layout=JSON_LAYOUT,
    )
    return constrained(sampling, {"grammar": grammar}, "tool_choice")
