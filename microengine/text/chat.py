"""Turns chat messages into token ids."""

import functools
import re
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from ..errors import InvalidInputError, one_line
from .tokenizer import Tokenizer, require_unicode

Message = Mapping[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def _text_of(content: object, field: str) -> str:
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise InvalidInputError(f"{field} may hold only text parts, got {reprlib.repr(part)}", field)
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidInputError(f"{field} must be a string or a list of text parts, got {reprlib.repr(content)}", field)
    require_unicode(content, field)
    return content


def _normalize(messages: Sequence[Message]) -> list[tuple[str, str]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidInputError(f"messages must be a list of one or more, got {reprlib.repr(messages)}", "messages")
    turns = []
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or role not in _ROLES:
            raise InvalidInputError(f"{field} needs a role of {', '.join(_ROLES)}, got {reprlib.repr(role)}", field)
        if message.get("tool_calls") or message.get("function_call"):
            raise InvalidInputError(f"{field} has tool calls, which are not supported", field)
        turns.append((_ROLES[role], _text_of(message.get("content"), f"{field}.content")))
    return turns


class ChatEncoder:
    """Gives the ids of the model's template, except that special-token text inside a message stays text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Each special token has a stand-in that no message can guess.
        secret = secrets.token_hex(12)
        self._stand_ins = {token.content: f"<{secret}{index}>" for index, token in tokenizer.special_tokens.items()}
        self._swapped = self._stand_ins | {stand_in: text for text, stand_in in self._stand_ins.items()}
        longest_first = sorted(self._swapped, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, messages: Sequence[Message]) -> list[int]:
        turns = _normalize(messages)
        hidden = [(role, self._swap(content)) for role, content in turns]
        text = self._render(hidden)
        if hidden == turns:
            return self._tokenizer.encode(text, add_special_tokens=False)
        # Swapping again restores the messages' text and leaves stand-ins for the template's own tokens.
        backend, real_ids = self._stand_in_tokenizer
        ids = backend.encode_batch_fast([self._swap(text)], add_special_tokens=False)[0].ids
        return [real_ids.get(token, token) for token in ids]

    def _swap(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._swapped[match[0]], text)

    def _render(self, turns: list[tuple[str, str]]) -> str:
        pretrained = self._tokenizer.pretrained
        if not pretrained.chat_template:
            raise InvalidInputError("the model has no chat template: send it a plain prompt", "messages")
        conversation = [{"role": role, "content": content} for role, content in turns]
        try:
            return str(pretrained.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidInputError(f"the chat template refused the messages: {one_line(error)}", "messages") from error

    @functools.cached_property
    def _stand_in_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """A copy that reads special tokens as text and stand-ins as tokens, and the real id of each stand-in."""
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        real_ids: dict[Any, int] = {}
        for index, token in self._tokenizer.special_tokens.items():
            stand_in = self._stand_ins[token.content]
            flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
            backend.add_tokens([tokenizers.AddedToken(stand_in, **flags)])
            real_ids[backend.token_to_id(stand_in)] = index
        return backend, real_ids
