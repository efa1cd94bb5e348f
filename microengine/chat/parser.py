"""Splits a reply, as it arrives, into reasoning, text and tool calls.

A call counts from the moment that it names a known tool and its arguments begin. Anything less
stays text. If the arguments then break off, the call keeps what there was of them, and the rest is
text again. Whitespace beside a marker is dropped.
"""

import enum
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ..outputs import ToolCall
from ..structured_output.schemas import Json
from .cursor import Cursor, Emit, Found, Phrases, Reading, any_of
from .forms import HERMES, NAME, JsonObject, Keywords, ReasoningFormat, ToolCallFormat
from .literals import LiteralReader, MalformedError, as_json
from .tags import TagReader


class Marker(enum.Enum):
    THOUGHT = enum.auto()
    FRAMING = enum.auto()
    OPENING = enum.auto()  # of a run of calls, with no known call after it
    ENDING = enum.auto()
    UNNAMED_CALL = enum.auto()


Meaning = Marker | str  # a string is the name of the tool that is called


class ParserConfig:
    """What a reply may hold. The replies to one prompt share it."""

    def __init__(
        self,
        thought: ReasoningFormat | None = None,
        form: ToolCallFormat = HERMES,
        schemas: Mapping[str, Json] = {},
        *,
        is_thinking: bool = False,
        calls_stand_alone: bool = False,
    ) -> None:
        """`schemas` has those of the tools that may be called, by name.

        With `is_thinking`, the prompt has opened the thought.
        """
        self.thought = thought
        self.form = form
        self.schemas = schemas
        self.is_thinking = is_thinking

        opening: list[tuple[str, Meaning]] = []
        always: list[tuple[str, Meaning]] = []
        if thought:
            opening.append((thought.opening, Marker.THOUGHT))
            always += [(phrase, Marker.FRAMING) for phrase in thought.framing]
            if thought.framing:
                always += opening
        calls = list(self._first_calls())

        # These are the markers that count before any text, after some, and within a run of calls.
        self.at_start = Phrases(opening + always + calls)
        self.after_text = Phrases(always + calls)
        if calls_stand_alone or form.stands_alone:
            self.after_text = Phrases(always)
        self.in_run = Phrases([*always, *self._later_calls(), (form.ending, Marker.ENDING)])

        self.late_names = Phrases(self._named(form.late_name[1:] if form.late_name else ()))

    def _first_calls(self) -> Iterator[tuple[str, Meaning]]:
        for opening in self.form.openings:
            yield from self._calls_after(opening)
            if self.schemas:
                yield opening, Marker.OPENING

    def _later_calls(self) -> Iterator[tuple[str, Meaning]]:
        form = self.form
        for before in ("", form.separator or "", *form.openings):
            yield from self._calls_after(before)

    def _calls_after(self, before: str) -> Iterator[tuple[str, Meaning]]:
        form = self.form
        yield from self._named(before + head for head in form.heads)
        if self.schemas and form.late_name:
            yield before + form.late_name[0], Marker.UNNAMED_CALL

    def _named(self, phrases: Iterable[str]) -> Iterator[tuple[str, Meaning]]:
        for phrase in phrases:
            for name in self.schemas:
                yield phrase.replace(NAME, name), name


class Reasoning(NamedTuple):
    text: str


Piece = str | Reasoning | ToolCall  # a string is text, and a call holds a part of its arguments


class ReplyParser:
    """Parses one reply. It takes a time that is linear in the reply's length."""

    def __init__(self, expected: ParserConfig) -> None:
        self.is_thinking = False
        self.num_calls = 0
        self.num_whole_calls = 0
        self._expected = expected
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # held, since a marker may follow
        self._follows_marker = False
        self._reading = self._reply()

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        """Takes the next part of the reply, and returns the pieces that have become certain."""
        self._cursor.feed(text, last=last)
        next(self._reading, None)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _reply(self) -> Reading[None]:
        expected = self._expected
        cursor = self._cursor
        if expected.is_thinking:
            yield from self._thought()

        has_text = False
        in_run = False
        while True:
            if in_run:
                found = yield from cursor.until(expected.in_run, self._add_text)
            elif has_text:
                found = yield from self._text_until(expected.after_text)
            else:
                self._add_text((yield from cursor.take_space()))
                found = yield from cursor.find(expected.at_start)
                if found is None:
                    has_text = True
                    continue
            if found is None:
                break

            marker = cursor.take(found.length)
            if found.meaning is Marker.THOUGHT:
                yield from self._thought()
            elif found.meaning is Marker.FRAMING:
                self._pass_marker()
            else:
                yield from self._part_of_run(found.meaning, marker)
                in_run = bool(expected.form.opening) and found.meaning is not Marker.ENDING
        self._add_text_with_space("")

    def _text_until(self, markers: Phrases[Meaning]) -> Reading[Found[Meaning] | None]:
        # With no marker to come, there is no reason to hold whitespace back.
        emit = self._add_text if markers.meanings else self._add_text_with_space
        return self._cursor.until(markers, emit)

    def _thought(self) -> Reading[None]:
        assert self._expected.thought
        self.is_thinking = True
        self._pass_marker()
        found = yield from self._cursor.until(
            any_of(self._expected.thought.closing), self._add_reasoning
        )
        if found:
            self._cursor.take(found.length)
        elif self._space:
            self._pieces.append(Reasoning("".join(self._space)))
        self.is_thinking = False
        self._pass_marker()

    def _part_of_run(self, meaning: Meaning, marker: str) -> Reading[None]:
        if isinstance(meaning, str):
            yield from self._call(meaning, marker)
        elif meaning is Marker.UNNAMED_CALL:
            yield from self._call_with_late_name(marker)
        elif meaning is Marker.ENDING and self.num_calls:
            self._pass_marker()
        else:
            self._add_text(marker)

    def _call(self, name: str, head: str) -> Reading[None]:
        form = self._expected.form
        style = form.arguments
        cursor = self._cursor
        emit = self._emitter(name)
        if isinstance(style, JsonObject):
            yield from self._call_with_object(name, head)
        elif isinstance(style, Keywords):
            reader = LiteralReader(cursor, emit, style.quote)
            yield from self._read_call(reader.members(style))
        else:
            tags = TagReader(cursor, emit, style, form.closing, self._expected.schemas[name])
            if (yield from tags.is_at_tag()):
                yield from self._read_call(tags.arguments())
            else:
                self._add_text(head)

    def _call_with_object(self, name: str, head: str) -> Reading[None]:
        cursor = self._cursor
        head += yield from cursor.take_space()
        first = yield from cursor.peek()
        if first == "{":
            yield from self._read_call(LiteralReader(cursor, self._emitter(name)).value())
        elif (yield from cursor.find(any_of(self._expected.form.closing))):
            yield from self._add_call(name, "{}")
        else:
            cursor.start_recording()
            arguments = yield from self._whole_arguments()
            head += cursor.recorded()
            if arguments is None:
                self._add_text(head)
            else:
                yield from self._add_call(name, arguments)

    def _call_with_late_name(self, head: str) -> Reading[None]:
        self._cursor.start_recording()
        arguments = yield from self._whole_arguments()
        head += self._cursor.recorded()
        name = arguments and (yield from self._cursor.accept(self._expected.late_names))
        if arguments and isinstance(name, str):
            yield from self._add_call(name, arguments)
        else:
            self._add_text(head)

    def _whole_arguments(self) -> Reading[str | None]:
        """Reads an object, a string that holds one, or null. Returns None for anything else."""
        pieces: list[str] = []
        try:
            yield from LiteralReader(self._cursor, pieces.append).value()
        except MalformedError:
            return None
        arguments: str | None = "".join(pieces)
        if arguments and arguments.startswith('"'):
            arguments = as_json(json.loads(arguments) or "{}")
        if arguments == "null":
            return "{}"
        return arguments if arguments and arguments.startswith("{") else None

    def _add_call(self, name: str, arguments: str) -> Reading[None]:
        self._emitter(name)(arguments)
        return self._read_call(iter(()))

    def _read_call(self, arguments: Iterator[None]) -> Reading[None]:
        """Reads the arguments of a call that now counts, and then as much closing as it has."""
        self._pass_marker()
        self.num_calls += 1
        try:
            yield from arguments
        except MalformedError as error:
            self._add_text(error.unused)
            return
        self.num_whole_calls += 1
        for line in self._expected.form.closing.split("\n"):
            yield from self._cursor.accept(any_of(line))

    def _emitter(self, name: str) -> Emit:
        """Returns what adds to the arguments of the next call."""
        index = self.num_calls
        return lambda part: self._pieces.append(ToolCall(index=index, name=name, arguments=part))

    def _pass_marker(self) -> None:
        self._space.clear()
        self._follows_marker = True

    def _add_text(self, text: str) -> None:
        if text := self._without_outer_space(text):
            self._pieces.append(text)

    def _add_text_with_space(self, text: str) -> None:
        if text := self._without_outer_space(text) + "".join(self._space):
            self._pieces.append(text)
        self._space.clear()

    def _add_reasoning(self, text: str) -> None:
        if text := self._without_outer_space(text):
            self._pieces.append(Reasoning(text))

    def _without_outer_space(self, text: str) -> str:
        """Drops whitespace that follows a marker, and holds back any that may precede one."""
        if self._follows_marker:
            text = text.lstrip()
            self._follows_marker = not text
        certain = text.rstrip()
        space = text[len(certain) :]
        if certain and self._space:
            certain = "".join(self._space) + certain
            self._space.clear()
        if space:
            self._space.append(space)
        return certain
