"""Tells which form a file of prompts has, and splits it into records."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ...text.encoding import TextFile, is_undecodable, strip_marks
from .json_values import JsonSplitter
from .prompt_template import PromptTemplate
from .record import Record
from .tables import read_table, starts_like_table

TABLE_FORMS = ("csv", "tsv")  # they are read alike, since the header shows the separator

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_STARTS_LIKE_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
_STARTS_ARRAY_OR_INDENTED_OBJECT = re.compile(r"\s*(\[|\{[ \t]*[\r\n])")

_STRING = r'"(?:[^"\\\r\n]|\\.)*+"[ ]*+'
_WORD = r'(?!true|false|null)[^\s\d"\[\]{,\x1a-]'
_STARTS_WITH_QUOTATION = re.compile(
    rf"""\s*(
        \[[ ]*(?:{_STRING},[ ]*)*+(?:{_STRING}\]?[ ]*)?+{_WORD}  # ["Hello" she said]
        | \["[^"\r\n]*+[\r\n]                                    # ["Hello she said]
        | \{{[ ]*{_STRING}[^:\s]                                 # {{"Hello" she said}}
    )""",
    re.VERBOSE,
)


def guess_form(path: Path, head: str) -> str:
    """Tells a file's form from its name, or else from how it begins."""
    suffix = path.suffix.lower()
    if suffix in _JSON_SUFFIXES:
        return "json"
    if suffix in _TABLE_SUFFIXES:
        return suffix.removeprefix(".")
    if _STARTS_LIKE_JSON.match(head) and not _STARTS_WITH_QUOTATION.match(head):
        return "json"
    if starts_like_table(head):
        return "csv"
    return "text"


def guess_json_or_text(path: Path, head: str) -> str:
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _STARTS_LIKE_JSON.match(head)
    return "json" if is_json else "text"


def split_records(
    file: TextFile, form: str, source: str, template: PromptTemplate | None
) -> Iterator[Record]:
    """Yields a file's records, one at a time. `source` names the file in an error."""
    if form in TABLE_FORMS:
        records = read_table(file.stream, source, template)
    elif form == "json" and _STARTS_ARRAY_OR_INDENTED_OBJECT.match(file.head):
        records = JsonSplitter(file.stream).records()
    else:
        records = _split_lines(file.stream, is_json=form == "json")

    for record in records:
        if is_undecodable(record.text):
            yield record._replace(text="", error="it is not UTF-8 text: save the file as UTF-8")
        elif template and form not in TABLE_FORMS:
            yield template.applied_to(record)
        else:
            yield record


def _split_lines(stream: TextIO, is_json: bool) -> Iterator[Record]:
    for number, line in enumerate(stream, start=1):
        text = strip_marks(line.removesuffix("\n"))
        if text.strip():
            yield Record(number, text, is_json)
