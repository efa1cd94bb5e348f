"""What a router carries from a producer to a consumer, and what those two say to each other."""

import hashlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

ENGINE_ROUTE = "/v1/kv/engine"
READ_ROUTE = "/v1/kv/read"
RELEASE_ROUTE = "/v1/kv/release"

CHECKSUM_BYTES = 32

# A router in the same program may put `TransferParams` under this key of a call's ASGI scope, and
# leave its body as it is. A producer then answers with nothing but its own `TransferParams`.
SCOPE_KEY = "microengine.kv_transfer_params"

# The kinds of block in a cache: the usual, the windowed layers' own, and recurrent states.
BlockKind = Literal["blocks", "windows", "states"]

_Name = Annotated[str, Meta(max_length=128)]

# Why a consumer computed a prompt itself.
Reason = Literal["unreachable", "timeout", "not_held", "mismatch", "corrupt", "no_room"]


class TransferError(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason: Reason = reason


class Offer(msgspec.Struct, frozen=True):
    """The start of one prompt, which a producer holds."""

    handle: _Name
    num_tokens: Annotated[int, Meta(ge=0)]


class TransferParams(msgspec.Struct, frozen=True):
    """A body's `kv_transfer_params`. vLLM's other keys, such as `remote_host`, are never read."""

    do_remote_decode: bool | None = False
    do_remote_prefill: bool | None = False
    remote_engine_id: _Name | None = None
    remote_offers: list[Offer] | None = None  # one for each prompt


class EngineId(msgspec.Struct, frozen=True):
    engine_id: _Name


class Read(msgspec.Struct, frozen=True):
    """Asks for some parts of a leased prompt. They come as bytes, followed by a checksum."""

    handle: _Name
    identity: dict[str, str]  # all that the consumer's own cache of this prompt would depend on
    kind: BlockKind
    indices: Annotated[list[int], Meta(min_length=1)]  # of the prompt's blocks


class Release(msgspec.Struct, frozen=True):
    handle: _Name


def checksum(read: Read, content: memoryview) -> bytes:
    """It covers the question too, so that the answer to another cannot pass."""
    digest = hashlib.sha256(msgspec.json.encode(read))
    digest.update(content)
    return digest.digest()
