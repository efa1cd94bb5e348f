"""Paged attention that gives a query the same bits in every kind of step, and in any batch.

The keys are cut into pieces at fixed multiples of position. A query's softmax over each piece
stands alone, and the pieces are folded in order.

A program takes a tile of rows. A row is one query head of one token, and a tile's rows share a
sequence and a KV head. A few short queries make too few tiles to fill a GPU, so their pieces are
dealt among several programs, called splits. Those store the pieces' softmaxes, called parts, and a
second kernel folds them.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..interface import PagedAttention, pages_of
from ..settings import Scoring
from .attention_kernels import attention_kernel, merge_kernel
from .chain import compute_capability, launch_options

MAX_SPLITS = 32
MAX_PARTS_BYTES = 64 << 20
_PROGRAMS_TO_FILL_A_CARD = 1024

_MIN_SIDE = 16  # the least that `tl.dot` takes
_MAX_PIECE_SIZE = 64
_MAX_PIECE_BYTES = 16384  # of keys; two pieces' keys and values must fit in shared memory
_DIMS_PER_MERGE_WARP = 128
_HOPPER = 90  # its `wgmma` reads queries and keys from shared memory, which frees registers


class _Tile(NamedTuple):
    """How a program is shaped. None of this should change a bit of the result."""

    rows: int
    warps: int
    stages: int


class _Parts(NamedTuple):
    """The buffers that the splits write. They are all None in a step that is not split."""

    counts: Tensor | None = None  # [tokens, heads]
    bests: Tensor | None = None  # [tokens, heads, parts]
    totals: Tensor | None = None  # [tokens, heads, parts]
    results: Tensor | None = None  # [tokens, heads, parts, head size]


def _piece_size(padded_dim: int, dtype: torch.dtype) -> int:
    """Returns the keys in a piece. This does change the bits, so it depends only on the model."""
    fitting = _MAX_PIECE_BYTES // (padded_dim * dtype.itemsize)
    return min(_MAX_PIECE_SIZE, max(_MIN_SIDE, fitting))


def _choose_tile(head_dim: int, dtype: torch.dtype, prefer_short: bool) -> _Tile:
    """Makes every choice of tile. A row keeps two sums of the head's size in registers.

    A load through a block table takes two stages, so five keep two pieces on their way. Fewer are
    for tiles that would not fit in shared memory.
    """
    if dtype == torch.float32:
        return _Tile(rows=16, warps=8, stages=1)
    if head_dim > 256:
        return _Tile(rows=16, warps=4, stages=3)
    if prefer_short:
        return _Tile(rows=16, warps=4, stages=5)
    if head_dim <= 64 or (head_dim == 128 and compute_capability() == _HOPPER):
        return _Tile(rows=64, warps=4, stages=5)
    return _Tile(rows=32, warps=4, stages=5)


def _new_parts(qkv: Tensor, heads: int, max_parts: int, head_dim: int) -> _Parts:
    num_tokens = qkv.shape[0]
    return _Parts(
        counts=qkv.new_empty(num_tokens, heads, dtype=torch.int32),
        bests=qkv.new_empty(num_tokens, heads, max_parts, dtype=torch.float32),
        totals=qkv.new_empty(num_tokens, heads, max_parts, dtype=torch.float32),
        results=qkv.new_empty(num_tokens, heads, max_parts, head_dim, dtype=torch.float32),
    )


def attend(
    qkv: Tensor,
    cache: Tensor,
    paging: PagedAttention,
    scoring: Scoring,
    *,
    uniform_tiles: bool = False,
) -> Tensor:
    """Attends from the rotated queries in `qkv` to the cache, which holds this step's keys too.

    The launch depends only on shapes and on the attention state, so a graph can replay it. The
    output is left unwritten for a token that belongs to no sequence.

    Tall and short tiles may use different tensor-core instructions. `uniform_tiles` gives every
    step the short tile, for a GPU on which those round differently.
    """
    _, block_size, _, kv_heads, head_dim = cache.shape
    num_tokens = qkv.shape[0]
    block_tables = pages_of(paging, scoring.window).block_tables
    num_seqs, table_width = block_tables.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    group_size = heads // kv_heads
    padded_dim = max(_MIN_SIDE, triton.next_power_of_2(head_dim))
    piece_size = _piece_size(padded_dim, cache.dtype)

    tile = _choose_tile(head_dim, cache.dtype, paging.short_queries or uniform_tiles)
    if paging.one_token_each:
        num_tiles = num_seqs * triton.cdiv(group_size, tile.rows)
    else:
        num_tiles = num_seqs + num_tokens * group_size // tile.rows

    part_bytes = num_tokens * heads * (head_dim + 2) * torch.float32.itemsize
    max_parts = MAX_PARTS_BYTES // part_bytes
    num_splits = min(MAX_SPLITS, max_parts, _PROGRAMS_TO_FILL_A_CARD // (num_seqs * kv_heads))
    is_split = paging.short_queries and num_splits > 1
    if is_split:
        max_parts = min(max_parts, triton.cdiv(table_width * block_size, piece_size))
        parts = _new_parts(qkv, heads, max_parts, head_dim)
    else:
        num_splits = 1
        parts = _Parts()

    out = qkv.new_empty(num_tokens, heads * head_dim)
    attention_kernel[(num_tiles * kv_heads, num_splits)](
        qkv=qkv,
        cache=cache,
        sinks=scoring.sinks,
        out=out,
        part_counts=parts.counts,
        part_bests=parts.bests,
        part_totals=parts.totals,
        part_results=parts.results,
        query_start_loc=paging.query_start_loc,
        seq_lens=paging.seq_lens,
        block_tables=block_tables,
        table_stride=block_tables.stride(0),
        num_seqs=num_seqs,
        max_parts=max_parts,
        GROUP_SIZE=group_size,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=block_size,
        PIECE_SIZE=piece_size,
        SCALE=scoring.scale or head_dim**-0.5,
        WINDOW=scoring.window or 0,
        SOFTCAP=scoring.softcap or 0.0,
        ONE_TOKEN_EACH=paging.one_token_each,
        SHORT_QUERIES=paging.short_queries,
        TILE_ROWS=tile.rows,
        TILE_DIM=padded_dim,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **launch_options(),
    )
    if is_split:
        merge_kernel[(num_tokens, heads)](
            sinks=scoring.sinks,
            out=out,
            part_counts=parts.counts,
            part_bests=parts.bests,
            part_totals=parts.totals,
            part_results=parts.results,
            query_start_loc=paging.query_start_loc,
            num_seqs=num_seqs,
            max_parts=max_parts,
            HEAD_DIM=head_dim,
            TILE_DIM=padded_dim,
            num_warps=triton.cdiv(padded_dim, _DIMS_PER_MERGE_WARP),
            **launch_options(),
        )
    return out
