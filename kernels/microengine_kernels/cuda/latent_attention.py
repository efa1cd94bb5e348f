"""Attention from many heads to one cached latent for each token, which is both key and value.

A program takes some heads of one token, in a tile that never changes. So nothing depends on the
batch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Batch
from ..settings import Norm
from .chain import aligned, launch_options, wait_for_inputs
from .rowwise import store_saturated
from .softmax import empty_softmax, fold, output_of, softmax_of

_MIN_SIDE = 16  # the least that `tl.dot` takes
_TILE_HEADS = 16


@triton.jit
def _rotated(
    part: tl.tensor, rotary: tl.tensor, ROPE_DIM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Loads and rotates `[rows, ROPE_DIM]` values, given a column of pointers to their starts."""
    HALF: tl.constexpr = ROPE_DIM // 2
    dims = tl.arange(0, TILE)[None, :]
    mask = dims < ROPE_DIM
    own = tl.load(part + dims, mask=mask, other=0.0).to(tl.float32)
    partner = tl.load(part + (dims + HALF) % ROPE_DIM, mask=mask, other=0.0).to(tl.float32)
    cos = tl.load(rotary + dims % HALF)
    sin = tl.load(rotary + HALF + dims % HALF)
    return own * cos + tl.where(dims < HALF, -partner, partner) * sin


@triton.jit(do_not_specialize=["slots"])
def _store_latent_kernel(
    latents: tl.tensor,
    rotary: tl.tensor,
    norm: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    VALUE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    CACHE_MAX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = VALUE_DIM + ROPE_DIM
    token = tl.program_id(0).to(tl.int64)
    wait_for_inputs(CHAINED)
    source = latents + token * WIDTH
    target = cache + tl.load(slots + token).to(tl.int64) * WIDTH

    dims = tl.arange(0, VALUE_TILE)
    mask = dims < VALUE_DIM
    value = tl.load(source + dims, mask=mask, other=0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / VALUE_DIM + eps) * tl.load(norm + dims, mask=mask)
    store_saturated(target + dims, value, mask, CACHE_MAX)

    rope_dims = tl.arange(0, ROPE_TILE)[None, :]
    turned = _rotated(source + VALUE_DIM, rotary + token * ROPE_DIM, ROPE_DIM, ROPE_TILE)
    store_saturated(target + VALUE_DIM + rope_dims, turned, rope_dims < ROPE_DIM, CACHE_MAX)


@triton.jit(do_not_specialize=["positions", "seq_indices", "block_tables", "table_stride"])
def _latent_attention_kernel(
    queries: tl.tensor,
    rotary: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    seq_indices: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PIECE_SIZE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`SCALE` turns a product into a power of 2."""
    WIDTH: tl.constexpr = VALUE_DIM + ROPE_DIM
    HEAD_TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token = (tl.program_id(0) // HEAD_TILES).to(tl.int64)
    heads = tl.program_id(0) % HEAD_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dims = tl.arange(0, VALUE_TILE)[None, :]
    rope_dims = tl.arange(0, ROPE_TILE)[None, :]
    wait_for_inputs(CHAINED)

    # Heads past the end repeat the last one, and are not stored.
    own = queries + (token * HEADS + tl.minimum(heads, HEADS - 1)) * WIDTH
    still = tl.load(own + dims, mask=dims < VALUE_DIM, other=0.0).to(cache.dtype.element_ty)
    turned = _rotated(own + VALUE_DIM, rotary + token * ROPE_DIM, ROPE_DIM, ROPE_TILE)
    turned = turned.to(cache.dtype.element_ty)

    num_keys = tl.load(positions + token) + 1
    table = block_tables + tl.load(seq_indices + token).to(tl.int64) * table_stride
    softmax = empty_softmax(TILE_HEADS, VALUE_TILE)
    for first in range(0, num_keys, PIECE_SIZE):
        keys = first + tl.arange(0, PIECE_SIZE)
        visible = keys < num_keys
        blocks = tl.load(table + keys // BLOCK_SIZE, mask=visible, other=0).to(tl.int64)
        entries = cache + (blocks * BLOCK_SIZE + keys % BLOCK_SIZE)[:, None] * WIDTH
        values = tl.load(entries + dims, mask=visible[:, None] & (dims < VALUE_DIM), other=0.0)
        rope_mask = visible[:, None] & (rope_dims < ROPE_DIM)
        rope_keys = tl.load(entries + VALUE_DIM + rope_dims, mask=rope_mask, other=0.0)

        products = tl.dot(still, tl.trans(values), input_precision="ieee")
        products = tl.dot(turned, tl.trans(rope_keys), products, input_precision="ieee")
        scores = tl.where(visible[None, :], products * SCALE, float("-inf"))
        softmax = fold(softmax, softmax_of(scores, values))

    output = output_of(softmax).to(out.dtype.element_ty)
    mask = (heads < HEADS) & (dims < VALUE_DIM)
    tl.store(out + (token * HEADS + heads) * VALUE_DIM + dims, output, mask=mask)


def attend_to_latents(
    queries: Tensor,
    latents: Tensor,
    rotary: Tensor,
    cache: Tensor,
    norm: Norm,
    scale: float,
    batch: Batch,
) -> Tensor:
    """Writes the step's latents to the cache, and attends over it."""
    paging = batch.attention
    num_tokens = queries.shape[0]
    _, block_size, width = cache.shape
    num_heads = queries.shape[1] // width
    value_dim = len(norm.weight)
    rope_dim = width - value_dim
    shared = {
        "rotary": rotary,
        "cache": cache,
        "VALUE_DIM": value_dim,
        "ROPE_DIM": rope_dim,
        "VALUE_TILE": max(_MIN_SIDE, triton.next_power_of_2(value_dim)),
        "ROPE_TILE": max(_MIN_SIDE, triton.next_power_of_2(rope_dim)),
        **launch_options(),
    }
    _store_latent_kernel[(num_tokens,)](
        latents=aligned(latents),
        norm=aligned(norm.weight),
        slots=paging.slot_mapping,
        eps=norm.eps,
        CACHE_MAX=torch.finfo(cache.dtype).max,
        **shared,
    )

    out = queries.new_empty(num_tokens, num_heads * value_dim)
    is_float32 = cache.dtype == torch.float32  # which takes twice the shared memory
    _latent_attention_kernel[(num_tokens * triton.cdiv(num_heads, _TILE_HEADS),)](
        queries=aligned(queries),
        out=out,
        positions=batch.positions,
        seq_indices=paging.seq_indices,
        block_tables=paging.block_tables,
        table_stride=paging.block_tables.stride(0),
        SCALE=scale * math.log2(math.e),
        HEADS=num_heads,
        BLOCK_SIZE=block_size,
        PIECE_SIZE=16 if is_float32 else 32,
        TILE_HEADS=_TILE_HEADS,
        num_warps=8,
        num_stages=1 if is_float32 else 2,
        **shared,
    )
    return out
