"""The sampling ops in plain torch: right on any device, and never waiting for it."""

from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ..rows import NO_TOKEN, NUM_SETTINGS, ROW_SETTINGS, SETTING_COLUMNS, SamplingRows

_LOW_32_BITS = 0xFFFFFFFF
_MASK_WORD_BITS = 32
_LARGEST_BELOW_ONE = 1 - 2.0**-24  # in float32


class _Settings:
    """Gives each field of `ROW_SETTINGS` by name, as a float32 or int64 column `[rows, 1]`."""

    def __init__(self, rows: SamplingRows) -> None:
        words = rows.settings.view(-1, NUM_SETTINGS)
        self._floats = words.view(torch.float32)
        self._integers = words.long()

    def __getitem__(self, name: str) -> Tensor:
        column = SETTING_COLUMNS[name]
        if ROW_SETTINGS[name] == numpy.float32:
            return self._floats[:, column, None]
        return self._integers[:, column, None]


class _Entries(NamedTuple):
    """The tokens that have a bias or a penalty. Each tensor is `[rows, entries]`."""

    ids: Tensor
    counts: Tensor  # in the output; negative for a token that is not in the prompt either
    biases: Tensor
    valid: Tensor  # false for padding


class _Drawn(NamedTuple):
    """The tokens of a sample, and what they were sampled from."""

    tokens: Tensor
    logits: Tensor  # after masks, biases and penalties
    floor: Tensor  # [rows, 1]: the lowest logit that the filters keep, unless the row is greedy


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    """Samples an int32 token for each row, and leaves `logits` alone.

    A row that holds NaN or +inf, or that allows no token, samples NO_TOKEN.
    """
    return _draw(logits, rows).tokens


def sample_and_process(logits: Tensor, rows: SamplingRows) -> tuple[Tensor, Tensor]:
    """Returns the tokens of `sample`, and float32 logits whose softmax they were sampled from."""
    drawn = _draw(logits, rows)
    inverse_temperature = _Settings(rows)["inverse_temperature"]
    is_greedy = inverse_temperature == 0

    is_kept = is_greedy | (drawn.logits >= drawn.floor)
    shifted = drawn.logits - drawn.logits.amax(-1, keepdim=True)
    scaled = shifted * torch.where(is_greedy, 1, inverse_temperature)
    return drawn.tokens, torch.where(is_kept, scaled, -torch.inf)


def _draw(logits: Tensor, rows: SamplingRows) -> _Drawn:
    settings = _Settings(rows)
    vocab_size = logits.shape[1]
    ids = torch.arange(vocab_size, device=logits.device)

    x = logits.to(torch.float32, copy=True)
    if len(rows.masks):
        allowed = _allowed_tokens(rows.masks, settings["mask_index"], ids)
        x = torch.where(allowed, x, -torch.inf)
    penalize(x, rows)

    ranked = x.sort(dim=-1, descending=True).values
    best = ranked[:, :1]
    floor = _lowest_kept_logit(ranked, settings)

    inverse_temperature = settings["inverse_temperature"]
    noisy = (x - best) * inverse_temperature + _gumbel_noise(settings, ids)
    noisy = torch.where(x >= floor, noisy, -torch.inf)
    scores = torch.where(inverse_temperature == 0, x, noisy)

    can_draw = (logits < torch.inf).all(-1) & (best[:, 0] > -torch.inf)
    tokens = torch.where(can_draw, scores.argmax(-1), NO_TOKEN).int()
    return _Drawn(tokens=tokens, logits=x, floor=floor)


def penalize(logits: Tensor, rows: SamplingRows) -> None:
    """Applies biases and penalties in place, touching only the tokens that have them."""
    if rows.most_entries or rows.most_recent:
        _apply_entries(logits, rows, _Settings(rows))
    if rows.most_subtracted:
        _subtract(logits, rows, _Settings(rows))


def _subtract(logits: Tensor, rows: SamplingRows, settings: _Settings) -> None:
    indices = torch.arange(rows.most_subtracted, device=logits.device)
    pairs = settings["recent_start"] + settings["num_recent"] + 2 * indices
    pairs = pairs.clamp(max=len(rows.recent) - 2)
    ids = rows.recent[pairs].long()
    valid = (indices < settings["num_subtracted"]) & (ids < logits.shape[1])
    amounts = torch.where(valid, rows.recent[pairs + 1].view(torch.float32), 0)
    logits.scatter_add_(1, torch.where(valid, ids, 0), -amounts.to(logits.dtype))


def _apply_entries(logits: Tensor, rows: SamplingRows, settings: _Settings) -> None:
    entries = _current_entries(rows, settings)

    valid = entries.valid & (entries.ids >= 0) & (entries.ids < logits.shape[1])
    ids = torch.where(valid, entries.ids, 0)
    before = logits.gather(1, ids)
    penalized = _penalized(before.float(), entries, settings)
    after = torch.where(valid, penalized.to(logits.dtype), before)

    # Padding repeats its row's first real write, so that the order of writes does not matter.
    first_valid = valid.int().argmax(1, keepdim=True)
    source = torch.where(valid, torch.arange(ids.shape[1], device=ids.device), first_valid)
    logits.scatter_(1, ids.gather(1, source), after.gather(1, source))


def logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns log-probabilities `[rows, 1 + count]`, and the ids of the `count` best tokens.

    A row's first log-probability is that of its token in `tokens`, and the best tokens' follow.
    """
    ids = tokens.clamp(min=0).long()[:, None]
    if count:
        ids = torch.cat([ids, _best_tokens(logits, count)], dim=1)
    # `sum` adds in pairs, and `log_softmax` in a line, which loses the many light tokens.
    shifted = logits - logits.amax(-1, keepdim=True).float()
    values = shifted.gather(1, ids)
    values -= shifted.exp_().sum(-1, keepdim=True).log_()
    return values, ids[:, 1:].int()


def _best_tokens(logits: Tensor, count: int) -> Tensor:
    """Returns the ids of each row's best tokens, best first. Of equals, the lowest id is first."""
    vocab_size = logits.shape[1]

    # topk breaks ties as it likes, so a second one settles those at the edge by id.
    edge = logits.topk(count).values[:, -1:]
    lowest_id_first = torch.arange(vocab_size, 0, -1, dtype=torch.int32, device=logits.device)
    priority = torch.where(logits == edge, lowest_id_first, 0)
    priority = torch.where(logits > edge, vocab_size + lowest_id_first, priority)
    best = priority.topk(count).indices

    order = logits.gather(1, best).sort(dim=-1, descending=True, stable=True).indices
    return best.gather(1, order)


def _allowed_tokens(masks: Tensor, mask_index: Tensor, ids: Tensor) -> Tensor:
    """Returns `[rows, vocabulary]`, true where a row has no mask or its mask has the bit set."""
    words_per_mask = (len(ids) + _MASK_WORD_BITS - 1) // _MASK_WORD_BITS
    words = masks.view(-1, words_per_mask)[mask_index.clamp(min=0), ids // _MASK_WORD_BITS]
    bits = (words >> (ids % _MASK_WORD_BITS)) & 1
    return (mask_index < 0) | (bits == 1)


def _lowest_kept_logit(ranked: Tensor, settings: _Settings) -> Tensor:
    """Returns `[rows, 1]`, the floor that top-k, min-p and top-p set under the sorted logits.

    Ties stay together, because the floor is a value and not a rank.
    """
    vocab_size = ranked.shape[1]
    best = ranked[:, :1]
    inverse_temperature = settings["inverse_temperature"]

    top_k = settings["top_k"]
    num_kept = torch.where((top_k > 0) & (top_k < vocab_size), top_k, vocab_size)
    top_k_floor = ranked.gather(1, num_kept - 1)
    min_p_floor = best + settings["log_min_p"] / inverse_temperature
    floor = torch.maximum(top_k_floor, min_p_floor)

    top_p = settings["top_p"]
    weights = ((ranked - best) * inverse_temperature).exp()
    mass = torch.where(ranked >= floor, weights, 0).cumsum(-1)
    last_kept = (mass[:, :-1] < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    top_p_floor = ranked.gather(1, last_kept)
    return torch.where(top_p < 1, torch.maximum(floor, top_p_floor), floor)


def _mix(x: Tensor) -> Tensor:
    """Hashes the low 32 bits of each int64 to 32 bits."""
    # The multipliers are below 2**31, so the products fit in int64.
    x = x & _LOW_32_BITS
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32_BITS
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32_BITS
    return x ^ (x >> 15)


def _gumbel_noise(settings: _Settings, ids: Tensor) -> Tensor:
    """Returns noise that depends only on a row's key, its position and the token's id."""
    seed_low = _mix(settings["key_low"] + settings["position"])
    seed_high = _mix(settings["key_high"] + _mix(seed_low))
    hashes = _mix(_mix(ids + seed_low) ^ seed_high)

    uniform = ((hashes.float() + 0.5) * 2.0**-32).clamp(max=_LARGEST_BELOW_ONE)
    exponential = -torch.log1p(-uniform)
    return -exponential.log()


def _padded_runs(
    values: Tensor, starts: Tensor, lengths: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Returns each row's run of `values`, padded to `width`, and where it is not padding."""
    offsets = torch.arange(width, device=starts.device)
    indices = (starts + offsets).clamp(max=len(values) - 1)
    return values[indices], offsets < lengths


def _current_entries(rows: SamplingRows, settings: _Settings) -> _Entries:
    """Returns each row's entries, with its recent tokens counted in."""
    stored, is_stored = _padded_runs(
        rows.entries, settings["entries_start"], settings["num_entries"], rows.most_entries
    )
    recent, is_recent = _padded_runs(
        rows.recent, settings["recent_start"], settings["num_recent"], rows.most_recent
    )
    stored_ids, stored_counts, bias_bits = stored.unbind(-1)
    stored_biases = bias_bits.contiguous().view(torch.float32)

    # A recent token becomes one more entry, a copy of its stored one if it has one. Entries for
    # the same token then agree on its value.
    matches = (recent[:, :, None] == stored_ids[:, None]) & is_stored[:, None]
    recent_counts = (matches * stored_counts[:, None]).sum(-1, dtype=torch.int32)
    recent_biases = (matches * stored_biases[:, None]).sum(-1)
    ids = torch.cat([stored_ids, recent], dim=1).long()
    counts = torch.cat([stored_counts, recent_counts], dim=1)

    repeats = ((ids[:, :, None] == recent[:, None]) & is_recent[:, None]).sum(-1)
    return _Entries(
        ids=ids,
        counts=torch.where(repeats > 0, counts.clamp(min=0) + repeats, counts),
        biases=torch.cat([stored_biases, recent_biases], dim=1),
        valid=torch.cat([is_stored, is_recent], dim=1),
    )


def _penalized(x: Tensor, entries: _Entries, settings: _Settings) -> Tensor:
    """Returns the entries' logits `x` after their biases and the three penalties."""
    x = x + entries.biases

    repetition = settings["repetition_penalty"]
    repeated = torch.where(x < 0, x * repetition, x / repetition)
    repeated = repeated.clamp(max=torch.finfo(torch.float32).max)
    x = torch.where((entries.counts >= 0) & (x < torch.inf), repeated, x)

    counted = x - settings["frequency_penalty"] * entries.counts - settings["presence_penalty"]
    return torch.where(entries.counts > 0, counted, x)
