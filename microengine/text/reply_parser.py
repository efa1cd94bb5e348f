"""Splits a chat reply, as it arrives, into reasoning, content and tool calls."""

import json
from collections.abc import Collection
from typing import Literal, NamedTuple, NoReturn

from .detokenizer import undecided_from
from .tools import CALL_END, CALL_START

THINK_START, THINK_END = "<think>", "</think>"

Thinking = Literal["never", "maybe", "already"]


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


class ReplyParser:
    """Whitespace beside a marker is dropped. A call that is cut off, malformed or to no known tool stays content."""

    def __init__(self, thinking: Thinking, tool_names: Collection[str] = ()) -> None:
        self._state = {"never": "content", "maybe": "start", "already": "reasoning"}[thinking]
        self._tool_names, self._held, self._after_marker = tool_names, "", thinking == "already"

    def push(self, text: str, *, last: bool) -> Parts:
        self._held += text
        reasoning, content, calls = "", "", []
        if self._state == "start":
            opening = self._held.lstrip()
            if opening.startswith(THINK_START):
                self._state, self._held, self._after_marker = (
                    "reasoning",
                    opening.removeprefix(THINK_START),
                    True,
                )
            elif last or not THINK_START.startswith(opening):
                self._state = "content"
        if self._state == "reasoning":
            reasoning, found = self._take_until(THINK_END, last)
            if found:
                self._state, self._held, self._after_marker = (
                    "content",
                    self._held.partition(THINK_END)[2],
                    True,
                )
        while self._state == "content":
            piece, found = self._take_until(CALL_START if self._tool_names else None, last)
            content += piece
            if not found or not (call := self._take_call(last)):
                break
            calls.append(call)
        if last:
            content, self._held = content + self._held, ""
        return Parts(reasoning, content, calls)

    def _take_until(self, marker: str | None, last: bool) -> tuple[str, bool]:
        """Leaves the marker, or what could become it, and the whitespace before that."""
        if self._after_marker:
            self._held = self._held.lstrip()
            self._after_marker = not self._held
        end, found = len(self._held), marker is not None and marker in self._held
        if marker is not None and (found or not last):
            end = self._held.index(marker) if found else undecided_from(self._held, marker)
            end = len(self._held[:end].rstrip())
        taken, self._held = self._held[:end], self._held[end:]
        return taken, found

    def _take_call(self, last: bool) -> ToolCall | None:
        if not last and CALL_END not in self._held:
            return None
        body = self._held.lstrip().removeprefix(CALL_START).lstrip()
        try:
            call, end = json.JSONDecoder(parse_constant=_refuse).raw_decode(body)
            rest, arguments = body[end:].lstrip(), call.get("arguments", {})
            closed = rest.startswith(CALL_END) or (last and CALL_END.startswith(rest))
            if not (closed and call["name"] in self._tool_names and isinstance(arguments, dict)):
                return None
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
            return None
        self._held, self._after_marker = rest[len(CALL_END) :], True
        return ToolCall(call["name"], text)
