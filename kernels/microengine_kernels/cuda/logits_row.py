"""The sampler's first kernel, which copies logits to scratch rows with their masks and penalties.

A row is cut into slices, each of which has a program, and a slice is cut into groups. The kernel
notes each group's peak, so that later passes can skip the groups that cannot matter.
"""

import torch
import triton
import triton.language as tl

from .sampling_settings import (
    ENTRIES_START,
    FREQUENCY_PENALTY,
    MASK_INDEX,
    NUM_ENTRIES,
    NUM_RECENT,
    NUM_SETTINGS,
    NUM_SUBTRACTED,
    PRESENCE_PENALTY,
    RECENT_START,
    REPETITION_PENALTY,
    load_float,
)

GROUP_SIZE = tl.constexpr(128)
GROUPS_PER_SLICE = tl.constexpr(16)
SLICE_SIZE = tl.constexpr(GROUPS_PER_SLICE.value * GROUP_SIZE.value)

INFINITY = tl.constexpr(float("inf"))
FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)

# The columns of `SamplingRows.entries`.
_ENTRY_TOKEN = tl.constexpr(0)
_ENTRY_COUNT = tl.constexpr(1)
_ENTRY_BIAS = tl.constexpr(2)
_ENTRY_SIZE = tl.constexpr(3)

_ENTRIES_PER_TILE = tl.constexpr(1024)
_MASK_WORD_BITS = tl.constexpr(32)


@triton.jit
def _penalized(
    x: tl.tensor, count: tl.tensor, bias_bits: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    """Returns the logit `x` after its bias and the three penalties."""
    repetition = load_float(settings + REPETITION_PENALTY)
    frequency = load_float(settings + FREQUENCY_PENALTY)
    presence = load_float(settings + PRESENCE_PENALTY)

    x += bias_bits.to(tl.float32, bitcast=True)
    repeated = tl.where(x < 0, x * repetition, tl.div_rn(x, repetition))
    x = tl.where(count >= 0, tl.minimum(repeated, FLOAT32_MAX), x)
    return tl.where(count > 0, x - frequency * count.to(tl.float32) - presence, x)


@triton.jit
def _penalize(
    row: tl.tensor,
    logits: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    recent: tl.tensor,
) -> None:
    """Applies the biases and penalties of the tokens from `start` up to `end` to `row`."""
    entries += tl.load(settings + ENTRIES_START).to(tl.int64) * _ENTRY_SIZE
    recent += tl.load(settings + RECENT_START)
    num_entries = tl.load(settings + NUM_ENTRIES)
    num_recent = tl.load(settings + NUM_RECENT)

    for first in range(0, num_entries, _ENTRIES_PER_TILE):
        indices = first + tl.arange(0, _ENTRIES_PER_TILE)
        entry = entries + indices * _ENTRY_SIZE
        ids = tl.load(entry + _ENTRY_TOKEN, mask=indices < num_entries, other=-1)
        in_slice = (ids >= start) & (ids < end)
        counts = tl.load(entry + _ENTRY_COUNT, mask=in_slice, other=0)
        biases = tl.load(entry + _ENTRY_BIAS, mask=in_slice, other=0)
        x = _penalized(tl.load(row + ids, mask=in_slice, other=0.0), counts, biases, settings)
        tl.debug_barrier()
        tl.store(row + ids, x, mask=in_slice)

    # A recent token's logit is worked out afresh, with its entry's count brought up to date.
    for index in range(num_recent):
        token = tl.load(recent + index)
        if (token >= start) & (token < end):  # a negative id is in no slice
            count = tl.zeros((), tl.int32)
            for other in range(num_recent):
                count += (tl.load(recent + other) == token).to(tl.int32)

            bias_bits = tl.zeros((), tl.int32)
            for first in range(0, num_entries, _ENTRIES_PER_TILE):
                indices = first + tl.arange(0, _ENTRIES_PER_TILE)
                entry = entries + indices * _ENTRY_SIZE
                ids = tl.load(entry + _ENTRY_TOKEN, mask=indices < num_entries, other=-1)
                counts = tl.load(entry + _ENTRY_COUNT, mask=ids == token, other=0)
                count += tl.sum(tl.maximum(counts, 0))
                bias_bits += tl.sum(tl.load(entry + _ENTRY_BIAS, mask=ids == token, other=0))

            tl.debug_barrier()
            allowed = tl.load(row + token) > -INFINITY
            original = tl.load(logits + token).to(tl.float32)
            tl.store(row + token, _penalized(original, count, bias_bits, settings), mask=allowed)

    num_subtracted = tl.load(settings + NUM_SUBTRACTED)
    for first in range(0, num_subtracted, _ENTRIES_PER_TILE):
        indices = first + tl.arange(0, _ENTRIES_PER_TILE)
        pairs = recent + num_recent + 2 * indices
        ids = tl.load(pairs, mask=indices < num_subtracted, other=-1)
        in_slice = (ids >= start) & (ids < end)
        amounts = tl.load(pairs + 1, mask=in_slice, other=0).to(tl.float32, bitcast=True)
        tl.debug_barrier()
        x = tl.load(row + ids, mask=in_slice, other=0.0) - amounts
        tl.debug_barrier()
        tl.store(row + ids, x, mask=in_slice)


@triton.jit(do_not_specialize_on_alignment=["settings", "entries", "recent", "masks"])
def prepare_rows_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    vocab_size: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    recent: tl.tensor,
    masks: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
) -> None:
    """Writes one slice of `scratch` and its `peaks`. The grid is rows by slices.

    Padding and forbidden tokens are -inf. A group that holds NaN or +inf has a peak of +inf.
    """
    index = tl.program_id(0).to(tl.int64)
    num_slices = tl.num_programs(1)
    logits += index * logits_stride
    settings += index * NUM_SETTINGS
    peaks += index * num_slices * GROUPS_PER_SLICE
    row = scratch + index * num_slices * SLICE_SIZE

    groups = tl.program_id(1) * GROUPS_PER_SLICE + tl.arange(0, GROUPS_PER_SLICE)
    ids = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    x = tl.load(logits + ids, mask=ids < vocab_size, other=-INFINITY).to(tl.float32)
    invalid = tl.max(tl.where(x < INFINITY, 0, 1), axis=1)

    mask_index = tl.load(settings + MASK_INDEX).to(tl.int64)
    if mask_index >= 0:
        mask_words = masks + mask_index * tl.cdiv(vocab_size, _MASK_WORD_BITS)
        words = tl.load(mask_words + ids // _MASK_WORD_BITS, mask=ids < vocab_size, other=0)
        allowed = ((words >> (ids % _MASK_WORD_BITS)) & 1) == 1
        x = tl.where(allowed, x, -INFINITY)
    tl.store(row + ids, x)

    num_changes = tl.load(settings + NUM_ENTRIES) + tl.load(settings + NUM_RECENT)
    if num_changes + tl.load(settings + NUM_SUBTRACTED) > 0:
        start = tl.program_id(1) * SLICE_SIZE
        end = tl.minimum(start + SLICE_SIZE, vocab_size)
        # The barriers let each pass see what other threads wrote in the one before.
        tl.debug_barrier()
        _penalize(row, logits, start, end, settings, entries, recent)
        tl.debug_barrier()
        x = tl.load(row + ids)
    tl.store(peaks + groups, tl.where(invalid > 0, INFINITY, tl.max(x, axis=1)))
