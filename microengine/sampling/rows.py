"""Turns sampling states into the kernels' inputs, and keeps their penalty entries on the sampler's device."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels.rows import NO_MASK, STEP_SETTINGS, SamplingRows
from microengine_kernels.transfer import Words

from .state import SamplingState

# A row of logits to draw from: its sequence's state, and the tokens between the recorded ones and this row.
Draw = tuple[SamplingState, Sequence[int]]

_SMALLEST_RUN = 64


class PackedRows(NamedTuple):
    parts: list[
        Words
    ]  # settings, recent tokens, masks, and the slots and values of changed entries
    most_entries: int
    most_recent: int


class RowPacker:
    """Each sequence has a run of one table, which doubles when it fills. A step sends only the entries that changed."""

    def __init__(self, device: torch.device) -> None:
        self._adopt(torch.zeros(_SMALLEST_RUN, 3, dtype=torch.int32, device=device))
        self.forget()

    def forget(self) -> None:
        """For when packed changes may not have reached the table: every entry is sent again."""
        self._runs: dict[SamplingState, tuple[int, int]] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._end = 0

    def release(self, state: SamplingState) -> None:
        if state in self._runs:
            start, capacity = self._runs.pop(state)
            self._free[capacity].append(start)

    def pack(self, draws: Sequence[Draw]) -> PackedRows:
        settings, recents, slots, values = [], array("i"), array("i"), array("i")
        masks: dict[bytes, int] = {}
        most_entries = most_recent = 0
        for state, recent in draws:
            start, count, num_recent, mask_row = 0, len(state.entries) // 3, 0, NO_MASK
            if count:
                start = self._place(state, count, slots, values)
                most_entries = max(most_entries, count)
            if recent and state.penalized:
                recents.extend(recent)
                most_recent = max(most_recent, num_recent := len(recent))
            if (
                state.masks is not None
                and (mask := state.masks.after(state.output, recent)) is not None
            ):
                mask_row = masks.setdefault(mask, len(masks))
            position = len(state.output) + len(recent)
            step = STEP_SETTINGS.pack(
                position, start, count, len(recents) - num_recent, num_recent, mask_row
            )
            settings.append(state.settings + step)
        return PackedRows(
            [b"".join(settings), recents, b"".join(masks), slots, values], most_entries, most_recent
        )

    def unpack(self, packed: PackedRows, parts: Sequence[Tensor]) -> SamplingRows:
        """Takes the packed parts once they are on the device."""
        settings, recent, masks, slots, values = parts
        if slots.shape[0]:
            self._table.index_put_((slots,), values.view(-1, 3))
        return SamplingRows(
            settings, self._table, recent, masks, packed.most_entries, packed.most_recent
        )

    def _place(
        self, state: SamplingState, count: int, slots: "array[int]", values: "array[int]"
    ) -> int:
        start, capacity = self._runs.get(state, (0, 0))
        if count <= capacity:
            changes = [(index, index + 1) for index in state.changed]
        else:
            start, changes = self._allocate(state, count), [(0, count)]
        for first, end in changes:
            if self._on_host is not None:
                self._on_host[3 * (start + first) : 3 * (start + end)] = state.entries[
                    3 * first : 3 * end
                ]
            else:
                slots.extend(range(start + first, start + end))
                values += state.entries[3 * first : 3 * end]
        state.changed.clear()
        return start

    def _allocate(self, state: SamplingState, count: int) -> int:
        self.release(state)
        capacity = max(_SMALLEST_RUN, 1 << count.bit_length())
        if self._free[capacity]:
            start = self._free[capacity].pop()
        else:
            start, self._end = self._end, self._end + capacity
        if self._end > self._table.shape[0]:
            self._adopt(torch.cat([self._table, self._table.new_zeros(self._end, 3)]))
        self._runs[state] = start, capacity
        return start

    def _adopt(self, table: Tensor) -> None:
        self._table = table
        self._on_host = table.view(-1).numpy().data if table.is_cpu else None
