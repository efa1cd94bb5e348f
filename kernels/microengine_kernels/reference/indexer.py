"""The indexer in plain torch. `settings.Indexer` describes it."""

import torch
from torch import Tensor

from ..interface import Batch
from ..settings import Indexer
from .arithmetic import rms_norm, rotate
from .attention import write_cache


def store_index_keys(keys: Tensor, indexer: Indexer, cache: Tensor, batch: Batch) -> None:
    """Writes each token's key, and then the key of each group that a token completes."""
    paging = batch.attention
    size = indexer.group_size
    block_size = cache.shape[1]
    write_cache(cache, paging.slot_mapping, keys)

    first = batch.positions.long() - (size - 1)
    members = (first[:, None] + torch.arange(size, device=cache.device)).clamp(min=0)
    blocks = paging.block_tables[paging.seq_indices.long()[:, None], members // block_size]
    means = cache[blocks.long(), members % block_size].float().mean(1, keepdim=True)
    angles = first[:, None] * indexer.frequencies
    rotary = torch.cat([angles.cos(), angles.sin()], dim=-1) * indexer.scale
    pooled = rotate(rms_norm(means, indexer.key_norm), rotary)[:, 0]
    write_cache(cache, paging.slot_mapping, torch.where(first[:, None] % size == 0, pooled, keys))


def unchosen_keys(queries: Tensor, positions: Tensor, cached: Tensor, indexer: Indexer) -> Tensor:
    """Returns bool `[seqs, queries, keys]`: the keys of the whole groups that were not chosen.

    `queries` is `[seqs, queries, heads, dim]`, and `cached` is `[seqs, keys, dim]`.
    """
    size = indexer.group_size
    scores = (queries @ cached[:, None, size - 1 :: size].mT).relu().sum(2)
    groups = torch.arange(scores.shape[-1], device=scores.device)
    is_whole = groups < (positions[..., None] + 1) // size
    order = scores.masked_fill(~is_whole, -1).argsort(dim=-1, descending=True, stable=True)
    unchosen = is_whole & (order.argsort(dim=-1) >= indexer.top_groups)
    after = unchosen.new_zeros(*positions.shape, cached.shape[1] % size)
    return torch.cat([unchosen[..., None].expand(-1, -1, -1, size).flatten(2), after], dim=-1)
