"""Prepares latent attention: normalises, rotates and caches the latents, and rotates the queries.

The attention itself is that of `attention.py`, with one KV head whose key starts with its value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..settings import Norm
from .chain import aligned, launch_options, wait_for_inputs
from .rowwise import store_saturated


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
    queries: tl.tensor,
    latents: tl.tensor,
    rotary: tl.tensor,
    norm: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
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

    heads = tl.arange(0, HEAD_TILE)[:, None]
    # Heads past the end repeat the last one, and are not stored.
    own = queries + (token * HEADS + tl.minimum(heads, HEADS - 1)) * WIDTH + VALUE_DIM
    turned_queries = _rotated(own, rotary + token * ROPE_DIM, ROPE_DIM, ROPE_TILE)
    tl.debug_barrier()  # several threads load each element
    query_mask = (heads < HEADS) & (rope_dims < ROPE_DIM)
    tl.store(own + rope_dims, turned_queries.to(queries.dtype.element_ty), mask=query_mask)


def rope_and_cache_latents(
    queries: Tensor, latents: Tensor, rotary: Tensor, cache: Tensor, norm: Norm, slots: Tensor
) -> None:
    """Writes the latents to their slots, and rotates the `aligned` queries' ends in place."""
    width = cache.shape[-1]
    num_heads = queries.shape[1] // width
    value_dim = len(norm.weight)
    _store_latent_kernel[(len(queries),)](
        queries=queries,
        latents=aligned(latents),
        rotary=rotary,
        norm=aligned(norm.weight),
        cache=cache,
        slots=slots,
        eps=norm.eps,
        HEADS=num_heads,
        HEAD_TILE=triton.next_power_of_2(num_heads),
        VALUE_DIM=value_dim,
        ROPE_DIM=width - value_dim,
        VALUE_TILE=triton.next_power_of_2(value_dim),
        ROPE_TILE=triton.next_power_of_2(width - value_dim),
        CACHE_MAX=torch.finfo(cache.dtype).max,
        **launch_options(),
    )
