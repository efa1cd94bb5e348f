"""Reads text that is still arriving.

A reader is a generator that yields whenever it needs more text. So it is written as if the whole
text were there, and its result cannot depend on how the text was cut.
"""

import bisect
import re
from collections.abc import Callable, Generator, Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_MOST_SPACES = 64  # within one phrase; it bounds how far a reader looks ahead


def squeezed(text: str) -> str:
    """Returns a text without its whitespace."""
    return "".join(text.split())


class Phrases(Generic[T]):
    """Phrases that may be written with any spacing, and what each of them means."""

    def __init__(self, meanings: Iterable[tuple[str, T]]) -> None:
        self.meanings = {squeezed(text): meaning for text, meaning in meanings if text.strip()}
        self._sorted = sorted(self.meanings)
        initials = re.escape("".join({text[0] for text in self._sorted}))
        self.unrelated = re.compile(f"[^{initials}]*" if initials else "(?s:.)*")

    def could_follow(self, start: str) -> bool:
        """Returns whether some phrase is longer than `start`, and begins with it."""
        index = bisect.bisect_right(self._sorted, start)
        return index < len(self._sorted) and self._sorted[index].startswith(start)


def any_of(*texts: str) -> Phrases[str]:
    """Returns phrases that each mean themselves."""
    return Phrases((text, text) for text in texts)


class Found(NamedTuple, Generic[T]):
    meaning: T
    length: int  # as it was written


class Cursor:
    """A place in a text that grows."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._recording: list[str] | None = None

    def feed(self, text: str, *, last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self.ended = last

    def peek(self, offset: int = 0) -> Reading[str]:
        """Returns a character without taking it, or "" if the text ends before it."""
        while self._position + offset >= len(self._text):
            if self.ended:
                return ""
            yield
        return self._text[self._position + offset]

    def take(self, count: int) -> str:
        """Takes characters that have been peeked at."""
        taken = self._text[self._position : self._position + count]
        self._position += len(taken)
        if self._recording is not None:
            self._recording.append(taken)
        return taken

    def start_recording(self) -> None:
        self._recording = []

    def recorded(self) -> str:
        """Ends a recording, and returns what was taken during it."""
        taken = "".join(self._recording or ())
        self._recording = None
        return taken

    def is_next(self, text: str, offset: int = 0) -> Reading[bool]:
        """Returns whether exactly this text comes next."""
        for index, character in enumerate(text, start=offset):
            if (yield from self.peek(index)) != character:
                return False
        return True

    def pass_on(self, run: re.Pattern[str], emit: Emit) -> Reading[None]:
        """Takes a run of the characters that a pattern allows, and emits them as they come."""
        while True:
            match = run.match(self._text, self._position)
            assert match
            if match.group():
                emit(self.take(match.end() - self._position))
            if self._position < len(self._text) or self.ended:
                return
            yield

    def take_run(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_on(run, pieces.append)
        return "".join(pieces)

    def take_space(self) -> Reading[str]:
        return self.take_run(_SPACE)

    def find(self, phrases: Phrases[T], offset: int = 0) -> Reading[Found[T] | None]:
        """Returns the longest of the phrases that comes next, without taking it."""
        found = None
        start = ""
        length = 0
        while phrases.could_follow(start) and length - len(start) <= _MOST_SPACES:
            character = yield from self.peek(offset + length)
            if not character:
                break
            length += 1
            if not character.isspace():
                start += character
                if start in phrases.meanings:
                    found = Found(phrases.meanings[start], length)
        return found

    def accept(self, phrases: Phrases[T]) -> Reading[T | None]:
        """Takes the longest of the phrases that comes next, and returns its meaning."""
        found = yield from self.find(phrases)
        if found is None:
            return None
        self.take(found.length)
        return found.meaning

    def until(self, phrases: Phrases[T], emit: Emit) -> Reading[Found[T] | None]:
        """Emits the text before the next phrase, and finds that. Returns None at the end."""
        while True:
            yield from self.pass_on(phrases.unrelated, emit)
            if not (yield from self.peek()):
                return None
            if found := (yield from self.find(phrases)):
                return found
            emit(self.take(1))
