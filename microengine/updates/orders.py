"""What every rank of a model does together, between steps."""

from typing import Literal

import msgspec

Tag = Literal["weights", "kv_cache"]  # the two parts of an engine's memory
TAGS: tuple[Tag, ...] = ("weights", "kv_cache")

# The kinds of place in a cache: blocks, the windowed layers' own blocks, and state slots.
Kind = Literal["blocks", "windows", "states"]


class _Order(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class AddLora(_Order, frozen=True):
    slot: int
    content: bytes


class RemoveLora(_Order, frozen=True):
    slot: int


class Rewrite(_Order, frozen=True):
    """The tensors themselves follow, one at a time."""

    dtypes: dict[str, str]  # by each tensor's name


class Sleep(_Order, frozen=True):
    drops_weights: bool


class Wake(_Order, frozen=True):
    tags: tuple[Tag, ...]


class HashWeights(_Order, frozen=True):
    pass


class CopyOut(_Order, frozen=True):
    kind: Kind
    places: list[int]


class CopyIn(_Order, frozen=True):
    """The bytes themselves follow."""

    kind: Kind
    places: list[int]


Order = AddLora | RemoveLora | Rewrite | Sleep | Wake | HashWeights | CopyOut | CopyIn
