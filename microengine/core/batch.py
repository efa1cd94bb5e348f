"""The batch: what a model is told about one step.

Each array is declared once, in `TokenFields` or `AttentionFields`, and filled in `make_host_batch`.
The upload, the graphs' static buffers and the message to other ranks all follow the declaration.
"""

import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy
import torch
from numpy import ndarray
from torch import Tensor

from microengine_kernels.transfer import HOST, upload

from .batch_media import media_arrays, rope_positions
from .scheduler.plan import Plan
from .scheduler.sequence import Sequence

Array = TypeVar("Array", ndarray, Tensor)


@dataclass(frozen=True)
class TokenFields(Generic[Array]):
    """The tokens of several sequences, end to end. Arrays are int32 unless they say otherwise."""

    token_ids: Array  # [tokens]
    positions: Array  # [tokens]
    output_rows: Array  # the tokens whose logits are sampled from, then those that score a prompt
    next_slots: Array  # for a model with an input shift, the slot after each output's; -1 pads it
    media_rows: Array  # the tokens whose embedding is given
    media: Array  # float32 [those tokens, width]
    rope_positions: Array  # float32 [axes, tokens], for a model with multimodal positions


@dataclass(frozen=True)
class AttentionFields(Generic[Array]):
    """Where each sequence lies in the batch and in the cache. Arrays are int32."""

    query_start_loc: Array  # [seqs + 1], where each sequence's tokens start in the batch
    seq_lens: Array  # [seqs], tokens in the cache once this step has written its own
    known_lens: Array  # [seqs], `seq_lens` without drafts
    state_slots: Array  # [seqs], each sequence's index into the recurrent-state buffers
    lora_slots: Array  # [seqs], where each sequence's LoRA adapter is kept; 0 is the base model
    seq_indices: Array  # [tokens], the sequence that each belongs to
    block_tables: Array  # [seqs, most blocks], padded with 0
    slot_mapping: Array  # [tokens], block * block_size + offset
    # The same two for layers with a window, if those have blocks of their own. Else they are empty.
    window_block_tables: Array
    window_slot_mapping: Array


TOKEN_FIELDS = tuple(field.name for field in dataclasses.fields(TokenFields))
ATTENTION_FIELDS = tuple(field.name for field in dataclasses.fields(AttentionFields))
FIELDS = TOKEN_FIELDS + ATTENTION_FIELDS


class AttentionState(enum.Enum):
    """The kind of work in a step. Kernels and graphs may specialise on it."""

    SPEC_DECODE = enum.auto()
    PREFILL_NO_CACHE = enum.auto()
    DECODE_ONLY = enum.auto()
    PREFILL_CACHE_HIT = enum.auto()
    CHUNKED_PREFILL = enum.auto()

    @property
    def short_queries(self) -> bool:
        """Whether every sequence has one token in the step, or one and its drafts."""
        return self in (AttentionState.DECODE_ONLY, AttentionState.SPEC_DECODE)

    @classmethod
    def of(cls, plan: Plan[Sequence]) -> "AttentionState":
        longer = [span for span in plan if span.end - span.start > 1]
        has_drafts = any(span.end > span.length for span in longer)
        if has_drafts and all(span.decoding for span in plan):
            return cls.SPEC_DECODE
        if all(span.start == 0 for span in plan):
            return cls.PREFILL_NO_CACHE
        if not longer:
            return cls.DECODE_ONLY
        if all(span.samples for span in plan):
            return cls.PREFILL_CACHE_HIT
        return cls.CHUNKED_PREFILL


class InputFormat(NamedTuple):
    """What a model wants in its batches, beyond plain text."""

    input_shift: int = 0  # position p takes token p + input_shift; an MTP head's is 1
    media_width: int = 0  # floats for each position that a medium fills
    rope_axes: int = 0  # of multimodal positions, if the model takes them


class StateCopies(NamedTuple):
    """The recurrent states to copy around a step, each as a pair of slots: from, and then to."""

    before: tuple[tuple[int, int], ...]
    after: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, plan: Plan[Sequence]) -> "StateCopies":
        before = []
        after = []
        for span in plan:
            if span.restore_from is not None:
                before.append((span.restore_from, span.sequence.state_slot))
            if span.save_to is not None:
                after.append((span.sequence.state_slot, span.save_to))
        return cls(tuple(before), tuple(after))


@dataclass(frozen=True)
class HostBatch(TokenFields[ndarray], AttentionFields[ndarray]):
    """A batch on the host. It is all that another rank needs to run the step."""

    state: AttentionState
    num_outputs: int  # the output rows that are not padding
    state_copies: StateCopies

    def arrays(self) -> dict[str, ndarray]:
        return {name: getattr(self, name) for name in FIELDS}


@dataclass(frozen=True)
class AttentionMetadata(AttentionFields[Tensor]):
    """The attention fields on the model's device.

    A name that ends in `_cpu` is the host's copy. Its lengths can be too high by the drafts that
    the step before rejected, since the host has not seen that step's tokens.
    """

    device: torch.device
    state: AttentionState
    query_start_loc_cpu: Tensor
    seq_lens_cpu: Tensor
    known_lens_cpu: Tensor
    lora_slots_cpu: Tensor

    def __post_init__(self) -> None:
        _check_devices(self, self.device)

    @property
    def short_queries(self) -> bool:
        return self.state.short_queries

    @property
    def query_lens(self) -> Tensor:
        return self.query_start_loc[1:] - self.query_start_loc[:-1]

    @property
    def num_computed_tokens(self) -> Tensor:
        return self.seq_lens - self.query_lens


@dataclass(frozen=True)
class Batch(TokenFields[Tensor]):
    """A batch on the model's device. Only `upload_batch` makes one."""

    attention: AttentionMetadata
    host: HostBatch
    extras: Mapping[str, Tensor]  # what the sampler sent along, so that a step has one upload
    from_device: tuple[str, ...]  # the fields that the device has changed since the upload

    def __post_init__(self) -> None:
        _check_devices(self, self.attention.device)

    def tensors(self) -> dict[str, Tensor]:
        tokens = {name: getattr(self, name) for name in TOKEN_FIELDS}
        return tokens | {name: getattr(self.attention, name) for name in ATTENTION_FIELDS}


def make_host_batch(
    plan: Plan[Sequence],
    state: AttentionState,
    block_tables: ndarray,
    block_size: int,
    input_format: InputFormat,
    min_output_rows: int = 0,
    window_block_tables: ndarray | None = None,
) -> HostBatch:
    """Fills every field from a plan. The block tables have a row for each span."""
    shift = input_format.input_shift
    starts = _int32([span.start for span in plan]) - shift
    ends = _int32([span.end for span in plan]) - shift
    lengths = _int32([span.length for span in plan])

    query_lens = ends - starts
    query_start_loc = numpy.zeros(len(plan) + 1, numpy.int32)
    query_lens.cumsum(out=query_start_loc[1:])
    seq_of_token = numpy.arange(len(plan), dtype=numpy.int32).repeat(query_lens)
    row_offsets = query_start_loc[:-1] - starts  # a token's row in the batch, less its position
    positions = numpy.arange(len(seq_of_token), dtype=numpy.int32) - row_offsets[seq_of_token]
    slot_mapping = _slots(block_tables, seq_of_token, positions, block_size)
    if window_block_tables is None:
        window_block_tables = block_tables[:0, :0]
        window_slot_mapping = slot_mapping[:0]
    else:
        window_slot_mapping = _slots(window_block_tables, seq_of_token, positions, block_size)

    # A token is sampled after a sequence's last known token, and after each of its drafts.
    sampled_rows = numpy.flatnonzero(positions >= (lengths - 1 - shift)[seq_of_token])
    scored_rows = _scored_rows(plan, row_offsets)
    num_outputs = len(sampled_rows) + len(scored_rows)
    output_rows = numpy.zeros(max(num_outputs, min_output_rows), numpy.int32)
    output_rows[: len(sampled_rows)] = sampled_rows
    output_rows[len(sampled_rows) : num_outputs] = scored_rows

    next_slots = output_rows[:0]
    if shift:
        rows = output_rows[:num_outputs]
        next_slots = numpy.full_like(output_rows, -1)
        next_slots[:num_outputs] = _slots(
            block_tables, seq_of_token[rows], positions[rows] + 1, block_size
        )

    media_rows, media = output_rows[:0], numpy.empty((0, input_format.media_width), numpy.float32)
    if any(span.sequence.media for span in plan):
        media_rows, media = media_arrays(plan, row_offsets, input_format.media_width)
    axes = numpy.empty((0, len(positions)), numpy.float32)
    if input_format.rope_axes:
        axes = rope_positions(plan, positions, query_start_loc, input_format.rope_axes)
    return HostBatch(
        token_ids=_token_ids(plan),
        positions=positions,
        output_rows=output_rows,
        next_slots=next_slots,
        media_rows=media_rows,
        media=media,
        rope_positions=axes,
        query_start_loc=query_start_loc,
        seq_lens=ends,
        known_lens=numpy.minimum(ends, lengths),
        state_slots=_int32([span.sequence.state_slot for span in plan]),
        lora_slots=_int32([span.sequence.lora_slot for span in plan]),
        seq_indices=seq_of_token,
        block_tables=block_tables,
        slot_mapping=slot_mapping,
        window_block_tables=window_block_tables,
        window_slot_mapping=window_slot_mapping,
        state=state,
        num_outputs=num_outputs,
        state_copies=StateCopies.of(plan),
    )


def upload_batch(
    host: HostBatch, device: torch.device, extras: Mapping[str, ndarray] | None = None
) -> Batch:
    """Copies a batch to `device`, and `extras` with it."""
    extras = extras or {}
    tensors = upload({**host.arrays(), **extras}, device)
    attention = AttentionMetadata(
        **{name: tensors[name] for name in ATTENTION_FIELDS},
        device=device,
        state=host.state,
        query_start_loc_cpu=torch.from_numpy(host.query_start_loc),
        seq_lens_cpu=torch.from_numpy(host.seq_lens),
        known_lens_cpu=torch.from_numpy(host.known_lens),
        lora_slots_cpu=torch.from_numpy(host.lora_slots),
    )
    return Batch(
        **{name: tensors[name] for name in TOKEN_FIELDS},
        attention=attention,
        host=host,
        extras={name: tensors[name] for name in extras},
        from_device=(),
    )


def _int32(values: list[int]) -> ndarray:
    return numpy.fromiter(values, numpy.int32, len(values))


def _slots(block_tables: ndarray, seqs: ndarray, positions: ndarray, block_size: int) -> ndarray:
    block_indices, offsets = numpy.divmod(positions, block_size)
    slots: ndarray = block_tables[seqs, block_indices] * block_size + offsets
    return slots


def _token_ids(plan: Plan[Sequence]) -> ndarray:
    ids: list[int] = []
    for span in plan:
        known = span.sequence.token_ids
        if span.start >= len(known):  # it starts at a pending token or a draft
            ids += span.tokens_ahead[span.start - len(known) :]
        elif span.end == span.start + 1:
            ids.append(known[span.start])
        else:
            ids += known[span.start : span.end]
            if span.end > len(known):
                ids += span.tokens_ahead
    return _int32(ids)


def _scored_rows(plan: Plan[Sequence], row_offsets: ndarray) -> list[int]:
    rows: list[int] = []
    for index, span in enumerate(plan):
        if span.scored:
            rows += [row_offsets[index] + position for position in span.scored]
    return rows


def _check_devices(holder: object, device: torch.device) -> None:
    """Refuses a tensor that is not on `device`, or a host copy that is not on the host."""
    for name, value in vars(holder).items():
        if isinstance(value, Tensor):
            expected = HOST if name.endswith("_cpu") else device
            if value.device != expected:
                field = f"{type(holder).__name__}.{name}"
                raise ValueError(f"{field} is on {value.device}, but must be on {expected}")
