"""Drafts by copying what followed an earlier occurrence of the text's ending."""

import itertools
from collections.abc import Iterator, Sequence

from ..core.request import Request
from ..core.scheduler.plan import Span
from .drafter import Acceptance, DrafterInputs, Wanted

_GRAM_SIZES = (4, 2, 1)
_LONG_MATCH = 16
_PRIORS = (0.15, 0.3, 0.5, 0.7, 0.9)  # for matches of 1, 2, 4, 8 and 16 tokens or more


class _NgramMatcher:
    """Follows one sequence. It scores its guess at every token, drafted or not, at no cost."""

    def __init__(self, tokens: list[int], priors: list[Acceptance]) -> None:
        self.source = 0  # the position that the next guess is copied from
        self.length = 0  # how many tokens before it match the ending; 0 means no guess
        self.drafts: list[int] = []  # the latest that it gave
        self._records = [Acceptance(prior, memory=24) for prior in priors]
        self._tokens = tokens  # the sequence's own list, which grows
        # A character for each token seen. Searching it needs no table, which would take 70 times
        # the memory for each choice.
        self._text = "".join(map(chr, tokens[:-1]))

    def record_for(self, match_length: int) -> Acceptance:
        return self._records[min(match_length, _LONG_MATCH).bit_length() - 1]

    def guess(self, count: int) -> list[int]:
        """Returns the `count` tokens that it expects after the committed ones."""
        copied = self._tokens[self.source : self.source + count]
        return list(itertools.islice(itertools.cycle(copied), count))  # the end may loop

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
        for token in self._tokens[len(self._text) :]:
            if self.length:
                self._score_guess(token)
            before = self._text
            self._text += chr(token)
            for size in _GRAM_SIZES:
                if self.length < size <= len(self._text):
                    start = before.rfind(self._text[-size:])
                    if start >= 0:
                        self._jump(start + size, len(self._text))

    def _score_guess(self, token: int) -> None:
        hit = self._tokens[self.source] == token
        self.record_for(self.length).record(hit)
        self.source += 1
        self.length = min(self.length + 1, _LONG_MATCH) if hit else 0

    def _jump(self, source: int, end: int) -> None:
        """Takes its guesses from `source`, and measures how far back that matches."""
        tokens = self._tokens
        longest = min(source, _LONG_MATCH)
        length = 1
        while length < longest and tokens[source - length - 1] == tokens[end - length - 1]:
            length += 1
        self.source = source
        self.length = length


class NgramDrafter:
    """A `Drafter` that needs no model, and so no time.

    It guesses the pending tokens too, and drafts what follows them, so no step has to wait.
    """

    sees_past_pending = True

    def __init__(self, _: DrafterInputs) -> None:
        self._priors = [Acceptance(prior, memory=200) for prior in _PRIORS]
        self._matchers: dict[Request, _NgramMatcher] = {}

    def chances(self, span: Span[Request], limit: int) -> Iterator[float]:
        sequence = span.sequence
        if sequence not in self._matchers:
            self._matchers[sequence] = _NgramMatcher(sequence.token_ids, self._priors)
        matcher = self._matchers[sequence]
        matcher.catch_up()
        if matcher.length == 0:
            return
        chance = 1.0
        num_pending = matcher.expected_pending(span.num_pending)
        for depth in range(num_pending + limit):
            chance *= matcher.record_for(matcher.length + depth).rate
            if depth >= num_pending:
                yield chance

    def seconds(self, sequence: Request, depth: int, others: int) -> float:
        return 0.0

    def draft(self, wanted: Sequence[Wanted]) -> list[list[int]]:
        drafts = []
        for span, count in wanted:
            matcher = self._matchers[span.sequence]
            num_pending = matcher.expected_pending(span.num_pending)
            matcher.drafts = matcher.guess(num_pending + count)[num_pending:]
            drafts.append(matcher.drafts)
        return drafts

    def release(self, sequence: Request) -> None:
        self._matchers.pop(sequence, None)
