"""Turns the sampler's scratch rows into the logits that their tokens were really sampled from.

The sample never learns where top-p ends, since it only asks whether its winner is inside. So
`_floor_kernel` finds the lowest logit that each row keeps, and `_process_kernel` applies that and
the temperature. The arguments are named as in sampler.py, and no row depends on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rows import SamplingRows
from . import launching_on
from .logits_row import FLOAT32_MAX, GROUPS_PER_SLICE, INFINITY, SLICE_SIZE
from .sampler import (
    GROUPS_PER_TILE,
    SLICE_WARPS,
    draw,
    has_top_k,
    list_groups,
    load_listed,
    load_peaks,
    min_p_floor,
    raise_floor,
    top_k_floor,
)
from .sampling_settings import INVERSE_TEMPERATURE, NUM_SETTINGS, TOP_K, TOP_P, load_float

_FLOOR_WARPS = 8  # with more, a large vocabulary leaves each thread too few registers


@triton.jit
def _split(
    row: tl.tensor,
    listed: tl.tensor,
    num_listed: tl.tensor,
    pivot: tl.tensor,
    best: tl.tensor,
    settings: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the mass of the listed logits that reach `pivot`, the lowest, and the next below."""
    inverse_temperature = load_float(settings + INVERSE_TEMPERATURE)
    mass = tl.zeros((), tl.float32)
    lowest_above = tl.full((), INFINITY, tl.float32)
    highest_below = tl.full((), -INFINITY, tl.float32)
    for first in range(0, num_listed, GROUPS_PER_TILE):
        x, _ = load_listed(row, listed, first, num_listed)
        mass += tl.sum(tl.where(x >= pivot, tl.exp((x - best) * inverse_temperature), 0.0))
        lowest_above = tl.minimum(lowest_above, tl.min(tl.where(x >= pivot, x, INFINITY)))
        highest_below = tl.maximum(highest_below, tl.max(tl.where(x < pivot, x, -INFINITY)))
    return mass, lowest_above, highest_below


@triton.jit
def _top_p_floor(
    row: tl.tensor,
    vocab_size: tl.tensor,
    listed: tl.tensor,
    group_peaks: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    settings: tl.tensor,
) -> tl.tensor:
    """Returns a floor that leaves what top-p keeps of the tokens that reach `floor`."""
    top_p = load_float(settings + TOP_P)
    num_listed = list_groups(listed, group_peaks >= floor)
    total_mass, low, _ = _split(row, listed, num_listed, floor, best, settings)

    # Even a whole row of lighter tokens would weigh less than what top-p drops.
    least_mass = (1 - top_p) * total_mass / vocab_size
    least_logit = best + tl.log(least_mass) / load_float(settings + INVERSE_TEMPERATURE)
    low = tl.minimum(tl.maximum(low, least_logit), best)
    num_listed = list_groups(listed, group_peaks >= low)

    # All below `low` is dropped and all from `high` up is kept. Each end snaps to a logit.
    high = best
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        mass, lowest_above, highest_below = _split(row, listed, num_listed, pivot, best, settings)
        is_enough = mass >= top_p * total_mass
        low = tl.where(is_enough, lowest_above, low)
        high = tl.where(is_enough, high, highest_below)
    return low


@triton.jit(do_not_specialize=["num_slices"], do_not_specialize_on_alignment=["settings"])
def _floor_kernel(
    vocab_size: tl.tensor,
    num_slices: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    listed: tl.tensor,
    tokens: tl.tensor,
    floors: tl.tensor,
    MAX_SLICES: tl.constexpr,
) -> None:
    """Writes the floor that min-p, top-k and top-p set under one row. A greedy row keeps all."""
    index = tl.program_id(0).to(tl.int64)
    settings += index * NUM_SETTINGS
    listed += index * num_slices * GROUPS_PER_SLICE
    row = scratch + index * num_slices * SLICE_SIZE
    tokens += index

    floor = tl.full((), -FLOAT32_MAX, tl.float32)
    if (tl.load(tokens) >= 0) & (load_float(settings + INVERSE_TEMPERATURE) != 0):
        group_peaks = load_peaks(peaks, num_slices, MAX_SLICES)
        best = tl.max(group_peaks)
        floor = min_p_floor(best, settings)
        if has_top_k(settings, vocab_size):
            top_k = tl.load(settings + TOP_K)
            floor = raise_floor(group_peaks, top_k, floor, best)
            num_listed = list_groups(listed, group_peaks >= floor)
            floor = top_k_floor(row, listed, num_listed, top_k, floor, best)
        if load_float(settings + TOP_P) < 1:
            floor = _top_p_floor(row, vocab_size, listed, group_peaks, floor, best, settings)
        # The sample added up its masses in another order, and has the last word on its own token.
        floor = tl.minimum(floor, tl.load(row + tl.load(tokens)))
    tl.store(floors + index, floor)


@triton.jit(do_not_specialize_on_alignment=["settings"])
def _process_kernel(
    settings: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    MAX_SLICES: tl.constexpr,
) -> None:
    """Applies the floor and the temperature to one slice of a scratch row, in place."""
    index = tl.program_id(0).to(tl.int64)
    num_slices = tl.num_programs(1)
    settings += index * NUM_SETTINGS
    row = scratch + index * num_slices * SLICE_SIZE

    inverse_temperature = load_float(settings + INVERSE_TEMPERATURE)
    scale = tl.where(inverse_temperature == 0, 1.0, inverse_temperature)
    best = tl.max(load_peaks(peaks, num_slices, MAX_SLICES))

    ids = tl.program_id(1) * SLICE_SIZE + tl.arange(0, SLICE_SIZE)
    x = tl.load(row + ids)
    tl.store(row + ids, tl.where(x >= tl.load(floors + index), (x - best) * scale, -INFINITY))


def sample_and_process(logits: Tensor, rows: SamplingRows) -> tuple[Tensor, Tensor]:
    """Returns a token for each row, and float32 logits whose softmax it was sampled from."""
    drawn = draw(logits, rows)
    num_rows, vocab_size = logits.shape
    num_slices = drawn.scratch.shape[1]
    max_slices = triton.next_power_of_2(num_slices)
    floors = drawn.scratch.new_empty(num_rows)

    with launching_on(logits.device):
        _floor_kernel[(num_rows,)](
            vocab_size=vocab_size,
            num_slices=num_slices,
            settings=rows.settings,
            scratch=drawn.scratch,
            peaks=drawn.peaks,
            listed=torch.empty_like(drawn.peaks, dtype=torch.int32),
            tokens=drawn.tokens,
            floors=floors,
            MAX_SLICES=max_slices,
            num_warps=_FLOOR_WARPS,
            enable_fp_fusion=False,
        )
        _process_kernel[(num_rows, num_slices)](
            settings=rows.settings,
            scratch=drawn.scratch,
            peaks=drawn.peaks,
            floors=floors,
            MAX_SLICES=max_slices,
            num_warps=SLICE_WARPS,
            enable_fp_fusion=False,
        )
    return drawn.tokens, drawn.scratch.flatten(1)[:, :vocab_size]
