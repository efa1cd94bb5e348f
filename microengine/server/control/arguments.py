"""What each control route takes, in its body or in its query. The names are vLLM's."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta
from starlette.datastructures import QueryParams

from ...errors import InvalidInputError
from ...options import checked, fields, reject_unknown

_Name = Annotated[str, Meta(min_length=1, max_length=1024)]
_Path = Annotated[str, Meta(min_length=1, max_length=4096)]

_LIST_FIELDS = ("tags",)  # which a query gives by repeating them


class Nothing(msgspec.Struct):
    pass


class LoadAdapter(msgspec.Struct):
    lora_name: _Name
    lora_path: _Path
    load_inplace: bool = False


class UnloadAdapter(msgspec.Struct):
    lora_name: _Name


class ReloadWeights(msgspec.Struct):
    weights_path: _Path


class Pause(msgspec.Struct):
    mode: Literal["abort", "wait", "keep"] = "abort"
    clear_cache: bool = True


class SleepOptions(msgspec.Struct):
    level: Literal[1, 2] = 1
    mode: Literal["abort", "wait"] = "abort"  # a reply cannot be kept without its KV cache


class WakeUp(msgspec.Struct):
    tags: list[str] | None = None


ArgumentsT = TypeVar("ArgumentsT", bound=msgspec.Struct)


def read_arguments(query: QueryParams, body: object, kind: type[ArgumentsT]) -> ArgumentsT:
    """Takes each argument from either place, so that none is ignored for being in the wrong one."""
    if not isinstance(body, dict):
        raise InvalidInputError("the body must be a JSON object")
    declared = {field.name: field for field in fields(kind)}
    for name in (*query, *body):
        if not declared:
            raise InvalidInputError(f"this route takes no arguments, got {name!r:.100}", name)
        reject_unknown([name], declared)

    values = {}
    for name, field in declared.items():
        given = _from_query(query.getlist(name), name, field.type)
        if body.get(name) is not None:
            given.append(body[name])
        if len(given) > 1:
            raise InvalidInputError(f"{name} is given twice", name)
        if given:
            values[name] = checked(name, given[0], field.type)
        elif field.required:
            raise InvalidInputError(f"{name} is required", name)
    return kind(**values)


def _from_query(texts: list[str], name: str, annotation: object) -> list[object]:
    """Returns the values that a query gives for one argument, where all of them are text."""
    if texts and name in _LIST_FIELDS:
        return [texts]
    return [_converted(text, annotation) for text in texts]


def _converted(text: str, annotation: object) -> object:
    try:
        return msgspec.convert(text, annotation, strict=False)
    except msgspec.ValidationError:
        return text  # for `checked` to refuse by name
