"""Drafts by copying what followed an earlier occurrence of the text's ending."""

from collections.abc import Iterator, Sequence

from ..engine.request import Request
from ..scheduler.plan import Span
from .drafter import Acceptance

_GRAM_SIZES = (4, 2, 1)
_LONG_MATCH = 16
_PRIORS = (0.15, 0.3, 0.5, 0.7, 0.9)  # for matches of 1, 2, 4, 8 and 16 tokens or more


class _Matcher:
    """Follows one sequence. It scores its guess at every token, drafted or not, so its record costs nothing."""

    def __init__(self, tokens: list[int], priors: list[Acceptance]) -> None:
        self.records = [Acceptance(prior, memory=24) for prior in priors]
        self.source = self.length = (
            0  # where the guess comes from, and how many tokens before it match
        )
        self._tokens, self._end = tokens, len(tokens) - 1
        self._follower: dict[
            tuple[int, ...], int
        ] = {}  # the position after each n-gram's latest occurrence
        for size in _GRAM_SIZES:
            grams = zip(*(tokens[offset:-1] for offset in range(size)), strict=False)
            self._follower.update(zip(grams, range(size, len(tokens)), strict=False))

    def catch_up(self) -> None:
        tokens = self._tokens
        for end in range(self._end + 1, len(tokens) + 1):
            if self.length:
                hit = tokens[self.source] == tokens[end - 1]
                self.records[self.length.bit_length() - 1].record(hit)
                self.source, self.length = (
                    self.source + 1,
                    min(self.length + 1, _LONG_MATCH) if hit else 0,
                )
            for size in _GRAM_SIZES:
                if size <= end:
                    gram = tuple(tokens[end - size : end])
                    if size > self.length and gram in self._follower:
                        self._jump(self._follower[gram], end)
                    self._follower[gram] = end
        self._end = len(tokens)

    def _jump(self, source: int, end: int) -> None:
        tokens, length = self._tokens, 1
        while (
            length < min(source, _LONG_MATCH)
            and tokens[source - length - 1] == tokens[end - length - 1]
        ):
            length += 1
        self.source, self.length = source, length


class NgramDrafter:
    def __init__(self) -> None:
        self._priors = [Acceptance(prior, memory=200) for prior in _PRIORS]
        self._matchers: dict[Request, _Matcher] = {}

    def chances(self, request: Request, limit: int) -> Iterator[float]:
        if request not in self._matchers:
            self._matchers[request] = _Matcher(request.token_ids, self._priors)
        matcher = self._matchers[request]
        matcher.catch_up()
        chance = 1.0
        for length in range(matcher.length, matcher.length + limit) if matcher.length else ():
            chance *= matcher.records[min(length, _LONG_MATCH).bit_length() - 1].rate
            yield chance

    def seconds(self, request: Request, depth: int, others: int) -> float:
        return 0.0

    def draft(self, orders: Sequence[tuple[Span[Request], int]]) -> list[list[int]]:
        drafts = []
        for span, count in orders:
            source = self._matchers[span.sequence].source
            copied = span.sequence.token_ids[source : source + count]
            drafts.append((copied * count)[:count])  # a match that runs into the end is a loop
        return drafts

    def release(self, request: Request) -> None:
        self._matchers.pop(request, None)
