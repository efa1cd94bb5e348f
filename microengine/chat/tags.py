"""Rewrites arguments that lie between tags as JSON while they arrive."""

import json
import re

from ..structured_output.schemas import Json, property_types, type_of
from .cursor import Cursor, Emit, Reading, any_of
from .forms import Tags
from .literals import MalformedError, as_json, escaped

_KEY = re.compile(r'[^<>"\n]*')
_NULLS = ("null", "None")


class TagReader:
    """Reads one call's arguments, up to the `closing` of the call. `schema` is the tool's."""

    def __init__(self, cursor: Cursor, emit: Emit, tags: Tags, closing: str, schema: Json) -> None:
        self._cursor = cursor
        self._emit = emit
        self._tags = tags
        self._schema = schema
        self._before_key = any_of(tags.before_key)
        self._before_value = any_of(tags.before_value, tags.before_json or "")
        self._next = any_of(tags.before_key, *closing.split("\n")[:1])
        initials = re.escape(tags.padding + tags.after_value[0])
        self._plain = re.compile(f"[^{initials}]*")

    def is_at_tag(self) -> Reading[bool]:
        """Returns whether an argument or the call's closing comes next."""
        return (yield from self._cursor.find(self._next)) is not None

    def arguments(self) -> Reading[None]:
        self._emit("{")
        separator = ""
        while (yield from self._cursor.accept(self._before_key)):
            key = yield from self._cursor.take_run(_KEY)
            opener = yield from self._cursor.accept(self._before_value)
            if opener is None:
                raise MalformedError(key)
            self._emit(f'{separator}"{escaped(key.strip())}": ')
            yield from self._value(self._types(key.strip(), opener))
            separator = ", "
        if not (yield from self.is_at_tag()):
            raise MalformedError
        self._emit("}")

    def _types(self, key: str, opener: str) -> set[str]:
        """Returns the types that a value may have. Any is allowed if there are none."""
        if self._tags.before_json is None:
            return property_types(self._schema, key)
        return set() if opener == self._tags.before_json else {"string"}

    def _value(self, types: set[str]) -> Reading[None]:
        padding = self._tags.padding
        if (yield from self._cursor.is_next(padding)):
            self._cursor.take(len(padding))

        is_text = types - {"null"} == {"string"}
        if is_text and not ("null" in types and (yield from self._is_null())):
            self._emit('"')
            if not (yield from self._text(lambda text: self._emit(escaped(text)))):
                raise MalformedError
            self._emit('"')
            return

        pieces: list[str] = []
        if not (yield from self._text(pieces.append)):
            raise MalformedError("".join(pieces))
        self._emit(_typed("".join(pieces), types))

    def _is_null(self) -> Reading[bool]:
        for word in _NULLS:
            if (yield from self._cursor.is_next(word)):
                return bool((yield from self._length_of_end(len(word))))
        return False

    def _text(self, emit: Emit) -> Reading[bool]:
        """Emits a value's text, and returns whether it came to its end."""
        cursor = self._cursor
        while True:
            yield from cursor.pass_on(self._plain, emit)
            if length := (yield from self._length_of_end(0)):
                cursor.take(length)
                return True
            if not (yield from cursor.peek()):
                return False
            emit(cursor.take(1))

    def _length_of_end(self, offset: int) -> Reading[int]:
        """Returns the length of the tag that ends the value here, or 0 if it goes on.

        Such a tag may also be in the value, so it counts only where the call goes on after it.
        """
        tags = self._tags
        for end in (tags.padding + tags.after_value, tags.after_value):
            if (yield from self._cursor.is_next(end, offset)):
                goes_on = yield from self._cursor.find(self._next, offset + len(end))
                return len(end) if goes_on else 0
        return 0


def _typed(text: str, types: set[str]) -> str:
    """Returns the JSON of a bare value. It is a string unless it reads as something else."""
    literal = as_json(text)
    if literal is not None:
        kind = type_of(json.loads(literal, parse_int=float))
        if "string" not in types or (kind != "string" and kind in types):
            return literal
    return f'"{escaped(text)}"'
