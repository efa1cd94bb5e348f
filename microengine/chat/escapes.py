"""Escapes what a caller's text could add to a marker, to show which markers a template writes.

A template may join texts, change their case or cut words out of them. So it is not enough to look
for whole markers: every character that could start or end one is escaped.
"""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..structured_output.schemas import Json

_NEVER = "(?!)"
_PREFIXES = re.compile(r"\^([0-9]+)\.")
# Templates compare keys with these, so they must reach a template as they are.
_KEYWORDS = {
    *("role", "content", "text", "id", "type", "function", "name", "arguments", "thinking"),
    *("description", "parameters", "properties", "required", "items", "enum", "title"),
}


class Escapes:
    """The escapes of one prompt. They are ASCII and have no case, so templates leave them whole."""

    def __init__(self, prompt: str) -> None:
        """No escape occurs in `prompt`. It takes no secret: a forged one gives only text."""
        taken = set(_PREFIXES.findall(prompt))
        self._number = next(n for n in map(str, itertools.count()) if n not in taken)
        self._characters: dict[str, str] = {}

    @property
    def are_used(self) -> bool:
        return bool(self._characters)

    def of(self, character: str) -> str:
        escape = f"^{self._number}.{ord(character)}~"
        self._characters[escape] = character
        return escape

    def restore(self, text: str) -> str:
        pattern = rf"\^{self._number}\.[0-9]+~"
        return re.sub(pattern, lambda match: self._characters.get(match[0], match[0]), text)


class Escaper:
    """Knows what to escape for one set of markers."""

    def __init__(self, markers: Collection[str]) -> None:
        edges = {edge for marker in markers for edge in (marker[0], marker[-1]) if _is_sign(edge)}
        patterns = [re.escape(edge) for edge in sorted(edges)]
        # A marker that starts as a word does is looked for whole, and cut off at a text's end.
        for word in (marker for marker in markers if not _is_sign(marker[0])):
            starts = "|".join(re.escape(word[:length]) for length in range(1, len(word)))
            patterns.append(rf"(?={re.escape(word)}|(?:{starts or _NEVER})\s*\Z).")
        self._pattern = re.compile("|".join(patterns) or _NEVER, re.IGNORECASE | re.DOTALL)
        self._tag_names = set(map(_tag_name, markers)) - _KEYWORDS - {""}

    def text(self, text: str, escapes: Escapes, keep: Collection[str] = ()) -> str:
        """Escapes a text, but for the phrases in `keep`."""
        kept = "|".join(map(re.escape, sorted(keep, key=len, reverse=True))) or _NEVER
        parts = re.split(f"({kept})", text) if keep else [text]
        parts[::2] = [self._pattern.sub(lambda m: escapes.of(m[0]), part) for part in parts[::2]]
        return "".join(parts)

    def value(self, value: Any, escapes: Escapes) -> Any:
        """Escapes every string that a JSON value holds."""
        if isinstance(value, Mapping):
            items = value.items()
            return {
                self._name(key, escapes): self._field(key, item, escapes) for key, item in items
            }
        if isinstance(value, list | tuple):
            return [self.value(item, escapes) for item in value]
        if isinstance(value, str) and value not in _KEYWORDS:
            return self.text(value, escapes)
        return value

    def turn(self, turn: Json, escapes: Escapes, keep: Callable[[str], Collection[str]]) -> Json:
        """`keep` gives the markers that an assistant's text may hold."""

        def own_text(text: str) -> str:
            return self.text(text, escapes, keep(text) if turn["role"] == "assistant" else ())

        others = turn.keys() - {"role", "content"}
        escaped = turn | {key: self._field(key, turn[key], escapes) for key in others}
        content = turn["content"]
        if isinstance(content, str):
            return escaped | {"content": own_text(content)}
        parts = [
            part | {"text": own_text(part["text"])} if "text" in part else part for part in content
        ]
        return escaped | {"content": parts}

    def _field(self, key: object, value: Any, escapes: Escapes) -> Any:
        return self._name(value, escapes) if key == "name" else self.value(value, escapes)

    def _name(self, name: Any, escapes: Escapes) -> Any:
        """A template may put brackets round a key or a name, and so make a tag of it."""
        if isinstance(name, str) and _tag_name(name) in self._tag_names:
            return "".join(map(escapes.of, name))
        return self.value(name, escapes)


def _is_sign(character: str) -> bool:
    return not (character.isalnum() or character.isspace())


def _tag_name(text: str) -> str:
    """Returns the letters of a text, whatever their case: "imend" for `<|im_end|>`."""
    return re.sub(r"[\W_]+", "", text.upper().lower())
