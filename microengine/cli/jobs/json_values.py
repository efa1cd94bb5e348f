"""Reads the records of a JSON file in which a value may span lines."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from ...text.encoding import END_OF_FILE_MARK
from .record import Record

_CHUNK_CHARS = 1 << 16
_MAX_VALUE_CHARS = 1 << 26
_SEPARATORS = re.compile(r"[\s,]*")


class JsonSplitter:
    """Splits out JSON values that may span lines: an array's items, or objects in a row.

    It holds only a piece of the file at a time, which `json.load` cannot do.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1  # of that position, in the file

    def records(self) -> Iterator[Record]:
        in_array = False
        while self._skip_separators():
            character = self._buffer[self._position]
            if character == END_OF_FILE_MARK:
                break
            if character == "[" and not in_array:
                in_array = True
                self._position += 1
            elif character == "]" and in_array:
                in_array = False
                self._position += 1
            else:
                record = self._take_value()
                yield record
                if record.error:  # nothing can be trusted after a syntax error
                    return

        if in_array:
            yield self._failure("the array does not end, so the file may have been cut short")

    def _skip_separators(self) -> bool:
        """Moves past white space and commas. Returns False if the file holds nothing else."""
        while True:
            separators = _SEPARATORS.match(self._buffer, self._position)
            assert separators
            self._take(separators.end())
            if self._position < len(self._buffer):
                return True
            if not self._read_more():
                return False

    def _take_value(self) -> Record:
        while True:
            try:
                _, end = self._decoder.raw_decode(self._buffer, self._position)
            except (ValueError, RecursionError) as error:
                if self._unread < _MAX_VALUE_CHARS and self._read_more():
                    continue
                reason = getattr(error, "msg", "it is nested too deeply")
                problem = f"not valid JSON ({reason}), so the rest of the file was not read"
                return self._failure(problem)

            if end == len(self._buffer) and self._read_more():  # a number may go on
                continue
            line = self._line
            return Record(line, self._take(end), is_json=True)

    def _take(self, end: int) -> str:
        """Moves on to `end` in the buffer, and returns the text that was passed."""
        text = self._buffer[self._position : end]
        self._position = end
        self._line += text.count("\n")
        return text

    def _read_more(self) -> bool:
        """Extends the buffer. Returns False at the end of the file."""
        # The size doubles, because a long value is parsed from its start after each read.
        chunk = self._stream.read(max(_CHUNK_CHARS, self._unread))
        if not chunk:
            return False
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0
        return True

    @property
    def _unread(self) -> int:
        return len(self._buffer) - self._position

    def _failure(self, problem: str) -> Record:
        return Record(self._line, text="", is_json=True, error=problem)
