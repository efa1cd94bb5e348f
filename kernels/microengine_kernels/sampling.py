"""Sampling ops. Each call takes the C++ kernel for logits on the CPU, and the torch reference for any others."""

from typing import NamedTuple

import torch
from torch import Tensor

from .native import CpuKernels, address

NO_TOKEN = -1


class SamplingRows(NamedTuple):
    """The settings for each row of logits, on the logits' device."""

    # float32 [rows, 5]: 1 / temperature (0 for greedy), top-p, repetition, frequency and presence penalties
    floats: Tensor
    # int32 [rows, 5]: top-k (0 for off), the two halves of the noise key, start and length of the row's part of `seen`
    ints: Tensor
    # int32 [entries, 2]: each distinct token of prompt and output, with its count in the output
    seen: Tensor


def sample(logits: Tensor, rows: SamplingRows, kernels: CpuKernels | None) -> Tensor:
    """An int32 token for each row, or NO_TOKEN where it holds NaN or +inf or allows nothing. Leaves `logits` alone."""
    if kernels is None or not logits.is_cpu:
        return _sample_reference(logits, rows)
    logits = _as_float_rows(logits)
    tokens = torch.empty(logits.shape[0], dtype=torch.int32)
    settings = address(rows.floats, torch.float32), address(rows.ints, torch.int32), address(rows.seen, torch.int32)
    kernels.module.sample(
        kernels.pool, logits.data_ptr(), *logits.shape, logits.stride(0), *settings, tokens.data_ptr()
    )
    return tokens


def logprobs(logits: Tensor, tokens: Tensor, count: int, kernels: CpuKernels | None) -> tuple[Tensor, Tensor]:
    """Log-probabilities `[rows, 1 + count]` of each row's token and then of its best tokens, and those tokens' ids."""
    count = min(count, logits.shape[1])
    if kernels is None or not logits.is_cpu:
        all_values = logits.float().log_softmax(-1)
        best = all_values.sort(dim=-1, descending=True, stable=True).indices[:, :count]
        return all_values.gather(1, torch.cat([tokens.clamp(min=0).long()[:, None], best], dim=1)), best.int()
    logits = _as_float_rows(logits)
    values = torch.full((logits.shape[0], 1 + count), torch.nan, dtype=torch.float32)
    best = torch.zeros(logits.shape[0], count, dtype=torch.int32)
    arguments = address(tokens, torch.int32), count, values.data_ptr(), best.data_ptr()
    kernels.module.logprobs(kernels.pool, logits.data_ptr(), *logits.shape, logits.stride(0), *arguments)
    return values, best


def _as_float_rows(logits: Tensor) -> Tensor:
    return (logits if logits.stride(1) == 1 else logits.contiguous()).float()


def _mix(x: Tensor) -> Tensor:
    # The multipliers are below 2**31, so the products fit in int64.
    x = (x ^ x >> 16) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ x >> 15) * 0x735A2D97 & 0xFFFFFFFF
    return x ^ x >> 15


def _gumbel_noise(key_low: Tensor, key_high: Tensor, size: int) -> Tensor:
    ids = torch.arange(size, device=key_low.device)
    hashes = _mix(_mix((ids + key_low) & 0xFFFFFFFF) ^ (key_high & 0xFFFFFFFF))
    uniform = ((hashes.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _penalize(x: Tensor, rows: SamplingRows) -> Tensor:
    num_rows, size = x.shape
    repetition, frequency, presence = rows.floats[:, 2:].split(1, dim=1)
    start, length = rows.ints[:, 3:].long().split(1, dim=1)
    offsets = torch.arange(min(len(rows.seen), size), device=x.device)
    ids, counts = rows.seen[(start + offsets).clamp(max=len(rows.seen) - 1)].unbind(-1)
    ids = torch.where((offsets < length) & (ids < size), ids, size).long()  # the rest go to a spare column
    x = torch.cat([x, x.new_zeros(num_rows, 1)], dim=1)
    values = x.gather(1, ids)
    values = torch.where(values < 0, values * repetition, values / repetition).clamp(max=torch.finfo(x.dtype).max)
    return x.scatter(1, ids, values - frequency * counts - presence * (counts > 0))[:, :size]


def _sample_reference(logits: Tensor, rows: SamplingRows) -> Tensor:
    size = logits.shape[1]
    inverse_temperature, top_p = rows.floats[:, :2].split(1, dim=1)
    top_k, key_low, key_high = rows.ints[:, :3].long().split(1, dim=1)
    x = _penalize(logits.float(), rows)

    ranked = x.sort(dim=-1, descending=True).values
    best = ranked[:, :1]
    floor = ranked.gather(1, torch.where((top_k > 0) & (top_k < size), top_k, size) - 1)
    weights = torch.where(ranked >= floor, ((ranked - best) * inverse_temperature).exp(), 0)
    mass = weights.cumsum(-1)
    # Ties stay together, because the floor is a value and not a rank.
    last_kept = (mass[:, :-1] < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    floor = torch.where(top_p < 1, torch.maximum(floor, ranked.gather(1, last_kept)), floor)

    scores = (x - best) * inverse_temperature + _gumbel_noise(key_low, key_high, size)
    scores = torch.where(inverse_temperature == 0, x, torch.where(x >= floor, scores, -torch.inf))
    sound = (logits < torch.inf).all(-1) & (best[:, 0] > -torch.inf)
    return torch.where(sound, scores.argmax(-1), NO_TOKEN).int()
