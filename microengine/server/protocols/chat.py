"""OpenAI's chat API: `POST /v1/chat/completions`."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, field

from ...chat.encoder import ChatOptions
from ...chat.tools import read_choice, read_tools
from ...errors import InvalidInputError
from ...outputs import TokenLogprob, ToolCall
from ...text.tokenizer import Tokenizer
from ..reply import Reply
from ..service.events import Event
from ..service.service import Service
from ..service.specs import ChatSpec
from ..wire import Json, new_id
from .body import parse_body
from .openai_body import UNSUPPORTED, GenerationBody
from .openai_reply import Namer, OpenAIReply, PromptLogprobsField, floored, namer_for


class ChatBody(GenerationBody, kw_only=True):
    unsupported: ClassVar = UNSUPPORTED | {"echo": (False,)}

    messages: list[Any]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=100)] | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    documents: list[Json] = field(default_factory=list)
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = field(default_factory=dict)


def handle(service: Service, raw: object) -> Reply:
    body = parse_body(raw, ChatBody)
    names = body.field_names()
    if body.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    spec = ChatSpec(
        model=body.model,
        messages=body.messages,
        options=_options(body),
        sampling=_sampling(body),
        streamed=body.stream,
        returns_ids=body.return_token_ids,
        kv_transfer=body.kv_transfer_params,
        keeps_last=body.truncate_prompt_tokens,
        field_names=names,
    )
    generation = service.chat(spec)

    tokenizer = service.inputs.tokenizer
    scores = PromptLogprobsField(tokenizer)
    name_of = namer_for(body, tokenizer)
    writers = [
        _ChoiceWriter(tokenizer, name_of, scores, body) for _ in range(generation.num_choices)
    ]
    opening = None
    if body.return_token_ids:
        opening = {"prompt_token_ids": list(generation.prompts[0].token_ids)}
    return OpenAIReply(
        generation,
        body,
        writers,
        model_name=generation.model_name,
        id_prefix="chatcmpl",
        object_name="chat.completion.chunk" if body.stream else "chat.completion",
        opening=opening,
    )


def _options(body: ChatBody) -> ChatOptions:
    return ChatOptions(
        tools=read_tools(body.tools),
        tool_choice=read_choice(body.tool_choice, parallel=body.parallel_tool_calls),
        documents=body.documents,
        variables=body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
    )


def _sampling(body: ChatBody) -> Json:
    sampling = body.sampling_options()
    if body.top_logprobs and not body.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs to be true", "top_logprobs")
    if body.logprobs:
        sampling["logprobs"] = body.top_logprobs or 0
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
    return sampling


class _ChoiceWriter:
    """Writes the events of one choice as a message, or in a stream as the deltas of one."""

    def __init__(
        self, tokenizer: Tokenizer, name_of: Namer, scores: PromptLogprobsField, body: ChatBody
    ) -> None:
        self._scores = scores
        self._tokenizer = tokenizer
        self._name_of = name_of
        self._streamed = body.stream
        self._shows_reasoning = body.include_reasoning
        self._message_key = "delta" if body.stream else "message"
        self._has_sent_role = False
        self._num_calls = 0

    def write(self, event: Event) -> Json:
        choice: Json = {
            "index": event.choice,
            "finish_reason": event.finish_reason,
            "stop_reason": event.stop_reason,
            self._message_key: self._message(event),
            "logprobs": None,
        }
        if event.token_ids is not None:
            choice["token_ids"] = event.token_ids
        if event.logprobs is not None:
            choice["logprobs"] = {"content": [self._drawn_token(each) for each in event.logprobs]}
        if event.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._scores.of(event.prompt_logprobs)
        return choice

    def _message(self, event: Event) -> Json:
        message: Json = {}
        if not self._has_sent_role:
            self._has_sent_role = True
            message["role"] = "assistant"

        message["content"] = event.text
        if not event.text and (event.reasoning or event.tool_calls):
            message["content"] = None

        if event.reasoning and self._shows_reasoning:
            # Clients differ on the name.
            message["reasoning"] = event.reasoning
            message["reasoning_content"] = event.reasoning
        if event.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in event.tool_calls]
        return message

    def _tool_call(self, call: ToolCall) -> Json:
        """Writes a call. In a stream, only its first part has the id and the name."""
        entry: Json = {"function": {"arguments": call.arguments}}
        if call.index == self._num_calls:
            self._num_calls += 1
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": new_id("call"), "type": "function", "function": function}
        if self._streamed:
            entry["index"] = call.index
        return entry

    def _drawn_token(self, entry: TokenLogprob) -> msgspec.Raw:
        """Encodes at once, since a long reply's entries would take gigabytes as objects."""
        top = [self._token(token_id, logprob) for token_id, logprob in entry.top_logprobs.items()]
        token = self._token(entry.token_id, entry.logprob) | {"top_logprobs": top}
        return msgspec.Raw(msgspec.json.encode(token))

    def _token(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._name_of(token_id),
            "logprob": floored(logprob),
            "bytes": list(self._tokenizer.token_bytes(token_id)),
        }
