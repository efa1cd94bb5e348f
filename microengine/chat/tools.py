"""The tools that a model may call, and what the caller allows it to do with them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..config import checked
from ..errors import InvalidInputError
from ..sampling.schemas import Json


class Tool(msgspec.Struct):
    """A function that the model may call."""

    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None  # a JSON schema of the arguments
    strict: bool | None = None  # whether a grammar must hold the arguments to that schema

    def for_template(self) -> Json:
        """Returns the tool in the shape that chat templates expect."""
        function = {key: value for key, value in msgspec.to_builtins(self).items() if value is not None}
        return {"type": "function", "function": function}


class FunctionTool(msgspec.Struct):
    """A tool as OpenAI's chat API and transformers write it."""

    function: Tool
    type: Literal["function"] = "function"


GivenChoice = Literal["none", "auto", "required"] | FunctionTool


class ToolChoice(msgspec.Struct, frozen=True, kw_only=True):
    """Whether the reply may call tools, or must."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the only tools that may be called
    parallel: bool = True  # whether one reply may hold several calls

    @classmethod
    def of(cls, given: GivenChoice, *, parallel: bool = True) -> "ToolChoice":
        if isinstance(given, FunctionTool):
            return cls.one_call_to(given.function.name)
        return cls(mode=given, parallel=parallel)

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
    """Checks the tools that a Python caller gave."""
    return [tool.function for tool in checked("tools", given or [], list[FunctionTool])]


def read_choice(given: str | Mapping[str, Any]) -> ToolChoice:
    """Checks the `tool_choice` that a Python caller gave."""
    return ToolChoice.of(checked("tool_choice", given, GivenChoice))
