"""What goes into the core: descriptions of what to generate."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ...errors import InvalidInputError
from ...text.chat import ChatOptions, Message
from ...text.tools import Json

Sampling = Mapping[str, Any]  # options named as in `SamplingParams`, which checks them later


class Tool(msgspec.Struct):
    """A function that the model may call."""

    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None  # a JSON schema of the arguments
    strict: bool | None = None  # whether a grammar must hold the arguments to that schema

    def for_template(self) -> Json:
        """Returns the tool in the shape that chat templates expect."""
        function: Json = {"name": self.name}
        if self.description is not None:
            function["description"] = self.description
        if self.parameters is not None:
            function["parameters"] = self.parameters
        return {"type": "function", "function": function}


class ChatPrompt(msgspec.Struct, frozen=True, kw_only=True):
    """A conversation, with everything else that the chat template is given."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    template_variables: Mapping[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def template_options(self) -> ChatOptions:
        return ChatOptions(
            tools=[tool.for_template() for tool in self.tools],
            variables=self.template_variables,
            add_generation_prompt=self.add_generation_prompt and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )


class ToolChoice(msgspec.Struct, frozen=True, kw_only=True):
    """Whether the reply may call tools, or must."""

    mode: Literal["none", "auto", "required"] = "auto"
    name: str | None = None  # the only tool that may be called
    parallel: bool = True  # whether one reply may hold several calls


class ChatSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Asks for the next message of a conversation."""

    prompt: ChatPrompt
    sampling: Sampling
    tool_choice: ToolChoice = ToolChoice()


class CompletionSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Asks for the continuation of one or more plain prompts."""

    prompts: str | list[Any]  # a text, a list of ids, or a list of either
    sampling: Sampling
    default_max_tokens: int
    add_special_tokens: bool


def constrained(sampling: Sampling, form: Json, param: str) -> Json:
    """Returns the options with the reply held to `form`, which the field `param` asked for."""
    if "structured_outputs" in sampling:
        raise InvalidInputError(f"{param} sets the reply's form, and so does another field", param)
    return {**sampling, "structured_outputs": form}
