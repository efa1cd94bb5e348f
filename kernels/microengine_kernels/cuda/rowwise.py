"""The Triton kernels that treat each token by itself. All compute in float32.

A program never holds more than one token, and no tile depends on the batch. So a row's sum has one
order, provided that the pointers are aligned alike in every launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Norm
from .chain import aligned, launch_options, wait_for_inputs

_MAX_NORM_TILE_FOR_FOUR_WARPS = 2048
_COLUMN_TILE = 1024  # columns for each program, where a row has no sum
_ROPE_TILE_HEADS = 8  # heads for each program


@triton.jit(do_not_specialize_on_alignment=["token_ids"])
def _embed_kernel(
    token_ids: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    token_id = tl.load(token_ids + row).to(tl.int64)
    embedding = tl.load(table + token_id * WIDTH + columns, mask=mask).to(tl.float32)
    if scales is not None:
        embedding *= tl.load(scales + token_id)
    tl.store(out + row * WIDTH + columns, embedding, mask=mask)


def embed(token_ids: Tensor, table: Tensor, scales: Tensor | None) -> Tensor:
    """Returns each token's row of the table in float32, times its scale if there are any."""
    num_tokens = token_ids.shape[0]
    width = table.shape[1]
    out = table.new_empty((num_tokens, width), dtype=torch.float32)
    _embed_kernel[(num_tokens, triton.cdiv(width, _COLUMN_TILE))](
        token_ids=token_ids.contiguous(),
        table=table,
        scales=scales,
        out=out,
        WIDTH=width,
        TILE=_COLUMN_TILE,
        **launch_options(),
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _rotary_kernel(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    HALF_DIM: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, TILE)
    mask = pairs < HALF_DIM
    wait_for_inputs(CHAINED)

    position = tl.load(positions + token).to(tl.float32)
    angles = position * tl.load(frequencies + pairs, mask=mask, other=0.0)
    tl.store(out + 2 * token * HALF_DIM + pairs, tl.cos(angles) * scale, mask=mask)
    tl.store(out + (2 * token + 1) * HALF_DIM + pairs, tl.sin(angles) * scale, mask=mask)


def rotary_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """Returns the scaled cosines, and then sines, of each position's angles."""
    num_tokens = positions.shape[0]
    half_dim = frequencies.shape[0]
    out = frequencies.new_empty((num_tokens, 2 * half_dim), dtype=torch.float32)
    _rotary_kernel[(num_tokens,)](
        positions=positions.contiguous(),
        frequencies=aligned(frequencies),
        out=out,
        scale=float(scale),
        HALF_DIM=half_dim,
        TILE=triton.next_power_of_2(half_dim),
        **launch_options(),
    )
    return out


@triton.jit
def _add_norm_kernel(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    offsets = row * WIDTH + columns
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)
    weights = tl.load(weight + columns, mask=mask, other=0.0)

    x = tl.load(residual + offsets, mask=mask, other=0.0)
    if delta is not None:
        x += tl.load(delta + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.debug_barrier()  # several threads may load one element
        tl.store(residual + offsets, x, mask=mask)

    inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= inverse_rms * weights
    tl.store(out + offsets, x.to(out.dtype.element_ty), mask=mask)


def add_norm(residual: Tensor, delta: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Adds `delta` to the float32 `residual` stream in place, and returns the sum's RMS norm.

    The stream must be `aligned`.
    """
    if delta is not None:
        delta = aligned(delta)
    num_rows, width = residual.shape
    tile = triton.next_power_of_2(width)
    out = torch.empty_like(residual, dtype=dtype)
    _add_norm_kernel[(num_rows,)](
        residual=residual,
        delta=delta,
        weight=aligned(norm.weight),
        out=out,
        eps=norm.eps,
        WIDTH=width,
        TILE=tile,
        num_warps=4 if tile <= _MAX_NORM_TILE_FOR_FOUR_WARPS else 8,
        **launch_options(),
    )
    return out


@triton.jit
def _silu_gate_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    gate = tl.load(gate_up + 2 * row * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    result = gate * tl.sigmoid(gate) * up
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), mask=mask)


def silu_gate(gate_up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`, for rows that hold `gate` and `up` side by side."""
    num_rows = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    grid = (num_rows, triton.cdiv(width, _COLUMN_TILE))
    _silu_gate_kernel[grid](
        gate_up=gate_up, out=out, WIDTH=width, TILE=_COLUMN_TILE, **launch_options()
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rope_kernel(
    qkv: tl.tensor,
    rotary: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    CACHE_MAX: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Handles a few of one token's heads, which are numbered queries first, then keys, then values.

    The rotation pairs each element of a head's low half with the same one of its high half.
    """
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    HEAD_DIM: tl.constexpr = 2 * HALF_DIM
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    pairs = tl.arange(0, TILE_PAIRS)[None, :]
    is_query = heads < HEADS
    is_query_or_key = heads < HEADS + KV_HEADS
    pair_mask = pairs < HALF_DIM
    mask = (heads < ALL_HEADS) & pair_mask
    wait_for_inputs(CHAINED)

    source = qkv + (token * ALL_HEADS + heads) * HEAD_DIM + pairs
    low = tl.load(source, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(source + HALF_DIM, mask=mask, other=0.0).to(tl.float32)

    # Normalise and rotate every head, but keep the result only for queries and keys.
    x = low
    y = high
    if query_norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x + y * y, axis=1) / HEAD_DIM + eps)[:, None]
        query_weight = tl.load(query_norm + pairs, mask=pair_mask)
        key_weight = tl.load(key_norm + pairs, mask=pair_mask)
        x *= inverse_rms * tl.where(is_query, query_weight, key_weight)
        query_weight = tl.load(query_norm + HALF_DIM + pairs, mask=pair_mask)
        key_weight = tl.load(key_norm + HALF_DIM + pairs, mask=pair_mask)
        y *= inverse_rms * tl.where(is_query, query_weight, key_weight)
    cos = tl.load(rotary + 2 * token * HALF_DIM + pairs, mask=pair_mask, other=0.0)
    sin = tl.load(rotary + (2 * token + 1) * HALF_DIM + pairs, mask=pair_mask, other=0.0)
    low = tl.where(is_query_or_key, x * cos - y * sin, low)
    high = tl.where(is_query_or_key, y * cos + x * sin, high)

    # Queries go back where they came from.
    tl.debug_barrier()  # several threads may load one element
    tl.store(source, low.to(qkv.dtype.element_ty), mask=mask & is_query)
    tl.store(source + HALF_DIM, high.to(qkv.dtype.element_ty), mask=mask & is_query)

    # Keys and values go to the cache.
    slot = tl.load(slots + token).to(tl.int64)
    target = cache + (slot * (2 * KV_HEADS) + heads - HEADS) * HEAD_DIM + pairs
    cache_mask = mask & (heads >= HEADS)
    low = tl.clamp(low, -CACHE_MAX, CACHE_MAX, propagate_nan=tl.PropagateNan.ALL)
    high = tl.clamp(high, -CACHE_MAX, CACHE_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(target, low.to(cache.dtype.element_ty), mask=cache_mask)
    tl.store(target + HALF_DIM, high.to(cache.dtype.element_ty), mask=cache_mask)


def rope_and_cache(
    qkv: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, qk_norm: tuple[Norm, Norm] | None
) -> None:
    """Rotates the queries in place, and writes the rotated keys and the values to their slots.

    `qkv` must be `aligned`.
    """
    kv_heads, head_dim = cache.shape[-2:]
    all_heads = qkv.shape[1] // head_dim

    query_weight = None
    key_weight = None
    eps = 0.0
    if qk_norm is not None:
        query_norm, key_norm = qk_norm
        query_weight = aligned(query_norm.weight)
        key_weight = aligned(key_norm.weight)
        eps = query_norm.eps

    grid = (qkv.shape[0], triton.cdiv(all_heads, _ROPE_TILE_HEADS))
    _rope_kernel[grid](
        qkv=qkv,
        rotary=aligned(rotary),
        cache=cache,
        slots=slots,
        query_norm=query_weight,
        key_norm=key_weight,
        eps=eps,
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HALF_DIM=head_dim // 2,
        CACHE_MAX=torch.finfo(cache.dtype).max,
        TILE_HEADS=_ROPE_TILE_HEADS,
        TILE_PAIRS=triton.next_power_of_2(head_dim // 2),
        **launch_options(),
    )
