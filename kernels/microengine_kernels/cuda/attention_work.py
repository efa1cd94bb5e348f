"""Lists attention's work on the device, so that a graph can replay it for contexts of any length.

An item of work is a tile of rows. If its sequence is split, it is one segment of a tile's keys.
The list is a table with a row for each sequence, and a last row that holds the totals.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .chain import wait_for_inputs

# The table's columns. The first three count what the sequences before this one have.
ITEMS = tl.constexpr(0)
SPLIT_TOKENS = tl.constexpr(1)
PARTS = tl.constexpr(2)  # one for each token and segment of a split sequence
SPLITS = tl.constexpr(3)  # the sequence's segments if it is split, and else 1
NUM_COLUMNS = tl.constexpr(4)

_SEQS = tl.constexpr(256)  # that are read at a time
_MOST_SPLIT_TOKENS = tl.constexpr(64)  # a longer chunk has enough tiles, and too many parts


class _Sizes(NamedTuple):
    tokens: tl.tensor
    tiles: tl.tensor
    segments: tl.tensor


@triton.jit
def first_visible(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Returns the first key that a query sees. A `WINDOW` of 0 means none."""
    return tl.maximum(position - WINDOW + 1, 0) if WINDOW else tl.zeros_like(position)


@triton.jit
def owner_of(
    index: tl.tensor, work: tl.tensor, num_seqs: tl.tensor, COLUMN: tl.constexpr
) -> tl.tensor:
    """Returns the sequence that has this item, or this split token."""
    seq = -1
    for first in range(0, num_seqs, _SEQS):
        seqs = first + tl.arange(0, _SEQS)
        before = tl.load(work + seqs * NUM_COLUMNS + COLUMN, mask=seqs < num_seqs, other=index + 1)
        seq += tl.sum((before <= index).to(tl.int32))
    return seq


@triton.jit
def _sizes_of(
    seqs: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_seqs: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> _Sizes:
    exists = seqs < num_seqs
    tokens = tl.load(query_start_loc + seqs + 1, mask=exists, other=0)
    tokens -= tl.load(query_start_loc + seqs, mask=exists, other=0)
    lengths = tl.load(seq_lens + seqs, mask=exists, other=0)
    first_segments = first_visible(lengths - tokens, WINDOW) // SEGMENT_SIZE
    return _Sizes(
        tokens=tokens,
        tiles=tl.cdiv(tokens * GROUP_SIZE, TILE_ROWS),
        segments=tl.cdiv(lengths, SEGMENT_SIZE) - first_segments,
    )


@triton.jit
def _store_counts(
    column: tl.tensor, counts: tl.tensor, before: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Stores each sequence's count of what precedes it, and returns the count after them all."""
    tl.store(column, before + tl.cumsum(counts) - counts, mask=mask)
    return before + tl.sum(counts)


@triton.jit(do_not_specialize=["query_start_loc", "seq_lens", "num_seqs", "enough", "most_parts"])
def list_work_kernel(
    work: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    num_seqs: tl.tensor,
    enough: tl.tensor,
    most_parts: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Splits a sequence whose tiles would outlast an even share of the work.

    `enough` items fill the GPU, and the buffers have room for `most_parts`.
    """
    wait_for_inputs(CHAINED)
    all_segments = 0
    for first in range(0, num_seqs, _SEQS):
        seqs = first + tl.arange(0, _SEQS)
        sizes = _sizes_of(
            seqs, query_start_loc, seq_lens, num_seqs, GROUP_SIZE, TILE_ROWS, SEGMENT_SIZE, WINDOW
        )
        all_segments += tl.sum(sizes.tiles * sizes.segments)
    even_share = tl.maximum(all_segments // enough, 1)

    num_items = 0
    num_tokens = 0
    num_parts = 0
    for first in range(0, num_seqs + 1, _SEQS):
        seqs = first + tl.arange(0, _SEQS)
        sizes = _sizes_of(
            seqs, query_start_loc, seq_lens, num_seqs, GROUP_SIZE, TILE_ROWS, SEGMENT_SIZE, WINDOW
        )
        parts = sizes.tokens * sizes.segments
        is_split = (sizes.segments > even_share) & (sizes.tokens <= _MOST_SPLIT_TOKENS)
        is_split &= parts <= most_parts
        is_split &= num_parts + tl.cumsum(parts * is_split) <= most_parts
        splits = tl.where(is_split, sizes.segments, 1)

        row = work + seqs * NUM_COLUMNS
        mask = seqs <= num_seqs
        tl.store(row + SPLITS, splits, mask=mask)
        num_items = _store_counts(row + ITEMS, sizes.tiles * splits, num_items, mask)
        num_tokens = _store_counts(row + SPLIT_TOKENS, sizes.tokens * is_split, num_tokens, mask)
        num_parts = _store_counts(row + PARTS, parts * is_split, num_parts, mask)
