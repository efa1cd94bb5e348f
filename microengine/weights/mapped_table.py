"""A table that stays in its files. Only the rows that are asked for are ever read."""

import mmap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor


class TablePart(NamedTuple):
    """Some of a table's rows, which follow one another in a file."""

    path: Path
    start: int  # in bytes
    height: int


class MappedTable:
    def __init__(
        self, parts: Sequence[TablePart], row_bytes: int, decode: Callable[[Tensor], Tensor]
    ) -> None:
        """`decode` turns uint8 `[rows, row_bytes]` into float32 rows."""
        paths = list(dict.fromkeys(part.path for part in parts))
        self._files = [sliding_window_view(_mapped(path), row_bytes) for path in paths]
        self._row_bytes = row_bytes
        self._decode = decode
        # These are by part.
        self._first_rows = numpy.cumsum([0, *(part.height for part in parts)])
        self._file_indices = numpy.array([paths.index(part.path) for part in parts])
        self._starts = numpy.array([part.start for part in parts])
        self.height = int(self._first_rows[-1])

    def read(self, rows: Tensor) -> Tensor:
        wanted = rows.numpy()
        parts = self._first_rows.searchsorted(wanted, side="right") - 1
        starts = self._starts[parts] + (wanted - self._first_rows[parts]) * self._row_bytes
        file_indices = self._file_indices[parts]
        raw = numpy.empty((len(wanted), self._row_bytes), numpy.uint8)
        for index in numpy.unique(file_indices):
            is_there = file_indices == index
            raw[is_there] = self._files[index][starts[is_there]]
        return self._decode(torch.from_numpy(raw))


def _mapped(path: Path) -> numpy.ndarray:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)  # or each row would bring its neighbours from the disk
    return numpy.frombuffer(mapping, numpy.uint8)
