"""Drafts by copying from a text that ends as the sequence does. It needs no model, and no time."""

import abc
import itertools
from collections.abc import Iterator, Sequence

from ..core.request import Request
from ..core.scheduler.plan import Span
from .drafter import Acceptance, DrafterInputs, Wanted

GRAM_SIZES = (4, 2, 1)
_LONG_MATCH = 16


class Copier(abc.ABC):
    """Follows one sequence. It scores its guess at every token, drafted or not, at no cost."""

    def __init__(self, tokens: list[int], num_seen: int, priors: Sequence[Acceptance]) -> None:
        self.copied: Sequence[int] = ()  # the text that guesses come from
        self.source = 0  # the position in it of the next guess
        self.length = 0  # how many tokens before that match the ending; 0 means no guess
        self.drafts: list[int] = []  # the latest that it gave
        self._tokens = tokens  # the sequence's own list, which grows
        self._num_seen = num_seen
        self._records = [Acceptance(prior, memory=24) for prior in priors]

    @abc.abstractmethod
    def _find(self, gram: list[int]) -> tuple[Sequence[int], int] | None:
        """Returns a text that holds the tokens just seen, and the position after them."""

    def record_for(self, match_length: int) -> Acceptance:
        return self._records[min(match_length, _LONG_MATCH).bit_length() - 1]

    def guess(self, count: int) -> list[int]:
        """Returns up to `count` tokens that it expects after the committed ones."""
        copied = self.copied[self.source : self.source + count]
        if self.copied is self._tokens:  # the end may loop
            return list(itertools.islice(itertools.cycle(copied), count))
        return list(copied)

    def expected_pending(self, most: int) -> int:
        """Returns how many of `most` pending tokens there will be, if its guess is right.

        The step in flight adds one, and one more for each of its drafts that agrees with the guess.
        """
        if most <= 1:
            return most
        pairs = zip(self.drafts, self.guess(most - 1), strict=False)
        return 1 + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def catch_up(self) -> None:
        """Takes in the tokens that the sequence has gained."""
        for token in self._tokens[self._num_seen :]:
            self._see(token)
            for size in GRAM_SIZES:
                if self.length < size <= self._num_seen and (
                    found := self._find(self._tokens[self._num_seen - size : self._num_seen])
                ):
                    self._jump(*found)

    def _see(self, token: int) -> None:
        self._num_seen += 1
        if self.length:
            hit = self.copied[self.source] == token
            self.record_for(self.length).record(hit)
            self.source += 1
            goes_on = hit and self.source < len(self.copied)
            self.length = min(self.length + 1, _LONG_MATCH) if goes_on else 0

    def _jump(self, copied: Sequence[int], source: int) -> None:
        """Takes its guesses from there, and measures how far back that matches."""
        longest = min(source, self._num_seen, _LONG_MATCH)
        length = 1
        while (
            length < longest
            and copied[source - length - 1] == self._tokens[self._num_seen - length - 1]
        ):
            length += 1
        self.copied = copied
        self.source = source
        self.length = length


class CopyingDrafter(abc.ABC):
    """A `Drafter` that guesses the pending tokens too, so that no step waits for them."""

    sees_past_pending = True
    PRIORS = (0.15, 0.3, 0.5, 0.7, 0.9)  # for matches of 1, 2, 4, 8 and 16 tokens or more

    def __init__(self, _: DrafterInputs) -> None:
        self._priors = [Acceptance(prior, memory=200) for prior in self.PRIORS]
        self._copiers: dict[Request, Copier | None] = {}

    @abc.abstractmethod
    def _new_copier(self, sequence: Request) -> Copier | None: ...

    def chances(self, span: Span[Request], limit: int) -> Iterator[float]:
        sequence = span.sequence
        if sequence not in self._copiers:
            self._copiers[sequence] = self._new_copier(sequence)
        copier = self._copiers[sequence]
        if copier is None:
            return
        copier.catch_up()
        if copier.length == 0:
            return
        chance = 1.0
        num_pending = copier.expected_pending(span.num_pending)
        for depth in range(len(copier.guess(num_pending + limit))):
            chance *= copier.record_for(copier.length + depth).rate
            if depth >= num_pending:
                yield chance

    def seconds(self, sequence: Request, depth: int, others: int) -> float:
        return 0.0

    def draft(self, wanted: Sequence[Wanted]) -> list[list[int]]:
        drafts = []
        for span, count in wanted:
            copier = self._copiers[span.sequence]
            assert copier
            num_pending = copier.expected_pending(span.num_pending)
            copier.drafts = copier.guess(num_pending + count)[num_pending:]
            drafts.append(copier.drafts)
        return drafts

    def release(self, sequence: Request) -> None:
        self._copiers.pop(sequence, None)


def as_text(tokens: Sequence[int]) -> str:
    """Returns a character for each token. A table for searching would take 70 times the memory."""
    return "".join(map(chr, tokens))
