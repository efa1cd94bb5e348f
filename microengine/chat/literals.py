"""Rewrites a literal as JSON while it arrives.

It reads JSON, and the ways in which models depart from it: Python's quotes and constants, bare
keys, trailing commas and raw newlines. What it writes is always the beginning of valid JSON.
"""

import json
import re
from typing import Any

import msgspec

from .cursor import Cursor, Emit, Reading
from .forms import Keywords

_MAX_DEPTH = 60
_OBJECT = Keywords(equals=":", comma=",", end="}")
_QUOTES = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_BARE_KEY = re.compile(r"[^\s:=,<(){}\[\]]*")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANTS |= {word: word for word in _CONSTANTS.values()}
_SURROGATE = re.compile("[\ud800-\udfff]")


class MalformedError(Exception):
    """The text is no literal. `unused` was taken from the cursor, and has not been written."""

    def __init__(self, unused: str = "") -> None:
        self.unused = unused


def escaped(text: str) -> str:
    """Returns a text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class LiteralReader:
    """Reads literals from a cursor, and emits their JSON. `quote` is as in `Keywords`."""

    def __init__(self, cursor: Cursor, emit: Emit, quote: str | None = None) -> None:
        self._cursor = cursor
        self._emit = emit
        self._quote = quote

    def value(self, depth: int = 0) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.take_space()
        first = yield from cursor.peek()
        if depth > _MAX_DEPTH:
            raise MalformedError
        if first == "{":
            cursor.take(1)
            yield from self.members(_OBJECT, depth)
        elif first == "[":
            cursor.take(1)
            yield from self._items(depth)
        elif not (yield from self._string()):
            yield from self._word()

    def members(self, style: Keywords, depth: int = 0) -> Reading[None]:
        """Reads keys and values, from after their opening bracket to after their closing one."""
        self._emit("{")
        separator = ""
        while not (yield from self._skip(style.end)):
            self._emit(separator)
            yield from self._key()
            if not (yield from self._skip(style.equals)):
                raise MalformedError
            self._emit(": ")
            yield from self.value(depth + 1)
            yield from self._after_item(style.end)
            separator = ", "
        self._emit("}")

    def _items(self, depth: int) -> Reading[None]:
        self._emit("[")
        separator = ""
        while not (yield from self._skip("]")):
            self._emit(separator)
            yield from self.value(depth + 1)
            yield from self._after_item("]")
            separator = ", "
        self._emit("]")

    def _after_item(self, end: str) -> Reading[None]:
        if not (yield from self._skip(",")) and (yield from self._cursor.peek()) != end:
            raise MalformedError

    def _skip(self, character: str) -> Reading[bool]:
        """Takes any whitespace, and then this character if it comes next."""
        yield from self._cursor.take_space()
        is_next = (yield from self._cursor.peek()) == character
        if is_next:
            self._cursor.take(1)
        return is_next

    def _key(self) -> Reading[None]:
        if (yield from self._string()):
            return
        key = yield from self._cursor.take_run(_BARE_KEY)
        if not key:
            raise MalformedError
        self._emit(f'"{escaped(key)}"')

    def _word(self) -> Reading[None]:
        word = yield from self._cursor.take_run(_WORD)
        if word in _CONSTANTS:
            self._emit(_CONSTANTS[word])
        elif _NUMBER.fullmatch(word):
            self._emit(word)
        else:
            raise MalformedError(word)

    def _string(self) -> Reading[bool]:
        """Reads a string, or returns False if none comes next."""
        if self._quote and (yield from self._cursor.is_next(self._quote)):
            read = self._raw_text(self._quote)
        elif (first := (yield from self._cursor.peek())) in _QUOTES:
            read = self._escaped_text(first)
        else:
            return False
        self._emit('"')
        yield from read
        self._emit('"')
        return True

    def _raw_text(self, quote: str) -> Reading[None]:
        cursor = self._cursor
        plain = re.compile(f"[^{re.escape(quote[0])}]*")
        cursor.take(len(quote))
        while True:
            yield from cursor.pass_on(plain, self._emit_text)
            if (yield from cursor.is_next(quote)):
                cursor.take(len(quote))
                return
            if not (yield from cursor.peek()):
                raise MalformedError
            self._emit_text(cursor.take(1))

    def _escaped_text(self, quote: str) -> Reading[None]:
        cursor = self._cursor
        cursor.take(1)
        while True:
            yield from cursor.pass_on(_QUOTES[quote], self._emit_text)
            character = yield from cursor.peek()
            if not character:
                raise MalformedError
            if character == quote:
                cursor.take(1)
                return
            self._emit_text((yield from self._escape()))

    def _escape(self) -> Reading[str]:
        """Takes an escape. The backslash of an unknown one stands for itself, as in Python."""
        letter = yield from self._cursor.peek(1)
        if letter in _ESCAPES:
            self._cursor.take(2)
            return _ESCAPES[letter]

        spelled = ""
        while escape := (yield from self._unicode_escape(len(spelled))):
            spelled += escape
            text: str = json.loads(f'"{spelled}"')
            if not _SURROGATE.search(text):
                self._cursor.take(len(spelled))
                return text
            if spelled != escape:  # two halves that make no pair
                break
        return self._cursor.take(1)

    def _unicode_escape(self, offset: int) -> Reading[str | None]:
        escape = ""
        for index in range(len(r"\u0000")):
            escape += yield from self._cursor.peek(offset + index)
        return escape if _UNICODE_ESCAPE.fullmatch(escape) else None

    def _emit_text(self, text: str) -> None:
        self._emit(escaped(text))


def as_json(literal: str) -> str | None:
    """Returns the JSON of a whole literal, or None if the text is not one."""
    cursor = Cursor()
    cursor.feed(literal.strip(), last=True)
    pieces: list[str] = []
    try:
        next(LiteralReader(cursor, pieces.append).value(), None)  # it has no need to wait
    except MalformedError:
        return None
    return None if cursor.take(1) else "".join(pieces)


def is_whole(arguments: str) -> bool:
    """Returns whether a call's arguments are a JSON object."""
    return _decoded(arguments) is not None


def as_object(arguments: str) -> dict[str, Any]:
    """Returns a call's arguments as an object. Text that is no JSON object is kept under a key."""
    decoded = _decoded(arguments or "{}")
    return {"invalid_json": arguments} if decoded is None else decoded


def _decoded(arguments: str) -> dict[str, Any] | None:
    try:
        value = msgspec.json.decode(arguments)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
