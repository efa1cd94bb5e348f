"""Completes a batch on the device, from tokens that the host has not seen yet.

The host plans as if every draft in flight will be accepted, and writes a placeholder `-1 - row` for
each such token. Here the device fills those in, and moves a sequence back by its rejected drafts.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from msgspec.structs import replace
from torch import Tensor

from microengine_kernels.placeholders import resolve_pending
from microengine_kernels.rows import NO_TOKEN
from microengine_kernels.transfer import Download

from ..batch import ATTENTION_FIELDS, Batch
from ..request import Request
from ..sampling.sampler import Previous
from ..scheduler.plan import Plan, Span


def delays_sampling(span: Span[Request]) -> bool:
    """Returns whether a span's masks or processors need tokens that are still on the device."""
    state = span.sequence.sampling
    if state.reads_tokens:
        return min(span.tokens_ahead, default=0) < 0
    # Until `min_tokens`, a mask depends on how many drafts were accepted.
    return len(state.output) < state.params.min_tokens and span.num_pending > 1


def download_drafts(plan: Plan[Request], batch: Batch) -> Download | None:
    """Starts to copy a true batch's ids to the host, if its drafts were placeholders."""
    if any(span.drafts[0] < 0 for span in plan if span.drafts):
        return Download({"ids": batch.token_ids})
    return None


def with_true_drafts(plan: Plan[Request], download: Download) -> Plan[Request]:
    ids = download.wait()["ids"].tolist()
    spans = []
    end = 0
    for span in plan:
        end += span.end - span.start
        spans.append(replace(span, drafts=tuple(ids[end - len(span.drafts) : end])))
    return spans


@dataclasses.dataclass
class PendingTokens:
    """The rows that a step has sampled, followed by any drafts for the next step."""

    step: tuple[Batch, Tensor | None] | None = None  # its batch and its tokens
    _is_verified: bool = False

    def uploads(self) -> dict[str, numpy.ndarray]:
        """Returns an offloaded sampler's tokens, to go to the device with the next batch."""
        return {"pending": self.step[1].numpy()} if self.step and self.step[1] is not None else {}

    def _verify(self, next_batch: Batch) -> None:
        """Finds, once, which rows count."""
        if self._is_verified:
            return
        self._is_verified = True
        batch, tokens = self.step or (next_batch, None)
        tokens = next_batch.extras.get("pending", batch.token_ids[:0] if tokens is None else tokens)
        self._inputs = tokens  # what each row's placeholder stands for
        self._counted = tokens  # the same, with NO_TOKEN for a row after a rejected draft
        self._lost: Tensor | None = None  # how many positions the host has each row too far on
        if len(tokens) and (batch.host.known_lens < batch.host.seq_lens).any():
            self._lost = _count_rejected(batch, tokens)
            rows = torch.arange(len(tokens), device=tokens.device)
            self._inputs = tokens.index_select(0, rows - self._lost)
            self._counted = torch.where(self._lost > 0, NO_TOKEN, tokens)

    def add_drafts(self, batch: Batch, drafts: Tensor, previous: Previous | None) -> list[int]:
        """Returns their placeholders. `previous` is what `resolve` gave for the drafts' batch."""
        self._verify(batch)
        first = len(self._inputs)
        self._inputs = torch.cat([self._inputs, drafts])
        self._counted = torch.cat([self._counted, drafts.clamp(min=0)])
        if self._lost is not None:
            shifts = previous.position_shifts if previous else None
            shifts = torch.zeros_like(drafts) if shifts is None else shifts[: len(drafts)]
            self._lost = torch.cat([self._lost, shifts])
        return [-1 - row for row in range(first, len(self._inputs))]

    def resolve(self, batch: Batch, block_size: int) -> tuple[Batch, Previous]:
        """Returns the true batch, and what its sampler must know."""
        self._verify(batch)
        # A row that failed sampled no token. Its request is about to end, so any id will do.
        fields = {"token_ids": resolve_pending(batch.token_ids, self._inputs).clamp_(min=0)}
        if self._lost is None:
            return _with_fields(batch, fields), Previous(self._counted)

        paging = batch.attention
        lost = torch.where(batch.token_ids < 0, resolve_pending(batch.token_ids, self._lost), 0)
        # A span moves as its first token does.
        first_rows = paging.query_start_loc[:-1].clamp(max=len(lost) - 1)
        seq_shifts = lost.index_select(0, first_rows) * (paging.query_lens > 0)
        token_shifts = seq_shifts.index_select(0, paging.seq_indices)
        positions = batch.positions - token_shifts
        # A draft model reads all of a step's tokens, and samples after the last that counts.
        shifts = torch.maximum(lost, token_shifts).index_select(0, batch.output_rows)
        outputs = batch.output_rows - shifts + token_shifts.index_select(0, batch.output_rows)

        def slots(tables: Tensor, rows: Tensor | slice, offset: int = 0) -> Tensor:
            places = positions[rows] + offset
            blocks = tables[paging.seq_indices[rows], places // block_size]
            return blocks * block_size + places % block_size

        fields |= {
            "positions": positions,
            "output_rows": outputs,
            "seq_lens": paging.seq_lens - seq_shifts,
            "known_lens": paging.known_lens - seq_shifts,
            "slot_mapping": slots(paging.block_tables, slice(None)),
        }
        if paging.window_slot_mapping.numel():
            fields["window_slot_mapping"] = slots(paging.window_block_tables, slice(None))
        if batch.next_slots.numel():
            next_slots = slots(paging.block_tables, outputs, offset=1)
            fields["next_slots"] = torch.where(batch.next_slots < 0, -1, next_slots)
        if batch.rope_positions.numel():
            fields["rope_positions"] = batch.rope_positions - token_shifts
        return _with_fields(batch, fields), Previous(self._counted, shifts)


def _count_rejected(batch: Batch, tokens: Tensor) -> Tensor:
    """Returns, for each sampled row, how many rows of its span up to it follow a wrong draft."""
    rows = batch.output_rows[: len(tokens)]
    seqs = batch.attention.seq_indices.index_select(0, rows)
    first_rows = torch.searchsorted(seqs, seqs)
    wrong = (tokens != batch.token_ids.roll(-1).index_select(0, rows)).int()
    wrong_before = wrong.cumsum(0) - wrong
    rejected = wrong_before > wrong_before.index_select(0, first_rows)
    counts = rejected.cumsum(0, dtype=torch.int32)
    return counts - counts.index_select(0, first_rows)


def _with_fields(batch: Batch, tensors: Mapping[str, Tensor]) -> Batch:
    """Returns the batch with some fields replaced by what the device has worked out."""
    attention: dict[str, Any] = {}
    tokens: dict[str, Any] = {}
    for name, tensor in tensors.items():
        holder = attention if name in ATTENTION_FIELDS else tokens
        holder[name] = tensor
    if attention:
        tokens["attention"] = dataclasses.replace(batch.attention, **attention)
    return dataclasses.replace(batch, **tokens, from_device=tuple(tensors))
