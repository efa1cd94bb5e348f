"""The one place where a plan's host numbers become device tensors."""

from array import array
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from microengine_kernels.transfer import Words, fill_unseen, pack, upload

from ..models.model import Model
from ..scheduler.plan import Plan, Span
from ..scheduler.sequence import Sequence
from .attention import AttentionMetadata, AttentionState, check_devices


class Layout(NamedTuple):
    """A plan as flat lists of numbers, which is all that another rank needs."""

    state: AttentionState
    num_outputs: int  # without padding
    parts: abc.Sequence[Words]
    has_unseen: bool  # whether some token ids are known only to the device


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    output_rows: (
        Tensor  # the tokens whose logits are drawn from, then those whose logits score a prompt
    )
    media_rows: Tensor  # the tokens whose embedding is given
    media: Tensor  # float32 [those tokens, width]
    rope_positions: Tensor  # float32 [axes, tokens], for a model with multimodal positions
    attention: AttentionMetadata
    layout: Layout
    extras: abc.Sequence[Tensor]  # what others sent along, so that a step has one upload

    def __post_init__(self) -> None:
        check_devices(self, self.attention.device)


_TEXT_MODEL = Model()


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
    model: Model = _TEXT_MODEL,
) -> Batch:
    """`unseen` holds the ids that the step before drew, if the host does not have them yet."""
    state = AttentionState.of(plan)
    if padding is not None:
        filler, missing = (
            dummy_sequence(2, block_size, padding.block),
            padding.size - sum(s.end - s.start for s in plan),
        )
        plan = [
            *plan,
            *(Span(filler, 0, int(row < missing), 2) for row in range(padding.size - len(plan))),
        ]

    token_ids, positions, slots, output_rows, scored_rows, tables = (array("i") for _ in range(6))
    starts, width = array("i", [0]), max(len(span.sequence.blocks) for span in plan)
    for span in plan:
        sequence, start, end = span[:3]
        blocks, known = sequence.blocks, len(sequence.token_ids)
        token_ids.fromlist(sequence.token_ids[start:end])
        if end > known:
            token_ids.extend(span.tokens_ahead[max(start - known, 0) :])
        start, end = start - model.reads_ahead, end - model.reads_ahead
        positions.extend(range(start, end))
        slots.fromlist(
            [blocks[at // block_size] * block_size + at % block_size for at in range(start, end)]
        )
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

    ends = array("i", [span.end - model.reads_ahead for span in plan])
    known_lens, seats = (
        array("i", map(min, ends, (span.length for span in plan))),
        array("i", [s.sequence.seat for s in plan]),
    )
    paging = starts, ends, known_lens, seats, tables, slots
    parts = *paging, token_ids, positions, output_rows, *_media(plan, starts, model)
    batch = place_batch(
        Layout(state, num_outputs, parts, unseen is not None), device, model, extras
    )
    fill_unseen(batch.token_ids, unseen)
    return batch


def place_batch(
    layout: Layout, device: torch.device, model: Model, extras: abc.Sequence[Words] = ()
) -> Batch:
    packed, sizes = pack([*layout.parts, *extras])
    on_host = packed.split_with_sizes(sizes)
    on_device = on_host if device.type == "cpu" else upload(packed, device).split_with_sizes(sizes)
    (
        query_start_loc,
        seq_lens,
        known_on_device,
        seats_on_device,
        block_tables,
        slot_mapping,
        *inputs,
    ) = on_device
    attention = AttentionMetadata(
        device=device,
        state=layout.state,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        block_tables=block_tables.view(sizes[1], sizes[4] // sizes[1]),
        slot_mapping=slot_mapping,
        known_lens=known_on_device,
        seats=seats_on_device,
        known_lens_cpu=on_host[2],
        query_start_loc_cpu=on_host[0],
        seq_lens_cpu=on_host[1],
    )
    media = inputs[4].view(torch.float32).view(sizes[9], model.media_width)
    rope_positions = inputs[5].view(torch.float32).view(sizes[7], model.rope_axes).T
    return Batch(
        inputs[0],
        inputs[1],
        inputs[2],
        inputs[3],
        media,
        rope_positions,
        attention,
        layout,
        inputs[6:],
    )


def _media(
    plan: Plan[Sequence], starts: abc.Sequence[int], model: Model
) -> tuple[Words, Words, Words]:
    """Media go by their place in the prompt, never by placeholder ids, which a model can also generate."""
    rows, embeds, axes = array("i"), [], []
    for span, first in zip(plan, starts, strict=False) if model.media_width else ():
        media = span.sequence.media
        if media is not None:
            part = media.within(span.start, span.end)
            rows.extend(first + position - span.start for position in media.rows[part])
            embeds.append(media.embeds[part].tobytes())
        if model.rope_axes:
            positions = numpy.tile(
                numpy.arange(span.start, span.end, dtype=numpy.float32), (model.rope_axes, 1)
            )
            if (
                media is not None and media.positions is not None
            ):  # the reply counts on from the prompt's highest
                positions += media.positions[:, -1].max() + 1 - span.sequence.prompt_length
                given = media.positions[:, span.start : span.end]
                positions[:, : given.shape[1]] = given
            axes.append(positions.T.tobytes())
    return rows, b"".join(embeds), b"".join(axes)
