"""Turns files into text, in the encodings that people's editors and shells save them in."""

import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ..errors import InvalidInputError

END_OF_FILE_MARK = "\x1a"  # Ctrl-Z, with which old Windows tools end a file

_HEAD_BYTES = 1 << 16
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xfe\xff"
_LINE_OF_TEXT = re.compile(rb"^[\s\0{\[]*+.+?[\r\n]")
_UNDECODABLE = re.compile("[\0\ud800-\udfff]")


class TextFile(NamedTuple):
    """A file that is open as text."""

    stream: TextIO
    head: str  # a copy of how the stream begins, since a pipe cannot be read twice


class _Peeked(io.RawIOBase):
    """A file whose start has been read ahead. A pipe may give it in any pieces."""

    def __init__(self, path: Path) -> None:
        self._file = io.FileIO(path)
        self.head = b""
        while not _LINE_OF_TEXT.search(self.head.lstrip(_BYTE_ORDER_MARKS)):
            more = self._file.read(_HEAD_BYTES - len(self.head))
            if not more:
                break
            self.head += more
        self._unread = io.BytesIO(self.head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._unread.readinto(buffer) or self._file.readinto(buffer) or 0

    def close(self) -> None:
        if hasattr(self, "_file"):  # or else it could not be opened
            self._file.close()
        super().close()


def decode_text(content: bytes, source: str) -> str:
    """Decodes a small file: UTF-8, or the UTF-16 that Windows tools write with a byte-order mark.

    Every line ending becomes a newline. `source` names the file in an error.
    """
    encoding = json.detect_encoding(content)
    try:
        return io.StringIO(content.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"{source} is not UTF-8 (line {line}): save it as UTF-8") from None


def open_text(path: Path) -> TextFile:
    """Opens a file of any size, in UTF-8, UTF-16 or UTF-32.

    Bytes that are not UTF-8 become surrogates, so that they spoil only their own line.
    `is_undecodable` finds them.
    """
    file = _Peeked(path)
    head = file.head

    encoding = json.detect_encoding(head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    stream = io.TextIOWrapper(io.BufferedReader(file), encoding, errors)
    return TextFile(stream, head.decode(encoding, "ignore"))


def is_undecodable(text: str) -> bool:
    """Tells whether a piece of a file from `open_text` held bytes that are not text."""
    return _UNDECODABLE.search(text) is not None


def strip_marks(line: str) -> str:
    """Removes the marks of a file's beginning and end, which joined files keep on inner lines."""
    return line.lstrip("\ufeff").rstrip(END_OF_FILE_MARK)
