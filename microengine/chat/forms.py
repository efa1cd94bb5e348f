"""The forms in which models write their reasoning and their tool calls. Each is a row of data.

A row spells its phrases as the chat template does, and a grammar asks for just that. The parser
takes them with any spacing.
"""

from typing import NamedTuple

NAME = "{name}"  # stands for a tool's name in a phrase


class ReasoningFormat(NamedTuple):
    """How reasoning is set apart."""

    opening: str
    closing: str
    # Some replies are a series of messages, each with a header. These are for such replies.
    next_message: str = ""  # starts each message but the first
    answer: str = ""  # is the rest of the answer's header
    other_framing: tuple[str, ...] = ()

    @property
    def framing(self) -> list[str]:
        """The phrases that belong to no part of a reply."""
        if not self.next_message:
            return []
        return [self.closing, self.next_message, self.answer, *self.other_framing]

    def phrases(self) -> list[str]:
        return [self.opening, self.closing, *self.framing]


REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_message="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        other_framing=(
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
        ),
    ),
    ReasoningFormat(  # Muse
        " to=self<|message|>",
        "<|eom|>",
        next_message="<|start|>assistant",
        answer=" to=user<|message|>",
        other_framing=(" to=commentary<|message|>",),
    ),
    ReasoningFormat(  # Inkling
        "<|content_thinking|>",
        "<|end_message|>",
        next_message="<|message_model|>",
        answer="<|content_text|>",
    ),
)


class JsonObject(NamedTuple):
    """Arguments that are one JSON object."""

    has_spaces: bool = True  # after each comma and colon


class Keywords(NamedTuple):
    """Arguments that are keys with literal values, as in a programming language."""

    equals: str
    comma: str
    end: str
    quote: str | None = None  # around a string that has no escapes; None means JSON's strings


class Tags(NamedTuple):
    """Arguments that each lie between tags. Strings are bare, so the schema gives the types."""

    before_key: str
    before_value: str
    after_value: str
    separator: str = ""  # follows each argument
    padding: str = ""  # on both sides of a value
    before_json: str | None = None  # replaces `before_value` for a value that is no string


class ToolCallFormat(NamedTuple):
    """A run of calls is `opening`, calls with `separator` between them, and `ending`.

    A call is one of `heads`, its arguments, and `closing`.
    """

    name: str
    heads: tuple[str, ...]  # the template writes the first
    arguments: JsonObject | Keywords | Tags
    closing: str
    trigger: str  # the first part of a run that leaves no doubt that it is one
    opening: str = ""
    separator: str | None = ""  # None if the model's turn ends with its first call
    ending: str = ""
    late_name: tuple[str, str] | None = None  # what surrounds arguments that precede the name
    stands_alone: bool = False  # whether a call after any text is only text
    other_triggers: tuple[str, ...] = ()  # what models also write for the trigger in `opening`

    @property
    def triggers(self) -> list[str]:
        return [self.trigger, *self.other_triggers]

    @property
    def openings(self) -> list[str]:
        return [self.opening.replace(self.trigger, each) for each in self.triggers]

    def phrases(self) -> list[str]:
        """Returns all that it writes besides names, keys and values."""
        of_arguments = [part for part in self.arguments if isinstance(part, str)]
        return [*self.heads, *of_arguments, self.closing, *self.openings, self.ending]


def _json_heads(before: str, *keys: str) -> tuple[str, ...]:
    """Returns the heads of a call that is an object with a name. It may have no arguments."""
    named = f'{before}{{"name": "{NAME}"'
    return (*(f'{named}, "{key}": ' for key in keys), named)


HERMES = ToolCallFormat(
    name="Hermes",
    heads=_json_heads("<tool_call>\n", "arguments", "parameters"),
    arguments=JsonObject(),
    closing="}\n</tool_call>",
    trigger="<tool_call>",
    separator="\n",
    late_name=('<tool_call>{"arguments":', f', "name": "{NAME}"'),
)

_GLM = ToolCallFormat(
    name="GLM 4.7",
    heads=(f"<tool_call>{NAME}",),
    arguments=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    closing="</tool_call>",
    trigger="<tool_call>",
)

_DEEPSEEK = ToolCallFormat(
    name="DeepSeek V3.1",
    heads=(f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>",),
    arguments=JsonObject(),
    closing="<｜tool▁call▁end｜>",
    trigger="<｜tool▁calls▁begin｜>",
    opening="<｜tool▁calls▁begin｜>",
    ending="<｜tool▁calls▁end｜>",
)

_MUSE_HEAD = f'<atem:function_calls>\n<atem:invoke name="{NAME}">\n'
_INKLING_HEAD = f'<|content_invoke_tool_json|>{{"name":"{NAME}","args":'

TOOL_CALL_FORMATS = (
    HERMES,
    ToolCallFormat(
        name="Qwen3.5",
        heads=(f"<tool_call>\n<function={NAME}>\n",),
        arguments=Tags("<parameter=", ">", "</parameter>", separator="\n", padding="\n"),
        closing="</function>\n</tool_call>",
        trigger="<tool_call>",
        separator="\n",
    ),
    _GLM,
    _GLM._replace(
        name="GLM 4.5",
        heads=(f"<tool_call>{NAME}\n",),
        arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", separator="\n"),
        separator="\n",
    ),
    ToolCallFormat(
        name="Llama 3",
        heads=(
            f'{{"name": "{NAME}", "parameters": ',
            f'{{"name": "{NAME}", "arguments": ',
            f'<|python_tag|>{{"name": "{NAME}", "parameters": ',
            f'{{"type": "function", "name": "{NAME}", "parameters": ',
            f'<|python_tag|>{{"type": "function", "name": "{NAME}", "parameters": ',
        ),
        arguments=JsonObject(),
        closing="}",
        trigger='{"name"',
        separator=None,
        stands_alone=True,
    ),
    ToolCallFormat(
        name="Mistral",
        heads=(f"[TOOL_CALLS]{NAME}[ARGS]",),
        arguments=JsonObject(),
        closing="",
        trigger="[TOOL_CALLS]",
    ),
    ToolCallFormat(
        name="Mistral 7B",
        heads=_json_heads("", "arguments"),
        arguments=JsonObject(),
        closing="}",
        trigger="[TOOL_CALLS]",
        opening="[TOOL_CALLS] [",
        separator=", ",
        ending="]",
    ),
    ToolCallFormat(
        name="Granite 3",
        heads=_json_heads("", "arguments"),
        arguments=JsonObject(),
        closing="}",
        trigger="<|tool_call|>",
        opening="<|tool_call|>[",
        separator=", ",
        ending="]",
        late_name=('{"arguments":', f', "name": "{NAME}"'),
        other_triggers=("<tool_call>",),
    ),
    _DEEPSEEK,
    _DEEPSEEK._replace(
        name="DeepSeek V3",
        heads=(f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",),
        closing="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    ToolCallFormat(
        name="DeepSeek V4",
        heads=(f'<｜DSML｜ invoke name="{NAME}">\n',),
        arguments=Tags(
            '<｜DSML｜ parameter name="',
            '" string="true">',
            "</｜DSML｜ parameter>",
            separator="\n",
            before_json='" string="false">',
        ),
        closing="</｜DSML｜ invoke>",
        trigger="<｜DSML｜ calls>",
        opening="<｜DSML｜ calls>\n",
        separator="\n",
        ending="\n</｜DSML｜ calls>",
    ),
    ToolCallFormat(
        name="Gemma 4",
        heads=(f"<|tool_call>call:{NAME}{{",),
        arguments=Keywords(equals=":", comma=",", end="}", quote='<|"|>'),
        closing="<tool_call|>",
        trigger="<|tool_call>",
    ),
    ToolCallFormat(
        name="harmony",
        heads=tuple(
            f"{header}{kind}<|message|>"
            for channel in ("<|channel|>commentary", "<|channel|>analysis")
            for header in (f" to=functions.{NAME}{channel}", f"{channel} to=functions.{NAME}")
            for kind in (" json", " <|constrain|>json", "")
        ),
        arguments=JsonObject(),
        closing="",
        trigger="to=functions.",
        separator=None,
    ),
    ToolCallFormat(
        name="LFM2",
        heads=(f"{NAME}(",),
        arguments=Keywords(equals="=", comma=", ", end=")"),
        closing="",
        trigger="<|tool_call_start|>",
        opening="<|tool_call_start|>[",
        separator=", ",
        ending="]<|tool_call_end|>",
    ),
    ToolCallFormat(
        name="OLMo 3",
        heads=(f"{NAME}(",),
        arguments=Keywords(equals="=", comma=", ", end=")"),
        closing="",
        trigger="<function_calls>",
        opening="<function_calls>",
        separator="\n",
        ending="</function_calls>",
    ),
    ToolCallFormat(
        name="Muse",
        heads=(f" to={NAME}<|message|>{_MUSE_HEAD}", _MUSE_HEAD),
        arguments=Tags('<atem:parameter name="', '">', "</atem:parameter>", separator="\n"),
        closing="</atem:invoke>\n</atem:function_calls>",
        trigger="<atem:function_calls>",
        separator="<|eom|><|start|>assistant",
    ),
    ToolCallFormat(
        name="Inkling",
        heads=(f"{NAME}{_INKLING_HEAD}", _INKLING_HEAD),
        arguments=JsonObject(has_spaces=False),
        closing="}<|end_message|>",
        trigger="<|content_invoke_tool_json|>",
        separator="<|message_model|>",
    ),
)
