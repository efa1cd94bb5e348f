"""Makes conversations whose every text is a mark, to see what a template does with them."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..structured_output.schemas import Json
from .repairs import Content, Turns

TOOL_NAME = "probe_tool"
TOOL_DESCRIPTION = "It is a probe."
WORD = "Unmistakable"
ARGUMENT_WORD = "seventeenth"
ARGUMENTS = {"count": 7, "word": ARGUMENT_WORD}
_SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "a count"},
        "word": {"type": "string", "description": "a word"},
    },
    "required": ["count", "word"],
}
TOOLS: list[Json] = [
    {
        "type": "function",
        "function": {"name": TOOL_NAME, "description": TOOL_DESCRIPTION, "parameters": _SCHEMA},
    }
]

_MARK = re.compile("qz([0-9]+)zq", re.IGNORECASE)
_ROLES = {"s": "system", "u": "user", "t": "tool"}
_NUM_CALLS = {"c": 1, "b": 1, "p": 2}


def conversation(letters: str) -> Turns:
    """Returns the turns that a probe's letters stand for. `Repair` explains them."""
    call_ids = (f"call_{index}" for index in itertools.count())
    result_ids = (f"call_{index}" for index in itertools.count())
    turns = []
    for letter in letters:
        turn: Json = {"role": _ROLES.get(letter, "assistant"), "content": "Text."}
        if letter in "cp":
            turn["content"] = ""
        if letter in _NUM_CALLS:
            function = {"name": TOOL_NAME, "arguments": ARGUMENTS}
            turn["tool_calls"] = [
                {"id": next(call_ids), "type": "function", "function": function}
                for _ in range(_NUM_CALLS[letter])
            ]
        if letter == "t":
            turn["tool_call_id"] = next(result_ids)
        turns.append(turn)
    return turns


def has_calls(turns: Turns) -> bool:
    return any("tool_calls" in turn for turn in turns)


class Marked(NamedTuple):
    """A conversation with a mark in place of each text, and of each call's arguments."""

    turns: Turns
    tools: list[Json]
    documents: list[Json]
    num_marks: int

    def is_kept_in(self, prompt: str) -> bool:
        return set(_MARK.findall(prompt)).issuperset(map(str, range(self.num_marks)))

    def is_in_order_in(self, prompt: str) -> bool:
        numbers = list(map(int, _MARK.findall(prompt)))
        return numbers == sorted(numbers)


def marked(turns: Turns, tools: Sequence[Json] = (), documents: Sequence[Json] = ()) -> Marked:
    numbers = itertools.count()
    marks = (f"qz{number}zq" for number in numbers)
    changed = []
    for turn in turns:
        turn = turn | {"content": _marked_content(turn["content"], marks)}
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"word": next(marks)}}}
                for call in turn["tool_calls"]
            ]
        changed.append(turn)
    return Marked(
        turns=changed,
        tools=[
            tool | {"function": tool["function"] | {"description": next(marks)}} for tool in tools
        ],
        documents=[document | {"text": next(marks)} for document in documents],
        num_marks=next(numbers),
    )


def _marked_content(content: Content, marks: Iterator[str]) -> Content:
    if isinstance(content, str):
        return next(marks) if content.strip() else content
    return [
        part | {"text": _marked_content(part["text"], marks)} if "text" in part else part
        for part in content
    ]
