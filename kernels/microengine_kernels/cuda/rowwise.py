"""The Triton kernels that treat each token by itself. All compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Norm


@triton.jit
def _add_norm_kernel(
    stream: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(stream + at, real, other=0.0)
    if delta is not None:
        x += tl.load(delta + at, real, other=0.0).to(tl.float32)
        tl.debug_barrier()  # several threads may load one element
        tl.store(stream + at, x, real)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + columns, real, other=0.0)
    tl.store(out + at, x.to(out.dtype.element_ty), real)


def add_norm(stream: Tensor, delta: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Adds `delta` to the float32 `stream` in place, and returns the sum's norm."""
    rows, width = stream.shape
    out, block = torch.empty_like(stream, dtype=dtype), triton.next_power_of_2(width)
    _add_norm_kernel[(rows,)](
        stream, delta, norm.weight, out, norm.eps, width, block, num_warps=4 + 4 * (block > 2048)
    )
    return out


@triton.jit
def _silu_gate_kernel(
    both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + 2 * row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(
        out + row * WIDTH + columns,
        (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty),
        columns < WIDTH,
    )


def silu_gate(both: Tensor) -> Tensor:
    rows, width = both.shape[0], both.shape[1] // 2
    out = both.new_empty(rows, width)
    _silu_gate_kernel[(rows, triton.cdiv(width, 1024))](both, out, width, 1024)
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
    HALF: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[
        :, None
    ]  # queries, then keys, then values
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    real = (heads < HEADS + 2 * KV_HEADS) & (pairs < HALF)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * (2 * HALF) + pairs
    low, high = (
        tl.load(source, real, other=0.0).to(tl.float32),
        tl.load(source + HALF, real, other=0.0).to(tl.float32),
    )
    x, y = low, high
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, axis=1) / (2 * HALF) + eps)[:, None]
        x *= scale * tl.where(
            heads < HEADS,
            tl.load(query_norm + pairs, pairs < HALF),
            tl.load(key_norm + pairs, pairs < HALF),
        )
        y *= scale * tl.where(
            heads < HEADS,
            tl.load(query_norm + HALF + pairs, pairs < HALF),
            tl.load(key_norm + HALF + pairs, pairs < HALF),
        )
    cos = tl.load(rotary + 2 * token * HALF + pairs, pairs < HALF, other=0.0)
    sin = tl.load(rotary + (2 * token + 1) * HALF + pairs, pairs < HALF, other=0.0)
    low = tl.where(heads < HEADS + KV_HEADS, x * cos - y * sin, low)
    high = tl.where(heads < HEADS + KV_HEADS, y * cos + x * sin, high)

    tl.debug_barrier()  # several threads may load one element
    tl.store(source, low.to(qkv.dtype.element_ty), real & (heads < HEADS))
    tl.store(source + HALF, high.to(qkv.dtype.element_ty), real & (heads < HEADS))
    target = (
        cache
        + (tl.load(slots + token).to(tl.int64) * (2 * KV_HEADS) + heads - HEADS) * (2 * HALF)
        + pairs
    )
    low = tl.clamp(low, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    high = tl.clamp(high, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    tl.store(target, low.to(cache.dtype.element_ty), real & (heads >= HEADS))
    tl.store(target + HALF, high.to(cache.dtype.element_ty), real & (heads >= HEADS))


def rope_and_cache(
    qkv: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, qk_norm: tuple[Norm, Norm] | None
) -> None:
    """Rotates the queries in place, and writes rotated keys and the values to their slots."""
    kv_heads, head_dim = cache.shape[-2:]
    all_heads, block_heads = qkv.shape[1] // head_dim, 8
    norms = (qk_norm[0].weight, qk_norm[1].weight, qk_norm[0].eps) if qk_norm else (None, None, 0.0)
    sizes = all_heads - 2 * kv_heads, kv_heads, head_dim // 2, torch.finfo(cache.dtype).max
    _rope_kernel[(qkv.shape[0], triton.cdiv(all_heads, block_heads))](
        qkv,
        rotary,
        cache,
        slots,
        *norms,
        *sizes,
        block_heads,
        triton.next_power_of_2(head_dim // 2),
    )
