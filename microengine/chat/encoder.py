"""Turns chat messages into token ids, through the model's chat template."""

import functools
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ..core.sampling.param_types import StructuredOutputsParams
from ..errors import InvalidInputError, one_line
from ..options import checked
from ..structured_output.schemas import Json
from ..text.encoding import decode_text
from ..text.tokenizer import Tokenizer, require_unicode
from .detection import THINKING_SWITCHES
from .escapes import Escaper, Escapes
from .forms import HERMES, REASONING_FORMATS, ReasoningFormat, ToolCallFormat
from .markers import Markers
from .messages import Medium, Message, template_turns
from .parser import ParserConfig, ReplyParser
from .renderer import Setting
from .repairs import RESULT_TAGS, Turns, with_note_to_user
from .template import Fit, Template, refusal
from .tools import Tool, ToolChoice

_GENERATION_TAG = r"{%-?\s*(end)?generation\s*-?%}"  # transformers adds this tag to Jinja

Sources = str | Mapping[str, str]  # a template, or several by name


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
    structured_outputs: StructuredOutputsParams | None = None  # those of the replies
    encoder: "ChatEncoder | None" = None  # in place of the model's
    blocks: Sequence[Json] = ()  # as the caller gave them, with any `cache_control` marks

    def with_defaults(self, variables: Mapping[str, Any]) -> "ChatOptions":
        """A caller who says in any way whether to think overrides all the defaults about that."""
        of_thought = {*THINKING_SWITCHES, "reasoning_effort"}
        if self.thinks is not None or self.reasoning_effort or of_thought & self.variables.keys():
            variables = {name: each for name, each in variables.items() if name not in of_thought}
        return self._replace(variables={**variables, **self.variables})


class RenderedChat(NamedTuple):
    """The text that the chat template wrote, and the forms that it asks for."""

    escaped_text: str
    escapes: Escapes | None  # None unless the caller's text would spell a marker
    form: ToolCallFormat
    thought: ReasoningFormat | None
    thinking_is_off: bool = False  # by the caller's wish
    has_thinking_switch: bool = False  # whether the template tells the model of that wish

    @property
    def text(self) -> str:
        return self.escapes.restore(self.escaped_text) if self.escapes else self.escaped_text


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
    return check_template(template)


def check_template(template: str) -> str:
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

    The ids are those that transformers gives, wherever that keeps all of the conversation. But the
    text of a marker inside a message stays text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: Sources | None = None,
        named_tokens: Mapping[str, str] = {},
    ) -> None:
        """`named_tokens` replaces variables of the tokenizer's, such as `eos_token`."""
        self._tokenizer = tokenizer
        given = template or tokenizer.pretrained.chat_template
        sources = given if isinstance(given, Mapping) else {"default": given}
        named = tokenizer.pretrained.special_tokens_map | dict(named_tokens)
        added = {token.content for token in tokenizer.added_tokens.values()}
        # A GGUF file asks for its BOS under any template.
        adapt = getattr(tokenizer.pretrained, "adapt_chat_template", str)
        self._templates = {
            name: Template(adapt(sources[name]), named, added)
            for name in ("default", "tool_use")
            if sources.get(name)
        }

        # The special tokens that are a part of how reasoning or a call is written.
        of_replies = "\0".join(self._reply_phrases())
        special = tokenizer.special_tokens
        self.marker_ids = frozenset(id for id in special if special[id].content in of_replies)

        structure = [of_replies, *RESULT_TAGS, *REASONING_FORMATS[0].phrases()]
        structure += [each.structure() for each in self._templates.values()]
        self._markers = Markers(tokenizer, "\0".join(structure))
        self._escaper = Escaper(self._markers.texts)

        # These names would not be variables. They would configure transformers' call, and one of
        # them would replace the template itself.
        call_signature = inspect.signature(tokenizer.pretrained.apply_chat_template)
        self._reserved_names = {"messages", "conversations", *call_signature.parameters}

    def describe(self) -> str:
        """Says what was found in the template, for the start-up summary."""
        if not self._templates:
            return "the model has no chat template"
        return self._template(with_tools=True).describe()

    def encode(
        self, messages: Sequence[Message], options: ChatOptions = _DEFAULT_OPTIONS
    ) -> list[int]:
        """Returns the ids of a conversation that holds only text."""
        return self.tokenize(self.render(messages, options), options.add_special_tokens)

    def render(
        self, messages: Sequence[Message], options: ChatOptions, media: list[Medium] | None = None
    ) -> RenderedChat:
        """Runs the template. Media are allowed only if there is a list to add them to."""
        if options.tool_choice.mode == "none":  # a model that is shown tools tries to call them
            options = options._replace(tools=())
        template = self._template(with_tools=bool(options.tools))
        turns = template_turns(messages, media, template.moves_system_turns)
        if options.tools and options.structured_outputs:
            # The grammar allows both. A model that knows only of its tools calls them for ever.
            turns = with_note_to_user(turns, _answer_guide(options.structured_outputs))
        setting = self._setting(template, options)

        text, fit = template.write(turns, setting)
        self._tokenizer.check(text, "messages")
        escaped_text, escapes = self._protect(text, template, turns, setting, fit)
        switches = [setting.variables.get(name) for name in THINKING_SWITCHES]
        return RenderedChat(
            escaped_text,
            escapes,
            template.form_under(fit),
            template.thought,
            thinking_is_off=False in switches and True not in switches,
            has_thinking_switch=template.has_thinking_switch,
        )

    def tokenize(self, rendered: RenderedChat, add_special_tokens: bool = False) -> list[int]:
        ids = self._markers.encode(rendered.escaped_text, rendered.escapes)
        return self._tokenizer.with_special_tokens(ids) if add_special_tokens else ids

    def _template(self, *, with_tools: bool) -> Template:
        """A model may have a template of its own for conversations with tools."""
        if with_tools and "tool_use" in self._templates:
            return self._templates["tool_use"]
        if "default" not in self._templates:
            message = "the model has no chat template: send a plain prompt, or set chat_template"
            raise InvalidInputError(message, "messages")
        return self._templates["default"]

    def _setting(self, template: Template, options: ChatOptions) -> Setting:
        thinks = options.thinks
        for name in THINKING_SWITCHES:  # either of them sets both
            if isinstance(options.variables.get(name), bool):
                thinks = options.variables[name]
        variables = template.effort_variables(options.reasoning_effort, thinks)
        variables |= options.variables
        documents = variables.pop("documents", None) or options.documents
        for name in variables:
            if name in self._reserved_names:
                message = f"chat_template_kwargs may not set {name!r}"
                raise InvalidInputError(message, "chat_template_kwargs")
        return Setting(
            tools=[tool.declaration for tool in options.tools],
            documents=checked("documents", documents, list[Json]),
            variables=variables,
            add_generation_prompt=options.add_generation_prompt
            and not options.continue_final_message,
            continue_final_message=options.continue_final_message,
        )

    def _protect(
        self, text: str, template: Template, turns: Turns, setting: Setting, fit: Fit
    ) -> tuple[str, Escapes | None]:
        """Renders again with the caller's text escaped. Keeps that if it has other markers."""
        escapes = Escapes(text)
        escaper = self._escaper
        keep = functools.partial(self._phrases_of_past_reply, template, setting)
        try:
            escaped_turns = [escaper.turn(turn, escapes, keep) for turn in turns]
            escaped_setting = setting._replace(
                tools=escaper.value(setting.tools, escapes),
                documents=escaper.value(setting.documents, escapes),
                variables={
                    name: escaper.value(v, escapes) for name, v in setting.variables.items()
                },
            )
            if not escapes.are_used:
                return text, None
            escaped = template.write_as(escaped_turns, escaped_setting, fit)
        except RecursionError:
            raise InvalidInputError("the messages are nested too deeply", "messages") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise refusal(one_line(error)) from None

        require_unicode(escaped, "messages")
        own = self._markers.ids_in(escaped)
        if all(self._markers.ids_in(each) == own for each in {text, escapes.restore(escaped)}):
            return text, None
        return escaped, escapes

    def _phrases_of_past_reply(self, template: Template, setting: Setting, text: str) -> list[str]:
        """Returns the markers of a whole thought or call that an assistant's text holds.

        Such a text is a reply that was not split, and says no more than a message's own fields
        could. Special tokens are not among them, since they may end the turn.
        """
        phrases = []
        if thought := template.thought:
            starts = text.lstrip().startswith(thought.opening)
            is_closed = thought.closing in text and (starts or template.opens_thoughts)
            if is_closed or (starts and setting.continue_final_message):
                phrases += [thought.opening, thought.closing]
        form = template.reply_form
        if form.trigger in text:
            schemas: Json = {tool["function"]["name"]: {} for tool in setting.tools}
            parser = ReplyParser(ParserConfig(None, form, schemas))
            parser.push(text, last=True)
            if parser.num_whole_calls:
                phrases += form.phrases()
        return self._markers.ordinary_among("\0".join(phrases)) if phrases else []

    def _reply_phrases(self) -> list[str]:
        phrases = HERMES.phrases()
        for template in self._templates.values():
            phrases += (template.thought or REASONING_FORMATS[0]).phrases()
            phrases += template.reply_form.phrases()
        return phrases


def _answer_guide(form: StructuredOutputsParams) -> str:
    """Tells a model what form its answer must take."""
    if form.json is not None:
        schema = form.json
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        return f"Your final answer must be JSON that follows this schema:\n{text}"
    if form.choice is not None:
        return "\n".join(["Your final answer must be one of these:", *form.choice])
    if form.json_object:
        return "Your final answer must be a JSON object."
    kind = "grammar" if form.regex is None else "regular expression"
    return f"Your final answer must match this {kind}:\n{form.regex or form.grammar}"
