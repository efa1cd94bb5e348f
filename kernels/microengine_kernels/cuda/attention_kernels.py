"""The two kernels of paged attention. `attention.py` describes and launches them."""

from typing import NamedTuple

import triton
import triton.language as tl

from .chain import wait_for_inputs
from .softmax import Softmax, empty_softmax, fold, output_of, scores_of, softmax_of, with_sinks

_EDGE_STAGES = tl.constexpr(2)  # an edge has few pieces, and a deeper pipeline takes registers
_MERGE_STAGES = tl.constexpr(8)  # the folds must be in order, but the loads can run ahead


class _Layer(NamedTuple):
    """The constants that say how a layer's keys are stored and scored."""

    kv_heads: int
    head_dim: int
    block_size: int
    piece_size: int
    scale: float
    window: int  # 0 for none
    softcap: float  # 0 for none


class _Tile(NamedTuple):
    """One program's queries, and the keys that any of them can see."""

    queries: tl.tensor  # [rows, padded head size]
    positions: tl.tensor  # [rows]
    head_cache: tl.tensor  # points to the KV head's key in slot 0
    block_table: tl.tensor
    first_key: tl.tensor
    end_key: tl.tensor


@triton.jit
def _first_tile(
    seq: tl.tensor, seq_start: tl.tensor, GROUP_SIZE: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tl.tensor:
    """Numbers the tiles in a way that leaves each sequence enough of them, and needs no table."""
    return seq_start * GROUP_SIZE // TILE_ROWS + seq


@triton.jit
def _sequence_of(
    tile_index: tl.tensor,
    query_start_loc: tl.tensor,
    num_seqs: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tl.tensor:
    """Finds the sequence that owns a tile, by bisection."""
    low = tl.zeros((), tl.int32)
    high = num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        seq_start = tl.load(query_start_loc + middle)
        reached = _first_tile(middle, seq_start, GROUP_SIZE, TILE_ROWS) <= tile_index
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def _attend_to_piece(
    tile: _Tile, piece: tl.tensor, LAYER: tl.constexpr, MASKED: tl.constexpr
) -> Softmax:
    """Returns the softmax over one piece. Unless `MASKED`, every query must see all of it."""
    VALUE_OFFSET: tl.constexpr = LAYER.kv_heads * LAYER.head_dim
    dims = tl.arange(0, tile.queries.shape[1])[None, :]
    start = piece * LAYER.piece_size
    offsets = tl.arange(0, LAYER.piece_size)  # masks compare these constants, to save registers

    # A slot past the end may hold another request's NaN, which a weight of 0 would not cancel.
    readable = tl.full((LAYER.piece_size,), True, tl.int1)
    if MASKED:
        readable = offsets < tile.end_key - start
        if LAYER.window:
            readable &= offsets >= tile.first_key - start

    key_positions = start + offsets
    blocks = tl.load(tile.block_table + key_positions // LAYER.block_size, mask=readable, other=0)
    slots = (blocks * LAYER.block_size + key_positions % LAYER.block_size).to(tl.int64)
    key_pointers = tile.head_cache + slots[:, None] * (2 * VALUE_OFFSET) + dims
    mask = readable[:, None] & (dims < LAYER.head_dim)
    keys = tl.load(key_pointers, mask=mask, other=0.0)
    values = tl.load(key_pointers + VALUE_OFFSET, mask=mask, other=0.0)

    scores = scores_of(tile.queries, keys, LAYER.scale, LAYER.softcap)
    if MASKED:
        query_offsets = tile.positions[:, None] - start
        visible = offsets[None, :] <= query_offsets
        if LAYER.window:
            visible &= offsets[None, :] > query_offsets - LAYER.window
        scores = tl.where(visible, scores, float("-inf"))
    return softmax_of(scores, values)  # type: ignore[no-any-return]


@triton.jit
def _fold_pieces(
    softmax: Softmax,
    tile: _Tile,
    first_piece: tl.tensor,
    end_piece: tl.tensor,
    LAYER: tl.constexpr,
    MASKED: tl.constexpr,
    STAGES: tl.constexpr = None,
) -> Softmax:
    """Folds a run of pieces into `softmax`. `STAGES` is the launch's unless it is given."""
    for piece in tl.range(first_piece, end_piece, num_stages=STAGES):
        softmax = fold(softmax, _attend_to_piece(tile, piece, LAYER, MASKED))
    return softmax


@triton.jit
def _fold_masking_only_edges(
    softmax: Softmax, tile: _Tile, first_position: tl.tensor, LAYER: tl.constexpr
) -> Softmax:
    """Folds all of a tile's pieces, with no masks for those that every row sees whole."""
    first = tile.first_key // LAYER.piece_size
    if LAYER.window:
        end = tl.cdiv(tl.maximum(tile.end_key - LAYER.window, 0), LAYER.piece_size)
        softmax = _fold_pieces(softmax, tile, first, end, LAYER, MASKED=True, STAGES=_EDGE_STAGES)
        first = end

    end = tl.maximum((first_position + 1) // LAYER.piece_size, first)
    softmax = _fold_pieces(softmax, tile, first, end, LAYER, MASKED=False)

    first = end
    end = tl.cdiv(tile.end_key, LAYER.piece_size)
    softmax = _fold_pieces(softmax, tile, first, end, LAYER, MASKED=True, STAGES=_EDGE_STAGES)
    return softmax


@triton.jit
def _store_part(
    buffers: Softmax, indices: tl.tensor, part: Softmax, row_mask: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    dims = tl.arange(0, part.result.shape[1])[None, :]
    mask = row_mask[:, None] & (dims < HEAD_DIM)
    tl.store(buffers.best + indices, part.best, mask=row_mask)
    tl.store(buffers.total + indices, part.total, mask=row_mask)
    tl.store(buffers.result + indices[:, None] * HEAD_DIM + dims, part.result, mask=mask)


@triton.jit(
    do_not_specialize=[
        "query_start_loc",
        "seq_lens",
        "block_tables",
        "table_stride",
        "num_seqs",
        "max_parts",
    ]
)
def attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    part_counts: tl.tensor,
    part_bests: tl.tensor,
    part_totals: tl.tensor,
    part_results: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    max_parts: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PIECE_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ONE_TOKEN_EACH: tl.constexpr,
    SHORT_QUERIES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Attends from one tile. It writes `out`, or else the parts if their buffers are given.

    `GROUP_SIZE` query heads share a KV head. A `WINDOW` or `SOFTCAP` of 0 means none.
    """
    wait_for_inputs(CHAINED)
    HEADS: tl.constexpr = GROUP_SIZE * KV_HEADS
    LAYER: tl.constexpr = _Layer(
        kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        block_size=BLOCK_SIZE,
        piece_size=PIECE_SIZE,
        scale=SCALE,
        window=WINDOW,
        softcap=SOFTCAP,
    )
    kv_head = tl.program_id(0) % KV_HEADS
    tile_index = tl.program_id(0) // KV_HEADS

    # Find the tile's sequence, and its place among that sequence's tiles.
    if ONE_TOKEN_EACH:
        TILES_PER_SEQ: tl.constexpr = (GROUP_SIZE + TILE_ROWS - 1) // TILE_ROWS
        seq = tile_index // TILES_PER_SEQ
        seq_start = tl.load(query_start_loc + seq)
        tile_in_seq = tile_index % TILES_PER_SEQ
    else:
        # A prompt's last tiles have the most keys, so they start first.
        tile_index = tl.num_programs(0) // KV_HEADS - 1 - tile_index
        seq = _sequence_of(tile_index, query_start_loc, num_seqs, GROUP_SIZE, TILE_ROWS)
        seq_start = tl.load(query_start_loc + seq)
        tile_in_seq = tile_index - _first_tile(seq, seq_start, GROUP_SIZE, TILE_ROWS)
    seq_end = tl.load(query_start_loc + seq + 1)
    position_offset = tl.load(seq_lens + seq) - seq_end  # from a token's index to its position

    # Find its rows. Token t has those from t * GROUP_SIZE.
    first_row = seq_start * GROUP_SIZE + tile_in_seq * TILE_ROWS
    end_row = tl.minimum(first_row + TILE_ROWS, seq_end * GROUP_SIZE)
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, TILE_ROWS)
    tokens = rows // GROUP_SIZE
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    first_position = first_row // GROUP_SIZE + position_offset

    # Find its pieces.
    first_key = tl.zeros((), tl.int32)
    if WINDOW:
        first_key = tl.maximum(first_position - WINDOW + 1, 0)
    end_key = tl.cdiv(end_row, GROUP_SIZE) + position_offset
    first_piece = first_key // PIECE_SIZE
    end_piece = tl.cdiv(end_key, PIECE_SIZE)
    split = tl.program_id(1)
    if first_piece + split >= end_piece:
        return

    dims = tl.arange(0, TILE_DIM)[None, :]
    row_mask = rows < end_row
    mask = row_mask[:, None] & (dims < HEAD_DIM)
    qkv_heads = tokens.to(tl.int64) * (HEADS + 2 * KV_HEADS) + heads
    queries = tl.load(qkv + qkv_heads[:, None] * HEAD_DIM + dims, mask=mask, other=0.0)
    tile = _Tile(
        queries=queries.to(cache.dtype.element_ty),
        # A spare row repeats the last position, so that it sees a key and divides by no 0.
        positions=tl.minimum(tokens + position_offset, end_key - 1),
        head_cache=cache + kv_head * HEAD_DIM,
        block_table=block_tables + seq.to(tl.int64) * table_stride,
        first_key=first_key,
        end_key=end_key,
    )
    softmax = empty_softmax(TILE_ROWS, TILE_DIM)

    if part_counts is None:
        if SHORT_QUERIES:  # these wait for memory, so one unbroken pipeline serves them best
            softmax = _fold_pieces(softmax, tile, first_piece, end_piece, LAYER, MASKED=True)
        else:
            softmax = _fold_masking_only_edges(softmax, tile, first_position, LAYER)

        # Finding the rows anew keeps the compiler from holding them in registers through the loops.
        seq_start = tl.load(query_start_loc + seq, volatile=True)
        rows = seq_start * GROUP_SIZE + tile_in_seq * TILE_ROWS + tl.arange(0, TILE_ROWS)
        heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
        out_heads = (rows // GROUP_SIZE).to(tl.int64) * HEADS + heads
        mask = (rows[:, None] < end_row) & (dims < HEAD_DIM)
        if sinks is not None:
            softmax = with_sinks(softmax, tl.load(sinks + heads))
        output = output_of(softmax).to(out.dtype.element_ty)
        tl.store(out + out_heads[:, None] * HEAD_DIM + dims, output, mask=mask)
    else:
        # Each part is one piece, but part 0 is the fold of all that the others have no room for.
        num_parts = tl.minimum(end_piece - first_piece, max_parts)
        last_of_part_0 = end_piece - num_parts
        out_heads = tokens * HEADS + heads
        buffers = Softmax(best=part_bests, total=part_totals, result=part_results)
        first_part = split
        if split == 0:
            end_of_part_0 = last_of_part_0 + 1
            softmax = _fold_pieces(softmax, tile, first_piece, end_of_part_0, LAYER, MASKED=True)
            _store_part(buffers, out_heads * max_parts, softmax, row_mask, HEAD_DIM)
            tl.store(part_counts + out_heads, num_parts, mask=row_mask)
            first_part = tl.num_programs(1)
        for part in range(first_part, num_parts, tl.num_programs(1)):
            alone = _attend_to_piece(tile, last_of_part_0 + part, LAYER, MASKED=True)
            _store_part(buffers, out_heads * max_parts + part, alone, row_mask, HEAD_DIM)


@triton.jit(do_not_specialize=["query_start_loc", "num_seqs", "max_parts"])
def merge_kernel(
    sinks: tl.tensor,
    out: tl.tensor,
    part_counts: tl.tensor,
    part_bests: tl.tensor,
    part_totals: tl.tensor,
    part_results: tl.tensor,
    query_start_loc: tl.tensor,
    num_seqs: tl.tensor,
    max_parts: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Folds the parts of one head of one token, in order."""
    wait_for_inputs(CHAINED)
    token = tl.program_id(0)
    out_head = token * tl.num_programs(1) + tl.program_id(1)
    num_parts = tl.load(part_counts + out_head)
    if token >= tl.load(query_start_loc + num_seqs):  # padding, whose count was never written
        return

    dims = tl.arange(0, TILE_DIM)[None, :]
    softmax = empty_softmax(1, TILE_DIM)
    for part in tl.range(num_parts, num_stages=_MERGE_STAGES):
        index = out_head * max_parts + part + tl.arange(0, 1)
        result_pointers = part_results + index[:, None] * HEAD_DIM + dims
        later = Softmax(
            best=tl.load(part_bests + index),
            total=tl.load(part_totals + index),
            result=tl.load(result_pointers, mask=dims < HEAD_DIM, other=0.0),
        )
        softmax = fold(softmax, later)
    if sinks is not None:
        softmax = with_sinks(softmax, tl.load(sinks + tl.program_id(1) + tl.arange(0, 1)))
    output = output_of(softmax).to(out.dtype.element_ty)
    tl.store(out + out_head * HEAD_DIM + dims, output, mask=dims < HEAD_DIM)
