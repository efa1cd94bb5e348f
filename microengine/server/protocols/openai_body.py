"""Reads the fields that the bodies of OpenAI's completions and chat APIs have in common."""

import reprlib
from typing import Literal, TypeVar

import msgspec

from ...config import checked, fields, reject_unknown
from ...errors import InvalidInputError
from ...sampling.params import SamplingParams
from ..core.specs import Tool, constrained
from ..limits import check_limits
from ..wire import Json

# Fields that have no bearing on the reply.
_IGNORED = {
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

# vLLM's older names for the kinds of `structured_outputs`.
_GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class FunctionTool(msgspec.Struct):
    function: Tool
    type: Literal["function"] = "function"


class Schema(msgspec.Struct):
    schema: Json


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def form(self) -> Json:
        """Returns a format other than text as a value of `structured_outputs`."""
        if self.type == "json_object":
            return {"json_object": True}
        if self.json_schema is None:
            raise InvalidInputError("response_format needs json_schema.schema", "response_format")
        return {"json": self.json_schema.schema}


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None


class GenerationBody(Body, kw_only=True):
    """The body of a call that generates. It takes every sampling option as a field too."""

    sampling: Json  # not a field on the wire: the options that no other field here declares
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    def __post_init__(self) -> None:
        if self.stream_options is not None and not self.stream:
            raise InvalidInputError("stream_options needs stream to be true", "stream_options")

    def sampling_options(self) -> Json:
        """Returns the options under the names that `SamplingParams` has for them."""
        options = {name: value for name, value in self.sampling.items() if name not in _GUIDED}
        if self.response_format is not None and self.response_format.type != "text":
            options = constrained(options, self.response_format.form(), "response_format")
        for name, kind in _GUIDED.items():
            if name in self.sampling:
                options = constrained(options, {kind: self.sampling[name]}, name)
        return options


BodyT = TypeVar("BodyT", bound=Body)


def parse_body(raw: object, body_type: type[BodyT]) -> BodyT:
    """Checks decoded JSON field by field, so that an error names the field at fault."""
    given = _meaningful_fields(raw)
    check_limits(given)

    generates = issubclass(body_type, GenerationBody)
    declared = {field.name: field for field in fields(body_type) if field.name != "sampling"}
    known = list(declared)
    if generates:
        known += [*SamplingParams.__struct_fields__, *_GUIDED]
    reject_unknown(given, set(known))

    for name, field in declared.items():
        if field.required and name not in given:
            raise InvalidInputError(f"{name} is required", name)

    values = {}
    for name, field in declared.items():
        if name in given:
            values[name] = checked(name, given[name], field.type)
    if generates:
        values["sampling"] = {name: given[name] for name in given if name not in declared}
    return body_type(**values)


def _meaningful_fields(raw: object) -> Json:
    """Drops the fields that ask for nothing, and refuses those that ask for what is not here."""
    if not isinstance(raw, dict):
        raise InvalidInputError(f"the body must be a JSON object, got {reprlib.repr(raw)}")

    given = {}
    for name, value in raw.items():
        if value is None or name in _IGNORED:
            continue
        if name not in _UNSUPPORTED:
            given[name] = value
        elif value not in _UNSUPPORTED[name]:
            raise InvalidInputError(f"{name}={reprlib.repr(value)} is not supported", name)
    return given
