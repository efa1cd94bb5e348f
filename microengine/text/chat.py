"""Turns chat messages into token ids, through the model's chat template."""

import functools
import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import tokenizers

from ..errors import InvalidInputError, one_line
from .encoding import decode_text
from .messages import Medium, Message, template_turns
from .reply_parser import THINK_END, THINK_START, Thinking
from .tokenizer import Tokenizer
from .tools import Json, spell_out_tools, template_writes_calls

__all__ = ["ChatEncoder", "ChatOptions", "Medium", "Message", "RenderedChat", "read_template"]

_GENERATION_TAG = r"{%-?\s*(end)?generation\s*-?%}"  # transformers adds this tag to Jinja
_MATCHES_NOTHING = "(?!)"
_SECRET_BYTES = 12
_PROMPT_ENDING_TOKENS = 16  # enough to hold `<think>` and the whitespace after it


class ChatOptions(NamedTuple):
    """What the chat template is given besides the messages."""

    tools: Sequence[Json] = ()
    variables: Mapping[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class RenderedChat(NamedTuple):
    """The text that the chat template wrote."""

    text: str
    has_stand_ins: bool  # whether the messages held the text of special tokens


_DEFAULT_OPTIONS = ChatOptions()


def read_template(given: str) -> str:
    """Returns a checked chat template. `given` is the template itself, or the path of one."""
    template = given
    if "{{" not in given and "{%" not in given:
        try:
            template = decode_text(Path(given).read_bytes(), given)
        except OSError as error:
            message = f"cannot read chat_template {given}: {error.strerror}"
            raise InvalidInputError(message, "chat_template") from None

    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        environment.parse(re.sub(_GENERATION_TAG, "", template))
    except jinja2.TemplateSyntaxError as error:
        message = f"chat_template is invalid at line {error.lineno}: {error}"
        raise InvalidInputError(message, "chat_template") from None

    if "messages" not in template:
        message = "chat_template never mentions messages, so it is no chat template"
        raise InvalidInputError(message, "chat_template")
    return template


class ChatEncoder:
    """Encodes conversations with a chat template: the model's own, unless one is given.

    The ids are those that transformers gives, with one exception: the text of a special token
    inside a message stays text.
    """

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._given_template = template
        self._stand_ins = _StandIns(tokenizer)

        # These names would not be variables. They would configure transformers' call, and one of
        # them would replace the template itself.
        call_signature = inspect.signature(tokenizer.pretrained.apply_chat_template)
        self._reserved_names = {"messages", *call_signature.parameters}

    def encode(
        self, messages: Sequence[Message], options: ChatOptions = _DEFAULT_OPTIONS
    ) -> list[int]:
        """Returns the ids of a conversation that holds only text."""
        rendered = self.render(messages, options)
        return self.tokenize(rendered.text, rendered.has_stand_ins)

    def render(
        self, messages: Sequence[Message], options: ChatOptions, media: list[Medium] | None = None
    ) -> RenderedChat:
        """Runs the template. Media are allowed only if there is a list to add them to."""
        turns = template_turns(messages, media)
        tools = list(options.tools)

        template = self._template(with_tools=bool(tools))
        if not template:
            message = "the model has no chat template: send a plain prompt, or set chat_template"
            raise InvalidInputError(message, "messages")
        for name in options.variables:
            if name in self._reserved_names:
                message = f"chat_template_kwargs may not set {name!r}"
                raise InvalidInputError(message, "chat_template_kwargs")

        if not template_writes_calls(template):
            turns = spell_out_tools(turns, tools)
            tools = []

        arguments = {"conversation": turns, "tools": tools or None, **options.variables}
        try:
            swapped_arguments = self._stand_ins.swap(arguments)
            text = self._tokenizer.pretrained.apply_chat_template(
                **swapped_arguments,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"the chat template refused the messages: {one_line(error)}"
            raise InvalidInputError(message, "messages") from error

        self._tokenizer.check(text, "messages")
        return RenderedChat(text=text, has_stand_ins=swapped_arguments != arguments)

    def tokenize(self, text: str, has_stand_ins: bool) -> list[int]:
        """Returns the ids of what `render` wrote."""
        if has_stand_ins:
            return self._stand_ins.tokenize(text)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def thinking(self, prompt_token_ids: list[int]) -> Thinking:
        """Tells whether the reply to this prompt begins with reasoning."""
        if THINK_END not in self._template(with_tools=False):
            return "never"
        ending = self._tokenizer.decode(prompt_token_ids[-_PROMPT_ENDING_TOKENS:])
        if ending.rstrip().endswith(THINK_START):
            return "already"
        return "maybe"

    def _template(self, *, with_tools: bool) -> str:
        """Returns the template's source, or "" if there is none. A model may have several."""
        template = self._given_template or self._tokenizer.pretrained.chat_template or ""
        if not isinstance(template, dict):
            return str(template)
        if with_tools and template.get("tool_use"):
            return str(template["tool_use"])
        return str(template.get("default", ""))


class _StandInTokenizer(NamedTuple):
    """A copy of the tokenizer that reads special tokens as text, and stand-ins as tokens."""

    backend: tokenizers.Tokenizer
    real_ids: dict[int | None, int]  # the special token's id, by the id of its stand-in


class _StandIns:
    """Keeps the special tokens that a template writes apart from the same text in a message.

    Each special token has a stand-in that no message can guess. Tokens and stand-ins are swapped
    once before the template runs, and once after. That restores the messages' text, and leaves
    stand-ins only where the template itself wrote a special token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

        secret = secrets.token_hex(_SECRET_BYTES)
        self._counterparts: dict[str, str] = {}
        for token_id, token in tokenizer.special_tokens.items():
            stand_in = f"<{secret}{token_id}>"
            self._counterparts[token.content] = stand_in
            self._counterparts[stand_in] = token.content

        longest_first = sorted(self._counterparts, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)

    def swap(self, value: Any) -> Any:
        """Swaps special tokens and their stand-ins, in every string that `value` holds."""
        if isinstance(value, dict):
            return {self.swap(key): self.swap(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.swap(item) for item in value]
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._counterparts[match.group()], value)
        return value

    def tokenize(self, text: str) -> list[int]:
        """Returns the ids of a text that a template wrote from swapped messages."""
        copy = self._tokenizer_copy
        (encoding,) = copy.backend.encode_batch_fast([self.swap(text)], add_special_tokens=False)
        return [copy.real_ids.get(token_id, token_id) for token_id in encoding.ids]

    @functools.cached_property
    def _tokenizer_copy(self) -> _StandInTokenizer:
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True

        real_ids = {}
        for token_id, token in self._tokenizer.special_tokens.items():
            stand_in = self._counterparts[token.content]
            added = tokenizers.AddedToken(
                stand_in,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            backend.add_tokens([added])
            real_ids[backend.token_to_id(stand_in)] = token_id
        return _StandInTokenizer(backend, real_ids)
