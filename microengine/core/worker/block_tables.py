"""Keeps the running sequences' block tables between steps, and writes only what is new."""

import numpy

from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence


class _Row:
    """What one row of the table holds."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.blocks: list[int] = []  # its sequence's own list, which only grows
        self.num_written = 0


class BlockTables:
    """A table with a row for each state slot. It grows as sequences need more."""

    def __init__(self, for_windows: bool = False) -> None:
        self._for_windows = for_windows
        self._table = numpy.zeros((1, 1), numpy.int32)
        self._rows: dict[int, _Row] = {}

    def of(self, plan: Plan[Sequence]) -> numpy.ndarray:
        """Returns a copy of each span's row, as wide as the longest and padded with 0."""
        indices = []
        width = 0
        for span in plan:
            sequence = span.sequence
            row = self._rows.get(sequence.state_slot)
            if row is None:
                row = self._rows[sequence.state_slot] = _Row(len(self._rows))
            blocks = sequence.window_blocks if self._for_windows else sequence.blocks
            if row.blocks is not blocks or row.num_written != len(blocks):
                self._write(row, blocks)
            indices.append(row.index)
            if row.num_written > width:
                width = row.num_written
        return numpy.ascontiguousarray(self._table[indices, :width])

    def _write(self, row: _Row, blocks: list[int]) -> None:
        self._grow(row.index + 1, len(blocks))
        if row.blocks is not blocks:  # the slot has a new sequence, or one admitted again
            self._table[row.index, : row.num_written] = 0
            row.blocks = blocks
            row.num_written = 0
        self._table[row.index, row.num_written : len(blocks)] = blocks[row.num_written :]
        row.num_written = len(blocks)

    def _grow(self, num_rows: int, width: int) -> None:
        """Makes room for this many rows of this width, doubling so that it is seldom needed."""
        old_rows, old_width = self._table.shape
        if num_rows > old_rows:
            self._table = numpy.pad(self._table, [(0, num_rows), (0, 0)])
        if width > old_width:
            self._table = numpy.pad(self._table, [(0, 0), (0, width)])
