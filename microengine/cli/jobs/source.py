"""A job's input, which must hold the same records for as long as the job runs."""

import contextlib
import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from ...errors import InvalidInputError
from ...text.encoding import TextFile, open_text
from .forms import split_records
from .prompt_template import PromptTemplate
from .record import Record

_MARK_BYTES = 8


class InputDigest(msgspec.Struct, frozen=True):
    """What an input held when its job began."""

    num_records: int
    digest: str


class InputFile:
    """A file of prompts, or a pipe. A pipe is read once, and a file is counted first."""

    def __init__(
        self,
        path: Path,
        form: str,
        guess: Callable[[Path, str], str],
        template: PromptTemplate | None = None,
    ) -> None:
        """`guess` takes the path and how the text begins, if `form` is "auto"."""
        self.path = path
        self.form = form
        self._template = template
        self.contents: InputDigest | None = None  # a pipe's are not known
        self._marks = array("Q")  # one for each record, by which a change is noticed

        with self._reading():
            self._file = open_text(path)
        if form == "auto":
            self.form = guess(path, self._file.head)
            if self.form == "text" and template and set(template.names) != {"prompt"}:
                self.form = "csv"

    def close(self) -> None:
        self._file.stream.close()

    def scan(self) -> None:
        """Reads a file through, so that a fault in its layout is found before a model loads."""
        if not self.path.is_file():
            return
        self._marks.extend(map(_mark, self._read(self._file)))
        if not self._marks:
            raise InvalidInputError(f"{self.path} holds no prompts", "input")
        self.contents = _contents(self._marks)

    def records(self, earlier: InputDigest | None) -> Iterator[Record]:
        """Yields the records. A pipe is checked against its `earlier` contents as they pass."""
        if self.contents is None:
            return self._piped_records(earlier)
        return self._scanned_records()

    def check_starts_with(self, earlier: InputDigest) -> None:
        """Refuses a file that does not begin with the records that it once held."""
        if self.contents is not None:
            self._check_marks(earlier)

    def check_unchanged(self) -> None:
        """Reads a file again, since it may have changed in a part that had been read already."""
        if self.contents is not None:
            for _ in self._scanned_records():
                pass

    def _piped_records(self, earlier: InputDigest | None) -> Iterator[Record]:
        for record in self._read(self._file):
            if earlier and len(self._marks) < earlier.num_records:
                self._marks.append(_mark(record))
            yield record
        if earlier:
            self._check_marks(earlier)

    def _scanned_records(self) -> Iterator[Record]:
        """Stops before a record that has changed, so that the output never holds its answer."""
        with self._reading():
            file = open_text(self.path)

        count = 0
        for record in self._read(file):
            if count == len(self._marks):
                raise self._change("it has grown", "--resume answers the new records")
            if _mark(record) != self._marks[count]:
                raise self._change(f"line {record.line} differs", "restore it, and give --resume")
            count += 1
            yield record

        if count < len(self._marks):
            problem = f"it has shrunk from {len(self._marks)} records to {count}"
            raise self._change(problem, "restore it, and give --resume")

    def _change(self, problem: str, remedy: str) -> InvalidInputError:
        message = f"{self.path} changed while the job ran ({problem}): {remedy}"
        return InvalidInputError(message, "input")

    def _check_marks(self, earlier: InputDigest) -> None:
        if len(self._marks) < earlier.num_records:
            problem = f"had {earlier.num_records} records, and {self.path} has {len(self._marks)}"
        elif _contents(self._marks[: earlier.num_records]) != earlier:
            problem = f"differs from the first {earlier.num_records} records of {self.path}"
        else:
            return
        raise InvalidInputError(f"cannot resume: the job's input {problem}", "input")

    def _read(self, file: TextFile) -> Iterable[Record]:
        with self._reading(), file.stream:
            yield from split_records(file, self.form, str(self.path), self._template)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidInputError(f"cannot read {self.path}: {error.strerror}", "input") from None
        except UnicodeDecodeError as error:
            message = f"{self.path} is not valid {error.encoding}: {error.reason}"
            raise InvalidInputError(message, "input") from None


def _mark(record: Record) -> int:
    return int.from_bytes(record.digest[:_MARK_BYTES])


def _contents(marks: "array[int]") -> InputDigest:
    return InputDigest(num_records=len(marks), digest=hashlib.sha256(marks).hexdigest())
