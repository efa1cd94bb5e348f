"""The OpenAI request bodies."""

import reprlib
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from ..errors import InvalidInputError
from ..options import checked, fields, reject_unknown
from ..sampling.params import SamplingParams

_HARMLESS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
}

# Options of OpenAI's and vLLM's that are not supported, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "reasoning_effort": (),
    "chat_template_kwargs": ({},),
}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    """`sampling` holds the fields that are named as in `SamplingParams`, which checks them."""

    sampling: dict[str, Any]
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]


class ChatBody(Body, kw_only=True):
    messages: list[Any]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=100)] | None = None

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidInputError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.logprobs:
            self.sampling["logprobs"] = self.top_logprobs or 0
        if self.max_completion_tokens is not None:
            self.sampling["max_tokens"] = self.max_completion_tokens


B = TypeVar("B", bound=Body)


def parse_body(content: bytes, kind: type[B]) -> B:
    try:
        raw = msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInputError(f"the body must be a JSON object: {error}") from None
    given = {name: value for name, value in raw.items() if value is not None and name not in _HARMLESS}
    for name, neutral in _UNSUPPORTED.items():
        if name in given and (value := given.pop(name)) not in neutral:
            raise InvalidInputError(f"{name}={reprlib.repr(value)} is not supported", name)

    own = {field.name: field for field in fields(kind) if field.name != "sampling"}
    reject_unknown(given, {*own, *SamplingParams.__struct_fields__})
    for name, field in own.items():
        if field.required and name not in given:
            raise InvalidInputError(f"{name} is required", name)
    values = {name: checked(name, given.pop(name), field.type) for name, field in own.items() if name in given}
    body = kind(sampling=given, **values)
    if body.stream_options is not None and not body.stream:
        raise InvalidInputError("stream_options needs stream to be true", "stream_options")
    return body
