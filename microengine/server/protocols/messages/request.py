"""Translates a body of the Messages API into a spec."""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, field

from ....chat.encoder import ChatOptions
from ....chat.repairs import joined
from ....chat.tools import ToolChoice, read_tools
from ....errors import InvalidInputError
from ....options import checked
from ...service.specs import ChatSpec
from ...wire import Json
from ..body import EXTRA_SAMPLING, Body, function_tool, kind_of, past_call

_FIELD_NAMES = {"stop": "stop_sequences", "structured_outputs": "output_config.format"}
_MODES: dict[str, Literal["none", "auto", "required"]] = {
    "none": "none",
    "auto": "auto",
    "any": "required",
}
_PLAIN_KINDS = ("text", "image", "document")
_RESULT_KINDS = (*_PLAIN_KINDS, "tool_reference")
_KINDS_OF_ROLE = {
    "system": ("text",),
    "user": (*_PLAIN_KINDS, "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Json]


class _Choice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


class MessagesBody(Body, kw_only=True):
    ignored: ClassVar = None  # clients send the fields of any beta that the real service has
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "container": (),
        "mcp_servers": ([],),
        "thread": ({"type": "create"},),  # to continue one, the server would need its history
    }
    sampling_names: ClassVar = {"temperature", "top_p", *EXTRA_SAMPLING}

    messages: list[_Message]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    system: str | list[Json] = ""
    stop_sequences: list[str] = field(default_factory=list)
    stream: bool = False
    tools: list[Json] = field(default_factory=list)
    tool_choice: _Choice = field(default_factory=_Choice)
    thinking: _Thinking | None = None
    output_config: _Output = field(default_factory=_Output)
    output_format: _Format | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json = field(default_factory=dict)


class _Tool(msgspec.Struct):
    name: Annotated[str, Meta(min_length=1)]
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class _MediaSource(msgspec.Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


def read_request(body: MessagesBody) -> ChatSpec:
    if not body.messages:
        raise InvalidInputError("messages must be a list of one or more", "messages")
    messages = []
    if system := _system_text(body.system, "system"):
        messages.append({"role": "system", "content": system})
    for index, message in enumerate(body.messages):
        messages += _turns(message, f"messages[{index}].content", is_first=index == 0)

    sampling = body.sampling | {"stop": body.stop_sequences}
    if body.thinking and body.thinking.budget_tokens is not None:
        sampling = {"thinking_token_budget": body.thinking.budget_tokens} | sampling
    if form := body.output_config.format or body.output_format:
        sampling["structured_outputs"] = {"json": form.schema}
    last = messages[-1]
    contents = [body.system, *(message.content for message in body.messages)]
    options = ChatOptions(
        tools=read_tools(_functions(body.tools)),
        tool_choice=_tool_choice(body.tool_choice),
        variables=body.chat_template_kwargs,
        reasoning_effort=body.output_config.effort,
        thinks=body.thinking.type != "disabled" if body.thinking else None,
        continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        blocks=[*body.tools, *(block for each in contents for block in _as_blocks(each))],
    )
    # Clients ask for as many tokens as Claude could give, so that is cut to fit the context.
    return ChatSpec(
        model=body.model,
        messages=messages,
        options=options,
        sampling=sampling,
        default_max_tokens=body.max_tokens,
        field_names=_FIELD_NAMES,
    )


def _functions(tools: list[Json]) -> list[Json]:
    """Reads the tools that have a schema. The model is not told of the built-in ones."""
    functions = []
    for index, raw in enumerate(tools):
        if raw.get("type") in (None, "custom"):
            tool = checked(f"tools[{index}]", raw, _Tool)
            functions.append(
                function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            )
    return functions


def _tool_choice(given: _Choice) -> ToolChoice:
    if given.type != "tool":
        return ToolChoice(mode=_MODES[given.type], parallel=not given.disable_parallel_tool_use)
    if given.name is None:
        raise InvalidInputError("tool_choice needs a name", "tool_choice")
    return ToolChoice.one_call_to(given.name)


def _as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _system_text(content: str | list[Json], field: str) -> str | list[Json]:
    return joined([_parts(_as_blocks(content), field, _KINDS_OF_ROLE["system"])])


def _turns(message: _Message, field: str, *, is_first: bool) -> list[Json]:
    """Returns one message as turns. Each of a user's tool results is a turn of its own."""
    if message.role == "system":
        # Some templates would move a later one to the start, and so change every prefix.
        role = "system" if is_first else "user"
        return [{"role": role, "content": _system_text(message.content, field)}]

    results = []
    parts = []
    thoughts = []
    calls = []
    for index, block in enumerate(_as_blocks(message.content)):
        name = f"{field}[{index}]"
        if str(block.get("type")).endswith(("_tool_use", "_tool_result")):  # of a built-in tool
            continue
        kind = kind_of(block, name, _KINDS_OF_ROLE[message.role])
        if kind == "tool_result":
            results.append(_result(checked(name, block, _ToolResult), name))
        elif kind == "tool_use":
            use = checked(name, block, _ToolUse)
            calls.append(past_call(use.id, use.name, use.input))
        elif kind == "thinking":
            thoughts.append(checked(f"{name}.thinking", block.get("thinking"), str))
        elif kind in _PLAIN_KINDS:
            parts.append(_part(block, kind, name))

    turn: Json = {"role": message.role, "content": joined([parts])}
    if thoughts:
        turn["reasoning_content"] = "\n\n".join(thoughts)
    if calls:
        turn["tool_calls"] = calls
    return results if results and not parts else [*results, turn]


def _result(result: _ToolResult, field: str) -> Json:
    parts = _parts(_as_blocks(result.content or ""), f"{field}.content", _RESULT_KINDS)
    content = joined(["The tool failed." if result.is_error else "", parts])
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _parts(blocks: list[Json], field: str, kinds: tuple[str, ...]) -> list[Json]:
    names = [f"{field}[{index}]" for index in range(len(blocks))]
    pairs = zip(blocks, names, strict=True)
    return [_part(block, kind_of(block, name, kinds), name) for block, name in pairs]


def _part(block: Json, kind: str, field: str) -> Json:
    if kind == "text":
        return {"type": "text", "text": checked(f"{field}.text", block.get("text"), str)}
    if kind == "tool_reference":  # a search found this tool, which is now among the others
        tool = checked(f"{field}.tool_name", block.get("tool_name"), str)
        return {"type": "text", "text": f"You can now call {tool}."}

    name = f"{field}.source"
    source = checked(name, block.get("source"), _MediaSource)
    if kind == "document":
        kind_of(block["source"], name, ("text",))
        texts = [block.get("title"), block.get("context"), source.data]
        return {"type": "text", "text": "\n".join(str(text) for text in texts if text)}
    if kind_of(block["source"], name, ("base64", "url")) == "url":
        return {"type": "image_url", "image_url": source.url}
    return {"type": "image_url", "image_url": f"data:{source.media_type};base64,{source.data}"}
