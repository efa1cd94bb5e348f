"""The one place where a plan's host numbers become device tensors."""

from array import array
from collections import abc
from dataclasses import dataclass

import torch
from torch import Tensor

from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence
from ..transfer import Words, pack, upload
from .attention import AttentionMetadata, AttentionState, check_devices


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    output_rows: Tensor  # the tokens whose logits are drawn from, then those whose logits score a prompt
    attention: AttentionMetadata
    extras: abc.Sequence[Tensor]  # what others sent along, so that a step has one upload

    def __post_init__(self) -> None:
        check_devices(self, self.attention.device)


def build_batch(plan: Plan[Sequence], block_size: int, device: torch.device, extras: abc.Sequence[Words] = ()) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    output_rows: list[int] = []
    scored_rows: list[int] = []
    tables: list[int] = []
    starts = [0]
    width = max(len(span.sequence.blocks) for span in plan)
    for span in plan:
        blocks, span_positions = span.sequence.blocks, range(span.start, span.end)
        token_ids += span.sequence.token_ids[span.start : span.end]
        token_ids += span.drafts[max(span.start - span.length, 0) :]
        positions += span_positions
        slots += [blocks[position // block_size] * block_size + position % block_size for position in span_positions]
        tables += blocks + [0] * (width - len(blocks))
        scored_rows += [starts[-1] + position - span.start for position in span.scored]
        output_rows += range(len(positions) - len(span.drawn), len(positions))
        starts.append(len(positions))

    parts = [starts, [span.end for span in plan], tables, slots, token_ids, positions, output_rows + scored_rows]
    packed, sizes = pack([*(array("i", part) for part in parts), *extras])
    on_host = packed.split_with_sizes(sizes)
    on_device = on_host if device.type == "cpu" else upload(packed, device).split_with_sizes(sizes)
    query_start_loc, seq_lens, block_tables, slot_mapping, *inputs = on_device
    attention = AttentionMetadata(
        device=device,
        state=AttentionState.of(plan),
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        block_tables=block_tables.view(len(plan), width),
        slot_mapping=slot_mapping,
        query_start_loc_cpu=on_host[0],
        seq_lens_cpu=on_host[1],
    )
    return Batch(inputs[0], inputs[1], inputs[2], attention, inputs[3:])
