"""Turns request bodies into calls. It knows nothing of HTTP, so batch files use it too."""

import functools
import reprlib
from collections.abc import Sequence
from typing import Any

import msgspec

from ..config import token_ids
from ..engine.request import Request
from ..engine.thread import Driver
from ..errors import ContextLengthError, InvalidInputError
from ..sampling.grammar import JSON_LAYOUT
from ..text.chat import ChatOptions
from ..text.reply_parser import ReplyParser
from ..text.tools import call_grammar
from .call import Call
from .choices import ChatWriter, CompletionWriter
from .protocol import (
    MAX_CHOICES,
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    Json,
    TokenizeBody,
    Tool,
    parse_body,
)
from .wire import UnknownModelError

_COMPLETION_MAX_TOKENS = 16


def _chat_options(body: ChatBody | TokenizeBody) -> ChatOptions:
    tools = []
    for tool in body.tools:
        function = msgspec.structs.asdict(tool.function).items()
        tools.append(
            {
                "type": "function",
                "function": {k: v for k, v in function if v is not None and k != "strict"},
            }
        )
    reply_starts = body.add_generation_prompt and not body.continue_final_message
    return ChatOptions(tools, body.chat_template_kwargs, reply_starts, body.continue_final_message)


def _callable_tools(body: ChatBody) -> list[str]:
    """The names that the reply may call. Sets the grammar that holds it to them, if one is needed."""
    choice, tools = body.tool_choice, body.tools
    if isinstance(choice, Tool):
        tools = [tool for tool in tools if tool.function.name == choice.function.name]
    required = choice not in ("none", "auto")
    if required and not tools:
        raise InvalidInputError("tool_choice asks for a tool that is not in tools", "tool_choice")
    if choice == "none" or not tools:
        return []
    if choice == "auto" and "structured_outputs" in body.sampling:
        raise InvalidInputError(
            "tools cannot be called in a reply of a set form: set tool_choice to none", "tools"
        )
    if required or not body.parallel_tool_calls or any(tool.function.strict for tool in tools):
        functions = [msgspec.structs.asdict(tool.function) for tool in tools]
        several = body.parallel_tool_calls and not isinstance(choice, Tool)
        grammar = call_grammar(
            functions, required=required, several=several, json_layout=JSON_LAYOUT
        )
        body.constrain({"grammar": grammar}, "tool_choice")
    return [tool.function.name for tool in tools]


class Api:
    """Its methods check everything and may take a while, so call them off the event loop."""

    def __init__(self, driver: Driver, model: str, defaults: Json | None = None) -> None:
        """`defaults` holds sampling options for the bodies that leave them out."""
        self.driver, self.model, self.inputs, self._defaults = (
            driver,
            model,
            driver.core.inputs,
            defaults or {},
        )

    def completion(self, raw: Any) -> Call:
        body = parse_body(raw, CompletionBody)
        self._check_model(body)
        if (
            isinstance(body.prompt, list)
            and not isinstance(body.prompt[0], int)
            and len(body.prompt) > MAX_CHOICES
        ):
            raise InvalidInputError(
                f"prompt is limited to {MAX_CHOICES} prompts, got {len(body.prompt)}", "prompt"
            )
        prompts = self.inputs.encode_all(body.prompt, add_special_tokens=body.add_special_tokens)
        if body.echo and "logprobs" in body.sampling:
            body.sampling["prompt_logprobs"] = body.sampling["logprobs"]
        requests = self._requests(
            body, [ids for _, ids in prompts], _COMPLETION_MAX_TOKENS, "prompt"
        )
        tokenizer, n = self.inputs.tokenizer, len(requests) // len(prompts)
        echoes = [
            (text or tokenizer.decode(ids), ids[0]) if body.echo else None for text, ids in prompts
        ]
        writers = [
            CompletionWriter(index, tokenizer, body.stream, echoes[index // n])
            for index in range(len(requests))
        ]
        return Call(self.driver, self.model, body, requests, writers)

    def chat(self, raw: Any) -> Call:
        body = parse_body(raw, ChatBody)
        self._check_model(body)
        ids = self.inputs.encode_chat(body.messages, _chat_options(body))
        # A reply of a set form is the answer from its first token, and so is one that continues a message.
        answers_at_once = "structured_outputs" in body.sampling or body.tool_choice not in (
            "none",
            "auto",
        )
        thinking = (
            "never"
            if answers_at_once or body.continue_final_message
            else self.inputs.chat.thinking(ids)
        )
        new_parser = functools.partial(ReplyParser, thinking, _callable_tools(body))
        requests = self._requests(body, [ids], None, "messages")
        writers = [
            ChatWriter(index, self.inputs.tokenizer, body.stream, new_parser())
            for index in range(len(requests))
        ]
        return Call(self.driver, self.model, body, requests, writers)

    def tokenize(self, raw: Any) -> Json:
        body = parse_body(raw, TokenizeBody)
        self._check_model(body)
        if body.prompt is not None and body.messages is None:
            ids = self.inputs.tokenizer.encode(
                body.prompt, add_special_tokens=body.add_special_tokens
            )
        elif body.messages is not None and body.prompt is None:
            ids = self.inputs.chat.encode(body.messages, _chat_options(body))
        else:
            raise InvalidInputError("give either prompt or messages", "prompt")
        return {"count": len(ids), "max_model_len": self.inputs.max_model_len, "tokens": ids}

    def detokenize(self, raw: Any) -> Json:
        body = parse_body(raw, DetokenizeBody)
        self._check_model(body)
        return {
            "prompt": self.inputs.tokenizer.decode(
                token_ids(body.tokens, self.inputs.vocab_size, "tokens")
            )
        }

    def _check_model(self, body: Body) -> None:
        if body.model not in (None, self.model):
            raise UnknownModelError(
                f"model {reprlib.repr(body.model)} is not served here; use {self.model!r}", "model"
            )

    def _requests(
        self,
        body: GenerationBody,
        prompts: Sequence[list[int]],
        default_max_tokens: int | None,
        param: str,
    ) -> list[Request]:
        if "max_tokens" not in body.sampling and isinstance(
            least := body.sampling.get("min_tokens"), int
        ):
            default_max_tokens = default_max_tokens and max(default_max_tokens, least)
        params = self.inputs.default_params.replace(
            **{"max_tokens": default_max_tokens} | self._defaults | body.sampling
        )
        if len(prompts) * params.n > MAX_CHOICES:
            raise InvalidInputError(
                f"prompts times n is limited to {MAX_CHOICES}, got {len(prompts) * params.n}", "n"
            )
        requests = [
            request for ids in prompts for request in self.inputs.requests(ids, params, param)
        ]
        longest, limit = max(map(len, prompts)), self.inputs.max_model_len
        if "max_tokens" in body.sampling and longest + (params.max_tokens or 0) > limit:
            raise ContextLengthError(
                f"the prompt has {longest} tokens and max_tokens is {params.max_tokens}, "
                f"but together they must fit in max_model_len={limit}",
                "max_tokens",
            )
        return requests
