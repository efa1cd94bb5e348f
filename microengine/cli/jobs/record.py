"""The unit of a job's input."""

import hashlib
from typing import NamedTuple

ID_PREFIX = "batch_req_"
_ID_BYTES = 12


class Record(NamedTuple):
    """One prompt or request.

    A resumed job recognises its input by `digest`, so a file must always give the same.
    """

    line: int  # where it starts, counting from 1
    text: str  # as the file spells it, except that a table's row is spelled as JSON
    is_json: bool
    error: str | None = None  # why it could not be read
    row: int | None = None  # its place among a table's records, which empty rows do not change

    @property
    def digest(self) -> bytes:
        place = self.row or self.line
        return hashlib.blake2b(f"{place} {self.text}".encode(), digest_size=_ID_BYTES).digest()

    @property
    def id(self) -> str:
        """Ties a line of output to this record."""
        return ID_PREFIX + self.digest.hex()
