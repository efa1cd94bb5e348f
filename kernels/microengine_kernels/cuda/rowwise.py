"""The Triton kernels that treat each token by itself. All compute in float32.

A program never holds more than one token, and no tile depends on the batch. So a row's sum has one
order, provided that the pointers are aligned alike in every launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..settings import HeadNorms, Norm, QueryScaling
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


@triton.jit(do_not_specialize=["positions", "num_tokens"])
def _rotary_kernel(
    positions: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    scale: tl.tensor,
    HALF_DIM: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, TILE)
    mask = pairs < HALF_DIM
    wait_for_inputs(CHAINED)

    if axes is None:
        position = tl.load(positions + token).to(tl.float32)
    else:
        position = tl.load(
            positions + tl.load(axes + pairs, mask=mask, other=0) * num_tokens + token
        )
    angles = position * tl.load(frequencies + pairs, mask=mask, other=0.0)
    tl.store(out + 2 * token * HALF_DIM + pairs, tl.cos(angles) * scale, mask=mask)
    tl.store(out + (2 * token + 1) * HALF_DIM + pairs, tl.sin(angles) * scale, mask=mask)


def rotary_table(
    positions: Tensor, frequencies: Tensor, scale: float, axes: Tensor | None
) -> Tensor:
    """Returns the scaled cosines, and then sines, of each position's angles.

    With `axes`, `positions` has a row for each axis, and each frequency follows one of them.
    """
    num_tokens = positions.shape[-1]
    half_dim = frequencies.shape[0]
    out = frequencies.new_empty((num_tokens, 2 * half_dim), dtype=torch.float32)
    _rotary_kernel[(num_tokens,)](
        positions=positions.contiguous(),
        frequencies=aligned(frequencies),
        axes=axes,
        out=out,
        num_tokens=num_tokens,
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
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    offsets = row * WIDTH + columns
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)
    weights = tl.load(weight + row % GROUPS * WIDTH + columns, mask=mask, other=0.0)

    x = tl.load(residual + offsets, mask=mask, other=0.0).to(tl.float32)
    if delta is not None:
        x += tl.load(delta + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.debug_barrier()  # several threads may load one element
        tl.store(residual + offsets, x, mask=mask)

    inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= inverse_rms * weights
    tl.store(out + offsets, x.to(out.dtype.element_ty), mask=mask)


def add_norm(
    residual: Tensor, delta: Tensor | None, norm: Norm, dtype: torch.dtype, groups: int = 1
) -> Tensor:
    """Adds `delta` to the float32 `residual` stream in place, and returns the sum's RMS norm.

    The stream must be `aligned`. With no `delta`, it may have any type.
    """
    if delta is not None:
        delta = aligned(delta)
    num_rows, width = len(residual) * groups, residual.shape[1] // groups
    tile = triton.next_power_of_2(width)
    out = torch.empty_like(residual, dtype=dtype)
    _add_norm_kernel[(num_rows,)](
        residual=residual,
        delta=delta,
        weight=aligned(norm.weight),
        out=out,
        eps=norm.eps,
        GROUPS=groups,
        WIDTH=width,
        TILE=tile,
        num_warps=4 if tile <= _MAX_NORM_TILE_FOR_FOUR_WARPS else 8,
        **launch_options(),
    )
    return out


@triton.jit
def _norm_columns_kernel(
    rows: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    places = rows + tl.program_id(0).to(tl.int64) * STRIDE + FIRST + columns
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    x = tl.load(places, mask=mask, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= inverse_rms * tl.load(weight + columns, mask=mask, other=0.0)
    tl.debug_barrier()  # several threads may load one element
    tl.store(places, x.to(rows.dtype.element_ty), mask=mask)


def _norm_columns(rows: Tensor, first: int, norm: Norm) -> None:
    """Applies an RMS norm in place, to as many columns from `first` on as it has weights."""
    width = len(norm.weight)
    tile = triton.next_power_of_2(width)
    _norm_columns_kernel[(len(rows),)](
        rows=rows,
        weight=aligned(norm.weight),
        eps=norm.eps,
        STRIDE=rows.shape[1],
        FIRST=first,
        WIDTH=width,
        TILE=tile,
        num_warps=4 if tile <= _MAX_NORM_TILE_FOR_FOUR_WARPS else 8,
        **launch_options(),
    )


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _rope_kernel(
    qkv: tl.tensor,
    rotary: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    TURNING_PAIRS: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    SCALING: tl.constexpr,
    CACHE_MAX: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Handles a few of one token's heads, which are numbered queries first, then keys, then values.

    A head is taken as pairs of a low and a high element. The pairs that turn come from the two
    halves of the head's start, and the others from the two halves of the rest.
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

    turns = pairs < TURNING_PAIRS
    if TURNING_PAIRS == HALF_DIM:
        lows = pairs
        highs = pairs + HALF_DIM
    else:
        lows = tl.where(turns, pairs, pairs + TURNING_PAIRS)
        highs = tl.where(turns, pairs + TURNING_PAIRS, pairs + HALF_DIM)
    source = qkv + (token * ALL_HEADS + heads) * HEAD_DIM
    low = tl.load(source + lows, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(source + highs, mask=mask, other=0.0).to(tl.float32)

    # Normalise and rotate every head, but keep the result only for queries and keys.
    x = low
    y = high
    if query_norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x + y * y, axis=1) / HEAD_DIM + eps)[:, None]
        query_weight = tl.load(query_norm + lows, mask=pair_mask)
        key_weight = tl.load(key_norm + lows, mask=pair_mask)
        x *= inverse_rms * tl.where(is_query, query_weight, key_weight)
        query_weight = tl.load(query_norm + highs, mask=pair_mask)
        key_weight = tl.load(key_norm + highs, mask=pair_mask)
        y *= inverse_rms * tl.where(is_query, query_weight, key_weight)
        if NORM_VALUES:
            low *= inverse_rms
            high *= inverse_rms
    cos = tl.load(rotary + 2 * token * TURNING_PAIRS + pairs, mask=turns, other=1.0)
    sin = tl.load(rotary + (2 * token + 1) * TURNING_PAIRS + pairs, mask=turns, other=0.0)
    low = tl.where(is_query_or_key, x * cos - y * sin, low)
    high = tl.where(is_query_or_key, y * cos + x * sin, high)

    if SCALING.beta != 0:
        periods = tl.load(positions + token) // SCALING.period
        factor = tl.log((1 + periods).to(tl.float32)) * SCALING.beta + 1
        low = tl.where(is_query, low * factor, low)
        high = tl.where(is_query, high * factor, high)

    # Queries go back where they came from.
    tl.debug_barrier()  # several threads may load one element
    tl.store(source + lows, low.to(qkv.dtype.element_ty), mask=mask & is_query)
    tl.store(source + highs, high.to(qkv.dtype.element_ty), mask=mask & is_query)

    # Keys and values go to the cache.
    slot = tl.load(slots + token).to(tl.int64)
    target = cache + (slot * (2 * KV_HEADS) + heads - HEADS) * HEAD_DIM
    cache_mask = mask & (heads >= HEADS)
    store_saturated(target + lows, low, cache_mask, CACHE_MAX)
    store_saturated(target + highs, high, cache_mask, CACHE_MAX)


@triton.jit
def store_saturated(to: tl.tensor, x: tl.tensor, mask: tl.tensor, LARGEST: tl.constexpr) -> None:
    x = tl.clamp(x, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    tl.store(to, x.to(to.dtype.element_ty), mask=mask)


def rope_and_cache(
    qkv: Tensor,
    rotary: Tensor,
    cache: Tensor,
    slots: Tensor,
    norms: HeadNorms | None,
    positions: Tensor,
    scaling: QueryScaling,
) -> None:
    """Rotates the queries in place, and writes the rotated keys and the values to their slots.

    `qkv` must be `aligned`.
    """
    kv_heads, head_dim = cache.shape[-2:]
    all_heads = qkv.shape[1] // head_dim

    query_weight = None
    key_weight = None
    eps = 0.0
    if norms is not None and norms.across_heads:  # a program below sees only a few heads
        _norm_columns(qkv, 0, norms.query)
        _norm_columns(qkv, len(norms.query.weight), norms.key)
    elif norms is not None:
        query_weight = aligned(norms.query.weight)
        key_weight = aligned(norms.key.weight)
        eps = norms.query.eps

    grid = (qkv.shape[0], triton.cdiv(all_heads, _ROPE_TILE_HEADS))
    _rope_kernel[grid](
        qkv=qkv,
        rotary=aligned(rotary),
        cache=cache,
        slots=slots,
        positions=positions.contiguous() if scaling.beta else None,
        query_norm=query_weight,
        key_norm=key_weight,
        eps=eps,
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HALF_DIM=head_dim // 2,
        TURNING_PAIRS=rotary.shape[1] // 2,
        NORM_VALUES=norms is not None and norms.values,
        SCALING=scaling,
        CACHE_MAX=torch.finfo(cache.dtype).max,
        TILE_HEADS=_ROPE_TILE_HEADS,
        TILE_PAIRS=triton.next_power_of_2(head_dim // 2),
        **launch_options(),
    )
