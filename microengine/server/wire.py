"""Reads and writes JSON, server-sent events and errors.

This module imports no torch, so that a proxy can use it.
"""

import codecs
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..errors import InvalidInputError
from .errors import Failure, failure_of
from .limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH

Json = dict[str, Any]

END_OF_STREAM = b"data: [DONE]\n\n"

_ID_BYTES = 12
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{['))
_MOST_PIECES = 4 * MAX_JSON_CONTAINERS  # what lies beyond them is counted whole
_TOO_DEEP = f"JSON may be nested at most {MAX_JSON_DEPTH} deep"


def decode_body(content: bytes) -> Any:
    """Parses a request's body, unless its objects and arrays would take too much memory."""
    if _count_brackets(content) > MAX_JSON_CONTAINERS:
        # Without escapes, every other piece between quotes is a string, whose brackets are text.
        plain = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
        outside = b"".join(plain.replace(b'""', b"").split(b'"', _MOST_PIECES)[::2])
        if len(outside) > MAX_JSON_CONTAINERS:
            message = f"a body may hold at most {MAX_JSON_CONTAINERS} JSON objects and arrays"
            raise InvalidInputError(message)
    return decode_json(content)


def _count_brackets(content: bytes) -> int:
    return content.count(b"{") + content.count(b"[")


def decode_json(content: bytes | str) -> Any:
    """Parses a client's JSON, and refuses any that is nested too deeply."""
    if isinstance(content, bytes):
        content = content.removeprefix(codecs.BOM_UTF8)
    try:
        value = msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInputError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidInputError(_TOO_DEEP) from None

    may_be_deep = isinstance(content, str) or _count_brackets(content) > MAX_JSON_DEPTH
    if may_be_deep and _is_too_deep(value):
        raise InvalidInputError(_TOO_DEEP)
    return value


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        children: list[object] = []
        for item in level:
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list):
                children.extend(item)
        level = [child for child in children if isinstance(child, list | dict)]
        if not level:
            return False
    return True


def json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def json_pieces(value: object, depth: int) -> Iterator[bytes | memoryview]:
    """Encodes a value in pieces. What is `msgspec.Raw` within `depth` levels is not copied."""
    if isinstance(value, msgspec.Raw):
        yield memoryview(value)
    elif depth and value and isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + msgspec.json.encode(key) + b":"
            yield from json_pieces(item, depth - 1)
        yield b"}"
    elif depth and value and isinstance(value, list):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from json_pieces(item, depth - 1)
        yield b"]"
    else:
        yield msgspec.json.encode(value)


def data_event(content: Json) -> bytes:
    """Encodes one server-sent event."""
    return b"data: %b\n\n" % msgspec.json.encode(content)


def named_event(content: Json) -> bytes:
    """Encodes a server-sent event that is named after its `type`."""
    return f"event: {content['type']}\n".encode() + data_event(content)


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(_ID_BYTES)}"


def error_body(failure: Failure) -> Json:
    """Puts a failure in OpenAI's envelope, which the server's own routes use too."""
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    details = {
        "message": failure.message,
        "type": kind,
        "param": failure.param,
        "code": failure.code,
    }
    return {"error": details}


def error_response(error: Exception, body: Callable[[Failure], Json] = error_body) -> Response:
    failure = failure_of(error)
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
    return json_response(body(failure), failure.status, headers)


def error_event(error: Exception) -> bytes:
    """Encodes an error that comes after a stream's status has been sent."""
    return data_event(error_body(failure_of(error)))
