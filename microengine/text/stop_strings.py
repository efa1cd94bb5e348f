"""Finds stop strings in a reply's text as it arrives."""

from collections.abc import Iterable, Sequence


class StopStrings:
    """Gives out a reply's text, but holds back what could still become a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.matched_stop: str | None = None  # once this is set, the reply is over
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self._skipped: set[str] = set()

    def skip(self, token: bytes) -> bool:
        """Returns whether a stop string holds a special token that the text must leave out.

        If so, push the token all the same. It is searched, and is not given out.
        """
        text = token.decode(errors="replace")
        is_sought = bool(text) and any(text in stop for stop in self._stops)
        if is_sought:
            self._skipped.add(text)
        return is_sought

    def push(self, text: str, last: bool = False, may_stop: bool = True) -> str:
        """Takes more text, and returns what is now certain. More may follow the `last`."""
        if not self._stops:
            return text

        text = self._held + text
        found = [stop for stop in self._stops if stop in text]
        if found and may_stop:
            # The one that completes first wins, and of those the longest.
            stop = min(found, key=lambda stop: (text.index(stop) + len(stop), -len(stop)))
            self.matched_stop = stop
            before = without(text[: text.index(stop)], self._skipped)
            return before + stop if self._keep_stop else before

        certain = len(text)
        if not last:
            certain = min(undecided_from(text, stop) for stop in self._stops)
        for token in self._skipped:  # half of one could not be taken out
            start = text.find(token, max(0, certain - len(token) + 1))
            certain = start if 0 <= start < certain else certain
        self._held = text[certain:]
        return without(text[:certain], self._skipped)


def without(text: str, tokens: Iterable[str]) -> str:
    for token in tokens:
        text = text.replace(token, "")
    return text


def undecided_from(text: str, stop: str) -> int:
    """Returns where the longest ending of `text` starts that could still grow into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
