"""A plan says what one step computes, in plain integers."""

from collections import abc
from typing import Generic, TypeVar

import msgspec

from .sequence import Sequence

S_co = TypeVar("S_co", bound=Sequence, covariant=True)


class Span(msgspec.Struct, Generic[S_co], frozen=True):
    """Positions `[start, end)` of one sequence, which a step computes."""

    sequence: S_co
    start: int
    end: int
    length: int  # the sequence's length when this was planned; drafts lie past it
    admission: int = 0  # the sequence's `num_admissions` when this was planned
    scored: range = range(0)  # the positions whose logits score the next token of the prompt
    drafts: tuple[int, ...] = ()

    @property
    def samples(self) -> bool:
        """Whether the span reaches the sequence's last token, so that a new one is drawn."""
        return self.end >= self.length

    @property
    def decoding(self) -> bool:
        """Whether the span starts at the sequence's last token."""
        return self.start == self.length - 1

    @property
    def drawn(self) -> range:
        """The positions whose logits a token is drawn from."""
        return range(max(self.start, self.length - 1), self.end)

    @property
    def tokens_ahead(self) -> tuple[int, ...]:
        """The tokens after the committed ones: drafts, or `-1 - row` for a pending token."""
        if self.length > len(self.sequence.token_ids):
            return (-1 - self.sequence.pending_row,)
        return self.drafts

    def with_drafts(self, drafts: abc.Sequence[int]) -> "Span[S_co]":
        """Returns this decoding span, lengthened to verify `drafts`."""
        return msgspec.structs.replace(self, end=self.end + len(drafts), drafts=tuple(drafts))


Plan = abc.Sequence[Span[S_co]]
