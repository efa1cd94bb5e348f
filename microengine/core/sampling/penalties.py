"""Keeps each sequence's penalties and biases, as one entry for each distinct token."""

import copy
import struct
from array import array
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy
import torch
from torch import Tensor

from microengine_kernels.rows import UNSEEN

from .params import SamplingParams

_ENTRY_SIZE = 3  # a token, its count in the output, and the bits of its float32 bias
_COUNT = 1
_SMALLEST_RUN = 64  # entries
_LARGE_RUN = 4096  # entries
_LARGE_TABLE = 1 << 20  # entries; a smaller table is not worth giving back


class PenaltyEntries:
    """One sequence's entries on the host, in the layout of `SamplingRows.entries`.

    A call's biases are made once. `for_prompt` and `for_reply` add to them, and share the rest.
    """

    def __init__(self, params: SamplingParams) -> None:
        self.counts_output = params.has_penalty  # biases alone need no counts
        self.values = array("i")
        self.changed: list[int] = []  # the entries that the table has not seen as they are now
        self._covers_prompt = params.repetition_penalty != 1
        self._index_of: dict[int, int] = {}  # each token's entry, for those that this one added
        self._inherited: tuple[dict[int, int], ...] = ()  # the same for the others
        for token, bias in (params.logit_bias or {}).items():
            (bias_bits,) = struct.unpack("=i", struct.pack("=f", bias))
            self._add(token, UNSEEN, bias_bits)

    @property
    def num_entries(self) -> int:
        return len(self.values) // _ENTRY_SIZE

    def for_prompt(self, prompt_token_ids: Sequence[int]) -> "PenaltyEntries":
        """The repetition penalty also covers the prompt, whose tokens have a count of 0."""
        if not self._covers_prompt:
            return self
        own = self._copy()
        for token in dict.fromkeys(prompt_token_ids):
            index = own._find(token)
            if index is None:
                own._add(token, 0)
            else:
                own.values[_ENTRY_SIZE * index + _COUNT] = 0
        return own

    def for_reply(self) -> "PenaltyEntries":
        """Returns entries that one reply may record its tokens in."""
        return self._copy() if self.counts_output else self

    def record(self, token: int) -> None:
        """Counts one more of `token` in the output."""
        if not self.counts_output:
            return
        index = self._find(token)
        if index is None:
            index = self._add(token, 1)
        else:
            cell = _ENTRY_SIZE * index + _COUNT
            count = self.values[cell]
            self.values[cell] = 1 if count == UNSEEN else count + 1
        self.changed.append(index)

    def _copy(self) -> "PenaltyEntries":
        own = copy.copy(self)
        own.values = self.values[:]
        own.changed = []
        own._index_of = {}
        own._inherited = (*self._inherited, self._index_of)
        return own

    def _find(self, token: int) -> int | None:
        for index_of in (self._index_of, *self._inherited):
            if token in index_of:
                return index_of[token]
        return None

    def _add(self, token: int, count: int, bias_bits: int = 0) -> int:
        index = self._index_of[token] = self.num_entries
        self.values.fromlist([token, count, bias_bits])
        return index


class _Run(msgspec.Struct, frozen=True, gc=False):
    """The rows of the table that one sequence owns."""

    start: int
    capacity: int


class PenaltyTable:
    """All sequences' entries, on the sampler's device. A step sends only those that changed.

    Each sequence has a run of the table, which moves to one of twice the size when it fills.
    """

    def __init__(self, device: torch.device) -> None:
        self._start_afresh(device)

    def _start_afresh(self, device: torch.device) -> None:
        self.tensor = _zeros(_SMALLEST_RUN, device)
        self.runs: dict[PenaltyEntries, _Run] = {}
        self._free_starts: defaultdict[int, list[int]] = defaultdict(list)  # by capacity
        self._num_used = 0
        self._num_owned = 0  # of the rows that have been used, those that are not free again
        self._changed_rows = array("i")
        self._changed_values = array("i")

    def place(self, entries: PenaltyEntries) -> int:
        """Returns where a sequence's entries start, and notes those that must be sent."""
        count = entries.num_entries
        run = self.runs.get(entries)
        if run is None or count > run.capacity:
            run = self._allocate(entries, count)
            self._fill(run, entries)
        else:
            for index in entries.changed:
                cell = _ENTRY_SIZE * index
                self._changed_rows.append(run.start + index)
                self._changed_values += entries.values[cell : cell + _ENTRY_SIZE]
        entries.changed.clear()
        return run.start

    def take_changes(self) -> tuple[numpy.ndarray, numpy.ndarray]:
        """Returns the rows and values that `place` has noted, for `write` once uploaded."""
        changes = numpy.asarray(self._changed_rows), numpy.asarray(self._changed_values)
        self._changed_rows = array("i")
        self._changed_values = array("i")
        return changes

    def write(self, rows: Tensor, values: Tensor) -> None:
        if rows.shape[0] == 0:
            return
        if self.tensor.is_cpu:  # NumPy takes a fraction of torch's time for so few
            self.tensor.numpy()[rows.numpy()] = values.numpy().reshape(-1, _ENTRY_SIZE)
        else:
            self.tensor.index_put_((rows,), values.view(-1, _ENTRY_SIZE))

    def release(self, entries: PenaltyEntries) -> None:
        """Frees a run. If other replies share the entries, the next `place` sends them again."""
        self._free(entries)
        if self._num_used > max(_LARGE_TABLE, 8 * self._num_owned):
            self._start_afresh(self.tensor.device)  # the few that are left are sent again too

    def _free(self, entries: PenaltyEntries) -> None:
        run = self.runs.pop(entries, None)
        if run is not None:
            self._free_starts[run.capacity].append(run.start)
            self._num_owned -= run.capacity

    def _fill(self, run: _Run, entries: PenaltyEntries) -> None:
        end = run.start + entries.num_entries
        if self.tensor.is_cpu and entries.num_entries > _LARGE_RUN:  # an upload would copy it twice
            values = numpy.frombuffer(entries.values, numpy.int32)
            self.tensor.numpy()[run.start : end] = values.reshape(-1, _ENTRY_SIZE)
        else:
            self._changed_rows.frombytes(numpy.arange(run.start, end, dtype=numpy.int32).tobytes())
            self._changed_values += entries.values

    def _allocate(self, entries: PenaltyEntries, count: int) -> _Run:
        self._free(entries)
        capacity = max(_SMALLEST_RUN, 1 << count.bit_length())
        if self._free_starts[capacity]:
            start = self._free_starts[capacity].pop()
        else:
            start = self._num_used
            self._num_used += capacity
        if self._num_used > self.tensor.shape[0]:
            larger = _zeros(2 * self._num_used, self.tensor.device)
            larger[:start] = self.tensor[:start]
            self.tensor = larger
        self._num_owned += capacity
        run = self.runs[entries] = _Run(start, capacity)
        return run


def _zeros(num_entries: int, device: torch.device) -> Tensor:
    if device.type == "cpu":  # unlike torch's, NumPy's zeros take memory only once they are written
        return torch.from_numpy(numpy.zeros((num_entries, _ENTRY_SIZE), numpy.int32))
    return torch.zeros(num_entries, _ENTRY_SIZE, dtype=torch.int32, device=device)
