"""Turns a reply's bytes into text as they arrive, and finds stop strings in it."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back only an incomplete character, and text that could still become a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.matched_stop: str | None = None
        self._stops, self._keep_stop = stops, keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, data: bytes, *, last: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. Once `matched_stop` is set, the reply is over."""
        text = self._held + self._decoder.decode(data, last)
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := text.find(stop)) >= 0
        ]
        if matches and may_stop:
            end, start, self.matched_stop = min(matches)  # the one that completes first
            return text[: end if self._keep_stop else start]
        certain = (
            len(text)
            if last
            else min((undecided_from(text, stop) for stop in self._stops), default=len(text))
        )
        self._held = text[certain:]
        return text[:certain]


def undecided_from(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop`, and is not all of it, starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
