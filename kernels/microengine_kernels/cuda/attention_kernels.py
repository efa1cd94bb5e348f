"""The two kernels of paged attention. `attention.py` describes and launches them."""

from typing import NamedTuple

import triton
import triton.language as tl

from .attention_work import (
    ITEMS,
    NUM_COLUMNS,
    PARTS,
    SPLIT_TOKENS,
    SPLITS,
    first_visible,
    owner_of,
)
from .chain import wait_for_inputs
from .softmax import Softmax, empty_softmax, fold, output_of, scores_of, with_piece, with_sinks

_EDGE_STAGES = tl.constexpr(2)  # an edge has few pieces, and a deeper pipeline takes registers
_MERGE_STAGES = tl.constexpr(8)  # the folds must be in order, but the loads can run ahead


class Layer(NamedTuple):
    """The constants that say how a layer's keys are stored and scored."""

    group_size: int  # the query heads that share a KV head
    kv_heads: int
    head_dim: int  # of a value
    rope_dim: int  # if not 0, the cache holds latents: a key is its value and this many more
    padded_dim: int
    padded_rope_dim: int
    query_stride: int  # from a token's queries to the next token's
    slot_stride: int
    block_size: int
    piece_size: int
    segment_size: int
    scale: float
    window: int  # 0 for none
    softcap: float  # 0 for none


class _Tile(NamedTuple):
    """One item's queries, and the keys that it takes."""

    queries: tl.tensor  # [rows, padded head size]
    rope_queries: tl.tensor  # their further dimensions, for latents
    positions: tl.tensor  # [rows]
    head_cache: tl.tensor  # points to the KV head's key in slot 0
    block_table: tl.tensor
    first_key: tl.tensor
    end_key: tl.tensor


@triton.jit
def _with_keys(
    softmax: Softmax, tile: _Tile, start: tl.tensor, LAYER: tl.constexpr, MASKED: tl.constexpr
) -> Softmax:
    """Adds the piece at `start` to a softmax. Unless `MASKED`, every query must see all of it."""
    dims = tl.arange(0, LAYER.padded_dim)[None, :]
    offsets = tl.arange(0, LAYER.piece_size)  # masks compare these constants, to save registers

    # A slot past the end may hold another request's NaN, which a weight of 0 would not cancel.
    readable = tl.full(offsets.shape, True, tl.int1)
    if MASKED:
        readable = offsets < tile.end_key - start
        if LAYER.window:
            readable &= offsets >= tile.first_key - start

    key_positions = start + offsets
    blocks = tl.load(tile.block_table + key_positions // LAYER.block_size, mask=readable, other=0)
    slots = (blocks * LAYER.block_size + key_positions % LAYER.block_size).to(tl.int64)
    entries = tile.head_cache + slots[:, None] * LAYER.slot_stride
    mask = readable[:, None] & (dims < LAYER.head_dim)
    keys = tl.load(entries + dims, mask=mask, other=0.0)
    products = tl.dot(tile.queries, tl.trans(keys), input_precision="ieee")
    if LAYER.rope_dim:
        values = keys
        rope_dims = tl.arange(0, LAYER.padded_rope_dim)[None, :]
        rope_mask = readable[:, None] & (rope_dims < LAYER.rope_dim)
        rope_keys = tl.load(entries + LAYER.head_dim + rope_dims, mask=rope_mask, other=0.0)
        products = tl.dot(tile.rope_queries, tl.trans(rope_keys), products, input_precision="ieee")
    else:
        values = tl.load(entries + LAYER.kv_heads * LAYER.head_dim + dims, mask=mask, other=0.0)

    scores = scores_of(products, LAYER.scale, LAYER.softcap)
    if MASKED:
        query_offsets = tile.positions[:, None] - start
        visible = offsets[None, :] <= query_offsets
        if LAYER.window:
            visible &= offsets[None, :] > query_offsets - LAYER.window
        scores = tl.where(visible, scores, float("-inf"))
    return with_piece(softmax, scores, values)  # type: ignore[no-any-return]


@triton.jit
def _walk(
    earlier: Softmax,
    segment: Softmax,
    tile: _Tile,
    first_piece: tl.tensor,
    end_piece: tl.tensor,
    LAYER: tl.constexpr,
    MASKED: tl.constexpr,
    STAGES: tl.constexpr = None,
) -> tuple[Softmax, Softmax]:
    """Adds pieces to the softmax of their segment, and folds each full one into the earlier ones.

    `STAGES` is the launch's unless it is given.
    """
    for piece in tl.range(first_piece, end_piece, num_stages=STAGES):
        start = piece * LAYER.piece_size
        if start % LAYER.segment_size == 0:
            earlier = fold(earlier, segment)
            segment = empty_softmax(segment.result.shape[0], segment.result.shape[1])
        segment = _with_keys(segment, tile, start, LAYER, MASKED)
    return earlier, segment


@triton.jit
def _attend(
    tile: _Tile,
    first_position: tl.tensor,
    last_position: tl.tensor,
    LAYER: tl.constexpr,
    SHORT: tl.constexpr,
) -> Softmax:
    """Returns the softmax over an item's keys."""
    earlier = empty_softmax(tile.queries.shape[0], tile.queries.shape[1])
    segment = earlier
    first = tile.first_key // LAYER.piece_size
    last_end = tl.cdiv(tile.end_key, LAYER.piece_size)
    if SHORT:  # these wait for memory, so one unbroken pipeline serves them best
        earlier, segment = _walk(earlier, segment, tile, first, last_end, LAYER, True)
    else:  # the pieces that every row sees whole need no masks
        if LAYER.window:
            end = tl.cdiv(first_visible(last_position, LAYER.window), LAYER.piece_size)
            end = tl.minimum(tl.maximum(end, first), last_end)
            earlier, segment = _walk(earlier, segment, tile, first, end, LAYER, True, _EDGE_STAGES)
            first = end
        end = tl.minimum(tl.maximum((first_position + 1) // LAYER.piece_size, first), last_end)
        earlier, segment = _walk(earlier, segment, tile, first, end, LAYER, False)
        earlier, segment = _walk(earlier, segment, tile, end, last_end, LAYER, True, _EDGE_STAGES)
    return fold(earlier, segment)  # type: ignore[no-any-return]


@triton.jit
def _load_queries(
    starts: tl.tensor, row_mask: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + dims, mask=row_mask[:, None] & (dims < WIDTH), other=0.0)


@triton.jit(
    do_not_specialize=["query_start_loc", "seq_lens", "block_tables", "table_stride", "num_seqs"]
)
def attention_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    part_bests: tl.tensor,
    part_totals: tl.tensor,
    part_results: tl.tensor,
    work: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    LAYER: tl.constexpr,
    SHORT_QUERIES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Does some items of one KV head. It writes `out`, or the parts of a sequence that is split."""
    wait_for_inputs(CHAINED)
    GROUP_SIZE: tl.constexpr = LAYER.group_size
    HEADS: tl.constexpr = GROUP_SIZE * LAYER.kv_heads
    HEAD_DIM: tl.constexpr = LAYER.head_dim
    kv_head = tl.program_id(0)
    item = tl.program_id(1)
    while item < tl.load(work + num_seqs * NUM_COLUMNS + ITEMS):
        seq = owner_of(item, work, num_seqs, ITEMS)
        own_work = work + seq * NUM_COLUMNS
        num_splits = tl.load(own_work + SPLITS)
        seq_start = tl.load(query_start_loc + seq)
        num_tokens = tl.load(query_start_loc + seq + 1) - seq_start
        num_cached = tl.load(seq_lens + seq) - num_tokens

        # A prompt's last tiles have the most keys, so they start first.
        index = tl.load(own_work + NUM_COLUMNS + ITEMS) - 1 - item
        split = index % num_splits
        # The sequence's token t has the rows from t * GROUP_SIZE.
        first_row = index // num_splits * TILE_ROWS
        end_row = tl.minimum(first_row + TILE_ROWS, num_tokens * GROUP_SIZE)
        first_position = num_cached + first_row // GROUP_SIZE
        last_position = num_cached + (end_row - 1) // GROUP_SIZE

        first_key = first_visible(first_position, LAYER.window)
        end_key = last_position + 1
        if num_splits > 1:
            segment = first_visible(num_cached, LAYER.window) // LAYER.segment_size + split
            first_key = tl.maximum(first_key, segment * LAYER.segment_size)
            end_key = tl.minimum(end_key, (segment + 1) * LAYER.segment_size)

        rows = first_row + tl.arange(0, TILE_ROWS)
        heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
        starts = queries + (seq_start + rows // GROUP_SIZE).to(tl.int64) * LAYER.query_stride
        starts += heads * (HEAD_DIM + LAYER.rope_dim)
        own = _load_queries(starts, rows < end_row, HEAD_DIM, LAYER.padded_dim)
        turned = own
        if LAYER.rope_dim:
            turned = _load_queries(
                starts + HEAD_DIM, rows < end_row, LAYER.rope_dim, LAYER.padded_rope_dim
            )
        tile = _Tile(
            queries=own.to(cache.dtype.element_ty),
            rope_queries=turned.to(cache.dtype.element_ty),
            # A spare row repeats the last position, so that it sees a key and divides by no 0.
            positions=tl.minimum(num_cached + rows // GROUP_SIZE, last_position),
            head_cache=cache + kv_head * HEAD_DIM,
            block_table=block_tables + seq.to(tl.int64) * table_stride,
            first_key=first_key,
            end_key=end_key,
        )
        softmax = _attend(tile, first_position, last_position, LAYER, SHORT_QUERIES)

        # Finding the rows anew keeps the compiler from holding them in registers through the loops.
        index = tl.load(own_work + NUM_COLUMNS + ITEMS, volatile=True) - 1 - item
        rows = index // num_splits * TILE_ROWS + tl.arange(0, TILE_ROWS)
        heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
        dims = tl.arange(0, LAYER.padded_dim)[None, :]
        mask = (rows[:, None] < end_row) & (dims < HEAD_DIM)
        if num_splits > 1:
            parts = tl.load(own_work + PARTS) + rows // GROUP_SIZE * num_splits + split
            places = parts * HEADS + heads
            tl.store(part_bests + places, softmax.best, mask=rows < end_row)
            tl.store(part_totals + places, softmax.total, mask=rows < end_row)
            tl.store(part_results + places[:, None] * HEAD_DIM + dims, softmax.result, mask=mask)
        else:
            whole = softmax
            if sinks is not None:
                whole = with_sinks(softmax, tl.load(sinks + heads))
            out_heads = (seq_start + rows // GROUP_SIZE).to(tl.int64) * HEADS + heads
            output = output_of(whole).to(out.dtype.element_ty)
            tl.store(out + out_heads[:, None] * HEAD_DIM + dims, output, mask=mask)
        item += tl.num_programs(1)


@triton.jit(do_not_specialize=["query_start_loc", "num_seqs"])
def merge_kernel(
    sinks: tl.tensor,
    out: tl.tensor,
    part_bests: tl.tensor,
    part_totals: tl.tensor,
    part_results: tl.tensor,
    work: tl.tensor,
    query_start_loc: tl.tensor,
    num_seqs: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Folds, in order, the parts of one head of some split tokens."""
    wait_for_inputs(CHAINED)
    head = tl.program_id(0) + tl.arange(0, 1)
    num_heads = tl.num_programs(0)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    num_tokens = tl.load(work + num_seqs * NUM_COLUMNS + SPLIT_TOKENS)
    for index in range(tl.program_id(1), num_tokens, tl.num_programs(1)):
        seq = owner_of(index, work, num_seqs, SPLIT_TOKENS)
        own_work = work + seq * NUM_COLUMNS
        token = index - tl.load(own_work + SPLIT_TOKENS)
        num_splits = tl.load(own_work + SPLITS)
        first_part = tl.load(own_work + PARTS) + token * num_splits

        softmax = empty_softmax(1, PADDED_DIM)
        for part in tl.range(first_part, first_part + num_splits, num_stages=_MERGE_STAGES):
            place = part * num_heads + head
            results = part_results + place[:, None] * HEAD_DIM + dims
            later = Softmax(
                best=tl.load(part_bests + place),
                total=tl.load(part_totals + place),
                result=tl.load(results, mask=dims < HEAD_DIM, other=0.0),
            )
            softmax = fold(softmax, later)
        if sinks is not None:
            softmax = with_sinks(softmax, tl.load(sinks + head))
        out_head = (tl.load(query_start_loc + seq) + token).to(tl.int64) * num_heads + head
        output = output_of(softmax).to(out.dtype.element_ty)
        tl.store(out + out_head[:, None] * HEAD_DIM + dims, output, mask=dims < HEAD_DIM)
