"""What every backend needs to keep LoRA adapters: their terms, and a table of them by matrix."""

import abc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor


class LoraTerm(NamedTuple):
    """Adds `scale * up @ (down @ x)` to some of a matrix's channels. Tensors are on the host.

    A gated matrix counts its gate channels first, and the term is added before the gate.
    """

    first_channel: int
    down: Tensor  # [rank, inputs]
    up: Tensor  # [channels, rank]
    scale: float


class LoraChange(NamedTuple):
    """All that one adapter adds to one matrix."""

    matrix: Sequence[Any]  # as `Backend.pack` returned it: a part for each format
    terms: list[LoraTerm]
    expert: int | None = None  # if so, `matrix` is a stack


class OwnEmbeddings(NamedTuple):
    """The rows of an embedding that one adapter replaces."""

    table: Sequence[Any]
    places: Tensor  # int32: each token's row of `rows`, or -1; on the backend's device
    rows: Sequence[Any]  # as `Backend.pack` returned them


class Factors(NamedTuple):
    """Several terms as one, with their ranks end to end and padded with zeros."""

    down: Tensor  # [ranks, inputs]
    scales: Tensor  # float32 [ranks]
    up: Tensor  # [channels, ranks]; each term's channels are 0 at the other terms' ranks

    @classmethod
    def join(cls, terms: Sequence[LoraTerm], num_channels: int, rank_padding: int = 1) -> "Factors":
        ranks = sum(len(term.down) for term in terms)
        ranks += -ranks % rank_padding
        like = terms[0].down
        joined = cls(
            down=like.new_zeros(ranks, like.shape[1]),
            scales=like.new_zeros(ranks, dtype=torch.float32),
            up=like.new_zeros(num_channels, ranks),
        )
        for term, channels, own_ranks in places_of(terms):
            joined.down[own_ranks] = term.down
            joined.scales[own_ranks] = term.scale
            joined.up[channels, own_ranks] = term.up
        return joined

    def to(self, device: torch.device, dtype: torch.dtype) -> "Factors":
        return Factors(
            down=self.down.to(dtype).to(device),
            scales=self.scales.to(device),
            up=self.up.to(dtype).to(device),
        )


def places_of(terms: Sequence[LoraTerm]) -> Iterator[tuple[LoraTerm, slice, slice]]:
    """Yields each term with its channels, and with its ranks among those of `Factors`."""
    first_rank = 0
    for term in terms:
        channels = slice(term.first_channel, term.first_channel + len(term.up))
        yield term, channels, slice(first_rank, first_rank + len(term.down))
        first_rank += len(term.down)


class PartLoras(Protocol):
    """The adapters of one part of a matrix, in a backend's own layout.

    An entry's number is its adapter's slot or, in a stack, `slot * experts + expert`.
    """

    def put(self, entry: int, terms: Sequence[LoraTerm], slot: int) -> bool:
        """Fills an entry. Returns whether ops that were recorded before cannot apply it."""

    def clear(self, entry: int) -> None:
        """Empties an entry, if it is not empty already."""


P = TypeVar("P", bound=PartLoras)


class LoraTable(abc.ABC, Generic[P]):
    """Holds a model's adapters. `Ops.linear` looks its matrix up here, so no layer knows of them.

    A slot is a number above 0. A row whose slot is empty, or 0, is the base model's.
    """

    def __init__(self) -> None:
        self.slots: set[int] = set()  # those that are filled
        # By the id of a part, which is kept here so that its id is never reused.
        self._parts: dict[int, tuple[Any, P]] = {}
        self._entries: defaultdict[int, list[tuple[P, int]]] = defaultdict(list)  # by slot
        self.embeddings: dict[int, OwnEmbeddings] = {}  # by slot; a change outdates compiled passes

    def add(self, slot: int, changes: Iterable[LoraChange]) -> bool:
        """Fills an empty slot. Returns whether passes that were compiled before cannot apply it."""
        self.slots.add(slot)
        outdates = False
        for change in changes:
            entry = slot
            if change.expert is None:
                targets = [(part, part, terms) for part, terms in self._by_part(change)]
            else:
                first, count = self._open_stack(change.matrix)
                targets = [(change.matrix, first, change.terms)]
                entry = slot * count + change.expert
            for key, part, terms in targets:
                if id(key) not in self._parts:
                    self._parts[id(key)] = key, self._new_part(part)
                    outdates = True
                loras = self._parts[id(key)][1]
                self._entries[slot].append((loras, entry))
                outdates |= loras.put(entry, terms, slot)
        return outdates

    def remove(self, slot: int) -> None:
        self.slots.discard(slot)
        self.embeddings.pop(slot, None)
        for loras, entry in self._entries.pop(slot, ()):
            loras.clear(entry)

    def embeddings_of(self, table: object) -> dict[int, OwnEmbeddings]:
        return {slot: own for slot, own in self.embeddings.items() if own.table is table}

    def of(self, part: object) -> P | None:
        """Returns the adapters of a stack or a matrix's part, unless none has ever changed it."""
        entry = self._parts.get(id(part))
        return None if entry is None else entry[1]

    @abc.abstractmethod
    def _new_part(self, part: Any) -> P:
        """Returns empty slots for one part of a matrix."""

    @abc.abstractmethod
    def _shape_of(self, part: Any) -> tuple[int, int]:
        """Returns the numbers of a part's channels and inputs."""

    @abc.abstractmethod
    def _open_stack(self, stack: Any) -> tuple[Any, int]:
        """Returns a stack's first matrix, and the number of its matrices."""

    def _by_part(self, change: LoraChange) -> Iterator[tuple[Any, list[LoraTerm]]]:
        """Yields each part that has terms, with those. Their channels count from its start."""
        left_over = len(change.terms)
        first_channel = 0
        for part in change.matrix:
            num_channels, num_inputs = self._shape_of(part)
            own = []
            for term in change.terms:
                start = term.first_channel - first_channel
                if 0 <= start <= num_channels - len(term.up) and term.down.shape[1] == num_inputs:
                    own.append(term._replace(first_channel=start))
            if own:
                yield part, own
            left_over -= len(own)
            first_channel += num_channels
        if left_over:
            raise ValueError("a term of an adapter does not fit its matrix")
