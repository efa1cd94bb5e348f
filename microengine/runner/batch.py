"""The one place where a plan's host numbers become device tensors."""

from array import array
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..scheduler.plan import Plan, Span
from ..scheduler.sequence import Sequence
from ..transfer import Words, fill_unseen, pack, upload
from .attention import AttentionMetadata, AttentionState, check_devices


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    output_rows: Tensor  # the tokens whose logits are drawn from, then those whose logits score a prompt
    attention: AttentionMetadata
    num_outputs: int  # without padding
    extras: abc.Sequence[Tensor]  # what others sent along, so that a step has one upload

    def __post_init__(self) -> None:
        check_devices(self, self.attention.device)


class Padding(NamedTuple):
    size: int  # of tokens, of sequences and of outputs alike
    block: int  # which no request ever holds


def dummy_sequence(length: int, block_size: int, block: int) -> Sequence:
    """All its positions share one block."""
    sequence = Sequence([0] * length, length + 1)
    sequence.blocks = [block] * -(-length // block_size)
    return sequence


def build_batch(
    plan: Plan[Sequence],
    block_size: int,
    device: torch.device,
    extras: abc.Sequence[Words] = (),
    unseen: Tensor | None = None,
    padding: Padding | None = None,
) -> Batch:
    """`unseen` holds the ids that the step before drew, if the host does not have them yet."""
    state = AttentionState.of(plan)
    if padding is not None:
        filler, missing = (
            dummy_sequence(2, block_size, padding.block),
            padding.size - sum(s.end - s.start for s in plan),
        )
        plan = [*plan, *(Span(filler, 0, int(row < missing), 2) for row in range(padding.size - len(plan)))]

    token_ids, positions, slots, output_rows, scored_rows, tables = (array("i") for _ in range(6))
    starts, width = array("i", [0]), max(len(span.sequence.blocks) for span in plan)
    for span in plan:
        sequence, start, end = span[:3]
        blocks, known = sequence.blocks, len(sequence.token_ids)
        token_ids.fromlist(sequence.token_ids[start:end])
        if end > known:
            token_ids.extend(span.tokens_ahead[max(start - known, 0) :])
        positions.extend(range(start, end))
        slots.fromlist([blocks[at // block_size] * block_size + at % block_size for at in range(start, end)])
        tables.fromlist(blocks)
        tables.frombytes(bytes(4 * (width - len(blocks))))
        output_rows.extend(range(len(positions) - len(span.drawn), len(positions)))
        if span.scored:
            scored_rows.extend(starts[-1] + at - start for at in span.scored)
        starts.append(len(positions))
    output_rows += scored_rows
    num_outputs = len(output_rows)
    if padding is not None:
        output_rows.fromlist([0] * (padding.size - num_outputs))

    ends = array("i", [span.end for span in plan])
    packed, sizes = pack([starts, ends, tables, slots, token_ids, positions, output_rows, *extras])
    on_host = packed.split_with_sizes(sizes)
    on_device = on_host if device.type == "cpu" else upload(packed, device).split_with_sizes(sizes)
    query_start_loc, seq_lens, block_tables, slot_mapping, *inputs = on_device
    fill_unseen(inputs[0], unseen)
    attention = AttentionMetadata(
        device=device,
        state=state,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        block_tables=block_tables.view(len(plan), width),
        slot_mapping=slot_mapping,
        query_start_loc_cpu=on_host[0],
        seq_lens_cpu=on_host[1],
    )
    return Batch(inputs[0], inputs[1], inputs[2], attention, num_outputs, inputs[3:])
