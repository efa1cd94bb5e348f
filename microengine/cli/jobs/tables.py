"""Reads the records of a CSV or TSV file, as a spreadsheet saves it or a person types it."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...errors import InvalidInputError
from ...text.encoding import strip_marks
from .prompt_template import PromptTemplate
from .record import Record

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a control character, for a table in which each line is one cell
_CODE_FENCE = "```"
_HEADER_LINES = 100  # how far down the header may be
_MAX_CELL_CHARS = 1 << 26

# Excel takes the separator from a first line such as `sep=;`.
_NAMES_SEPARATOR = re.compile(r'"?sep=([^\w\r\n" ])"?\1*[ ]*[\r\n]', re.IGNORECASE)


class _Header(NamedTuple):
    """The row that names the columns, which also shows how the other rows are written."""

    cells: list[str]
    last_line: int
    separator: str
    is_spaced: bool  # whether a space follows each separator

    @property
    def is_unmistakable(self) -> bool:
        """A sentence may have `prompt` between commas too, but it has spaces after them."""
        return len(self.cells) > 1 and not self.is_spaced


class _Row(NamedTuple):
    line: int
    cells: list[str]
    error: str | None = None


def starts_like_table(head: str) -> bool:
    """Tells whether a file begins with a header that has a `prompt` column among others."""
    if _NAMES_SEPARATOR.match(head):
        return True
    first_line = head.lstrip().partition("\n")[0].partition("\r")[0]
    header = _first_header([first_line], "prompt")
    return header is not None and header.is_unmistakable


def read_table(
    stream: Iterable[str], source: str, template: PromptTemplate | None = None
) -> Iterator[Record]:
    """Yields a record for each row that is not empty. `source` names the file in an error."""
    csv.field_size_limit(_MAX_CELL_CHARS)  # the default is shorter than many prompts
    lines = map(strip_marks, stream)
    top = list(itertools.islice(lines, _HEADER_LINES))
    heading = template.names[0] if template else "prompt"
    header = _find_header(top, heading)
    if header is None and not "".join(top).strip():
        return
    if header is None:
        raise InvalidInputError(
            f"{source} has no column named {heading}: name one so in a header row, "
            "or give --input-format text if each line is a prompt",
            "input",
        )

    names = _column_names(header.cells, source)
    if template:
        template.require_among([_folded(cell) for cell in header.cells], source)
    rows = _rows(itertools.chain(top[header.last_line :], lines), header, source)
    filled = (row for row in rows if not _is_filler(row, header))
    for number, row in enumerate(filled, start=1):
        prompt = None
        if template:
            cells = itertools.chain(row.cells, itertools.repeat(""))
            # Of two columns with one name, the first counts.
            prompt = template.fill(dict(reversed(list(zip(header.cells, cells, strict=False)))))
        yield _record(row, number, names, prompt)


def _find_header(lines: list[str], heading: str) -> _Header | None:
    """Returns the first header, unless that is a title that says `Prompt` above the real one."""
    first = _first_header(lines, heading)
    if first is None or sum(1 for cell in first.cells if cell.strip()) > 1:
        return first

    for index in range(first.last_line, len(lines)):
        if lines[index].strip(_SEPARATORS + " \n"):
            below = _first_header([lines[index]], heading)
            if below and below.is_unmistakable:
                return below._replace(last_line=index + 1)
            break
    return first


def _first_header(lines: list[str], heading: str) -> _Header | None:
    """Returns the first row with a cell that says `heading`, under any separator that gives one."""
    separators = _SEPARATORS
    if lines and (named := _NAMES_SEPARATOR.match(lines[0])):
        separators = named[1]

    headers = [header for each in separators if (header := _header_with(each, lines, heading))]
    if not headers:
        return None
    header = min(headers, key=lambda header: (header.last_line, -len(header.cells)))
    if len(header.cells) == 1:
        # A spreadsheet quotes only its own separator, and nothing here shows which that is.
        return header._replace(separator=_NO_SEPARATOR)
    return header


def _header_with(separator: str, lines: list[str], heading: str) -> _Header | None:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if heading in map(_folded, cells):
            return _Header(
                cells=cells,
                last_line=reader.line_num,
                separator=separator,
                is_spaced=f"{separator} " in lines[reader.line_num - 1],
            )
    return None


def _folded(cell: str) -> str:
    return cell.strip().lower()


def _column_names(cells: list[str], source: str) -> list[str | None]:
    """Returns a different name for each column, or None for one that has no heading.

    The columns that the request takes are `prompt` and `custom_id`, however they were spelled.
    """
    folded = [_folded(cell) for cell in cells]
    ours = {"prompt": "prompt", "custom_id": "custom_id"}
    if "custom_id" not in folded:
        ours["id"] = "custom_id"
    for heading in ours:
        if folded.count(heading) > 1:
            message = f"{source} has more than one column named {heading}: rename all but one"
            raise InvalidInputError(message, "input")

    names: list[str | None] = []
    for number, cell in enumerate(cells, start=1):
        name = ours.get(_folded(cell), cell.strip())
        if name in names:
            name = f"{name} (column {number})"
        names.append(name or None)
    return names


def _rows(lines: Iterator[str], header: _Header, source: str) -> Iterator[_Row]:
    """Splits the lines below the header into cells."""
    line = header.last_line + 1
    for text in lines:
        # A reader takes further lines only while a quote is open.
        reader = csv.reader(
            itertools.chain([text], lines),
            delimiter=header.separator,
            skipinitialspace=header.is_spaced,
            strict=True,
        )
        try:
            row = _Row(line, next(reader))
        except csv.Error as error:
            if reader.line_num > 1 or text.count('"') % 2:  # it is unclear where the row ends
                message = f"{source}, line {line}: a quote opens a cell and does not close it"
                raise InvalidInputError(f"{message} ({error})", "input") from None
            row = _row_with_inner_quotes(line, text, header.separator)
        yield row
        line += reader.line_num


def _row_with_inner_quotes(line: int, text: str, separator: str) -> _Row:
    """Reads a row with a cell such as `"Hello" she said`, which goes on after its quote."""
    if separator in ("\t", _NO_SEPARATOR):  # such files are often written with no quoting at all
        return _Row(line, text.removesuffix("\n").split(separator))
    problem = "a cell goes on after its closing quote: quote all of it, and double the inner quotes"
    return _Row(line, cells=[], error=problem)


def _is_filler(row: _Row, header: _Header) -> bool:
    """Tells whether a row is empty, or was left by joining files or by pasting one."""
    if row.error:
        return False
    if row.cells == [_CODE_FENCE]:
        return True
    if len(header.cells) > 1 and row.cells == header.cells:
        return True
    return not any(cell.strip() for cell in row.cells)


def _record(row: _Row, number: int, names: list[str | None], prompt: str | None) -> Record:
    """Spells a row as a JSON object with `prompt`, `custom_id` and the other `columns`."""
    columns = {}
    for index, name in enumerate(names):
        cell = row.cells[index] if index < len(row.cells) else ""
        if name or cell:
            columns[name or f"column {index + 1}"] = cell
    if prompt is None:
        prompt = columns.pop("prompt")
    custom_id = columns.pop("custom_id", "").strip() or None

    error = row.error
    if any(cell.strip() for cell in row.cells[len(names) :]):
        error = (
            f"it has {len(row.cells)} cells and the header has {len(names)}: "
            "put quotes around a cell that holds the separator"
        )
    elif not error and not prompt.strip():
        error = "its prompt cell is empty"

    fields = {"prompt": prompt, "custom_id": custom_id, "columns": columns}
    text = json.dumps(fields, ensure_ascii=False)
    return Record(row.line, text, is_json=True, error=error, row=number)
