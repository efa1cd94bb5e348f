"""Makes a record's prompt from its columns, for `--prompt-template`."""

import json
import string
from collections.abc import Mapping

from ...errors import InvalidInputError
from ...server.wire import decode_json
from .record import Record


class PromptTemplate:
    """`{name}` stands for a column, in any case. A cell's own braces are text."""

    def __init__(self, text: str) -> None:
        try:
            self._parts = [
                (literal, None if name is None else f"{name}:{rest}".removesuffix(":"))
                for literal, name, rest, _ in string.Formatter().parse(text)
            ]
        except ValueError as error:
            raise _refusal(f"is invalid ({error})") from None
        self.names = [name.strip().lower() for _, name in self._parts if name is not None]
        if not self.names or not all(self.names):
            raise _refusal("must name a column in each pair of braces, as in {text}")

    def require_among(self, columns: list[str], source: str) -> None:
        for name in self.names:
            if name not in columns:
                raise _refusal(f"names {name!r}, which is no column of {source}")

    def fill(self, columns: Mapping[str, object]) -> str:
        values = {name.strip().lower(): value for name, value in columns.items()}
        self.require_among(list(values), "this record")
        pieces = []
        for literal, name in self._parts:
            value = "" if name is None else values[name.strip().lower()]
            is_text = isinstance(value, str)
            pieces += [literal, str(value) if is_text else json.dumps(value, ensure_ascii=False)]
        return "".join(pieces)

    def applied_to(self, record: Record) -> Record:
        """Fills in a JSON object's keys, or a plain line as `{prompt}`."""
        try:
            value = decode_json(record.text) if record.is_json else record.text
            fields = value if isinstance(value, dict) else {"prompt": value}
            text = json.dumps(fields | {"prompt": self.fill(fields)}, ensure_ascii=False)
        except InvalidInputError as error:
            return record._replace(error=record.error or str(error))
        return record._replace(text=text, is_json=True)


def _refusal(problem: str) -> InvalidInputError:
    message = f"--prompt-template {problem}; write {{{{ and }}}} for plain braces"
    return InvalidInputError(message, "prompt_template")
