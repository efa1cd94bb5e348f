"""The OpenAI request bodies, and the limits on them."""

import reprlib
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from ..config import checked, fields, reject_unknown
from ..errors import InvalidInputError
from ..sampling.params import SamplingParams

Json = dict[str, Any]

MAX_DEPTH = 64
MAX_CHOICES = 1024  # prompts times n
_MAX_COUNTS = {"n": 128, "stop": 64, "bad_words": 1024, "stop_token_ids": 1024, "tools": 512}
_MAX_BYTES = {"stop": 1 << 14, "bad_words": 1 << 16} | dict.fromkeys(
    ["structured_outputs", "tools"], 1 << 19
)

_HARMLESS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "request_id",
}

# Options of OpenAI's and vLLM's that are not supported, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "reasoning_effort": (),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "truncate_prompt_tokens": (),
    "chat_template": (),
}
_GUIDED = {
    f"guided_{name}": name for name in ("json", "regex", "choice", "grammar")
}  # vLLM's older names


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Function(msgspec.Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class Schema(msgspec.Struct):
    schema: Json


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None


class GenerationBody(Body, kw_only=True):
    """`sampling` holds the fields that are named as in `SamplingParams`, which checks them."""

    sampling: Json
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    def __post_init__(self) -> None:
        if self.stream_options is not None and not self.stream:
            raise InvalidInputError("stream_options needs stream to be true", "stream_options")
        form = self.response_format
        if form is not None and form.type == "json_object":
            self.constrain({"json_object": True}, "response_format")
        elif form is not None and form.type == "json_schema":
            if form.json_schema is None:
                raise InvalidInputError(
                    "response_format needs json_schema.schema", "response_format"
                )
            self.constrain({"json": form.json_schema.schema}, "response_format")

    def constrain(self, form: Json, param: str) -> None:
        if "structured_outputs" in self.sampling:
            raise InvalidInputError(
                f"{param} sets the reply's form, and so does another field", param
            )
        self.sampling["structured_outputs"] = form


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    echo: bool = False
    add_special_tokens: bool = True


class ChatBody(GenerationBody, kw_only=True):
    messages: list[Any]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=100)] | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise InvalidInputError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.logprobs:
            self.sampling["logprobs"] = self.top_logprobs or 0
        if self.max_completion_tokens is not None:
            self.sampling["max_tokens"] = self.max_completion_tokens


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Any] | None = None
    tools: list[Tool] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def decode_json(content: bytes | str) -> Any:
    try:
        value = msgspec.json.decode(
            content.removeprefix(b"\xef\xbb\xbf") if isinstance(content, bytes) else content
        )
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInputError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidInputError(f"JSON may be nested at most {MAX_DEPTH} deep") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, list | dict)]
        if not level:
            return value
        level = [
            child for item in level for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise InvalidInputError(f"JSON may be nested at most {MAX_DEPTH} deep")


def _check_limits(given: Json) -> None:
    for name, limit in _MAX_COUNTS.items():
        value = given.get(name)
        count = (
            len(value)
            if isinstance(value, list)
            else value
            if name == "n" and isinstance(value, int)
            else 0
        )
        if count > limit:
            raise InvalidInputError(
                f"{name} is limited to {limit}, got {reprlib.repr(count)}", name
            )
    for name, limit in _MAX_BYTES.items():
        if name in given and (size := len(msgspec.json.encode(given[name]))) > limit:
            raise InvalidInputError(f"{name} is limited to {limit} bytes of JSON, got {size}", name)


B = TypeVar("B", bound=Body)


def parse_body(raw: Any, kind: type[B]) -> B:
    if not isinstance(raw, dict):
        raise InvalidInputError(f"the body must be a JSON object, got {reprlib.repr(raw)}")
    given = {
        name: value for name, value in raw.items() if value is not None and name not in _HARMLESS
    }
    for name, neutral in _UNSUPPORTED.items():
        if name in given and (value := given.pop(name)) not in neutral:
            raise InvalidInputError(f"{name}={reprlib.repr(value)} is not supported", name)
    _check_limits(given)

    generates = issubclass(kind, GenerationBody)
    own = {field.name: field for field in fields(kind) if field.name != "sampling"}
    reject_unknown(given, {*own, *SamplingParams.__struct_fields__, *_GUIDED} if generates else own)
    for name, field in own.items():
        if field.required and name not in given:
            raise InvalidInputError(f"{name} is required", name)
    values = {
        name: checked(name, given.pop(name), field.type)
        for name, field in own.items()
        if name in given
    }
    if generates:
        values["sampling"] = given
    body = kind(**values)
    if isinstance(body, GenerationBody):
        for name in _GUIDED.keys() & given.keys():
            body.constrain({_GUIDED[name]: given.pop(name)}, name)
        _check_limits(body.sampling)
    return body
