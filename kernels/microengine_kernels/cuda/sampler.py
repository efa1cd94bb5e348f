"""The sampler in Triton, in three kernels and with no sort. It follows csrc/logits_row.h.

1. `prepare_rows_kernel` makes float32 scratch rows, and notes the peak of each group of logits.
2. `_race_kernel` adds the noise, and finds the leader of each slice.
3. `_choose_kernel` picks each row's token. It reads only the groups whose peaks can matter.

The first two have a program for each slice of each row, so one row spreads over the GPU. Sums run
only over scratch memory, whose layout is the same for every row, so no row depends on the batch.

In the functions below, `row` points to a scratch row and `settings` to that row's settings. `best`
is the row's highest logit, and a token's mass is its probability over that of the best token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rows import NO_TOKEN, SamplingRows
from . import launching_on
from .logits_row import (
    FLOAT32_MAX,
    GROUP_SIZE,
    GROUPS_PER_SLICE,
    INFINITY,
    SLICE_SIZE,
    prepare_rows_kernel,
)
from .sampling_settings import (
    INVERSE_TEMPERATURE,
    LOG_MIN_P,
    NUM_SETTINGS,
    TOP_K,
    TOP_P,
    gumbel_noise,
    load_float,
)

SLICE_WARPS = 8
_ROW_WARPS = 16

# What `_race_kernel` finds in a slice. The score and the mass are float32 bits.
_LEADER_SCORE = tl.constexpr(0)
_LEADER_TOKEN = tl.constexpr(1)
_SLICE_MASS = tl.constexpr(2)
_LEADER_SIZE = tl.constexpr(3)

GROUPS_PER_TILE = tl.constexpr(64)
_PEAK_BISECTIONS = tl.constexpr(8)  # more would leave fewer groups to read, and the same token
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INT32_MAX = tl.constexpr(2**31 - 1)


class Drawn(NamedTuple):
    """The tokens of a sample, and the memory that it worked in."""

    tokens: Tensor
    scratch: Tensor  # [rows, slices, SLICE_SIZE]: the logits after masks, biases and penalties
    peaks: Tensor  # [rows, slices, GROUPS_PER_SLICE]


@triton.jit
def load_peaks(peaks: tl.tensor, num_slices: tl.tensor, MAX_SLICES: tl.constexpr) -> tl.tensor:
    """Loads the peaks of the program's row, padded with -inf."""
    num_groups = num_slices * GROUPS_PER_SLICE
    peaks += tl.program_id(0).to(tl.int64) * num_groups
    groups = tl.arange(0, MAX_SLICES * GROUPS_PER_SLICE)
    return tl.load(peaks + groups, mask=groups < num_groups, other=-INFINITY)


@triton.jit
def has_top_k(settings: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    top_k = tl.load(settings + TOP_K)
    return (top_k > 0) & (top_k < vocab_size)


@triton.jit
def min_p_floor(best: tl.tensor, settings: tl.tensor) -> tl.tensor:
    """Returns the lowest logit that min-p keeps, which is always finite."""
    log_min_p = load_float(settings + LOG_MIN_P)
    inverse_temperature = load_float(settings + INVERSE_TEMPERATURE)
    return tl.maximum(best + tl.div_rn(log_min_p, inverse_temperature), -FLOAT32_MAX)


@triton.jit
def _race(
    x: tl.tensor, ids: tl.tensor, is_candidate: tl.tensor, best: tl.tensor, settings: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the candidates' highest noisy score, the lowest id that has it, and their mass."""
    inverse_temperature = load_float(settings + INVERSE_TEMPERATURE)
    scaled = tl.where(is_candidate, (x - best) * inverse_temperature, -INFINITY)
    scores = scaled + gumbel_noise(ids, settings)
    score = tl.max(scores)
    token = tl.min(tl.where(scores == score, ids, _INT32_MAX))
    return score, token, tl.sum(tl.exp(scaled))


@triton.jit(do_not_specialize_on_alignment=["settings"])
def _race_kernel(
    vocab_size: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    leaders: tl.tensor,
    MAX_SLICES: tl.constexpr,
) -> None:
    """Writes one slice's leader, unless its row is greedy or has a top-k."""
    index = tl.program_id(0).to(tl.int64)
    num_slices = tl.num_programs(1)
    settings += index * NUM_SETTINGS
    row = scratch + index * num_slices * SLICE_SIZE
    leader = leaders + (index * num_slices + tl.program_id(1)) * _LEADER_SIZE
    if (load_float(settings + INVERSE_TEMPERATURE) == 0) | has_top_k(settings, vocab_size):
        return

    ids = tl.program_id(1) * SLICE_SIZE + tl.arange(0, SLICE_SIZE)
    x = tl.load(row + ids)
    best = tl.max(load_peaks(peaks, num_slices, MAX_SLICES))
    score, token, mass = _race(x, ids, x >= min_p_floor(best, settings), best, settings)
    tl.store(leader + _LEADER_SCORE, score.to(tl.int32, bitcast=True))
    tl.store(leader + _LEADER_TOKEN, token)
    tl.store(leader + _SLICE_MASS, mass.to(tl.int32, bitcast=True))


@triton.jit
def _merge_leaders(
    leaders: tl.tensor, num_slices: tl.tensor, MAX_SLICES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the winner among a row's leaders, and the mass of all its slices."""
    slices = tl.arange(0, MAX_SLICES)
    exists = slices < num_slices
    leader = leaders + slices * _LEADER_SIZE
    score_bits = tl.load(leader + _LEADER_SCORE, mask=exists, other=0)
    tokens = tl.load(leader + _LEADER_TOKEN, mask=exists, other=_INT32_MAX)
    mass_bits = tl.load(leader + _SLICE_MASS, mask=exists, other=0)

    scores = tl.where(exists, score_bits.to(tl.float32, bitcast=True), -INFINITY)
    winner = tl.min(tl.where(scores == tl.max(scores), tokens, _INT32_MAX))
    return winner, tl.sum(mass_bits.to(tl.float32, bitcast=True))


@triton.jit
def list_groups(listed: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """Writes the wanted groups' numbers to `listed`, in order, and returns how many there are."""
    flags = is_wanted.to(tl.int32)
    groups = tl.arange(0, is_wanted.shape[0])
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(listed + tl.cumsum(flags) - 1, groups, mask=is_wanted)
    tl.debug_barrier()
    return tl.sum(flags)


@triton.jit
def load_listed(
    row: tl.tensor, listed: tl.tensor, first: tl.tensor, num_listed: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Loads a tile of the listed groups, and returns its logits and their ids."""
    places = first + tl.arange(0, GROUPS_PER_TILE)[:, None]
    groups = tl.load(listed + places, mask=places < num_listed, other=0)
    ids = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    return tl.load(row + ids, mask=places < num_listed, other=-INFINITY), ids


@triton.jit
def raise_floor(
    group_peaks: tl.tensor, k: tl.tensor, floor: tl.tensor, best: tl.tensor
) -> tl.tensor:
    """Raises `floor` to a value that k peaks reach, so the k-th best logit reaches it too."""
    if tl.sum((group_peaks >= floor).to(tl.int32)) >= k:
        floor = tl.min(tl.where(group_peaks >= floor, group_peaks, INFINITY))
        high = best
        for _ in range(_PEAK_BISECTIONS):
            pivot = floor * 0.5 + high * 0.5
            enough = tl.sum((group_peaks >= pivot).to(tl.int32)) >= k
            floor = tl.where(enough, pivot, floor)
            high = tl.where(enough, high, pivot)
    return floor


@triton.jit
def top_k_floor(
    row: tl.tensor,
    listed: tl.tensor,
    num_listed: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
) -> tl.tensor:
    """Returns the k-th best logit of the listed groups, or `low` if that is higher.

    It bisects from `low` to `high`, and snaps each end to a logit that occurs.
    """
    pivot = low
    while low < high:
        count = tl.zeros((), tl.int32)
        lowest_above = tl.full((), INFINITY, tl.float32)
        highest_below = tl.full((), -INFINITY, tl.float32)
        for first in range(0, num_listed, GROUPS_PER_TILE):
            x, _ = load_listed(row, listed, first, num_listed)
            count += tl.sum((x >= pivot).to(tl.int32))
            lowest_above = tl.minimum(lowest_above, tl.min(tl.where(x >= pivot, x, INFINITY)))
            highest_below = tl.maximum(highest_below, tl.max(tl.where(x < pivot, x, -INFINITY)))

        low = tl.where(count >= k, lowest_above, low)
        high = tl.where(count > k, high, tl.where(count == k, low, highest_below))
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
    return low


@triton.jit
def _race_listed(
    row: tl.tensor,
    listed: tl.tensor,
    num_listed: tl.tensor,
    floor: tl.tensor,
    threshold: tl.tensor,
    best: tl.tensor,
    settings: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Samples among the listed tokens that reach `floor` and exceed `threshold`.

    Returns the token that is highest with its noise added, and the mass of all the candidates.
    """
    best_score = tl.full((), -INFINITY, tl.float32)
    winner = tl.zeros((), tl.int32)
    total_mass = tl.zeros((), tl.float32)
    for first in range(0, num_listed, GROUPS_PER_TILE):
        x, ids = load_listed(row, listed, first, num_listed)
        score, token, mass = _race(x, ids, (x >= floor) & (x > threshold), best, settings)
        winner = tl.where(score > best_score, token, winner)
        best_score = tl.maximum(score, best_score)
        total_mass += mass
    return winner, total_mass


@triton.jit
def _mass_above(
    row: tl.tensor,
    listed: tl.tensor,
    num_listed: tl.tensor,
    threshold: tl.tensor,
    best: tl.tensor,
    settings: tl.tensor,
) -> tl.tensor:
    """Returns the mass of the listed logits that exceed `threshold`."""
    inverse_temperature = load_float(settings + INVERSE_TEMPERATURE)
    lane_mass = tl.zeros((GROUPS_PER_TILE, GROUP_SIZE), tl.float32)
    for first in range(0, num_listed, GROUPS_PER_TILE):
        x, _ = load_listed(row, listed, first, num_listed)
        lane_mass += tl.where(x > threshold, tl.exp((x - best) * inverse_temperature), 0.0)
    return tl.sum(lane_mass)


@triton.jit
def _draw(
    row: tl.tensor,
    vocab_size: tl.tensor,
    num_slices: tl.tensor,
    settings: tl.tensor,
    group_peaks: tl.tensor,
    best: tl.tensor,
    leaders: tl.tensor,
    listed: tl.tensor,
    MAX_SLICES: tl.constexpr,
) -> tl.tensor:
    """Samples a token at a temperature above zero, under min-p, top-k and top-p."""
    floor = min_p_floor(best, settings)
    if has_top_k(settings, vocab_size):
        top_k = tl.load(settings + TOP_K)
        floor = raise_floor(group_peaks, top_k, floor, best)
        num_listed = list_groups(listed, group_peaks >= floor)
        floor = top_k_floor(row, listed, num_listed, top_k, floor, best)
        threshold = tl.full((), -INFINITY, tl.float32)
        token, total_mass = _race_listed(row, listed, num_listed, floor, threshold, best, settings)
    else:
        token, total_mass = _merge_leaders(leaders, num_slices, MAX_SLICES)

    # A winner outside the nucleus rules out itself and all below it, and the sample is made again.
    top_p = load_float(settings + TOP_P)
    undecided = (top_p < 1) & (tl.load(row + token) < best)
    while undecided:
        threshold = tl.load(row + token)
        num_listed = list_groups(listed, group_peaks > threshold)
        mass = _mass_above(row, listed, num_listed, threshold, best, settings)
        undecided = mass >= top_p * total_mass
        if undecided:
            token, _ = _race_listed(row, listed, num_listed, floor, threshold, best, settings)
    return token


@triton.jit(do_not_specialize=["num_slices"], do_not_specialize_on_alignment=["settings"])
def _choose_kernel(
    vocab_size: tl.tensor,
    num_slices: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    peaks: tl.tensor,
    leaders: tl.tensor,
    listed: tl.tensor,
    tokens: tl.tensor,
    MAX_SLICES: tl.constexpr,
) -> None:
    """Writes one row's token."""
    index = tl.program_id(0).to(tl.int64)
    settings += index * NUM_SETTINGS
    leaders += index * num_slices * _LEADER_SIZE
    listed += index * num_slices * GROUPS_PER_SLICE
    row = scratch + index * num_slices * SLICE_SIZE

    group_peaks = load_peaks(peaks, num_slices, MAX_SLICES)
    best = tl.max(group_peaks)
    if tl.abs(best) == INFINITY:
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif load_float(settings + INVERSE_TEMPERATURE) == 0:
        groups = tl.arange(0, MAX_SLICES * GROUPS_PER_SLICE)
        group = tl.min(tl.where(group_peaks == best, groups, _INT32_MAX))
        ids = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
        token = tl.min(tl.where(tl.load(row + ids) == best, ids, _INT32_MAX))
    else:
        token = _draw(
            row, vocab_size, num_slices, settings, group_peaks, best, leaders, listed, MAX_SLICES
        )
    tl.store(tokens + index, token)


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    """Samples an int32 token for each row, and leaves `logits` alone.

    A row that holds NaN or +inf, or that allows no token, samples NO_TOKEN.
    """
    return draw(logits, rows).tokens


def draw(logits: Tensor, rows: SamplingRows) -> Drawn:
    """Launches the three kernels."""
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    num_rows, vocab_size = logits.shape
    num_slices = triton.cdiv(vocab_size, SLICE_SIZE.value)
    max_slices = triton.next_power_of_2(num_slices)

    scratch = logits.new_empty(num_rows, num_slices, SLICE_SIZE.value, dtype=torch.float32)
    peaks = logits.new_empty(num_rows, num_slices, GROUPS_PER_SLICE.value, dtype=torch.float32)
    leaders = logits.new_empty(num_rows, num_slices, _LEADER_SIZE.value, dtype=torch.int32)
    listed = torch.empty_like(peaks, dtype=torch.int32)
    tokens = logits.new_empty(num_rows, dtype=torch.int32)

    # Rows take a grid's first axis, since the others end at 65,535. Fusion is off, because fused
    # multiply-adds would round differently from the other implementations.
    with launching_on(logits.device):
        prepare_rows_kernel[(num_rows, num_slices)](
            logits=logits,
            logits_stride=logits.stride(0),
            vocab_size=vocab_size,
            settings=rows.settings,
            entries=rows.entries,
            recent=rows.recent,
            masks=rows.masks,
            scratch=scratch,
            peaks=peaks,
            num_warps=SLICE_WARPS,
            enable_fp_fusion=False,
        )
        _race_kernel[(num_rows, num_slices)](
            vocab_size=vocab_size,
            settings=rows.settings,
            scratch=scratch,
            peaks=peaks,
            leaders=leaders,
            MAX_SLICES=max_slices,
            num_warps=SLICE_WARPS,
            enable_fp_fusion=False,
        )
        _choose_kernel[(num_rows,)](
            vocab_size=vocab_size,
            num_slices=num_slices,
            settings=rows.settings,
            scratch=scratch,
            peaks=peaks,
            leaders=leaders,
            listed=listed,
            tokens=tokens,
            MAX_SLICES=max_slices,
            num_warps=_ROW_WARPS,
            enable_fp_fusion=False,
        )
    return Drawn(tokens=tokens, scratch=scratch, peaks=peaks)
