"""A job's output, which only one run may write at a time."""

import codecs
import contextlib
import fcntl
import logging
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from ...errors import InvalidInputError
from .forms import guess_form, guess_json_or_text
from .record import ID_PREFIX, Record

log = logging.getLogger(__name__)

_LINE_START = b'{"id":"' + ID_PREFIX.encode()


class _Line(msgspec.Struct):
    """What a resumed run reads of a line."""

    id: str
    error: dict[str, Any] | None = None
    extra: msgspec.Raw = msgspec.Raw()


class Conventions(NamedTuple):
    """How a job reads its records and answers them."""

    guess_form: Callable[[Path, str], str] = guess_form
    carries_extra: bool = True
    seeds_each_record: bool = True  # or else they share the job's seed


_FORMAT_1 = Conventions(guess_json_or_text, carries_extra=False, seeds_each_record=False)


class Answered(NamedTuple):
    """The whole lines that earlier runs wrote."""

    answered: int = 0
    failed: int = 0  # how many of them hold an error
    size: int = 0  # in bytes


class Output:
    """A file of JSON Lines, or a stream such as a pipe, which cannot be resumed."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self.is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)

    @property
    def has_content(self) -> bool:
        return self.is_file and os.fstat(self._file.fileno()).st_size > 0

    def has_answers(self) -> bool:
        return next(self._whole_lines(), None) is not None

    def conventions(self) -> Conventions:
        """Returns those that this output began with. Lines of format 1 have no `extra`."""
        first = _decode(next(self._whole_lines(), b""))
        return _FORMAT_1 if first and not first.extra else Conventions()

    def skip_answered(self, records: Iterator[Record]) -> Answered:
        """Passes over the records that have a line, and refuses a line that is not theirs."""
        answered = 0
        failed = 0
        size = 0
        for text in self._whole_lines():
            line = _decode(text)
            record = next(records, None)
            if line is None or record is None or line.id != record.id:
                problem = f"line {answered + 1} of {self.path} is not from this input"
                raise InvalidInputError(f"cannot resume: {problem}", "resume")

            answered += 1
            size += len(text)
            if line.error is not None:
                failed += 1
        return Answered(answered=answered, failed=failed, size=size)

    def drop_torn_line(self, progress: Answered) -> None:
        if self.has_content:
            self._file.truncate(progress.size)

    def write(self, result: dict[str, Any]) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()

    def lock(self) -> None:
        """Takes a lock that lasts until the file is closed, however the process ends."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._busy_error() from None
        except OSError as error:  # some network file systems have no locks
            log.warning("cannot lock %s (%s): start no second run on it", self.path, error.strerror)

        # A run that failed to start may have removed the file since it was opened here.
        if not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):
            raise self._busy_error()

    def _busy_error(self) -> InvalidInputError:
        message = f"another run is writing {self.path}: wait for it to end, or name a new file"
        return InvalidInputError(message, "output")

    def _whole_lines(self) -> Iterator[bytes]:
        if self.has_content:
            with self.path.open("rb") as file:
                yield from (line for line in file if not _is_torn(line))


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[Output]:
    """Opens and locks an output. A job that fails before its first line leaves no new file."""
    is_new = not os.path.lexists(path)
    try:
        with path.open("ab") as file:
            output = Output(path, file)
            if output.is_file:
                output.lock()
            try:
                yield output
            except InvalidInputError:
                if is_new and not output.has_content:
                    path.unlink(missing_ok=True)
                raise
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}; --resume goes on from it"
        raise InvalidInputError(message, "output") from None


def _is_torn(line: bytes) -> bool:
    """Tells whether a line is the start of a result that a killed run did not finish writing."""
    return not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])


def _decode(line: bytes) -> _Line | None:
    """Returns None for a line that no job wrote."""
    try:
        return msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8), type=_Line)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
