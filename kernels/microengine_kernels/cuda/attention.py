"""Paged attention in Triton. One kernel serves every attention state; short queries are also split over the keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import PagedAttention

PIECE = 128  # keys; a split takes every n-th piece
MAX_SPLITS = 32
_PROGRAMS_TO_FILL_A_CARD = 1024
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible key yet gives no NaN


@triton.jit
def _sequence_of(
    tile: tl.tensor, starts: tl.tensor, num_seqs: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """Sequence s owns the tiles from `starts[s] // TOKENS + s`, which leaves each enough and needs no table."""
    low, high = tl.zeros((), tl.int32), num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // TOKENS + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit(do_not_specialize=["starts", "seq_lens", "tables", "table_stride", "num_seqs"])
def _attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    seq_lens: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A tile's rows are the query heads of one KV head, for a few tokens of one sequence."""
    TOKENS: tl.constexpr = ROWS // GROUP
    tile, kv_head, split, num_splits = (
        tl.program_id(0),
        tl.program_id(1),
        tl.program_id(2),
        tl.num_programs(2),
    )
    seq = tile if ONE_TOKEN else _sequence_of(tile, starts, num_seqs, TOKENS)
    seq_start, seq_end = tl.load(starts + seq), tl.load(starts + seq + 1)
    first = seq_start if ONE_TOKEN else seq_start + (tile - seq_start // TOKENS - seq) * TOKENS
    if first >= seq_end:
        return
    last = tl.minimum(first + TOKENS, seq_end) - 1
    to_position = tl.load(seq_lens + seq) - seq_end

    rows, dims = tl.arange(0, ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    tokens, heads = first + rows // GROUP, kv_head * GROUP + rows % GROUP
    real, positions = tokens <= last, (tokens + to_position)[:, None]
    at = (tokens.to(tl.int64) * ((GROUP + 2) * KV_HEADS) + heads)[:, None] * DIM + dims
    queries = tl.load(qkv + at, real[:, None] & (dims < DIM), other=0.0).to(cache.dtype.element_ty)

    table, end = tables + seq.to(tl.int64) * table_stride, last + to_position + 1
    skipped = tl.maximum(first + to_position - WINDOW + 1, 0) // PIECE if WINDOW else 0
    num_pieces = tl.cdiv(tl.maximum(tl.cdiv(end, PIECE) - skipped - split, 0), num_splits)
    best, total = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    result = tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    for turn in range(num_pieces * (PIECE // KEYS)):
        piece = skipped + split + turn // (PIECE // KEYS) * num_splits
        keys_at = piece * PIECE + turn % (PIECE // KEYS) * KEYS + tl.arange(0, KEYS)
        blocks = tl.load(table + keys_at // BLOCK_SIZE, keys_at < end, other=0).to(tl.int64)
        entries = (
            cache
            + ((blocks * BLOCK_SIZE + keys_at % BLOCK_SIZE) * (2 * KV_HEADS) + kv_head)[:, None]
            * DIM
            + dims
        )
        written = (keys_at[:, None] < end) & (dims < DIM)
        keys, values = (
            tl.load(entries, written, other=0.0),
            tl.load(entries + KV_HEADS * DIM, written, other=0.0),
        )
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        visible = keys_at[None, :] <= positions
        if WINDOW:
            visible &= keys_at[None, :] > positions - WINDOW
        scores = tl.where(visible, scores * _LOG2_E, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        result = tl.dot(
            weights.to(values.dtype), values, result * fade[:, None], input_precision="ieee"
        )
        best, total = new_best, total * fade + tl.sum(weights, axis=1)

    parts = (tokens.to(tl.int64) * (GROUP * KV_HEADS) + heads) * num_splits + split
    result /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(
        out + parts[:, None] * DIM + dims,
        result.to(out.dtype.element_ty),
        real[:, None] & (dims < DIM),
    )
    if log_totals is not None:
        tl.store(log_totals + parts, best + tl.log2(total), real)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    head, splits, dims = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, SPLITS),
        tl.arange(0, BLOCK_DIM),
    )
    at = head * num_splits + splits
    logs = tl.load(log_totals + at, splits < num_splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(
        parts + at[:, None] * DIM + dims[None, :],
        (splits[:, None] < num_splits) & (dims[None, :] < DIM),
        other=0.0,
    )
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + head * DIM + dims, merged.to(out.dtype.element_ty), dims < DIM)


def attend(
    qkv: Tensor, cache: Tensor, paging: PagedAttention, window: int | None, softcap: float | None
) -> Tensor:
    """The launch depends only on the state and on the numbers of tokens and sequences, so a graph can replay it."""
    _, block_size, _, kv_heads, dim = cache.shape
    tokens, seqs, heads = qkv.shape[0], paging.seq_lens.shape[0], qkv.shape[1] // dim - 2 * kv_heads
    group, block_dim = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    row_bytes = block_dim * cache.element_size()
    rows = max(16 if paging.short_queries or row_bytes > 512 else 64, triton.next_power_of_2(group))
    keys = min(64, max(16, 16384 // row_bytes))  # what fits in shared memory
    tiles = seqs if paging.one_token_each else tokens // (rows // group) + seqs
    splits = (
        min(MAX_SPLITS, triton.cdiv(_PROGRAMS_TO_FILL_A_CARD, seqs * kv_heads))
        if paging.short_queries
        else 1
    )

    out = parts = qkv.new_empty(tokens, heads * dim)
    log_totals = None
    if splits > 1:
        log_totals = qkv.new_empty(tokens * heads * splits, dtype=torch.float32)
        parts = qkv.new_empty(tokens * heads * splits, dim, dtype=torch.float32)
    where = (
        paging.query_start_loc,
        paging.seq_lens,
        paging.block_tables,
        paging.block_tables.stride(0),
        seqs,
    )
    model = dim**-0.5, group, kv_heads, dim, block_size, window or 0, softcap or 0.0
    tiling = paging.one_token_each, PIECE, rows, keys, block_dim
    _attention_kernel[(tiles, kv_heads, splits)](
        qkv, cache, parts, log_totals, *where, *model, *tiling, num_stages=2
    )
    if splits > 1:
        _merge_kernel[(tokens * heads,)](parts, log_totals, out, splits, dim, MAX_SPLITS, block_dim)
    return out
