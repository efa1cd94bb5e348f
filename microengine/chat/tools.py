"""The tools that a model may call, and what the caller allows it to do with them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from ..errors import InvalidInputError
from ..options import checked
from ..structured_output.schemas import Json


class _Function(msgspec.Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(msgspec.Struct):
    """A tool as OpenAI's chat API and transformers write it."""

    function: _Function
    type: Literal["function"] = "function"


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str
    parameters: Json  # a JSON schema of the arguments
    strict: bool  # whether a grammar must hold the arguments to that schema
    declaration: Json  # for the template, with its keys in the caller's order


class ToolChoice(msgspec.Struct, frozen=True, kw_only=True):
    """Whether the reply may call tools, or must."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the only tools that may be called
    parallel: bool = True  # whether one reply may hold several calls

    @classmethod
    def one_call_to(cls, name: str) -> "ToolChoice":
        return cls(mode="required", names=(name,), parallel=False)

    def among(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """Returns the tools that the reply may call. The prompt lists the others too."""
        if self.mode == "none":
            return ()
        if self.names is not None:
            tools = [tool for tool in tools if tool.name in self.names]
        if self.mode == "required" and not tools:
            message = "tool_choice asks for a tool that is not in tools"
            raise InvalidInputError(message, "tool_choice")
        return tools


def read_tools(given: Sequence[Mapping[str, Any]] | None) -> list[Tool]:
    """Checks tools that are written as `FunctionTool` describes."""
    given = given or []
    tools = []
    for tool, raw in zip(checked("tools", given, list[FunctionTool]), given, strict=True):
        function = tool.function
        keys = {key: value for key, value in raw["function"].items() if value is not None}
        declaration = {**raw, "function": keys}
        if "type" not in raw:
            declaration = {"type": "function", **declaration}
        tools.append(
            Tool(function.name, function.parameters or {}, bool(function.strict), declaration)
        )
    return tools


def read_choice(given: str | Mapping[str, Any], *, parallel: bool = True) -> ToolChoice:
    """Checks a `tool_choice` of OpenAI's chat API."""
    choice = checked("tool_choice", given, Literal["none", "auto", "required"] | FunctionTool)
    if isinstance(choice, FunctionTool):
        return ToolChoice.one_call_to(choice.function.name)
    return ToolChoice(mode=choice, parallel=parallel)
