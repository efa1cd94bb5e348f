"""Paged attention in Triton. One kernel serves every attention state.

A program takes a tile: the query heads that share one KV head, for a few tokens of one sequence.
Short queries make too few tiles to fill a card, so their keys are also divided among several
programs, called splits, and a second kernel merges the splits' results.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import PagedAttention

MAX_SPLITS = 32
_PIECE_SIZE = 128  # keys; of n splits, each takes every n-th piece of a sequence
_PROGRAMS_TO_FILL_A_CARD = 1024

# A tile's sides. Those in bytes are what fits in shared memory.
_MIN_SIDE = 16  # the least that `tl.dot` takes
_MAX_SIDE = 64
_MAX_HEAD_BYTES_FOR_TALL_TILES = 512
_MAX_KEY_TILE_BYTES = 16384

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible key yet gives no NaN


@triton.jit
def _sequence_of(
    tile: tl.tensor, query_start_loc: tl.tensor, num_seqs: tl.tensor, TILE_TOKENS: tl.constexpr
) -> tl.tensor:
    """Finds the sequence that owns a tile, by bisection.

    The tiles of sequence s start at `query_start_loc[s] // TILE_TOKENS + s`, which leaves each
    sequence enough of them and needs no table.
    """
    low = tl.zeros((), tl.int32)
    high = num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        first_tile = tl.load(query_start_loc + middle) // TILE_TOKENS + middle
        reached = first_tile <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit(
    do_not_specialize=["query_start_loc", "seq_lens", "block_tables", "table_stride", "num_seqs"]
)
def _attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    scale: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ONE_TOKEN_EACH: tl.constexpr,
    PIECE_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """Attends from one tile to one split's keys, with an online softmax.

    `GROUP_SIZE` query heads share a KV head. A `WINDOW` or `SOFTCAP` of 0 means none. `out` is
    `[tokens, heads, splits, HEAD_DIM]`. `log_totals`, if given, is `[tokens, heads, splits]` and
    takes the base-2 logarithm of each softmax's denominator.
    """
    TILE_TOKENS: tl.constexpr = TILE_ROWS // GROUP_SIZE
    STEPS_PER_PIECE: tl.constexpr = PIECE_SIZE // TILE_KEYS
    HEADS: tl.constexpr = GROUP_SIZE * KV_HEADS
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)

    # Find the tile's tokens, as rows of the batch.
    seq = tile
    if not ONE_TOKEN_EACH:
        seq = _sequence_of(tile, query_start_loc, num_seqs, TILE_TOKENS)
    seq_start = tl.load(query_start_loc + seq)
    seq_end = tl.load(query_start_loc + seq + 1)
    first_token = seq_start
    if not ONE_TOKEN_EACH:
        first_token += (tile - seq_start // TILE_TOKENS - seq) * TILE_TOKENS
    if first_token >= seq_end:
        return
    last_token = tl.minimum(first_token + TILE_TOKENS, seq_end) - 1
    position_offset = tl.load(seq_lens + seq) - seq_end  # from a token's row to its position

    # Load the queries.
    rows = tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, TILE_DIM)[None, :]
    tokens = first_token + rows // GROUP_SIZE
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    positions = (tokens + position_offset)[:, None]
    row_mask = tokens <= last_token
    query_mask = row_mask[:, None] & (dims < HEAD_DIM)
    query_heads = tokens.to(tl.int64) * (HEADS + 2 * KV_HEADS) + heads
    query_offsets = query_heads[:, None] * HEAD_DIM + dims
    queries = tl.load(qkv + query_offsets, mask=query_mask, other=0.0).to(cache.dtype.element_ty)

    # Find this split's pieces, leaving out those that lie before the window.
    block_table = block_tables + seq.to(tl.int64) * table_stride
    num_keys = last_token + position_offset + 1
    first_piece = split
    if WINDOW:
        first_piece += tl.maximum(first_token + position_offset - WINDOW + 1, 0) // PIECE_SIZE
    pieces_left = tl.maximum(tl.cdiv(num_keys, PIECE_SIZE) - first_piece, 0)
    num_pieces = tl.cdiv(pieces_left, num_splits)

    best = tl.full((TILE_ROWS,), _NO_SCORE, tl.float32)
    total = tl.zeros((TILE_ROWS,), tl.float32)
    result = tl.zeros((TILE_ROWS, TILE_DIM), tl.float32)
    for step in range(num_pieces * STEPS_PER_PIECE):
        piece = first_piece + step // STEPS_PER_PIECE * num_splits
        first_key = piece * PIECE_SIZE + step % STEPS_PER_PIECE * TILE_KEYS
        key_positions = first_key + tl.arange(0, TILE_KEYS)

        table_entries = block_table + key_positions // BLOCK_SIZE
        blocks = tl.load(table_entries, mask=key_positions < num_keys, other=0).to(tl.int64)
        slots = blocks * BLOCK_SIZE + key_positions % BLOCK_SIZE
        key_pointers = cache + (slots * (2 * KV_HEADS) + kv_head)[:, None] * HEAD_DIM + dims
        key_mask = (key_positions[:, None] < num_keys) & (dims < HEAD_DIM)
        keys = tl.load(key_pointers, mask=key_mask, other=0.0)
        values = tl.load(key_pointers + KV_HEADS * HEAD_DIM, mask=key_mask, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        visible = key_positions[None, :] <= positions
        if WINDOW:
            visible &= key_positions[None, :] > positions - WINDOW
        scores = tl.where(visible, scores * _LOG2_E, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_best[:, None])
        rescale = tl.exp2(best - new_best)
        result *= rescale[:, None]
        result = tl.dot(weights.to(values.dtype), values, acc=result, input_precision="ieee")
        total = total * rescale + tl.sum(weights, axis=1)
        best = new_best

    result /= tl.where(total == 0, 1.0, total)[:, None]
    out_rows = (tokens.to(tl.int64) * HEADS + heads) * num_splits + split
    out_pointers = out + out_rows[:, None] * HEAD_DIM + dims
    tl.store(out_pointers, result.to(out.dtype.element_ty), mask=query_mask)
    if log_totals is not None:
        tl.store(log_totals + out_rows, best + tl.log2(total), mask=row_mask)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_kernel(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """Averages the splits' results for one head of one token, weighted by their softmax totals."""
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, TILE_SPLITS)
    dims = tl.arange(0, TILE_DIM)
    rows = head * num_splits + splits

    logs = tl.load(log_totals + rows, mask=splits < num_splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))

    mask = (splits[:, None] < num_splits) & (dims[None, :] < HEAD_DIM)
    values = tl.load(partials + rows[:, None] * HEAD_DIM + dims[None, :], mask=mask, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + dims, merged.to(out.dtype.element_ty), mask=dims < HEAD_DIM)


class _TileShape(NamedTuple):
    """How much a program holds at once. Each side is a power of two."""

    rows: int  # pairs of a token and a query head
    keys: int
    dim: int  # the head size, padded


def _tile_shape(cache: Tensor, group_size: int, short_queries: bool) -> _TileShape:
    dim = max(_MIN_SIDE, triton.next_power_of_2(cache.shape[-1]))
    head_bytes = dim * cache.element_size()

    rows = _MAX_SIDE
    if short_queries or head_bytes > _MAX_HEAD_BYTES_FOR_TALL_TILES:
        rows = _MIN_SIDE
    return _TileShape(
        rows=max(rows, triton.next_power_of_2(group_size)),
        keys=min(_MAX_SIDE, max(_MIN_SIDE, _MAX_KEY_TILE_BYTES // head_bytes)),
        dim=dim,
    )


def attend(
    qkv: Tensor, cache: Tensor, paging: PagedAttention, window: int | None, softcap: float | None
) -> Tensor:
    """Attends from the rotated queries in `qkv` to the cache, which holds this step's keys too.

    The launch depends only on the attention state and on the numbers of tokens and sequences, so
    a graph can replay it.
    """
    _, block_size, _, kv_heads, head_dim = cache.shape
    num_tokens = qkv.shape[0]
    num_seqs = paging.seq_lens.shape[0]
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    group_size = heads // kv_heads

    tile = _tile_shape(cache, group_size, paging.short_queries)
    num_tiles = num_seqs
    if not paging.one_token_each:
        num_tiles += num_tokens // (tile.rows // group_size)
    num_splits = 1
    if paging.short_queries:
        num_splits = min(MAX_SPLITS, triton.cdiv(_PROGRAMS_TO_FILL_A_CARD, num_seqs * kv_heads))

    out = qkv.new_empty(num_tokens, heads * head_dim)
    partials = out
    log_totals = None
    if num_splits > 1:
        num_partials = num_tokens * heads * num_splits
        log_totals = qkv.new_empty(num_partials, dtype=torch.float32)
        partials = qkv.new_empty(num_partials, head_dim, dtype=torch.float32)

    _attention_kernel[(num_tiles, kv_heads, num_splits)](
        qkv=qkv,
        cache=cache,
        out=partials,
        log_totals=log_totals,
        query_start_loc=paging.query_start_loc,
        seq_lens=paging.seq_lens,
        block_tables=paging.block_tables,
        table_stride=paging.block_tables.stride(0),
        num_seqs=num_seqs,
        scale=head_dim**-0.5,
        GROUP_SIZE=group_size,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=block_size,
        WINDOW=window or 0,
        SOFTCAP=softcap or 0.0,
        ONE_TOKEN_EACH=paging.one_token_each,
        PIECE_SIZE=_PIECE_SIZE,
        TILE_ROWS=tile.rows,
        TILE_KEYS=tile.keys,
        TILE_DIM=tile.dim,
        num_stages=2,
    )
    if num_splits > 1:
        _merge_kernel[(num_tokens * heads,)](
            partials=partials,
            log_totals=log_totals,
            out=out,
            num_splits=num_splits,
            HEAD_DIM=head_dim,
            TILE_SPLITS=MAX_SPLITS,
            TILE_DIM=tile.dim,
        )
    return out
