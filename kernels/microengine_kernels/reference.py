"""Plain torch versions of the model's ops: right on any device, and the oracle for the kernels."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .backend import Batch, Norm, Ops


class _Matrix(NamedTuple):
    weight: Tensor  # [channels, inputs]
    bias: Tensor | None
    gated: bool


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class _ReferenceOps:
    """Only the matmuls run in the weights' dtype. A bare product, such as the logits, stays in it."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def embed(self, table: _Matrix) -> Tensor:
        return table.weight.index_select(0, self._batch.token_ids).float()

    def rotary(self, frequencies: Tensor, scale: float) -> Tensor:
        angles = self._batch.positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def linear(self, x: Tensor, matrix: _Matrix, *, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        if norm is not None:
            x = _normalize(x, norm)
        y = functional.linear(x.to(matrix.weight.dtype), matrix.weight)
        if matrix.bias is not None:
            y = y + matrix.bias
        if matrix.gated:
            gate, up = y.float().chunk(2, dim=-1)
            y = functional.silu(gate) * up
        return y if add_to is None else add_to + y

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: Tensor,  # [blocks, block_size, 2, kv_heads, head_dim]
        *,
        qk_norm: tuple[Norm, Norm] | None = None,
        window: int | None = None,
    ) -> Tensor:
        paging = self._batch.attention
        _, block_size, _, kv_heads, head_dim = cache.shape
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        q, k, v = qkv.float().unflatten(1, (-1, head_dim)).split([heads, kv_heads, kv_heads], dim=1)
        if qk_norm is not None:
            q, k = _normalize(q, qk_norm[0]), _normalize(k, qk_norm[1])
        q, k = _rotate(q, rotary), _rotate(k, rotary)
        largest = torch.finfo(cache.dtype).max
        entries = torch.stack([k, v], dim=1).clamp(-largest, largest).to(cache.dtype)
        cache.flatten(0, 1).index_copy_(0, paging.slot_mapping.long(), entries)

        attended = []
        spans = pairwise(paging.query_start_loc_cpu.tolist())
        for seq, ((start, end), length) in enumerate(zip(spans, paging.seq_lens_cpu.tolist(), strict=True)):
            blocks = paging.block_tables[seq, : -(-length // block_size)]
            keys, values = cache.index_select(0, blocks).flatten(0, 1)[:length].float().permute(1, 2, 0, 3)
            distance = self._batch.positions[start:end, None] - torch.arange(length, device=qkv.device)
            visible = (distance >= 0) & (distance < (window or length))
            result = functional.scaled_dot_product_attention(
                q[start:end].transpose(0, 1)[None], keys[None], values[None], visible, enable_gqa=True
            )
            attended.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(attended)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._batch.output_rows)


class ReferenceBackend:
    name = "reference"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pack(self, weights: Sequence[Tensor], bias: Tensor | None = None, *, gated: bool = False) -> _Matrix:
        bias = None if bias is None else bias.float().to(self.device)
        return _Matrix(torch.cat(list(weights)).to(self.device), bias, gated)

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float16

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(blocks, block_size, 2, kv_heads, head_dim, dtype=dtype, device=self.device)

    def compile(self, forward: Callable[[Ops], Tensor]) -> Callable[[Batch], Tensor]:
        return lambda batch: forward(_ReferenceOps(batch))
