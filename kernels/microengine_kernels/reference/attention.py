"""Paged attention in plain torch. Sequences of like size are padded and attended to together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import PagedAttention
from ..settings import Scoring

# These bound the memory that one group takes.
_MAX_GATHERED_KEYS = 1 << 16
_MAX_QUERY_KEY_PAIRS = 1 << 21


class SequenceGroup(NamedTuple):
    """Sequences with like numbers of queries and of keys, padded to the largest.

    Padding repeats a sequence's last query or key, so it reads nothing stale.
    """

    rows: Tensor  # [seqs, queries]: each query's row in the batch
    seqs: Tensor  # [seqs]: each one's index in the batch
    seq_lens: Tensor  # [seqs, 1]
    max_keys: int


class _Size(NamedTuple):
    """How many queries and keys a sequence has."""

    queries: int
    keys: int


def group_sequences(paging: PagedAttention) -> Iterator[SequenceGroup]:
    """Cuts the batch's sequences into groups, leaving out those that have no query.

    The host and the device sort the sequences alike, so the host can cut the device's order with
    nothing sent or read back.
    """
    starts = paging.query_start_loc.long()
    seq_lens = paging.seq_lens.long()
    order = (starts.diff() * 2**32 + seq_lens).argsort(descending=True)

    query_counts = paging.query_start_loc_cpu.diff().tolist()
    key_counts = paging.seq_lens_cpu.tolist()
    sizes = sorted(map(_Size, query_counts, key_counts), reverse=True)

    first = 0
    while first < len(sizes) and sizes[first].queries:
        end = _group_end(sizes, first)
        seqs = order[first:end]
        offsets = torch.arange(sizes[first].queries, device=seqs.device)
        last_rows = starts[seqs + 1, None] - 1
        yield SequenceGroup(
            rows=torch.minimum(starts[seqs, None] + offsets, last_rows),
            seqs=seqs,
            seq_lens=seq_lens[seqs, None],
            max_keys=max(size.keys for size in sizes[first:end]),
        )
        first = end


def _group_end(sizes: Sequence[_Size], first: int) -> int:
    """Returns the index of the first sequence that cannot join the group that starts at `first`."""
    max_queries = sizes[first].queries
    max_keys = sizes[first].keys
    key_budget = min(_MAX_GATHERED_KEYS, _MAX_QUERY_KEY_PAIRS // max_queries)

    for index in range(first + 1, len(sizes)):
        size = sizes[index]
        mostly_padding = 2 * size.queries <= max_queries or 2 * size.keys <= max_keys
        max_keys = max(max_keys, size.keys)
        num_seqs = index + 1 - first
        if mostly_padding or num_seqs * max_keys > key_budget:
            return index
    return len(sizes)


def write_cache(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    """Writes each token's entry to its slot, saturating at the cache type's range."""
    largest = torch.finfo(cache.dtype).max
    entries = entries.clamp(-largest, largest).to(cache.dtype)
    cache.flatten(0, 1).index_copy_(0, slots.long(), entries)


def read_cache(
    group: SequenceGroup, positions: Tensor, cache: Tensor, block_tables: Tensor, window: int | None
) -> Tensor:
    """Returns `[seqs, keys, ...]`, the group's entries. None comes from a block that was freed."""
    block_size = cache.shape[1]
    key_positions = torch.arange(group.max_keys, device=cache.device)
    readable = torch.minimum(key_positions, group.seq_lens - 1)
    if window:
        readable = torch.maximum(readable, positions[group.rows[:, :1]] - window + 1)
    blocks = block_tables[group.seqs].long().gather(1, readable // block_size)
    return cache[blocks, readable % block_size].float()


def attend_group(
    group: SequenceGroup,
    queries: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    scoring: Scoring,
    unchosen: Tensor | None = None,
) -> Tensor:
    """Returns `[seqs, queries, heads, value_dim]`, the attention output for `group.rows`.

    `queries` is `[tokens, heads, head_dim]` and `positions` is `[tokens]`, for the whole batch.
    `keys` and `values` are the group's, as `[seqs, keys, kv_heads, dim]`. `unchosen` hides some
    of them, as `[seqs, queries, keys]`.
    """
    kv_heads, head_dim = keys.shape[2:]

    # [seqs, kv_heads, heads per KV head, queries, head_dim]
    grouped = queries[group.rows].unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4)
    scaled = grouped.flatten(2, 3) * (scoring.scale or head_dim**-0.5)
    scores = (scaled @ keys.permute(0, 2, 3, 1)).unflatten(2, grouped.shape[2:4])
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()

    key_positions = torch.arange(group.max_keys, device=queries.device)
    distance = positions[group.rows][:, None, None, :, None] - key_positions
    invisible = (distance < 0) | (distance >= (scoring.window or group.max_keys))
    if unchosen is not None:
        invisible = invisible | unchosen[:, None, None]
    scores.masked_fill_(invisible, -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.view(kv_heads, -1, 1, 1).expand_as(scores[..., :1])
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : group.max_keys]

    products = weights.flatten(2, 3) @ values.transpose(1, 2)
    attended: Tensor = products.unflatten(2, grouped.shape[2:4])
    return attended.permute(0, 3, 1, 2, 4).flatten(2, 3)
