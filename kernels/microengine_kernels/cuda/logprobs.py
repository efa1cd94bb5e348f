"""Log-probabilities in Triton, whose bits do not depend on where a row lies in memory.

One kernel sums each slice of each row, and another merges a row's slices. Triton deals a tile to
its threads by the tile's alignment, which would reorder a sum of floats. So the sums are integers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.sampling import _best_tokens
from . import launching_on
from .logits_row import INFINITY, SLICE_SIZE

# A slice then loses less than float32's own rounding, and 2**26 logits fit in an int64.
_UNITS_PER_MASS = tl.constexpr(2.0**36)
_IDS_PER_TILE = tl.constexpr(128)


@triton.jit
def _total_mass(logits: tl.tensor, masses: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Returns the sum of `masses * exp(logits - peak)`, or 0 if the peak is not finite."""
    terms = tl.where(tl.abs(peak) < INFINITY, masses * tl.exp(logits - peak), 0.0)
    units = tl.sum((terms * _UNITS_PER_MASS).to(tl.int64))
    return units.to(tl.float32) * (1 / _UNITS_PER_MASS)


@triton.jit
def _slice_mass_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    vocab_size: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
) -> None:
    """Writes one slice's peak, and its mass where the peak's is 1. NaN counts as +inf."""
    index = tl.program_id(0).to(tl.int64)
    logits += index * logits_stride
    ids = tl.program_id(1) * SLICE_SIZE + tl.arange(0, SLICE_SIZE)
    x = tl.load(logits + ids, mask=ids < vocab_size, other=-INFINITY).to(tl.float32)

    peak = tl.max(tl.where(x < INFINITY, x, INFINITY))
    place = index * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + place, peak)
    tl.store(masses + place, _total_mass(x, 1.0, peak))


@triton.jit(do_not_specialize=["num_slices", "num_ids"])
def _logprobs_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    num_slices: tl.tensor,
    ids: tl.tensor,
    num_ids: tl.tensor,
    values: tl.tensor,
    MAX_SLICES: tl.constexpr,
) -> None:
    """Writes the log-probabilities of one row's `ids`. They are NaN if its peak is not finite."""
    index = tl.program_id(0).to(tl.int64)
    logits += index * logits_stride
    peaks += index * num_slices
    masses += index * num_slices
    ids += index * num_ids
    values += index * num_ids

    slices = tl.arange(0, MAX_SLICES)
    slice_peaks = tl.load(peaks + slices, mask=slices < num_slices, other=-INFINITY)
    slice_masses = tl.load(masses + slices, mask=slices < num_slices, other=0.0)
    best = tl.max(slice_peaks)
    log_mass = tl.log(_total_mass(slice_peaks, slice_masses, best))

    for first in range(0, num_ids, _IDS_PER_TILE):
        columns = first + tl.arange(0, _IDS_PER_TILE)
        tokens = tl.load(ids + columns, mask=columns < num_ids, other=0)
        x = tl.load(logits + tokens).to(tl.float32)
        tl.store(values + columns, (x - best) - log_mass, mask=columns < num_ids)


def logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns log-probabilities `[rows, 1 + count]`, and the ids of the `count` best tokens.

    A row's first log-probability is that of its token in `tokens`, and the best tokens' follow.
    """
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    num_rows, vocab_size = logits.shape
    num_slices = triton.cdiv(vocab_size, SLICE_SIZE.value)

    ids = tokens.clamp(min=0).long()[:, None]
    if count:
        ids = torch.cat([ids, _best_tokens(logits, count)], dim=1)
    peaks = logits.new_empty(num_rows, num_slices, dtype=torch.float32)
    masses = torch.empty_like(peaks)
    values = logits.new_empty(ids.shape, dtype=torch.float32)

    # Fusion is off, or the variants for different alignments could round differently.
    with launching_on(logits.device):
        _slice_mass_kernel[(num_rows, num_slices)](
            logits=logits,
            logits_stride=logits.stride(0),
            vocab_size=vocab_size,
            peaks=peaks,
            masses=masses,
            enable_fp_fusion=False,
        )
        _logprobs_kernel[(num_rows,)](
            logits=logits,
            logits_stride=logits.stride(0),
            peaks=peaks,
            masses=masses,
            num_slices=num_slices,
            ids=ids.contiguous(),
            num_ids=1 + count,
            values=values,
            MAX_SLICES=triton.next_power_of_2(num_slices),
            enable_fp_fusion=False,
        )
    return values, ids[:, 1:].int()
