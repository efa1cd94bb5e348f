"""Checks a caller's chat messages, and puts them in the shape that chat templates expect."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import InvalidInputError
from ..structured_output.schemas import Json
from ..text.tokenizer import require_unicode
from .literals import as_object
from .repairs import REASONING_KEYS, as_parts, joined

Message = Mapping[str, Any]

# Each role that a caller may use, with the one that templates know it by.
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}

# Each type of content part that holds a medium, with the medium's kind.
_MEDIA_KINDS = {
    "image_url": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}

_OPTIONAL_TEXT_KEYS = ("name", "tool_call_id", *REASONING_KEYS)
# Claude Code starts with such a line. It differs in every request, and would defeat the cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header.*\n*", re.MULTILINE)


class Medium(NamedTuple):
    """An image, sound or video in a message, not yet decoded."""

    kind: str
    source: str
    is_url: bool  # or else the source is base64
    field: str  # where the caller put it, for error messages


def template_turns(
    messages: Sequence[Message], media: list[Medium] | None, moves_system_turns: bool = False
) -> list[Json]:
    """Returns the messages as turns, and adds their media to `media`.

    If `media` is None, only text is allowed. Where the template would move a later system turn to
    the top, and so change every prefix, a developer's message becomes the user's.
    """
    if not isinstance(messages, list | tuple) or not messages:
        reason = f"messages must be a list of one or more, got {reprlib.repr(messages)}"
        raise InvalidInputError(reason, "messages")
    turns = []
    has_begun = False
    for index, message in enumerate(messages):
        turn = _turn(message, f"messages[{index}]", media)
        has_begun |= turn["role"] != "system"
        if turn["role"] == "system" and not _keeps_text_without_billing(turn):
            continue
        if has_begun and moves_system_turns and message["role"] == "developer":
            turn["role"] = "user"
        turns.append(turn)
    return turns or [turn]


def _keeps_text_without_billing(turn: Json) -> bool:
    """Removes any billing line from a system turn. Returns False if that was all of it."""
    content = turn["content"]
    texts = [part["text"] for part in as_parts(content)]
    if not any(map(_BILLING_LINE.search, texts)):
        return True
    turn["content"] = joined(_BILLING_LINE.sub("", text) for text in texts)
    return bool(turn["content"])


def _turn(message: Message, field: str, media: list[Medium] | None) -> Json:
    role = _get(message, "role")
    if not isinstance(role, str) or role not in _ROLES:
        reason = f"{field} needs a role of {', '.join(_ROLES)}, got {reprlib.repr(role)}"
        raise InvalidInputError(reason, field)
    if message.get("function_call"):
        raise InvalidInputError(f"{field} has a function_call: use tool_calls", field)

    turn: Json = {"role": _ROLES[role]}
    for key in _OPTIONAL_TEXT_KEYS:
        if isinstance(message.get(key), str):
            turn[key] = message[key]
    if message.get("tool_calls"):
        turn["tool_calls"] = _tool_calls(message["tool_calls"], f"{field}.tool_calls")

    content = message.get("content")
    if role == "assistant" and content is None:
        content = message.get("refusal") or ""
    if isinstance(content, list):
        if role == "tool" and media is None:  # a client cannot take a tool's result back
            content = list(map(_as_text_or_note, content))
        allowed = media if role in ("user", "tool") else None
        turn["content"] = _content_parts(content, f"{field}.content", allowed) or ""
    else:
        turn["content"] = _text(content, f"{field}.content")
    return turn


def _as_text_or_note(part: object) -> object:
    part_type = _get(part, "type")
    if not (isinstance(part_type, str) and part_type in _MEDIA_KINDS):
        return part
    note = f"[The {_MEDIA_KINDS[part_type]} is left out, since this model reads only text.]"
    return {"type": "text", "text": note}


def _get(value: object, key: object) -> object:
    """Looks up a key in something that should be a mapping, but may not be."""
    if isinstance(value, Mapping):
        return value.get(key)
    return None


def _content_parts(content: list[Any], field: str, media: list[Medium] | None) -> list[Json]:
    """Returns the parts as templates know them, and adds their media to `media`."""
    parts = []
    for index, part in enumerate(content):
        part_type = _get(part, "type")
        if media is not None and isinstance(part_type, str) and part_type in _MEDIA_KINDS:
            medium = _medium(part, part_type, f"{field}[{index}]")
            media.append(medium)
            parts.append({"type": medium.kind})
        else:
            parts.append({"type": "text", "text": _text_of_part(part, field)})
    return parts


def _medium(part: Mapping[str, Any], part_type: str, field: str) -> Medium:
    key = "data" if part_type == "input_audio" else "url"
    source = part.get(part_type)
    if isinstance(source, Mapping):
        source = source.get(key)
    if not isinstance(source, str):
        raise InvalidInputError(f"{field} needs {part_type}.{key}", field)

    is_url = key == "url" or source.startswith("data:")
    return Medium(kind=_MEDIA_KINDS[part_type], source=source, is_url=is_url, field=field)


def _text(content: object, field: str) -> str:
    if not isinstance(content, str):
        reason = f"{field} must be a string or a list of text parts, got {reprlib.repr(content)}"
        raise InvalidInputError(reason, field)
    require_unicode(content, field)
    return content


def _text_of_part(part: object, field: str) -> str:
    kind = _get(part, "type")
    text = _get(part, kind) if kind in ("text", "refusal") else None
    if not isinstance(text, str):
        reason = f"{field} may hold only text parts here, got {reprlib.repr(part)}"
        raise InvalidInputError(reason, field)
    return _text(text, field)


def _tool_calls(calls: object, field: str) -> list[Json]:
    """Returns past calls with their arguments as objects. Templates want that, and not text."""
    malformed = InvalidInputError(
        f"{field} must hold functions with a name and JSON arguments", field
    )
    if not isinstance(calls, list):
        raise malformed

    converted = []
    for call in calls:
        function = _get(call, "function")
        name = _get(function, "name")
        arguments = _get(function, "arguments") or {}
        if isinstance(arguments, str):
            arguments = as_object(arguments)  # a reply may have ended in the middle of them
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise malformed

        entry = {
            "id": str(call.get("id", "")),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        converted.append(entry)
    return converted
