"""What goes into the core: descriptions of what to generate."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ...chat.encoder import ChatOptions
from ...chat.messages import Message
from ...errors import InvalidInputError
from ...kv_transfer.messages import TransferParams
from ...structured_output.schemas import Json

Sampling = Mapping[str, Any]  # options named as in `SamplingParams`, which checks them later
FieldNames = Mapping[str, str]  # the protocol's name for a field, where ours differs


class ChatSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Asks for the next message of a conversation."""

    model: str | None  # the served model's name, or an adapter's
    messages: Sequence[Message]
    sampling: Sampling
    options: ChatOptions = ChatOptions()
    default_max_tokens: int | None = None  # unlike the option, it is cut to fit the context
    streamed: bool = False  # so that its replies are not held
    returns_ids: bool = False  # whether the reply lists token ids, so that no token may be skipped
    field_names: FieldNames = {}
    kv_transfer: TransferParams | None = None
    keeps_last: int | None = None  # tokens of a prompt; -1 is as many as leave room for the reply


class CompletionSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Asks for the continuation of one or more plain prompts."""

    model: str | None
    prompts: str | list[Any]  # a text, a list of ids, or a list of either
    sampling: Sampling
    default_max_tokens: int
    add_special_tokens: bool
    streamed: bool = False
    returns_ids: bool = False
    field_names: FieldNames = {}
    kv_transfer: TransferParams | None = None
    keeps_last: int | None = None  # tokens of a prompt; -1 is as many as leave room for the reply


def constrained(sampling: Sampling, form: Json, param: str) -> Json:
    """Returns the options with the reply held to `form`, which the field `param` asked for."""
    if "structured_outputs" in sampling:
        raise InvalidInputError(f"{param} sets the reply's form, and so does another field", param)
    return {**sampling, "structured_outputs": form}
