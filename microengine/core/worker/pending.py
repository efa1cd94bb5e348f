"""Completes a batch on the device, from a step whose tokens the host has not seen yet.

The host plans as if every draft of that step will be accepted, and writes a placeholder for each
token. Here the device fills those in, and moves a sequence back by its rejected drafts.
"""

from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from microengine_kernels.rows import NO_TOKEN

from ..batch import Batch, resolve_pending
from ..sampling.sampler import Previous
from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence


class Resolved(NamedTuple):
    batch: Batch
    previous: Previous  # what the sampler must know of the step before


def draft_arrays(previous_plan: Plan[Sequence]) -> dict[str, numpy.ndarray]:
    """Returns what the device needs to verify a step's drafts, to upload with the next batch.

    It is empty if that step had no drafts.
    """
    if not [span for span in previous_plan if span.drafts]:
        return {}
    first_rows: list[int] = []  # for each row that was sampled from, the first row of its span
    drafts: list[int] = []  # and the token that it must have sampled for the next row to count
    for span in previous_plan:
        if span.samples:
            first_rows += [len(first_rows)] * (1 + len(span.drafts))
            drafts += [*span.drafts, NO_TOKEN]
    return {
        "previous_first_rows": numpy.array(first_rows, numpy.int32),
        "previous_drafts": numpy.array(drafts, numpy.int32),
    }


def resolve(batch: Batch, previous_tokens: Tensor, block_size: int) -> Resolved:
    """Fills in a batch whose extras include the previous step's `draft_arrays`."""
    if "previous_drafts" not in batch.extras:
        token_ids = _input_ids(batch.token_ids, previous_tokens)
        return Resolved(batch.with_fields({"token_ids": token_ids}), Previous(previous_tokens))

    num_rejected = _count_rejected(
        previous_tokens, batch.extras["previous_drafts"], batch.extras["previous_first_rows"]
    )
    # A placeholder names its span's last row. The token that counts is that many rows earlier.
    is_pending = batch.token_ids < 0
    lost = torch.where(is_pending, resolve_pending(batch.token_ids, num_rejected), 0)
    token_ids = _input_ids(batch.token_ids + lost, previous_tokens)
    batch, token_shifts = _moved_back(batch, token_ids, lost, block_size)
    previous = Previous(
        tokens=torch.where(num_rejected > 0, NO_TOKEN, previous_tokens),
        position_shifts=token_shifts.index_select(0, batch.output_rows),
    )
    return Resolved(batch, previous)


def _input_ids(token_ids: Tensor, previous_tokens: Tensor) -> Tensor:
    # A row that failed sampled no token. Its request is about to end, so any id will do.
    return resolve_pending(token_ids, previous_tokens).clamp_(min=0)


def _count_rejected(tokens: Tensor, drafts: Tensor, first_rows: Tensor) -> Tensor:
    """Returns, for each row, how many rows of its span up to it follow a wrong draft."""
    wrong = (tokens != drafts).int()
    wrong_before = wrong.cumsum(0) - wrong
    rejected = wrong_before > wrong_before.index_select(0, first_rows)
    counts = rejected.cumsum(0, dtype=torch.int32)
    return counts - counts.index_select(0, first_rows)


def _moved_back(
    batch: Batch, token_ids: Tensor, lost: Tensor, block_size: int
) -> tuple[Batch, Tensor]:
    """Moves each sequence back by the `lost` of its first token. Also returns each token's move."""
    attention = batch.attention
    seq_of_token = attention.seq_indices
    seq_shifts = torch.zeros_like(attention.seq_lens).index_add_(0, seq_of_token, lost)
    token_shifts = seq_shifts.index_select(0, seq_of_token)

    positions = batch.positions - token_shifts
    blocks = attention.block_tables[seq_of_token, positions // block_size]
    fields = {
        "token_ids": token_ids,
        "positions": positions,
        "seq_lens": attention.seq_lens - seq_shifts,
        "known_lens": attention.known_lens - seq_shifts,
        "slot_mapping": blocks * block_size + positions % block_size,
    }
    if attention.window_slot_mapping.numel():
        blocks = attention.window_block_tables[seq_of_token, positions // block_size]
        fields["window_slot_mapping"] = blocks * block_size + positions % block_size
    if batch.rope_positions.numel():
        fields["rope_positions"] = batch.rope_positions - token_shifts
    return batch.with_fields(fields), token_shifts
