"""A plan says what one step computes, in plain integers."""

from collections import abc
from typing import Generic, TypeVar

import msgspec

from .sequence import Sequence

MAX_EXTRA_ROWS = 256  # of logits in one step, for scoring prompts and verifying drafts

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
    # For a model with recurrent state, these are the state slots of snapshots.
    restore_from: int | None = None  # the one that its sequence resumes from
    save_to: int | None = None  # the one that takes its state after the step

    @property
    def samples(self) -> bool:
        """Whether the span reaches the sequence's last token, so that a new one is sampled."""
        return self.end >= self.length

    @property
    def decoding(self) -> bool:
        """Whether the span starts at the sequence's last token."""
        return self.start == self.length - 1

    @property
    def sampled_positions(self) -> range:
        """The positions whose logits a token is sampled from."""
        return range(max(self.start, self.length - 1), self.end)

    @property
    def num_pending(self) -> int:
        """How many tokens the step in flight adds before this span, if no draft is rejected."""
        return self.length - len(self.sequence.token_ids)

    @property
    def tokens_ahead(self) -> tuple[int, ...]:
        """The tokens after the committed ones: `-1 - row` for each pending one, then drafts."""
        sequence = self.sequence
        num_pending = self.length - len(sequence.token_ids)
        if num_pending <= 0:
            return self.drafts
        if num_pending == 1:  # the usual case, made quick
            return (-1 - sequence.pending_row, *self.drafts)
        rows = range(sequence.pending_row + 1 - num_pending, sequence.pending_row + 1)
        return (*(-1 - row for row in rows), *self.drafts)


Plan = abc.Sequence[Span[S_co]]
