"""The limits on what one call may ask for, whatever its protocol."""

import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec

from ..errors import InvalidInputError

MAX_JSON_DEPTH = 64
MAX_CHOICES = 1024  # prompts times n

MAX_JSON_CONTAINERS = 1 << 18  # objects and arrays, which cost far more than their bytes
MAX_FIELDS = 4096  # at the top of a body, known or not
MAX_PARTS = 1 << 16  # of content, in all the messages together
MAX_DETOKENIZED = 1 << 20  # ids, unless the context is longer

_LARGEST_VOCABULARY = 1 << 19
_MAX_COUNTS = {
    "n": 128,
    "stop": 64,
    "bad_words": 1024,
    "stop_token_ids": 1024,
    "allowed_token_ids": _LARGEST_VOCABULARY,
    "logit_bias": _LARGEST_VOCABULARY,
    "tools": 512,
    "messages": 1 << 15,
    "input": 1 << 15,
}

_KIB = 1024
_MAX_BYTES = {
    "cache_salt": 16 * _KIB,
    "stop": 16 * _KIB,
    "bad_words": 64 * _KIB,
    "structured_outputs": 512 * _KIB,
    "tools": 512 * _KIB,
}


def check_limits(fields: Mapping[str, Any]) -> None:
    """Refuses a field that holds too many items or bytes. Its type need not be checked yet."""
    for name, limit in _MAX_COUNTS.items():
        count = _count(name, fields.get(name))
        if count > limit:
            message = f"{name} is limited to {limit}, got {reprlib.repr(count)}"
            raise InvalidInputError(message, name)

    for name in ("messages", "input"):
        count = _count_parts(fields.get(name))
        if count > MAX_PARTS:
            raise InvalidInputError(f"{name} is limited to {MAX_PARTS} parts, got {count}", name)

    for name, limit in _MAX_BYTES.items():
        if name not in fields:
            continue
        size = len(msgspec.json.encode(fields[name]))
        if size > limit:
            raise InvalidInputError(f"{name} is limited to {limit} bytes of JSON, got {size}", name)


def _count_parts(messages: object) -> int:
    if not isinstance(messages, list):
        return 0
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    return sum(len(content) for content in contents if isinstance(content, list))


def _count(name: str, value: object) -> int:
    if isinstance(value, list | dict):
        return len(value)
    if name == "n" and isinstance(value, int):
        return value
    return 0
