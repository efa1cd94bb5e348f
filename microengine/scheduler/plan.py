"""What one step computes, in plain integers."""

from collections import abc
from typing import Generic, NamedTuple, TypeVar

from .sequence import Sequence

S_co = TypeVar("S_co", bound=Sequence, covariant=True)


class Span(NamedTuple, Generic[S_co]):
    """Positions `[start, end)` of a sequence that had `length` tokens when it was planned. Drafts lie past those."""

    sequence: S_co
    start: int
    end: int
    length: int
    admission: int = 0  # the sequence's `num_admissions` then
    scored: range = range(0)  # the positions whose logits score the next token of the prompt
    drafts: tuple[int, ...] = ()

    @property
    def samples(self) -> bool:
        return self.end >= self.length

    @property
    def decoding(self) -> bool:
        return self.start == self.length - 1

    @property
    def drawn(self) -> range:
        """The positions whose logits a token is drawn from."""
        return range(max(self.start, self.length - 1), self.end)

    @property
    def tokens_ahead(self) -> tuple[int, ...]:
        """What follows the known tokens, until the next commit: drafts, or `-1 - row` for a token not yet seen."""
        return (
            (-1 - self.sequence.unseen_row,)
            if self.length > len(self.sequence.token_ids)
            else self.drafts
        )


Plan = abc.Sequence[Span[S_co]]
