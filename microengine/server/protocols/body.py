"""Checks a body field by field, so that an error names the field at fault."""

import reprlib
from collections.abc import Collection, Mapping
from typing import ClassVar, Literal, TypeVar

import msgspec

from ...errors import InvalidInputError
from ...options import checked, fields, reject_unknown
from ..limits import MAX_FIELDS, check_limits
from ..wire import Json

# The options that every protocol takes under these names, beside its own.
EXTRA_SAMPLING = (
    *("top_k", "seed", "priority", "cache_salt", "thinking_token_budget", "repetition_detection"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("dry_sequence_breakers", "no_repeat_ngram_size", "prediction"),
)
_LEAST_TOP_P = 1e-30  # keeps the best token alone, which is what clients mean by 0


class Body(msgspec.Struct, kw_only=True):
    """A subclass declares the fields that it reads, and says here what becomes of the others."""

    # These have no bearing on the reply, or are only hints. None stands for any unknown field.
    ignored: ClassVar[Collection[str] | None] = ()
    # These ask for what is not here, unless they have one of the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Other servers' names for the fields.
    aliases: ClassVar[Mapping[str, str]] = {}
    # These are gathered in `sampling`, which is not a field on the wire.
    sampling_names: ClassVar[Collection[str]] = ()

    model: str | None = None
    sampling: Json = {}


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Prediction(msgspec.Struct):
    """OpenAI's form of a predicted output."""

    type: Literal["content"]
    content: str | list[_TextPart]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


BodyT = TypeVar("BodyT", bound=Body)


def parse_body(raw: object, body_type: type[BodyT]) -> BodyT:
    given = _meaningful_fields(raw, body_type)
    check_limits(given)

    declared = {field.name: field for field in fields(body_type) if field.name != "sampling"}
    if body_type.ignored is not None:
        reject_unknown(given, {*declared, *body_type.sampling_names})
    for name, field in declared.items():
        if field.required and name not in given:
            raise InvalidInputError(f"{name} is required", name)

    values = {
        name: checked(name, given[name], declared[name].type) for name in declared if name in given
    }
    undeclared = [name for name in given if name not in declared]
    sampling = {name: given[name] for name in undeclared if name in body_type.sampling_names}
    if sampling.get("top_p") == 0 and sampling["top_p"] is not False:
        sampling["top_p"] = _LEAST_TOP_P
    if sampling.get("max_tokens") == -1:  # llama.cpp's way to ask for no limit
        sampling["max_tokens"] = None
    if sampling.get("stop") == "":
        del sampling["stop"]
    if isinstance(sampling.get("stop"), list):
        sampling["stop"] = [text for text in sampling["stop"] if text != ""]
    if isinstance(sampling.get("prediction"), dict):
        sampling["prediction"] = checked("prediction", sampling["prediction"], _Prediction).text
    return body_type(**values, sampling=sampling)


def _meaningful_fields(raw: object, body_type: type[Body]) -> Json:
    """Drops the fields that ask for nothing, and refuses those that ask for what is not here."""
    if not isinstance(raw, dict):
        raise InvalidInputError(f"the body must be a JSON object, got {reprlib.repr(raw)}")
    if len(raw) > MAX_FIELDS:
        raise InvalidInputError(f"a body is limited to {MAX_FIELDS} fields, got {len(raw)}")

    given = {}
    for name, value in raw.items():
        if value is None or name in (body_type.ignored or ()):
            continue
        if ours := body_type.aliases.get(name):
            if value is not False and raw.get(ours) in (None, False):
                given[ours] = value
        elif name not in body_type.unsupported:
            given.setdefault(name, value)
        elif value not in body_type.unsupported[name]:
            raise InvalidInputError(f"{name}={reprlib.repr(value)} is not supported", name)
    return given


def kind_of(item: Json, field: str, kinds: Collection[str], default: str | None = None) -> str:
    """Returns an item's `type`, or refuses it by name if it is not one of these."""
    kind = item.get("type") or default
    if not isinstance(kind, str) or kind not in kinds:
        message = f"{field} has type {reprlib.repr(kind)}, which is not one of {', '.join(kinds)}"
        raise InvalidInputError(message, field)
    return kind


def past_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """Returns an entry of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Json:
    """Returns a tool as `read_tools` takes it."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict or None}}
