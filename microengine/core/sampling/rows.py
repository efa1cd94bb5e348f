"""Turns sampling states into the inputs of the sampling kernels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from microengine_kernels.rows import NUM_SETTINGS, SETTING_COLUMNS, SamplingRows

from .penalties import PenaltyTable
from .state import SamplingState

# A row of logits to sample from, with its sequence's state and the "recent" tokens: those between
# the recorded output and this row, which are pending tokens and drafts.
SampledRow = tuple[SamplingState, Sequence[int]]

_POSITION = SETTING_COLUMNS["position"]
_ENTRIES_START = SETTING_COLUMNS["entries_start"]
_NUM_ENTRIES = SETTING_COLUMNS["num_entries"]
_RECENT_START = SETTING_COLUMNS["recent_start"]
_NUM_RECENT = SETTING_COLUMNS["num_recent"]
_NUM_SUBTRACTED = SETTING_COLUMNS["num_subtracted"]
_MASK_INDEX = SETTING_COLUMNS["mask_index"]


class PackedRows(NamedTuple):
    """One step's `SamplingRows` on the host."""

    arrays: dict[str, numpy.ndarray]  # to upload, and then give to `RowPacker.unpack`
    with_extras: list[int]  # the sampled rows whose state `has_extras`
    most: tuple[int, ...]  # entries, recent tokens and subtractions of any one row


class RowPacker:
    """Keeps a row of settings for each sequence between steps, so a step writes only what moves."""

    def __init__(self, device: torch.device) -> None:
        self.penalties = PenaltyTable(device)
        self._settings = numpy.zeros((1, NUM_SETTINGS), numpy.int32)
        self._row_of: dict[SamplingState, int] = {}
        self._free_rows: list[int] = []

    def pack(self, sampled: Sequence[SampledRow], for_drafts: bool = False) -> PackedRows:
        rows = []
        positions = []
        with_extras = []
        for index, (state, recent) in enumerate(sampled):
            row = self._row_of.get(state)
            rows.append(self._add(state) if row is None else row)
            positions.append(len(state.output) + len(recent))
            if state.has_extras:
                with_extras.append(index)
        settings = self._settings.take(rows, axis=0)
        settings[:, _POSITION] = positions

        cells = settings.reshape(-1).data  # a memoryview sets one value faster than NumPy does
        recent_tokens: list[int] = []
        masks: dict[bytes, int] = {}  # rows with equal masks share one
        for index in with_extras:
            state, recent = sampled[index]
            first = index * NUM_SETTINGS
            cells[first + _RECENT_START] = len(recent_tokens)
            penalties = state.penalties
            if penalties is not None:
                cells[first + _ENTRIES_START] = self.penalties.place(penalties)
                cells[first + _NUM_ENTRIES] = penalties.num_entries
                if recent and penalties.counts_output:
                    cells[first + _NUM_RECENT] = len(recent)
                    recent_tokens += recent
            if for_drafts and state.reads_tokens and min(recent, default=0) < 0:
                continue  # a draft goes without what needs a token that is still on the device
            rules = state.rules and state.rules.after(recent)
            forced = rules.forced_token if rules else None
            if rules and forced is None:
                subtractions = rules.subtractions()
                cells[first + _NUM_SUBTRACTED] = len(subtractions)
                recent_tokens += subtractions.ravel().tolist()
            if state.masks is not None:
                mask = state.masks.after(state.output, recent, forced)
                if mask is not None:
                    cells[first + _MASK_INDEX] = masks.setdefault(mask, len(masks))

        arrays = {
            "settings": settings.reshape(-1),
            "recent": numpy.array(recent_tokens, numpy.int32),
            "masks": numpy.frombuffer(bytearray().join(masks), numpy.int32),
        }
        if with_extras:  # or else no row reads the table, and its changes can wait
            arrays["changed_rows"], arrays["changed_entries"] = self.penalties.take_changes()
        counts = (_NUM_ENTRIES, _NUM_RECENT, _NUM_SUBTRACTED)
        most = tuple(max(cells[column::NUM_SETTINGS], default=0) for column in counts)
        return PackedRows(arrays, with_extras, most)

    def unpack(self, packed: PackedRows, uploaded: Mapping[str, Tensor]) -> SamplingRows:
        """Returns the kernels' inputs, given the packed arrays on the sampler's device."""
        if packed.with_extras:
            self.penalties.write(uploaded["changed_rows"], uploaded["changed_entries"])
        arrays = uploaded["settings"], self.penalties.tensor, uploaded["recent"], uploaded["masks"]
        return SamplingRows(*arrays, *packed.most)

    def release(self, state: SamplingState) -> None:
        """Frees all that a finished sequence holds."""
        if state in self._row_of:
            self._free_rows.append(self._row_of.pop(state))
        if state.penalties is not None:
            self.penalties.release(state.penalties)

    def resend_all(self) -> None:
        """Starts the table afresh, after a step whose changes may not have reached it."""
        self.penalties = PenaltyTable(self.penalties.tensor.device)

    def _add(self, state: SamplingState) -> int:
        row = self._free_rows.pop() if self._free_rows else len(self._row_of)
        if row == len(self._settings):
            self._settings = numpy.concatenate([self._settings, self._settings])
        self._settings[row] = state.settings
        self._row_of[state] = row
        return row
