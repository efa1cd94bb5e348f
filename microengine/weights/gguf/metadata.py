"""A GGUF file's keys, each checked for its type and range as it is read."""

import math
from pathlib import Path
from typing import Any

import numpy

from ...errors import ModelLoadError

# These limits keep a damaged file from costing time or memory. Real models are far within them.
MOST_WIDTH = 1 << 20
MOST_COUNT = 1024  # of blocks, heads, experts, or a head's channels
MOST_POSITIONS = 1 << 26


class Metadata:
    """A key that starts with a dot is one of the file's architecture, such as `.block_count`.

    A getter refuses a missing key, unless it is given a default.
    """

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path = path
        self._values = values
        self.architecture = self.text("general.architecture")

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self._values

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, str, "a string"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, bool, "true or false"))

    def real(self, key: str, default: float | None = None) -> float:
        value = float(self._get(key, default, float | int, "a number"))
        if not 0 <= value < math.inf:
            raise self.fault(key, f"is {value}, but must be finite and not negative")
        return value

    def integer(self, key: str, most: int, default: int | None = None, least: int = 1) -> int:
        """An array is taken too, if it has the same value for every block."""
        value = self._get(key, default, int | numpy.ndarray, "a whole number")
        if isinstance(value, numpy.ndarray):
            distinct = numpy.unique(value)
            if len(distinct) != 1 or value.dtype.kind == "f":
                raise self.fault(key, "must be one whole number for all blocks")
            value = distinct[0]
        return self._in_range(key, int(value), least, most)

    def for_each_block(self, key: str, count: int, most: int) -> list[int]:
        """Returns an array's first entries, or one number repeated."""
        if not self.is_array(key):
            return [self.integer(key, most, least=0)] * count
        values = self.numbers(key)[:count]
        if len(values) < count or values.dtype.kind == "f":
            raise self.fault(key, f"must have {count} whole numbers")
        return [self._in_range(key, int(value), 0, most) for value in values]

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(self._full(key)), numpy.ndarray)

    def numbers(self, key: str) -> Any:
        return self._get(key, None, numpy.ndarray, "an array of numbers")

    def texts(self, key: str) -> list[str]:
        texts: list[str] = self._get(key, None, list, "an array of strings")
        return texts

    def fault(self, key: str, problem: str) -> ModelLoadError:
        return ModelLoadError(f"{self._full(key)} in {self.path} {problem}", "model")

    def _full(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key

    def _get(self, key: str, default: Any, kind: Any, kind_name: str) -> Any:
        value = self._values.get(self._full(key), default)
        if value is None:
            raise self.fault(key, "is missing")
        if not isinstance(value, kind):
            raise self.fault(key, f"must be {kind_name}")
        return value

    def _in_range(self, key: str, value: int, least: int, most: int) -> int:
        if not least <= value <= most:
            raise self.fault(key, f"is {value}, but must be from {least} to {most}")
        return value
