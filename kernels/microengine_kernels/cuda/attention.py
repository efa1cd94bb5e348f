"""Paged attention that gives a query the same bits in every kind of step, and in any batch.

The keys are cut into segments, and those into pieces, at fixed multiples of position. A query has a
running softmax over each segment's pieces, and the segments are folded in order.

A program takes a tile of rows. A row is one query head of one token, and a tile's rows share a
sequence and a KV head. A long context with few queries would keep the GPU waiting for a few tiles,
so it is split: each segment is an item of work. Those store their softmaxes, called parts, and a
second kernel folds them.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..interface import Batch, PagedAttention, pages_of
from ..settings import Scoring
from . import multiprocessor_count
from .attention_kernels import Layer, attention_kernel, merge_kernel
from .attention_work import NUM_COLUMNS, list_work_kernel
from .chain import AMPERE, HOPPER, compute_capability, launch_options

SEGMENT_SIZE = 512  # keys
MAX_PARTS_BYTES = 64 << 20
PROGRAMS_PER_MULTIPROCESSOR = 2

_MIN_SIDE = 16  # the least that `tl.dot` takes
_MAX_PIECE_SIZE = 64
_MAX_PIECE_BYTES = 32768  # of keys and values; two pieces must fit in shared memory
_DIMS_PER_MERGE_WARP = 128
_MERGED_TOKENS = 32  # at a time
_MAX_GRID_HEIGHT = 65535


class _Tile(NamedTuple):
    """How a program is shaped. None of this should change a bit of the result."""

    rows: int
    warps: int
    stages: int


def padded(size: int) -> int:
    return max(_MIN_SIDE, int(triton.next_power_of_2(size)))


def _choose_tile(layer: Layer, dtype: torch.dtype, prefer_short: bool) -> _Tile:
    """Makes every choice of tile. A row keeps two sums of the head's size in registers.

    A load through a block table takes two stages, so five keep two pieces on their way. Fewer are
    for tiles that would not fit in shared memory.
    """
    capability = compute_capability()
    if layer.rope_dim and 0 < capability < AMPERE:  # with only 64 KiB of shared memory
        return _Tile(rows=8, warps=8, stages=1)
    if dtype == torch.float32 or 0 < capability < AMPERE:  # with no tensor cores
        return _Tile(rows=16, warps=8, stages=1)
    if capability > HOPPER and layer.head_dim > 128:  # where a taller tile spills registers
        prefer_short = True
    if layer.rope_dim:
        return _Tile(rows=16 if prefer_short else 32, warps=8, stages=3)
    if layer.head_dim > 256:
        return _Tile(rows=16, warps=8, stages=3)
    if prefer_short:
        return _Tile(rows=16, warps=4, stages=5)
    # Hopper's `wgmma` reads queries and keys from shared memory, which frees registers.
    if layer.head_dim == 128 and capability == HOPPER:
        return _Tile(rows=128, warps=8, stages=4)
    if layer.head_dim <= 64 and capability <= HOPPER:
        return _Tile(rows=64, warps=4, stages=5)
    return _Tile(rows=32, warps=4, stages=5)


def _layer_of(queries: Tensor, cache: Tensor, scoring: Scoring, rope_dim: int) -> Layer:
    query_stride = queries.shape[1]
    head_dim = cache.shape[-1] - rope_dim
    kv_heads = 1 if rope_dim else cache.shape[-2]
    heads = query_stride // cache.shape[-1] - (0 if rope_dim else 2 * kv_heads)
    # With no tensor cores, the operands of a product are widened in shared memory.
    element_bytes = 4 if 0 < compute_capability() < AMPERE else cache.element_size()
    key_bytes = padded(head_dim) * element_bytes * (1 if rope_dim else 2)
    return Layer(
        group_size=heads // kv_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope_dim=rope_dim,
        padded_dim=padded(head_dim),
        padded_rope_dim=padded(rope_dim),
        query_stride=query_stride,
        slot_stride=cache.stride(1),
        block_size=cache.shape[1],
        # This does change the bits, so it depends only on the model and the card.
        piece_size=min(_MAX_PIECE_SIZE, max(_MIN_SIDE, _MAX_PIECE_BYTES // key_bytes)),
        segment_size=SEGMENT_SIZE,
        scale=scoring.scale or head_dim**-0.5,
        window=scoring.window or 0,
        softcap=scoring.softcap or 0.0,
    )


class OutputPaging:
    """What attention reads of `PagedAttention`, with each output as a sequence of one token."""

    short_queries = True

    def __init__(self, batch: Batch) -> None:
        paging = batch.attention
        rows = batch.output_rows
        seqs = paging.seq_indices.index_select(0, rows)
        self.query_start_loc = torch.arange(len(rows) + 1, dtype=rows.dtype, device=rows.device)
        self.seq_lens = batch.positions.index_select(0, rows) + 1
        self.block_tables = paging.block_tables.index_select(0, seqs)
        self.window_block_tables = pages_of(paging, window=1).block_tables.index_select(0, seqs)
        self.slot_mapping = self.window_slot_mapping = (
            rows  # which only tells that there are tables
        )


class StepAttention:
    """Attention for one step. Layers of one shape share their list of work.

    Tall and short tiles may use different tensor-core instructions. `uniform_tiles` gives every
    step the short tile, for a GPU on which those round differently.
    """

    def __init__(self, paging: PagedAttention, uniform_tiles: bool = False) -> None:
        self.work_lists: dict[Layer, Tensor] = {}
        self._paging = paging
        self._uniform_tiles = uniform_tiles

    def attend(self, queries: Tensor, cache: Tensor, scoring: Scoring, rope_dim: int = 0) -> Tensor:
        """Attends from rotated queries to the cache, which holds this step's keys too.

        A row of `queries` ends in keys and values, unless `rope_dim` says that the cache holds
        latents. The launches depend only on shapes and on the attention state, so a graph can
        replay them. The output is left unwritten for a token that belongs to no sequence.
        """
        paging = self._paging
        layer = _layer_of(queries, cache, scoring, rope_dim)
        tile = _choose_tile(layer, cache.dtype, paging.short_queries or self._uniform_tiles)
        block_tables = pages_of(paging, scoring.window).block_tables
        num_seqs, table_width = block_tables.shape
        num_tokens = len(queries)
        heads = layer.group_size * layer.kv_heads

        most_segments = triton.cdiv(table_width * layer.block_size, SEGMENT_SIZE)
        part_bytes = heads * (layer.head_dim + 2) * torch.float32.itemsize
        most_parts = max(1, min(MAX_PARTS_BYTES // part_bytes, num_tokens * most_segments))
        num_programs = PROGRAMS_PER_MULTIPROCESSOR * multiprocessor_count(cache.device)
        enough = triton.cdiv(num_programs, layer.kv_heads)
        if layer not in self.work_lists:
            self.work_lists[layer] = self._list_work(layer, tile, enough, most_parts)

        out = queries.new_empty(num_tokens, heads * layer.head_dim)
        bests = queries.new_empty((most_parts, heads), dtype=torch.float32)
        shared = {
            "sinks": scoring.sinks,
            "out": out,
            "part_bests": bests,
            "part_totals": torch.empty_like(bests),
            "part_results": bests.new_empty(most_parts, heads, layer.head_dim),
            "work": self.work_lists[layer],
            "query_start_loc": paging.query_start_loc,
            "num_seqs": num_seqs,
            **launch_options(all_registers=True),
        }
        most_tiles = num_seqs + num_tokens * layer.group_size // tile.rows
        num_programs = min(most_tiles * most_segments, most_tiles + enough, _MAX_GRID_HEIGHT)
        attention_kernel[(layer.kv_heads, num_programs)](
            queries=queries,
            cache=cache,
            seq_lens=paging.seq_lens,
            block_tables=block_tables,
            table_stride=block_tables.stride(0),
            LAYER=layer,
            SHORT_QUERIES=paging.short_queries,
            TILE_ROWS=tile.rows,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **shared,
        )
        if most_segments > 1:
            merge_kernel[(heads, min(num_tokens, _MERGED_TOKENS))](
                HEAD_DIM=layer.head_dim,
                PADDED_DIM=layer.padded_dim,
                num_warps=triton.cdiv(layer.padded_dim, _DIMS_PER_MERGE_WARP),
                **shared,
            )
        return out

    def _list_work(self, layer: Layer, tile: _Tile, enough: int, most_parts: int) -> Tensor:
        seq_lens = self._paging.seq_lens
        work = seq_lens.new_empty(len(seq_lens) + 1, NUM_COLUMNS.value)
        list_work_kernel[(1,)](
            work=work,
            query_start_loc=self._paging.query_start_loc,
            seq_lens=seq_lens,
            num_seqs=len(seq_lens),
            enough=enough,
            most_parts=most_parts,
            GROUP_SIZE=layer.group_size,
            TILE_ROWS=tile.rows,
            SEGMENT_SIZE=SEGMENT_SIZE,
            WINDOW=layer.window,
            **launch_options(),
        )
        return work
