"""Splits a chat reply, as it arrives, into reasoning, content and tool calls."""

import json
from collections.abc import Collection
from typing import Literal, NamedTuple, NoReturn

from .detokenizer import undecided_from
from .tools import CALL_END, CALL_START

THINK_START = "<think>"
THINK_END = "</think>"
_MARKER_START = "<"  # of those two, and of a call's

# Whether a reply begins with reasoning: it cannot, it may open with `<think>`, or the prompt has
# already opened it.
Thinking = Literal["never", "maybe", "already"]

_Section = Literal["undecided", "reasoning", "content"]
_FIRST_SECTION: dict[Thinking, _Section] = {
    "never": "content",
    "maybe": "undecided",
    "already": "reasoning",
}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Parts(NamedTuple):
    """What one piece of a reply turned out to hold."""

    reasoning: str
    content: str
    calls: list[ToolCall]


class ReplyParser:
    """Parses one reply, and holds back text until it is clear which part it belongs to.

    Whitespace beside a marker is dropped. A call that is cut off, malformed or to no known tool
    stays content.
    """

    def __init__(self, thinking: Thinking, tool_names: Collection[str] = ()) -> None:
        self._section = _FIRST_SECTION[thinking]
        self._tool_names = tool_names
        self._held = ""
        self._follows_marker = thinking == "already"

    def is_plain(self, text: str) -> bool:
        """Whether the next piece is content as it stands, so that it need not be pushed."""
        return self._section == "content" and self._is_certain(text)

    def push(self, text: str, *, last: bool) -> Parts:
        """Takes the next piece of the reply, and returns what has become certain."""
        if self._section == "reasoning" and self._is_certain(text):
            return Parts(text, "", [])

        self._held += text
        reasoning = ""
        content = ""
        calls: list[ToolCall] = []

        if self._section == "undecided":
            self._read_opening(last)
        if self._section == "reasoning":
            reasoning = self._read_reasoning(last)
        if self._section == "content":
            content = self._read_content(calls, last)

        if last:
            content += self._held
            self._held = ""
        return Parts(reasoning, content, calls)

    def _is_certain(self, text: str) -> bool:
        """Whether a piece can be neither part of a marker nor whitespace beside one."""
        if self._held or self._follows_marker:
            return False
        return _MARKER_START not in text and not text[-1:].isspace()

    def _read_opening(self, last: bool) -> None:
        opening = self._held.lstrip()
        if opening.startswith(THINK_START):
            self._section = "reasoning"
            self._resume_after_marker(opening.removeprefix(THINK_START))
        elif last or not THINK_START.startswith(opening):
            self._section = "content"

    def _read_reasoning(self, last: bool) -> str:
        reasoning = self._take_until(THINK_END, last)
        _, marker, rest = self._held.partition(THINK_END)
        if marker:
            self._section = "content"
            self._resume_after_marker(rest)
        return reasoning

    def _read_content(self, calls: list[ToolCall], last: bool) -> str:
        """Returns the content that is certain, and adds the calls within it to `calls`."""
        if not self._tool_names:
            return self._take_until(None, last)

        content = self._take_until(CALL_START, last)
        while CALL_START in self._held:
            call = self._take_call(last)
            if call is None:
                break
            calls.append(call)
            content += self._take_until(CALL_START, last)
        return content

    def _resume_after_marker(self, rest: str) -> None:
        self._held = rest
        self._follows_marker = True

    def _take_until(self, marker: str | None, last: bool) -> str:
        """Takes the held text up to a marker.

        It leaves the marker, or what could still become it, and the whitespace before that.
        """
        if self._follows_marker:
            self._held = self._held.lstrip()
            self._follows_marker = not self._held

        held = self._held
        if marker is not None and marker in held:
            taken = held[: held.index(marker)].rstrip()
        elif marker is not None and not last:
            taken = held[: undecided_from(held, marker)].rstrip()
        else:
            taken = held
        self._held = held[len(taken) :]
        return taken

    def _take_call(self, last: bool) -> ToolCall | None:
        """Takes the call that the held text begins with, if it is whole and well formed."""
        if not last and CALL_END not in self._held:
            return None

        body = self._held.lstrip().removeprefix(CALL_START).lstrip()
        try:
            value, end = json.JSONDecoder(parse_constant=_refuse_constant).raw_decode(body)
            call = self._known_call(value)
        except (ValueError, RecursionError):
            return None

        rest = body[end:].lstrip()
        is_closed = rest.startswith(CALL_END) or (last and CALL_END.startswith(rest))
        if call is None or not is_closed:
            return None
        self._resume_after_marker(rest[len(CALL_END) :])
        return call

    def _known_call(self, value: object) -> ToolCall | None:
        """Reads decoded JSON as a call. Raises ValueError if its arguments could not be sent."""
        if not isinstance(value, dict):
            return None
        name = value.get("name")
        arguments = value.get("arguments", {})
        is_known = isinstance(name, str) and name in self._tool_names
        if not is_known or not isinstance(arguments, dict):
            return None

        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # raises on a lone surrogate
        return ToolCall(name=value["name"], arguments=text)


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
