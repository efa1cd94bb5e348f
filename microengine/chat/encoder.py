"""Turns chat messages into token ids, through the model's chat template."""

import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ..config import checked
from ..errors import InvalidInputError
from ..sampling.schemas import Json
from ..text.encoding import decode_text
from ..text.tokenizer import Tokenizer
from .forms import HERMES, THOUGHTS, CallForm, Thought
from .messages import Medium, Message, template_turns
from .stand_ins import StandIns
from .template import Setting, Template
from .tools import Tool, ToolChoice

_GENERATION_TAG = r"{%-?\s*(end)?generation\s*-?%}"  # transformers adds this tag to Jinja


class ChatOptions(NamedTuple):
    """What a caller gives besides the messages."""

    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    documents: Sequence[Json] = ()
    variables: Mapping[str, Any] = {}  # for the template
    reasoning_effort: str | None = None
    thinks: bool | None = None  # None leaves it to the effort, or to the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # whether the tokenizer adds its own to the template's


class RenderedChat(NamedTuple):
    """The text that the chat template wrote, and the forms that it asks for."""

    text: str
    has_stand_ins: bool  # whether the messages held the text of special tokens
    form: CallForm
    thought: Thought | None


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

    The text is the one that transformers gives, wherever that keeps all of the conversation. The
    text of a special token inside a message stays text.
    """

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._stand_ins = StandIns(tokenizer)

        given = template or tokenizer.pretrained.chat_template
        sources = given if isinstance(given, dict) else {"default": given}
        self._templates = {
            name: Template(tokenizer, sources[name])
            for name in ("default", "tool_use")
            if sources.get(name)
        }
        self.marker_ids = self._find_marker_ids()

        # These names would not be variables. They would configure transformers' call, and one of
        # them would replace the template itself.
        call_signature = inspect.signature(tokenizer.pretrained.apply_chat_template)
        self._reserved_names = {"messages", "conversations", *call_signature.parameters}

    def encode(
        self, messages: Sequence[Message], options: ChatOptions = _DEFAULT_OPTIONS
    ) -> list[int]:
        """Returns the ids of a conversation that holds only text."""
        rendered = self.render(messages, options)
        return self.tokenize(rendered.text, rendered.has_stand_ins, options.add_special_tokens)

    def render(
        self, messages: Sequence[Message], options: ChatOptions, media: list[Medium] | None = None
    ) -> RenderedChat:
        """Runs the template. Media are allowed only if there is a list to add them to."""
        turns = [self._without_split_tokens(turn) for turn in template_turns(messages, media)]
        template = self._template(with_tools=bool(options.tools))
        variables = template.effort_variables(options.reasoning_effort, options.thinks)
        variables |= options.variables
        documents = variables.pop("documents", None) or options.documents
        documents = checked("documents", documents, list[Json])
        self._check_names(variables)

        given = [turns, [tool.declaration for tool in options.tools], documents, variables]
        try:
            swapped = self._stand_ins.swap(given)
        except RecursionError:
            raise InvalidInputError("the messages are nested too deeply", "messages") from None
        turns, tools, documents, variables = swapped
        setting = Setting(
            tools=tools,
            documents=documents,
            variables=variables,
            add_generation_prompt=options.add_generation_prompt
            and not options.continue_final_message,
            continue_final_message=options.continue_final_message,
        )
        text, form = template.write(turns, setting)
        self._tokenizer.check(text, "messages")
        return RenderedChat(text, swapped != given, form, template.thought)

    def tokenize(self, text: str, has_stand_ins: bool, add_special_tokens: bool) -> list[int]:
        """Returns the ids of what `render` wrote."""
        if has_stand_ins:
            return self._stand_ins.tokenize(text, add_special_tokens)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _template(self, *, with_tools: bool) -> Template:
        """A model may have a template of its own for conversations with tools."""
        if with_tools and "tool_use" in self._templates:
            return self._templates["tool_use"]
        if "default" not in self._templates:
            message = "the model has no chat template: send a plain prompt, or set chat_template"
            raise InvalidInputError(message, "messages")
        return self._templates["default"]

    def _check_names(self, variables: Json) -> None:
        for name in variables:
            if name in self._reserved_names:
                message = f"chat_template_kwargs may not set {name!r}"
                raise InvalidInputError(message, "chat_template_kwargs")

    def _without_split_tokens(self, turn: Json) -> Json:
        """Joins text parts that spell a special token together, so that it gets its stand-in."""
        if isinstance(turn["content"], str):
            return turn
        parts: list[Json] = []
        for is_text, group in itertools.groupby(turn["content"], key=lambda part: "text" in part):
            run = list(group)
            if is_text and self._stand_ins.spells_a_token([part["text"] for part in run]):
                run = [{"type": "text", "text": "".join(part["text"] for part in run)}]
            parts += run
        return turn | {"content": parts}

    def _find_marker_ids(self) -> frozenset[int]:
        """Returns the special tokens that are a part of how reasoning or a call is written."""
        phrases = HERMES.phrases()
        for template in self._templates.values():
            phrases += (template.thought or THOUGHTS[0]).phrases()
            phrases += (template.form or HERMES).phrases()
        everything = "\0".join(phrases)
        special = self._tokenizer.special_tokens
        return frozenset(id for id, token in special.items() if token.content in everything)
