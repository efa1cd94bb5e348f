"""Turns chat messages into token ids."""

import functools
import inspect
import json
import re
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import tokenizers

from ..errors import InvalidInputError, one_line
from .encoding import decode_text
from .reply_parser import THINK_END, THINK_START, Thinking
from .tokenizer import Tokenizer, require_unicode
from .tools import Json, spell_out_tools, template_writes_calls

Message = Mapping[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_TEXT_KEYS = ("name", "tool_call_id", "reasoning", "reasoning_content")
_GENERATION_TAG = r"{%-?\s*(end)?generation\s*-?%}"  # transformers' own


class ChatOptions(NamedTuple):
    tools: Sequence[Json] = ()
    variables: Mapping[str, Any] = {}  # for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False


_PLAIN = ChatOptions()


def read_template(given: str) -> str:
    """`given` is a template, or the path of one."""
    try:
        template = (
            given
            if "{{" in given or "{%" in given
            else decode_text(Path(given).read_bytes(), given)
        )
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            re.sub(_GENERATION_TAG, "", template)
        )
    except OSError as error:
        raise InvalidInputError(
            f"cannot read chat_template {given}: {error.strerror}", "chat_template"
        ) from None
    except jinja2.TemplateSyntaxError as error:
        raise InvalidInputError(
            f"chat_template is invalid at line {error.lineno}: {error}", "chat_template"
        ) from None
    if "messages" not in template:
        raise InvalidInputError(
            "chat_template never mentions messages, so it is no chat template", "chat_template"
        )
    return template


class Medium(NamedTuple):
    kind: str
    source: str
    is_url: bool  # or else base64
    field: str


_MEDIA_PARTS = {
    "image_url": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}


def _parts_of(content: list[Any], field: str, media: list[Medium]) -> list[Json]:
    """The parts as templates know them. Their media are added to `media`."""
    parts = []
    for index, part in enumerate(content):
        name, kind = f"{field}[{index}]", part.get("type") if isinstance(part, Mapping) else None
        if not isinstance(kind, str) or kind not in _MEDIA_PARTS:
            parts.append({"type": "text", "text": _text_of([part], field)})
            continue
        key = "data" if kind == "input_audio" else "url"
        source = part[kind].get(key) if isinstance(part.get(kind), Mapping) else part.get(kind)
        if not isinstance(source, str):
            raise InvalidInputError(f"{name} needs {kind}.{key}", name)
        media.append(
            Medium(_MEDIA_PARTS[kind], source, key == "url" or source.startswith("data:"), name)
        )
        parts.append({"type": _MEDIA_PARTS[kind]})
    return parts


def _text_of(content: object, field: str) -> str:
    if isinstance(content, list):
        for part in content:
            if (
                not isinstance(part, Mapping)
                or part.get("type") != "text"
                or not isinstance(part.get("text"), str)
            ):
                raise InvalidInputError(
                    f"{field} may hold only text parts here, got {reprlib.repr(part)}", field
                )
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidInputError(
            f"{field} must be a string or a list of text parts, got {reprlib.repr(content)}", field
        )
    require_unicode(content, field)
    return content


def _tool_call(call: Any, field: str) -> Json:
    """Templates want the arguments as an object, and the wire has them as text."""
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError
    except (TypeError, KeyError, AttributeError, ValueError, RecursionError):
        raise InvalidInputError(
            f"{field} must hold functions with a name and JSON arguments", field
        ) from None
    return {
        "id": str(call.get("id", "")),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _normalize(messages: Sequence[Message], media: list[Medium] | None) -> list[Json]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidInputError(
            f"messages must be a list of one or more, got {reprlib.repr(messages)}", "messages"
        )
    turns = []
    for index, message in enumerate(messages):
        field = f"messages[{index}]"
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or role not in _ROLES:
            raise InvalidInputError(
                f"{field} needs a role of {', '.join(_ROLES)}, got {reprlib.repr(role)}", field
            )
        if message.get("function_call"):
            raise InvalidInputError(f"{field} has a function_call: use tool_calls", field)
        turn: Json = {key: message[key] for key in _TEXT_KEYS if isinstance(message.get(key), str)}
        if calls := message.get("tool_calls"):
            turn["tool_calls"] = [
                _tool_call(call, f"{field}.tool_calls")
                for call in (calls if isinstance(calls, list) else [None])
            ]
        content = (
            "" if role == "assistant" and message.get("content") is None else message.get("content")
        )
        if media is not None and role == "user" and isinstance(content, list):
            turn["content"] = _parts_of(content, f"{field}.content", media)
        else:
            turn["content"] = _text_of(content, f"{field}.content")
        turns.append({"role": _ROLES[role]} | turn)
    return turns


class ChatEncoder:
    """Gives the ids of the model's template, except that special-token text inside a message stays text."""

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer, self._template = tokenizer, template
        # These would configure transformers' call, the template itself among them, and not be variables.
        self._reserved = {
            "messages",
            *inspect.signature(tokenizer.pretrained.apply_chat_template).parameters,
        }
        # Each special token has a stand-in that no message can guess.
        secret = secrets.token_hex(12)
        self._stand_ins = {
            token.content: f"<{secret}{index}>" for index, token in tokenizer.special_tokens.items()
        }
        self._swapped = self._stand_ins | {
            stand_in: text for text, stand_in in self._stand_ins.items()
        }
        longest_first = sorted(self._swapped, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, messages: Sequence[Message], options: ChatOptions = _PLAIN) -> list[int]:
        return self.tokenize(*self.render(messages, options))

    def render(
        self, messages: Sequence[Message], options: ChatOptions, media: list[Medium] | None = None
    ) -> tuple[str, bool]:
        """The prompt, and whether it holds stand-ins. Media are allowed only if there is a list to add them to."""
        turns, tools, template = (
            _normalize(messages, media),
            list(options.tools),
            self._source(bool(options.tools)),
        )
        if not template:
            raise InvalidInputError(
                "the model has no chat template: send a plain prompt, or set chat_template",
                "messages",
            )
        for name in self._reserved.intersection(options.variables):
            raise InvalidInputError(
                f"chat_template_kwargs may not set {name!r}", "chat_template_kwargs"
            )
        if not template_writes_calls(template):
            turns, tools = spell_out_tools(turns, tools), []
        given = {"conversation": turns, "tools": tools or None, **options.variables}
        try:
            hidden = self._swap(given)
            text = self._tokenizer.pretrained.apply_chat_template(
                **hidden,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidInputError(
                f"the chat template refused the messages: {one_line(error)}", "messages"
            ) from error
        self._tokenizer.check(text, "messages")
        return text, hidden != given

    def tokenize(self, text: str, has_stand_ins: bool) -> list[int]:
        if not has_stand_ins:
            return self._tokenizer.encode(text, add_special_tokens=False)
        # Swapping again restores the messages' text and leaves stand-ins for the template's own tokens.
        backend, real_ids = self._stand_in_tokenizer
        ids = backend.encode_batch_fast([self._swap(text)], add_special_tokens=False)[0].ids
        return [real_ids.get(token, token) for token in ids]

    def thinking(self, prompt_token_ids: list[int]) -> Thinking:
        """Whether the reply to this prompt begins with reasoning."""
        if THINK_END not in self._source(False):
            return "never"
        ending = self._tokenizer.decode(prompt_token_ids[-16:]).rstrip()
        return "already" if ending.endswith(THINK_START) else "maybe"

    def _source(self, with_tools: bool) -> str:
        own = self._template or self._tokenizer.pretrained.chat_template or ""
        if isinstance(own, dict):
            return str((with_tools and own.get("tool_use")) or own.get("default", ""))
        return str(own)

    def _swap(self, value: Any) -> Any:
        """In every string that `value` holds."""
        if isinstance(value, dict):
            return {self._swap(key): self._swap(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._swap(item) for item in value]
        return (
            self._pattern.sub(lambda match: self._swapped[match[0]], value)
            if isinstance(value, str)
            else value
        )

    @functools.cached_property
    def _stand_in_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """A copy that reads special tokens as text and stand-ins as tokens, and the real id of each stand-in."""
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        real_ids: dict[Any, int] = {}
        for index, token in self._tokenizer.special_tokens.items():
            stand_in = self._stand_ins[token.content]
            flags = {
                name: getattr(token, name)
                for name in ("single_word", "lstrip", "rstrip", "normalized")
            }
            backend.add_tokens([tokenizers.AddedToken(stand_in, **flags)])
            real_ids[backend.token_to_id(stand_in)] = index
        return backend, real_ids
