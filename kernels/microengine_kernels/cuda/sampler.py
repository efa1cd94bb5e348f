"""The sampler in Triton: one program for each row, and no sort. It follows csrc/logits_row.h.

A program copies its logits to a float32 scratch row, applies the mask and the penalties there, and
then passes over that row a tile at a time. In the functions below, `row` points to the scratch row
and `settings` to that row's settings.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rows import NO_TOKEN, NUM_SETTINGS, SETTING_COLUMNS, SamplingRows
from . import launching_on

_MIN_TILE = 512
_MAX_TILE = 4096

# A kernel can read a global only if it is a constexpr.
_INVERSE_TEMPERATURE = tl.constexpr(SETTING_COLUMNS["inverse_temperature"])
_LOG_MIN_P = tl.constexpr(SETTING_COLUMNS["log_min_p"])
_TOP_P = tl.constexpr(SETTING_COLUMNS["top_p"])
_REPETITION_PENALTY = tl.constexpr(SETTING_COLUMNS["repetition_penalty"])
_FREQUENCY_PENALTY = tl.constexpr(SETTING_COLUMNS["frequency_penalty"])
_PRESENCE_PENALTY = tl.constexpr(SETTING_COLUMNS["presence_penalty"])
_TOP_K = tl.constexpr(SETTING_COLUMNS["top_k"])
_KEY_LOW = tl.constexpr(SETTING_COLUMNS["key_low"])
_KEY_HIGH = tl.constexpr(SETTING_COLUMNS["key_high"])
_POSITION = tl.constexpr(SETTING_COLUMNS["position"])
_ENTRIES_START = tl.constexpr(SETTING_COLUMNS["entries_start"])
_NUM_ENTRIES = tl.constexpr(SETTING_COLUMNS["num_entries"])
_RECENT_START = tl.constexpr(SETTING_COLUMNS["recent_start"])
_NUM_RECENT = tl.constexpr(SETTING_COLUMNS["num_recent"])
_MASK_INDEX = tl.constexpr(SETTING_COLUMNS["mask_index"])
_NUM_SETTINGS = tl.constexpr(NUM_SETTINGS)

# The columns of `SamplingRows.entries`.
_ENTRY_TOKEN = tl.constexpr(0)
_ENTRY_COUNT = tl.constexpr(1)
_ENTRY_BIAS = tl.constexpr(2)
_ENTRY_SIZE = tl.constexpr(3)

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_MASK_WORD_BITS = tl.constexpr(32)
_INFINITY = tl.constexpr(float("inf"))
_FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)
_LARGEST_BELOW_ONE = tl.constexpr(1 - 2.0**-24)  # in float32
_SERIES_LIMIT = tl.constexpr(0.125)  # below it, seven terms give -log(1 - u) in float32


@triton.jit
def _load_float(pointer: tl.tensor) -> tl.tensor:
    """Loads a float32 whose bits are stored as an int32."""
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """Hashes a uint32 to a uint32."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _gumbel_noise(ids: tl.tensor, seed_low: tl.tensor, seed_high: tl.tensor) -> tl.tensor:
    """Returns noise that depends only on the seed and the token's id."""
    hashes = _mix(_mix(ids.to(tl.uint32) + seed_low) ^ seed_high)
    u = tl.minimum((hashes.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_BELOW_ONE)

    # 1 - u would round a small u away, so there -log(1 - u) comes from its series.
    tail = 1 / 4 + u * (1 / 5 + u * (1 / 6 + u * (1 / 7)))
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * tail)))
    exponential = tl.where(u < _SERIES_LIMIT, series, -tl.log(1 - u))
    return -tl.log(exponential)


@triton.jit
def _copy_allowed(
    row: tl.tensor,
    logits: tl.tensor,
    vocab_size: tl.tensor,
    settings: tl.tensor,
    masks: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Copies the logits to `row`, with -inf for each token that the row's mask forbids.

    Returns a tile of flags, of which at least one is set if a logit is NaN or +inf.
    """
    mask_index = tl.load(settings + _MASK_INDEX).to(tl.int64)
    mask_words = masks + mask_index * tl.cdiv(vocab_size, _MASK_WORD_BITS)
    mask_length = tl.where(mask_index < 0, 0, vocab_size)

    invalid = tl.zeros((TILE,), tl.int32)
    for first in range(0, vocab_size, TILE):
        ids = first + tl.arange(0, TILE)
        x = tl.load(logits + ids, mask=ids < vocab_size, other=0.0).to(tl.float32)
        words = tl.load(mask_words + ids // _MASK_WORD_BITS, mask=ids < mask_length, other=-1)
        allowed = ((words >> (ids % _MASK_WORD_BITS)) & 1) == 1
        invalid |= tl.where(x < _INFINITY, 0, 1)
        tl.store(row + ids, tl.where(allowed, x, -_INFINITY))
    return invalid


@triton.jit
def _penalized(
    x: tl.tensor, count: tl.tensor, bias_bits: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    """Returns the logit `x` after its bias and the three penalties."""
    repetition = _load_float(settings + _REPETITION_PENALTY)
    frequency = _load_float(settings + _FREQUENCY_PENALTY)
    presence = _load_float(settings + _PRESENCE_PENALTY)

    x += bias_bits.to(tl.float32, bitcast=True)
    repeated = tl.where(x < 0, x * repetition, tl.div_rn(x, repetition))
    x = tl.where(count >= 0, tl.minimum(repeated, _FLOAT32_MAX), x)
    return tl.where(count > 0, x - frequency * count.to(tl.float32) - presence, x)


@triton.jit
def _penalize(
    row: tl.tensor,
    logits: tl.tensor,
    vocab_size: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    recent: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Applies the biases and penalties to `row`, touching only the tokens that have them."""
    entries += tl.load(settings + _ENTRIES_START).to(tl.int64) * _ENTRY_SIZE
    recent += tl.load(settings + _RECENT_START)
    num_entries = tl.load(settings + _NUM_ENTRIES)
    num_recent = tl.load(settings + _NUM_RECENT)

    for first in range(0, num_entries, TILE):
        indices = first + tl.arange(0, TILE)
        entry = entries + indices * _ENTRY_SIZE
        ids = tl.load(entry + _ENTRY_TOKEN, mask=indices < num_entries, other=vocab_size)
        valid = ids < vocab_size
        counts = tl.load(entry + _ENTRY_COUNT, mask=valid, other=0)
        biases = tl.load(entry + _ENTRY_BIAS, mask=valid, other=0)
        x = _penalized(tl.load(row + ids, mask=valid, other=0.0), counts, biases, settings)
        tl.debug_barrier()
        tl.store(row + ids, x, mask=valid)

    # A recent token's logit is worked out afresh, with its entry's count brought up to date.
    for index in range(num_recent):
        token = tl.load(recent + index)
        count = tl.zeros((), tl.int32)
        for other in range(num_recent):
            count += (tl.load(recent + other) == token).to(tl.int32)

        bias_bits = tl.zeros((), tl.int32)
        for first in range(0, num_entries, TILE):
            indices = first + tl.arange(0, TILE)
            entry = entries + indices * _ENTRY_SIZE
            ids = tl.load(entry + _ENTRY_TOKEN, mask=indices < num_entries, other=0)
            matches = (indices < num_entries) & (ids == token)
            count += tl.sum(tl.maximum(tl.load(entry + _ENTRY_COUNT, mask=matches, other=0), 0))
            bias_bits += tl.sum(tl.load(entry + _ENTRY_BIAS, mask=matches, other=0))

        tl.debug_barrier()
        in_vocabulary = (token >= 0) & (token < vocab_size)
        allowed = tl.load(row + token, mask=in_vocabulary, other=-_INFINITY) > -_INFINITY
        original = tl.load(logits + token, mask=allowed, other=0.0).to(tl.float32)
        tl.store(row + token, _penalized(original, count, bias_bits, settings), mask=allowed)


@triton.jit
def _argmax(
    row: tl.tensor, vocab_size: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest logit, and the lowest id that has it."""
    lane_best = tl.full((TILE,), -_INFINITY, tl.float32)
    lane_ids = tl.zeros((TILE,), tl.int32)
    for first in range(0, vocab_size, TILE):
        ids = first + tl.arange(0, TILE)
        x = tl.load(row + ids, mask=ids < vocab_size, other=-_INFINITY)
        lane_ids = tl.where(x > lane_best, ids, lane_ids)
        lane_best = tl.maximum(x, lane_best)

    best = tl.max(lane_best)
    return best, tl.min(tl.where(lane_best == best, lane_ids, vocab_size))


@triton.jit
def _top_k_floor(
    row: tl.tensor,
    vocab_size: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the k-th best logit, or `low` if that is higher.

    It bisects from `low` to `high`, and snaps each end to a logit that occurs.
    """
    pivot = low
    while low < high:
        counts = tl.zeros((TILE,), tl.int32)
        lowest_above = tl.full((TILE,), _INFINITY, tl.float32)
        highest_below = tl.full((TILE,), -_INFINITY, tl.float32)
        for first in range(0, vocab_size, TILE):
            ids = first + tl.arange(0, TILE)
            x = tl.load(row + ids, mask=ids < vocab_size, other=-_INFINITY)
            counts += (x >= pivot).to(tl.int32)
            lowest_above = tl.minimum(lowest_above, tl.where(x >= pivot, x, _INFINITY))
            highest_below = tl.maximum(highest_below, tl.where(x < pivot, x, -_INFINITY))

        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(lowest_above), low)
        high = tl.where(count > k, high, tl.where(count == k, low, tl.max(highest_below)))
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
    return low


@triton.jit
def _mass_above(
    row: tl.tensor,
    vocab_size: tl.tensor,
    threshold: tl.tensor,
    best: tl.tensor,
    inverse_temperature: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the mass of the logits that exceed `threshold`, where the best token's is 1."""
    lane_mass = tl.zeros((TILE,), tl.float32)
    for first in range(0, vocab_size, TILE):
        ids = first + tl.arange(0, TILE)
        x = tl.load(row + ids, mask=ids < vocab_size, other=-_INFINITY)
        lane_mass += tl.where(x > threshold, tl.exp((x - best) * inverse_temperature), 0.0)
    return tl.sum(lane_mass)


@triton.jit
def _gumbel_max(
    row: tl.tensor,
    vocab_size: tl.tensor,
    floor: tl.tensor,
    threshold: tl.tensor,
    best: tl.tensor,
    settings: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Draws among the tokens that reach `floor` and exceed `threshold`.

    Returns the token that is highest with its noise added, and the mass of all the candidates.
    """
    inverse_temperature = _load_float(settings + _INVERSE_TEMPERATURE)
    key_low = tl.load(settings + _KEY_LOW).to(tl.uint32)
    key_high = tl.load(settings + _KEY_HIGH).to(tl.uint32)
    position = tl.load(settings + _POSITION).to(tl.uint32)
    seed_low = _mix(key_low + position)
    seed_high = _mix(key_high + _mix(seed_low))

    lane_best = tl.full((TILE,), -_INFINITY, tl.float32)
    lane_ids = tl.zeros((TILE,), tl.int32)
    lane_mass = tl.zeros((TILE,), tl.float32)
    for first in range(0, vocab_size, TILE):
        ids = first + tl.arange(0, TILE)
        x = tl.load(row + ids, mask=ids < vocab_size, other=-_INFINITY)
        is_candidate = (x >= floor) & (x > threshold)
        scaled = tl.where(is_candidate, (x - best) * inverse_temperature, -_INFINITY)
        scores = scaled + _gumbel_noise(ids, seed_low, seed_high)
        lane_ids = tl.where(scores > lane_best, ids, lane_ids)
        lane_best = tl.maximum(scores, lane_best)
        lane_mass += tl.exp(scaled)

    winner = tl.min(tl.where(lane_best == tl.max(lane_best), lane_ids, vocab_size))
    return winner, tl.sum(lane_mass)


@triton.jit
def _draw(
    row: tl.tensor, vocab_size: tl.tensor, best: tl.tensor, settings: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Draws a token at a temperature above zero, under min-p, top-k and top-p."""
    inverse_temperature = _load_float(settings + _INVERSE_TEMPERATURE)
    log_min_p = _load_float(settings + _LOG_MIN_P)
    top_p = _load_float(settings + _TOP_P)
    top_k = tl.load(settings + _TOP_K)

    floor = tl.maximum(best + tl.div_rn(log_min_p, inverse_temperature), -_FLOAT32_MAX)
    if (top_k > 0) & (top_k < vocab_size):
        floor = _top_k_floor(row, vocab_size, top_k, floor, best, TILE)
    no_threshold = tl.full((), -_INFINITY, tl.float32)
    token, total_mass = _gumbel_max(row, vocab_size, floor, no_threshold, best, settings, TILE)

    # A winner outside the nucleus rules out itself and all below it, and the draw is made again.
    undecided = (top_p < 1) & (tl.load(row + token) < best)
    while undecided:
        threshold = tl.load(row + token)
        mass = _mass_above(row, vocab_size, threshold, best, inverse_temperature, TILE)
        undecided = mass >= top_p * total_mass
        if undecided:
            token, _ = _gumbel_max(row, vocab_size, floor, threshold, best, settings, TILE)
    return token


@triton.jit(do_not_specialize_on_alignment=["settings", "entries", "recent", "masks"])
def _sample_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    vocab_size: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    recent: tl.tensor,
    masks: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    logits += index * logits_stride
    settings += index * _NUM_SETTINGS
    row = scratch + index * tl.cdiv(vocab_size, TILE) * TILE

    # The barriers let each pass see what other threads wrote in the one before.
    invalid = _copy_allowed(row, logits, vocab_size, settings, masks, TILE)
    tl.debug_barrier()
    _penalize(row, logits, vocab_size, settings, entries, recent, TILE)
    tl.debug_barrier()

    best, token = _argmax(row, vocab_size, TILE)
    if (tl.max(invalid) > 0) | (best == -_INFINITY):
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif _load_float(settings + _INVERSE_TEMPERATURE) != 0:
        token = _draw(row, vocab_size, best, settings, TILE)
    tl.store(tokens + index, token)


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    """Draws an int32 token for each row, and leaves `logits` alone.

    A row that holds NaN or +inf, or that allows no token, draws NO_TOKEN.
    """
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    num_rows, vocab_size = logits.shape
    tile = min(_MAX_TILE, max(_MIN_TILE, triton.next_power_of_2(vocab_size)))
    scratch = logits.new_empty(num_rows, triton.cdiv(vocab_size, tile) * tile, dtype=torch.float32)
    tokens = logits.new_empty(num_rows, dtype=torch.int32)

    with launching_on(logits.device):
        _sample_kernel[(num_rows,)](
            logits=logits,
            logits_stride=logits.stride(0),
            vocab_size=vocab_size,
            settings=rows.settings,
            entries=rows.entries,
            recent=rows.recent,
            masks=rows.masks,
            scratch=scratch,
            tokens=tokens,
            TILE=tile,
            num_warps=16,
            # Fused multiply-adds would round differently from the other implementations.
            enable_fp_fusion=False,
        )
    return tokens
