"""Reads prompts from a file of plain text, JSON Lines or a JSON array, one at a time."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from ..errors import InvalidInputError

_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_CHUNK = 1 << 16
_LONGEST_VALUE = 1 << 26
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"])')


class Record(NamedTuple):
    line: int
    text: str
    is_json: bool
    error: str | None = None


def _open(path: Path) -> tuple[TextIO, str]:
    """The file as text, and how it begins."""
    file = path.open("rb", buffering=_CHUNK)
    assert isinstance(file, io.BufferedReader)
    head = file.peek(_CHUNK)
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if (
        encoding is None and head.count(0) > len(head) / 4
    ):  # UTF-16 with no mark: most of its zeros are high bytes
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    # Bytes that are not UTF-8 become surrogates, which fail their own record only.
    settings = (encoding, "surrogatepass") if encoding else ("utf-8-sig", "surrogateescape")
    return io.TextIOWrapper(file, *settings), head.decode(settings[0], "ignore")


def read_records(path: Path, form: str) -> Iterator[Record]:
    try:
        file, head = _open(path)
        with file:
            if form == "auto":
                named = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
                form = "json" if named or _LOOKS_LIKE_JSON.match(head) else "text"
            spans_lines = form == "json" and re.match(r"\s*(\[|\{[ \t]*[\r\n])", head)
            for record in _values(file) if spans_lines else _lines(file, form == "json"):
                undecodable = re.search("[\0\ud800-\udfff]", record.text)
                yield (
                    record._replace(text="", error="it is not UTF-8 text: save the file as UTF-8")
                    if undecodable
                    else record
                )
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}", "input") from None
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{path} is not valid {error.encoding}: {error.reason}", "input"
        ) from None


def _lines(file: TextIO, is_json: bool) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        # Joined files keep their marks, and old Windows tools end a file with Ctrl-Z.
        if (text := line.removesuffix("\n").lstrip("\ufeff").rstrip("\x1a")).strip():
            yield Record(number, text, is_json)


def _values(file: TextIO) -> Iterator[Record]:
    """The items of an array, or objects that follow one another. Nothing can be trusted after a syntax error."""
    decoder, text, at, line, in_array = json.JSONDecoder(), "", 0, 1, False
    chunk: str | None = ""
    while chunk is not None:
        chunk = file.read(max(_CHUNK, len(text) - at)) or None
        text, at = text[at:] + (chunk or ""), 0
        while True:
            gap = _BETWEEN_VALUES.match(text, at)
            assert gap
            line, at = line + gap[0].count("\n"), gap.end()
            if at == len(text) or text[at : at + 1] == "\x1a":
                break
            if text[at] == "[]"[in_array]:
                at, in_array = at + 1, not in_array
                continue
            try:
                end = decoder.raw_decode(text, at)[1]
            except (ValueError, RecursionError) as error:
                if chunk is not None and len(text) - at < _LONGEST_VALUE:
                    break
                reason = getattr(error, "msg", "it is nested too deeply")
                yield Record(
                    line,
                    "",
                    True,
                    f"not valid JSON ({reason}), so the rest of the file was not read",
                )
                return
            if end == len(text) and chunk is not None:  # a number may go on
                break
            yield Record(line, text[at:end], True)
            line, at = line + text.count("\n", at, end), end
    if in_array:
        yield Record(line, "", True, "the array does not end, so the file may have been cut short")
