"""Attention over the keys that an indexer chooses. `settings.Indexer` describes the choice.

A program never holds more than one token, and no tile depends on the batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Batch
from ..reference.attention import write_cache
from ..settings import Indexer
from .attention import padded
from .chain import aligned, launch_options, wait_for_inputs
from .rowwise import store_saturated
from .softmax import empty_softmax, output_of, scores_of, with_piece

_PIECE = tl.constexpr(16)  # keys, or groups, at a time
_PIECES_PER_PROGRAM = tl.constexpr(16)  # of the groups that are ranked
_MOST_RANKS = 1 << 24  # in memory at once
_LAST_GROUP = tl.constexpr((1 << 31) - 1)
_PAGING = ["positions", "seq_indices", "block_tables", "table_stride"]


class _Sizes(NamedTuple):
    block_size: int
    group_size: int
    top_groups: int
    pairs: int  # that turn with position
    index_heads: int
    index_dim: int
    index_head_tile: int
    index_tile: int
    heads: int
    kv_heads: int
    head_dim: int
    head_tile: int  # for the heads of one KV head
    dim_tile: int


@triton.jit
def _slots(
    table: tl.tensor, positions: tl.tensor, mask: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    blocks = tl.load(table + positions // SIZES.block_size, mask=mask, other=0).to(tl.int64)
    return blocks * SIZES.block_size + positions % SIZES.block_size


@triton.jit
def _channels(SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a row of an indexer head's channels, those that they turn with, and their mask."""
    dims = tl.arange(0, SIZES.index_tile)[None, :]
    partners = tl.where(dims < 2 * SIZES.pairs, (dims + SIZES.pairs) % (2 * SIZES.pairs), dims)
    return dims, partners, dims < SIZES.index_dim


@triton.jit
def _normed_and_rotated(
    own: tl.tensor,
    partner: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    position: tl.tensor,
    frequencies: tl.tensor,
    scale: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """`own` and `partner` are some heads, in the two orders of `_channels`."""
    dims, partners, mask = _channels(SIZES)
    inverse_rms = tl.rsqrt(tl.sum(own * own, axis=1) / SIZES.index_dim + eps)[:, None]
    own *= inverse_rms * tl.load(norm + dims, mask=mask, other=0.0)
    partner *= inverse_rms * tl.load(norm + partners, mask=mask, other=0.0)
    angles = position.to(tl.float32) * tl.load(frequencies + dims % SIZES.pairs)
    turned = own * tl.cos(angles) + tl.where(dims < SIZES.pairs, -partner, partner) * tl.sin(angles)
    return tl.where(dims < 2 * SIZES.pairs, turned * scale, own)


@triton.jit(do_not_specialize=_PAGING)
def _pool_kernel(
    cache: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    frequencies: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    seq_indices: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    SIZES: tl.constexpr,
    CACHE_MAX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Replaces the key of a group's last token by the group's own."""
    token = tl.program_id(0)
    wait_for_inputs(CHAINED)
    end = tl.load(positions + token) + 1
    if end % SIZES.group_size != 0:
        return
    table = block_tables + tl.load(seq_indices + token).to(tl.int64) * table_stride
    dims, partners, mask = _channels(SIZES)
    own = tl.zeros(dims.shape, tl.float32)
    partner = tl.zeros(dims.shape, tl.float32)
    first = end - SIZES.group_size
    for position in range(first, end):
        key = cache + _slots(table, position, position >= 0, SIZES) * SIZES.index_dim
        own += tl.load(key + dims, mask=mask, other=0.0).to(tl.float32) / SIZES.group_size
        partner += tl.load(key + partners, mask=mask, other=0.0).to(tl.float32) / SIZES.group_size
    pooled = _normed_and_rotated(own, partner, norm, eps, first, frequencies, scale, SIZES)
    tl.debug_barrier()  # several threads load each element
    last = cache + _slots(table, end - 1, end > 0, SIZES) * SIZES.index_dim
    store_saturated(last + dims, pooled, mask, CACHE_MAX)


@triton.jit(do_not_specialize=[*_PAGING, "first_token", "most_groups"])
def _rank_kernel(
    index: tl.tensor,
    cache: tl.tensor,
    ranks: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    frequencies: tl.tensor,
    scale: tl.tensor,
    first_token: tl.tensor,
    most_groups: tl.tensor,
    positions: tl.tensor,
    seq_indices: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    SIZES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Ranks some of one token's groups.

    A rank holds a score's bits, which are in order since none is negative, above the complement of
    its group's number. So no two ranks are equal.
    """
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    first = tl.program_id(1) * (_PIECES_PER_PROGRAM * _PIECE)
    wait_for_inputs(CHAINED)
    position = tl.load(positions + token)
    num_groups = (position + 1) // SIZES.group_size
    if (first >= num_groups) | (num_groups <= SIZES.top_groups):
        return
    table = block_tables + tl.load(seq_indices + token).to(tl.int64) * table_stride
    dims, partners, mask = _channels(SIZES)
    heads = tl.arange(0, SIZES.index_head_tile)[:, None]
    given = index + (token * (SIZES.index_heads + 1) + heads) * SIZES.index_dim
    query_mask = mask & (heads < SIZES.index_heads)
    own = tl.load(given + dims, mask=query_mask, other=0.0).to(tl.float32)
    partner = tl.load(given + partners, mask=query_mask, other=0.0).to(tl.float32)
    queries = _normed_and_rotated(own, partner, norm, eps, position, frequencies, scale, SIZES)
    queries = queries.to(cache.dtype.element_ty)

    end = tl.minimum(num_groups, first + _PIECES_PER_PROGRAM * _PIECE)
    for start in range(first, end, _PIECE):
        groups = start + tl.arange(0, _PIECE)
        exists = groups < end
        slots = _slots(table, (groups + 1) * SIZES.group_size - 1, exists, SIZES)
        keys = tl.load(
            cache + slots[:, None] * SIZES.index_dim + dims, mask=exists[:, None] & mask, other=0.0
        )
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = tl.sum(tl.where(products > 0, products, 0.0), axis=0)
        bits = scores.to(tl.int32, bitcast=True).to(tl.int64)
        tl.store(
            ranks + row * most_groups + groups, (bits << 32) + (_LAST_GROUP - groups), mask=exists
        )


@triton.jit(do_not_specialize=[*_PAGING, "first_token"])
def _chosen_attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    positions: tl.tensor,
    seq_indices: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    SIZES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Attends from the heads of one token that share a KV head. `chosen` has the best ranks."""
    SHARING: tl.constexpr = SIZES.heads // SIZES.kv_heads
    KV_WIDTH: tl.constexpr = SIZES.kv_heads * SIZES.head_dim
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    kv_head = tl.program_id(1)
    wait_for_inputs(CHAINED)
    table = block_tables + tl.load(seq_indices + token).to(tl.int64) * table_stride
    length = tl.load(positions + token) + 1
    num_left_out = tl.maximum(length // SIZES.group_size - SIZES.top_groups, 0)
    count = length - num_left_out * SIZES.group_size

    heads = tl.arange(0, SIZES.head_tile)[:, None]
    dims = tl.arange(0, SIZES.dim_tile)[None, :]
    columns = (kv_head * SHARING + heads) * SIZES.head_dim + dims
    mask = (heads < SHARING) & (dims < SIZES.head_dim)
    given = qkv + token * (SIZES.heads * SIZES.head_dim + 2 * KV_WIDTH)
    queries = tl.load(given + columns, mask=mask, other=0.0).to(cache.dtype.element_ty)

    softmax = empty_softmax(SIZES.head_tile, SIZES.dim_tile)
    for start in range(0, count, _PIECE):
        places = start + tl.arange(0, _PIECE)
        exists = places < count
        nth = places // SIZES.group_size
        is_ranked = nth < tl.where(num_left_out > 0, SIZES.top_groups, 0)
        ranks = tl.load(chosen + row * SIZES.top_groups + nth, mask=is_ranked, other=0)
        groups = tl.where(is_ranked, _LAST_GROUP - (ranks & _LAST_GROUP), nth + num_left_out)
        slots = _slots(table, groups * SIZES.group_size + places % SIZES.group_size, exists, SIZES)
        entries = cache + slots[:, None] * (2 * KV_WIDTH) + kv_head * SIZES.head_dim + dims
        readable = exists[:, None] & (dims < SIZES.head_dim)
        keys = tl.load(entries, mask=readable, other=0.0)
        values = tl.load(entries + KV_WIDTH, mask=readable, other=0.0)
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = scores_of(products, SIZES.head_dim**-0.5, 0.0)
        softmax = with_piece(softmax, tl.where(exists[None, :], scores, float("-inf")), values)
    output = output_of(softmax).to(out.dtype.element_ty)
    tl.store(out + token * (SIZES.heads * SIZES.head_dim) + columns, output, mask=mask)


def attend_to_chosen(
    qkv: Tensor, index: Tensor, cache: Tensor, index_cache: Tensor, indexer: Indexer, batch: Batch
) -> Tensor:
    """The queries of `qkv` are rotated, and `cache` has this step's keys, by head."""
    paging = batch.attention
    sizes = _sizes_of(qkv, index, cache, index_cache, indexer)
    index = aligned(index)
    rope = {"frequencies": indexer.frequencies, "scale": float(indexer.scale)}
    shared = {
        "positions": batch.positions,
        "seq_indices": paging.seq_indices,
        "block_tables": paging.block_tables,
        "table_stride": paging.block_tables.stride(0),
        "SIZES": sizes,
        **launch_options(all_registers=True),
    }
    write_cache(index_cache, paging.slot_mapping, index[:, -sizes.index_dim :].float())
    _pool_kernel[(len(qkv),)](
        cache=index_cache,
        norm=indexer.key_norm.weight,
        eps=indexer.key_norm.eps,
        CACHE_MAX=torch.finfo(index_cache.dtype).max,
        **rope,
        **shared,
    )

    out = qkv.new_empty(len(qkv), sizes.heads * sizes.head_dim)
    most_keys = paging.block_tables.shape[1] * sizes.block_size
    most_groups = max(most_keys // sizes.group_size, sizes.top_groups)
    at_once = max(1, _MOST_RANKS // most_groups)
    for first in range(0, len(qkv), at_once):
        count = min(at_once, len(qkv) - first)
        ranks = qkv.new_full((count, most_groups), -1, dtype=torch.int64)
        _rank_kernel[(count, triton.cdiv(most_groups, _PIECES_PER_PROGRAM.value * _PIECE.value))](
            index=index,
            cache=index_cache,
            ranks=ranks,
            norm=indexer.query_norm.weight,
            eps=indexer.query_norm.eps,
            first_token=first,
            most_groups=most_groups,
            num_warps=8,
            num_stages=1,
            **rope,
            **shared,
        )
        _chosen_attention_kernel[(count, sizes.kv_heads)](
            qkv=qkv,
            cache=cache,
            chosen=ranks.topk(sizes.top_groups).values,
            out=out,
            first_token=first,
            num_warps=8,
            num_stages=1,
            **shared,
        )
    return out


def _sizes_of(
    qkv: Tensor, index: Tensor, cache: Tensor, index_cache: Tensor, indexer: Indexer
) -> _Sizes:
    _, block_size, _, kv_heads, head_dim = cache.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    index_dim = index_cache.shape[-1]
    index_heads = index.shape[1] // index_dim - 1
    return _Sizes(
        block_size=block_size,
        group_size=indexer.group_size,
        top_groups=indexer.top_groups,
        pairs=len(indexer.frequencies),
        index_heads=index_heads,
        index_dim=index_dim,
        index_head_tile=padded(index_heads),
        index_tile=padded(index_dim),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        head_tile=padded(heads // kv_heads),
        dim_tile=padded(head_dim),
    )
