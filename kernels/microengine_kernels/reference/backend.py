"""The model's ops in plain torch: right on any device, and the oracle for the kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda import launching_on
from ..formats import Int8Weight, Weight, split_scales
from ..interface import AllReduce, Attender, Batch, Norm, Ops
from .attention import SequenceGroup, attend_group, group_sequences, write_cache

# One thread makes torch's first call of MKL's vector maths. When several make it at once, about
# one process in 100 gets errors of 1e-4.
torch.ones(1, device="cpu").cos()


class DenseMatrix(NamedTuple):
    """A linear layer's weights as one row-major tensor, in their own type or as int8."""

    stored: Tensor  # [channels, inputs]
    scales: Tensor | None  # [channels], if `stored` is int8
    dtype: torch.dtype  # the type that products are computed in
    bias: Tensor | None
    gated: bool

    @property
    def weight(self) -> Tensor:
        """The weights in `dtype`."""
        if self.scales is None:
            return self.stored
        return Int8Weight(self.stored, self.scales, self.dtype).dequantize()


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x = x.float()
    mean_square = x.square().mean(-1, keepdim=True)
    return x * torch.rsqrt(mean_square + norm.eps) * norm.weight


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Applies the rotary embedding, which pairs a head's first half with its second."""
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class ReferenceOps:
    """Implements `Ops` in torch, for one batch.

    Matmuls run in the weights' type and all else in float32. A bare product, such as the logits,
    stays in the weights' type.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    @functools.cached_property
    def _groups(self) -> list[SequenceGroup]:
        return list(group_sequences(self._batch.attention))

    def embed(self, table: DenseMatrix) -> Tensor:
        batch = self._batch
        embeddings = table.stored.index_select(0, batch.token_ids).float()
        if table.scales is not None:
            embeddings *= table.scales.index_select(0, batch.token_ids)[:, None]
        if batch.media_rows.shape[0]:
            embeddings.index_copy_(0, batch.media_rows.long(), batch.media)
        return embeddings

    def rotary(self, frequencies: Tensor, scale: float) -> Tensor:
        angles = self._batch.positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def linear(
        self,
        x: Tensor,
        matrix: DenseMatrix,
        *,
        norm: Norm | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if norm is not None:
            x = _rms_norm(x, norm)

        y = functional.linear(x.to(matrix.dtype), matrix.weight)
        if matrix.bias is not None:
            y = y + matrix.bias
        if matrix.gated:
            gate, up = y.float().chunk(2, dim=-1)
            y = functional.silu(gate) * up

        if add_to is None:
            return y
        return add_to + y

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: Tensor,
        *,
        qk_norm: tuple[Norm, Norm] | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        kv_heads, head_dim = cache.shape[-2:]
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        all_heads = qkv.float().unflatten(1, (-1, head_dim))
        queries, keys, values = all_heads.split([heads, kv_heads, kv_heads], dim=1)

        if qk_norm is not None:
            query_norm, key_norm = qk_norm
            queries = _rms_norm(queries, query_norm)
            keys = _rms_norm(keys, key_norm)
        queries = _rotate(queries, rotary)
        keys = _rotate(keys, rotary)
        write_cache(cache, self._batch.attention.slot_mapping, keys, values)

        positions = self._batch.positions
        attended = queries.new_empty(queries.shape)
        for group in self._groups:
            attended[group.rows] = attend_group(group, queries, positions, cache, window, softcap)
        return attended.flatten(1)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._batch.output_rows)

    def reduce(self, x: Tensor, all_reduce: AllReduce, add_to: Tensor | None = None) -> Tensor:
        if add_to is None:
            return all_reduce(x)
        return add_to + all_reduce(x)


def no_rotation(tokens: int, head_dim: int, device: torch.device) -> Tensor:
    """Returns the rotary embedding that changes nothing: every cosine is 1 and every sine 0."""
    is_cosine = torch.arange(head_dim, device=device) < head_dim // 2
    return is_cosine.float().repeat(tokens, 1)


def attend_without_rotation(
    attention: Callable[..., Tensor],
    qkv: Tensor,
    cache: Tensor,
    head_dim: int,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Runs an attention op on inputs that are already rotated. With the op bound, an `Attender`."""
    rotary = no_rotation(qkv.shape[0], head_dim, qkv.device)
    with launching_on(qkv.device):
        return attention(qkv, rotary, cache, window=window, softcap=softcap)


class ReferenceBackend:
    """Implements `Backend` in torch.

    A layer's cache is `[blocks, block_size, 2, kv_heads, head_dim]`, with keys before values.
    """

    name = "reference"
    exact = False  # torch's matmuls round differently for different shapes

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
    ) -> DenseMatrix:
        parts, scales = split_scales(weights)
        if scales is not None:
            scales = scales.to(self.device)
        if bias is not None:
            bias = bias.float().to(self.device)

        return DenseMatrix(
            stored=torch.cat(parts).to(self.device),
            scales=scales,
            dtype=weights[0].dtype,
            bias=bias,
            gated=gated,
        )

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float16

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        shape = (blocks, block_size, 2, kv_heads, head_dim)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def attender(self, batch: Batch) -> Attender:
        return functools.partial(attend_without_rotation, ReferenceOps(batch).attention)

    def compile(self, forward: Callable[[Ops], Tensor]) -> Callable[[Batch], Tensor]:
        return functools.partial(self._run, forward)

    def _run(self, forward: Callable[[Ops], Tensor], batch: Batch) -> Tensor:
        return forward(ReferenceOps(batch))
