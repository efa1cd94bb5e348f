"""Turns a reply's bytes into text as they arrive, and finds stop strings in it."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Gives out a reply's text as soon as it is certain.

    It holds back only an incomplete character, and text that could still become a stop string.
    """

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.matched_stop: str | None = None  # once this is set, the reply is over
        self._stops = stops
        self._keep_stop = keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, data: bytes, *, last: bool = False, may_stop: bool = True) -> str:
        """Takes a token's bytes, and returns the text that is now certain."""
        text = self._decoder.decode(data, last)
        return self.push_text(text, last=last, may_stop=may_stop) if self._stops else text

    def push_text(self, text: str, *, last: bool = False, may_stop: bool = True) -> str:
        """Does the same for text that has been decoded. More may follow the `last`."""
        if not self._stops:
            return text

        text = self._held + text
        found = [stop for stop in self._stops if stop in text]
        if found and may_stop:
            # The one that completes first wins, and of those the longest.
            stop = min(found, key=lambda stop: (text.index(stop) + len(stop), -len(stop)))
            self.matched_stop = stop
            before = text[: text.index(stop)]
            return before + stop if self._keep_stop else before

        certain = len(text)
        if not last:
            certain = min(undecided_from(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]


def undecided_from(text: str, stop: str) -> int:
    """Returns where the longest ending of `text` starts that could still grow into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
