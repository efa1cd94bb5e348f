"""The sampler in Triton: one program for each row, and no sort. It follows csrc/sampler.h."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rows import NO_TOKEN, NUM_SETTINGS, SamplingRows
from . import launching_on

_NO_TOKEN, _NUM_SETTINGS = tl.constexpr(NO_TOKEN), tl.constexpr(NUM_SETTINGS)
_INFINITY, _LARGEST = tl.constexpr(float("inf")), tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def _as_float(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _gumbel_noise(ids: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    hashes = _mix(_mix(ids.to(tl.uint32) + low) ^ high)
    u = tl.minimum((hashes.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (
        1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6 + u * (1 / 7))))))
    )
    return -tl.log(tl.where(u < 0.125, series, -tl.log(1 - u)))  # 1 - u would round a small u away


@triton.jit
def _penalized(x: tl.tensor, count: tl.tensor, bias: tl.tensor, settings: tl.tensor) -> tl.tensor:
    repetition, frequency, presence = (
        _as_float(settings + 3),
        _as_float(settings + 4),
        _as_float(settings + 5),
    )
    x += bias
    x = tl.where(
        count >= 0,
        tl.minimum(tl.where(x < 0, x * repetition, tl.div_rn(x, repetition)), _LARGEST),
        x,
    )
    return tl.where(count > 0, x - frequency * count.to(tl.float32) - presence, x)


@triton.jit
def _penalize(
    row: tl.tensor,
    logits: tl.tensor,
    size: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    recent: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    entries += 3 * tl.load(settings + 10).to(tl.int64)
    recent += tl.load(settings + 12)
    num_entries, num_recent = tl.load(settings + 11), tl.load(settings + 13)
    for first in range(0, num_entries, BLOCK):
        at = first + tl.arange(0, BLOCK)
        ids = tl.load(entries + 3 * at, at < num_entries, other=size)
        real = ids < size
        count, bias = (
            tl.load(entries + 3 * at + 1, real, other=0),
            tl.load(entries + 3 * at + 2, real, other=0),
        )
        x = _penalized(
            tl.load(row + ids, real, other=0.0), count, bias.to(tl.float32, bitcast=True), settings
        )
        tl.debug_barrier()
        tl.store(row + ids, x, real)
    # A recent token's logit is worked out afresh, with the table's count for it brought up to date.
    for index in range(num_recent):
        token = tl.load(recent + index)
        total, bias_bits = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
        for other in range(num_recent):
            total += (tl.load(recent + other) == token).to(tl.int32)
        for first in range(0, num_entries, BLOCK):
            at = first + tl.arange(0, BLOCK)
            same = (at < num_entries) & (
                tl.load(entries + 3 * at, at < num_entries, other=0) == token
            )
            total += tl.sum(tl.maximum(tl.load(entries + 3 * at + 1, same, other=0), 0))
            bias_bits += tl.sum(tl.load(entries + 3 * at + 2, same, other=0))
        tl.debug_barrier()
        allowed = tl.load(row + token, (token >= 0) & (token < size), other=-_INFINITY) > -_INFINITY
        raw = tl.load(logits + token, allowed, other=0.0).to(tl.float32)
        tl.store(
            row + token,
            _penalized(raw, total, bias_bits.to(tl.float32, bitcast=True), settings),
            allowed,
        )


@triton.jit
def _best(row: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, and the lowest id that has it."""
    values, holders = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < size, other=-_INFINITY)
        holders, values = tl.where(x > values, ids, holders), tl.maximum(x, values)
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, holders, size))


@triton.jit
def _top_k_floor(
    row: tl.tensor,
    size: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The k-th best logit, or `low` if that is higher. Bisects, and snaps each end to a logit that occurs."""
    pivot = low
    while low < high:
        counts = tl.zeros((BLOCK,), tl.int32)
        over, under = (
            tl.full((BLOCK,), _INFINITY, tl.float32),
            tl.full((BLOCK,), -_INFINITY, tl.float32),
        )
        for first in range(0, size, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            x = tl.load(row + ids, ids < size, other=-_INFINITY)
            counts += (x >= pivot).to(tl.int32)
            over = tl.minimum(over, tl.where(x >= pivot, x, _INFINITY))
            under = tl.maximum(under, tl.where(x < pivot, x, -_INFINITY))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(over), low)
        high = tl.where(count > k, high, tl.where(count == k, low, tl.max(under)))
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
    return low


@triton.jit
def _mass_above(
    row: tl.tensor,
    size: tl.tensor,
    bar: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < size, other=-_INFINITY)
        sums += tl.where(x > bar, tl.exp((x - best) * scale), 0.0)
    return tl.sum(sums)


@triton.jit
def _race(
    row: tl.tensor,
    size: tl.tensor,
    floor: tl.tensor,
    bar: tl.tensor,
    best: tl.tensor,
    settings: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The Gumbel winner of the tokens that reach `floor` and exceed `bar`, and their mass."""
    scale = _as_float(settings)
    low = _mix(tl.load(settings + 7).to(tl.uint32) + tl.load(settings + 9).to(tl.uint32))
    high = _mix(tl.load(settings + 8).to(tl.uint32) + _mix(low))
    records, holders = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < size, other=-_INFINITY)
        scaled = tl.where((x >= floor) & (x > bar), (x - best) * scale, -_INFINITY)
        scores = scaled + _gumbel_noise(ids, low, high)
        holders, records = tl.where(scores > records, ids, holders), tl.maximum(scores, records)
        sums += tl.exp(scaled)
    return tl.min(tl.where(records == tl.max(records), holders, size)), tl.sum(sums)


@triton.jit(do_not_specialize_on_alignment=["settings", "entries", "recent", "masks"])
def sample_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    recent: tl.tensor,
    masks: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    logits += index * stride
    settings += index * _NUM_SETTINGS
    row = scratch + index * tl.cdiv(size, BLOCK) * BLOCK
    mask = tl.load(settings + 14).to(tl.int64)
    unsound = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < size, other=0.0).to(tl.float32)
        words = tl.load(
            masks + mask * tl.cdiv(size, 32) + ids // 32,
            ids < tl.where(mask < 0, 0, size),
            other=-1,
        )
        unsound |= tl.where(x < _INFINITY, 0, 1)
        tl.store(row + ids, tl.where((words >> (ids % 32)) & 1 == 1, x, -_INFINITY))
    tl.debug_barrier()
    _penalize(row, logits, size, settings, entries, recent, BLOCK)
    tl.debug_barrier()

    best, token = _best(row, size, BLOCK)
    scale, top_p, top_k = _as_float(settings), _as_float(settings + 2), tl.load(settings + 6)
    if (tl.max(unsound) > 0) | (best == -_INFINITY):
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif scale != 0:
        floor = tl.maximum(best + tl.div_rn(_as_float(settings + 1), scale), -_LARGEST)
        if (top_k > 0) & (top_k < size):
            floor = _top_k_floor(row, size, top_k, floor, best, BLOCK)
        token, total = _race(
            row, size, floor, tl.full((), -_INFINITY, tl.float32), best, settings, BLOCK
        )
        # A winner outside the nucleus rules out itself and all below it, and the race is run again.
        undecided = (top_p < 1) & (tl.load(row + token) < best)
        while undecided:
            bar = tl.load(row + token)
            undecided = _mass_above(row, size, bar, best, scale, BLOCK) >= top_p * total
            if undecided:
                token, _ = _race(row, size, floor, bar, best, settings, BLOCK)
    tl.store(tokens + index, token)


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    num_rows, size = logits.shape
    block = min(4096, max(512, triton.next_power_of_2(size)))
    scratch = logits.new_empty(num_rows, triton.cdiv(size, block) * block, dtype=torch.float32)
    tokens = logits.new_empty(num_rows, dtype=torch.int32)
    with launching_on(logits.device):
        # Fused multiply-adds would round differently from the other implementations.
        sample_kernel[(num_rows,)](
            logits,
            logits.stride(0),
            size,
            *rows[:4],
            scratch,
            tokens,
            block,
            num_warps=16,
            enable_fp_fusion=False,
        )
    return tokens
