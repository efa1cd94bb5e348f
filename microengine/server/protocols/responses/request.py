"""Translates a body of the Responses API into a spec."""

from typing import Annotated, ClassVar, Literal, NamedTuple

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
from ..openai_body import ADDED_BY_OTHERS, ALIASES, IGNORED, ResponseFormat

CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool

_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "structured_outputs": "text.format",
}
_ITEM_KINDS = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "additional_tools", "agent_message"),
)
_TEXT_KINDS = ("input_text", "output_text", "text")
_LOGPROBS = "message.output_text.logprobs"


class _Text(msgspec.Struct):
    format: ResponseFormat | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class ResponsesBody(Body, kw_only=True):
    ignored: ClassVar = IGNORED - {"metadata"} | {
        "stream_options",
        "client_metadata",
        "max_tool_calls",  # it counts only the calls of built-in tools
        "kv_transfer_params",  # which a router adds; the server then computes the prompt itself
    }
    aliases: ClassVar = ALIASES
    unsupported: ClassVar = ADDED_BY_OTHERS | {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "moderation": (),
        "context_management": ([],),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }
    sampling_names: ClassVar = {
        *("temperature", "top_p", "min_p", "stop", *EXTRA_SAMPLING),
        *("repetition_penalty", "frequency_penalty", "presence_penalty"),
        "include_stop_str_in_output",
    }

    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    stream: bool = False
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] = field(default_factory=list)
    metadata: Json = field(default_factory=dict)
    chat_template_kwargs: Json = field(default_factory=dict)


class _Tool(msgspec.Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None  # of a custom tool's input
    tools: list[Json] = field(default_factory=list)  # in a namespace


class _Call(msgspec.Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str | None = None  # in their place, for a custom tool


class _Result(msgspec.Struct):
    call_id: str
    output: str | list[Json]


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class _AgentMessage(msgspec.Struct):
    author: str
    recipient: str
    content: str | list[Json]


class _Thought(msgspec.Struct):
    class Part(msgspec.Struct):
        text: str

    content: list[Part] | None = None
    summary: list[Part] | None = None


class ClientTool(NamedTuple):
    """What the client calls a tool that the model knows as a plain function."""

    name: str
    namespace: str | None
    is_custom: bool
    function: Json


def read_request(body: ResponsesBody) -> tuple[ChatSpec, dict[str, ClientTool]]:
    """Returns the spec, and the client's tools by the names that the model has for them."""
    if _LOGPROBS in body.include:
        raise InvalidInputError(f"include={_LOGPROBS!r} is not supported", "include")

    tools = _tools(body.tools, "tools")
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        name = f"input[{index}]"
        if _is_of_built_in_tool(str(item.get("type"))):
            continue
        kind = kind_of(item, name, _ITEM_KINDS, default="message")
        if kind == "additional_tools":
            tools |= _tools(checked(name, item.get("tools"), list[Json]), f"{name}.tools")
        else:
            _add_item(messages, kind, item, name)

    sampling = dict(body.sampling)
    if body.max_output_tokens is not None:
        sampling["max_tokens"] = body.max_output_tokens
    if body.text and body.text.format and body.text.format.type != "text":
        sampling["structured_outputs"] = body.text.format.form("text.format", missing="schema")
    options = ChatOptions(
        tools=read_tools([tool.function for tool in tools.values()]),
        tool_choice=_tool_choice(body),
        variables=body.chat_template_kwargs,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
    )
    spec = ChatSpec(
        model=body.model,
        messages=messages,
        options=options,
        sampling=sampling,
        field_names=_FIELD_NAMES,
    )
    return spec, tools


def _is_of_built_in_tool(kind: str) -> bool:
    """The model is told of no such tool, so a past call of one is passed over."""
    return kind not in _ITEM_KINDS and kind.endswith(("_call", "_output", "_list_tools"))


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _tools(given: list[Json], field: str, namespace: str | None = None) -> dict[str, ClientTool]:
    """Reads the tools that the client runs. The model is not told of the built-in ones."""
    tools: dict[str, ClientTool] = {}
    for index, raw in enumerate(given):
        name = f"{field}[{index}]"
        kind = checked(f"{name}.type", raw.get("type"), str)
        if kind not in ("function", "custom", "namespace"):
            continue
        tool = checked(name, raw, _Tool)
        flat_name = _flat_name(namespace, tool.name)
        if kind == "namespace":
            tools |= _tools(tool.tools, f"{name}.tools", flat_name)
            continue
        parameters = _custom_parameters(tool) if kind == "custom" else tool.parameters
        function = function_tool(flat_name, tool.description, parameters, tool.strict)
        tools[flat_name] = ClientTool(tool.name, namespace, kind == "custom", function)
    return tools


def _custom_parameters(tool: _Tool) -> Json:
    text = {"type": "string", "description": "The tool's input."}
    if tool.format and "definition" in tool.format:
        text["description"] += f" It follows this grammar:\n{tool.format['definition']}"
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


class _Named(msgspec.Struct):
    name: str
    namespace: str | None = None


class _Allowed(msgspec.Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


def _tool_choice(body: ResponsesBody) -> ToolChoice:
    given = body.tool_choice
    parallel = body.parallel_tool_calls
    if isinstance(given, str):
        return ToolChoice(mode=given, parallel=parallel)
    if kind_of(given, "tool_choice", ("function", "custom", "allowed_tools")) != "allowed_tools":
        named = checked("tool_choice", given, _Named)
        return ToolChoice.one_call_to(_flat_name(named.namespace, named.name))

    allowed = checked("tool_choice", given, _Allowed)
    entries = [checked("tool_choice", each, _Named) for each in allowed.tools if "name" in each]
    names = tuple(_flat_name(each.namespace, each.name) for each in entries)
    return ToolChoice(mode=allowed.mode, names=names, parallel=parallel)


def _add_item(messages: list[Json], kind: str, item: Json, name: str) -> None:
    """Adds an item to the messages. The items of one reply go back into one message."""
    if kind == "reasoning":
        thought = checked(name, item, _Thought)
        if text := "\n\n".join(part.text for part in thought.content or thought.summary or ()):
            messages.append({"role": "assistant", "content": "", "reasoning_content": text})
    elif kind == "agent_message":
        sent = checked(name, item, _AgentMessage)
        heading = f"A message from {sent.author} to {sent.recipient}:"
        content = joined([heading, _content(sent.content, f"{name}.content")], "\n")
        messages.append({"role": "user", "content": content})
    elif kind.endswith("_output"):
        result = checked(name, item, _Result)
        content = _content(result.output, f"{name}.output")
        messages.append({"role": "tool", "tool_call_id": result.call_id, "content": content})
    elif kind.endswith("_call"):
        call = checked(name, item, _Call)
        arguments = call.arguments if call.input is None else {CUSTOM_INPUT: call.input}
        entry = past_call(call.call_id, _flat_name(call.namespace, call.name), arguments)
        _open_reply(messages).setdefault("tool_calls", []).append(entry)
    else:
        message = checked(name, item, _Message)
        content = _content(message.content, f"{name}.content")
        if message.role == "assistant" and isinstance(content, str):
            reply = _open_reply(messages)
            reply["content"] = "\n\n".join(filter(None, [reply["content"], content]))
        else:
            messages.append({"role": message.role, "content": content})


def _open_reply(messages: list[Json]) -> Json:
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or not isinstance(last["content"], str):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _content(given: str | list[Json], field: str) -> str | list[Json]:
    if isinstance(given, str):
        return given
    parts: list[Json] = []
    for index, part in enumerate(given):
        name = f"{field}[{index}]"
        if part.get("type") == "encrypted_content":  # which only OpenAI can read
            continue
        kind = kind_of(part, name, (*_TEXT_KINDS, "refusal", "input_image"))
        if kind == "input_image":
            url = checked(f"{name}.image_url", part.get("image_url"), str)
            parts.append({"type": "image_url", "image_url": url})
        else:
            key = "refusal" if kind == "refusal" else "text"
            parts.append({"type": "text", "text": checked(f"{name}.{key}", part.get(key), str)})
    return joined([parts])
