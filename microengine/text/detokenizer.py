"""Turns a reply's bytes into text as they arrive, and finds stop strings in it."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back only an incomplete character, and text that could still become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched_stop: str | None = None
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, data: bytes, *, last: bool = False) -> str:
        """The text that is now certain. Once `matched_stop` is set, the reply is over."""
        text = self._held + self._decoder.decode(data, last)
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            _, start, self.matched_stop = min(matches)  # the one that completes first
            return text[:start]
        certain = len(text) if last else min((_undecided_from(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]


def _undecided_from(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
