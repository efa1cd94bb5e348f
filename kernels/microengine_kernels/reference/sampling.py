"""The sampling ops in plain torch: right on any device, and never waiting for it."""

import torch
from torch import Tensor

from ..rows import NO_TOKEN, NUM_SETTINGS, SamplingRows

_LOW_32_BITS = 0xFFFFFFFF


def _columns(rows: SamplingRows) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The float settings and the integer ones, each `[rows, 1]`."""
    settings = rows.settings.view(-1, NUM_SETTINGS)
    return settings[:, :6].contiguous().view(torch.float32).split(1, dim=1), settings[
        :, 6:
    ].long().split(1, dim=1)


def _mix(x: Tensor) -> Tensor:
    # The multipliers are below 2**31, so the products fit in int64.
    x = x & _LOW_32_BITS
    x = (x ^ x >> 16) * 0x21F0AAAD & _LOW_32_BITS
    x = (x ^ x >> 15) * 0x735A2D97 & _LOW_32_BITS
    return x ^ x >> 15


def _gumbel_noise(key_low: Tensor, key_high: Tensor, position: Tensor, ids: Tensor) -> Tensor:
    low = _mix(key_low + position)
    hashes = _mix(_mix(ids + low) ^ _mix(key_high + _mix(low)))
    uniform = ((hashes.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _runs(values: Tensor, start: Tensor, length: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each row's run of `values`, padded to `width`, and where it is not padding."""
    offsets = torch.arange(width, device=start.device)
    return values[(start + offsets).clamp(max=len(values) - 1)], offsets < length


def penalize(logits: Tensor, rows: SamplingRows) -> None:
    """Applies biases and penalties in place, touching only the tokens that have them."""
    if not rows.most_entries + rows.most_recent:
        return
    (*_, repetition, frequency, presence), (*_, start, length, recent_start, num_recent, _) = (
        _columns(rows)
    )
    entries, is_entry = _runs(rows.entries, start, length, rows.most_entries)
    recent, is_recent = _runs(rows.recent, recent_start, num_recent, rows.most_recent)
    ids, counts, bias = (
        entries[..., 0],
        entries[..., 1],
        entries[..., 2].contiguous().view(torch.float32),
    )

    # A recent token becomes one more entry. Entries for the same token then agree on its value.
    listed = (recent[:, :, None] == ids[:, None]) & is_entry[:, None]
    ids, valid = torch.cat([ids, recent], dim=1).long(), torch.cat([is_entry, is_recent], dim=1)
    counts = torch.cat([counts, (listed * counts[:, None]).sum(-1, dtype=torch.int32)], dim=1)
    bias = torch.cat([bias, (listed * bias[:, None]).sum(-1)], dim=1)
    repeats = ((ids[:, :, None] == recent[:, None]) & is_recent[:, None]).sum(-1)
    counts = torch.where(repeats > 0, counts.clamp(min=0) + repeats, counts)

    valid &= (ids >= 0) & (ids < logits.shape[1])
    ids = torch.where(valid, ids, 0)
    before = logits.gather(1, ids)
    x = before.float() + bias
    repeated = torch.where(x < 0, x * repetition, x / repetition)
    x = torch.where(
        (counts >= 0) & (x < torch.inf), repeated.clamp(max=torch.finfo(torch.float32).max), x
    )
    x = torch.where(counts > 0, x - frequency * counts - presence, x)
    after = torch.where(valid, x.to(logits.dtype), before)
    # Padding repeats its row's first real write, so that the order of writes does not matter.
    source = torch.where(
        valid, torch.arange(ids.shape[1], device=ids.device), valid.int().argmax(1, keepdim=True)
    )
    logits.scatter_(1, ids.gather(1, source), after.gather(1, source))


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    size = logits.shape[1]
    (inverse_temperature, log_min_p, top_p, *_), (top_k, key_low, key_high, position, *_, mask) = (
        _columns(rows)
    )
    ids = torch.arange(size, device=logits.device)
    x = logits.to(torch.float32, copy=True)
    if len(rows.masks):
        words = rows.masks.view(-1, -(-size // 32))[mask.clamp(min=0), ids // 32]
        x = torch.where((mask < 0) | (words >> ids % 32 & 1 == 1), x, -torch.inf)
    penalize(x, rows)

    ranked = x.sort(dim=-1, descending=True).values
    best = ranked[:, :1]
    floor = ranked.gather(1, torch.where((top_k > 0) & (top_k < size), top_k, size) - 1)
    floor = torch.maximum(floor, best + log_min_p / inverse_temperature)
    mass = torch.where(ranked >= floor, ((ranked - best) * inverse_temperature).exp(), 0).cumsum(-1)
    # Ties stay together, because the floor is a value and not a rank.
    last_kept = (mass[:, :-1] < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    floor = torch.where(top_p < 1, torch.maximum(floor, ranked.gather(1, last_kept)), floor)

    scores = (x - best) * inverse_temperature + _gumbel_noise(key_low, key_high, position, ids)
    scores = torch.where(inverse_temperature == 0, x, torch.where(x >= floor, scores, -torch.inf))
    sound = (logits < torch.inf).all(-1) & (best[:, 0] > -torch.inf)
    return torch.where(sound, scores.argmax(-1), NO_TOKEN).int()


def logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ids = tokens.clamp(min=0).long()[:, None]
    if count:
        # topk breaks ties as it likes, so a second one settles those at the edge by id.
        size = logits.shape[1]
        edge = logits.topk(count).values[:, -1:]
        lowest_first = torch.arange(size, 0, -1, dtype=torch.int32, device=logits.device)
        rank = torch.where(
            logits > edge, size + lowest_first, torch.where(logits == edge, lowest_first, 0)
        )
        best = rank.topk(count).indices
        order = logits.gather(1, best).sort(dim=-1, descending=True, stable=True).indices
        ids = torch.cat([ids, best.gather(1, order)], dim=1)
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, ids), ids[:, 1:].int()
