"""Plain torch versions of the model's ops: right on any device, and the oracle for the kernels."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..cuda import launching_on
from ..int8 import dequantize, quantize
from ..interface import Attender, Batch, Norm, Ops, PagedAttention, Total

_GROUP_KEYS = 1 << 16  # gathered at once, which bounds the memory of attention
_GROUP_PAIRS = 1 << 21

# When several threads make torch's first call of MKL's vector maths, about one process in 100 gets errors of 1e-4.
torch.ones(1, device="cpu").cos()


class DenseMatrix(NamedTuple):
    stored: Tensor  # [channels, inputs]
    scales: Tensor | None  # if that is int8
    dtype: torch.dtype
    bias: Tensor | None
    gated: bool

    @property
    def weight(self) -> Tensor:
        return (
            self.stored if self.scales is None else dequantize(self.stored, self.scales, self.dtype)
        )


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class _Group(NamedTuple):
    """Sequences of like query length. Padding repeats a sequence's last query or key, so it reads nothing stale."""

    rows: Tensor  # [seqs, queries], in the batch
    blocks: Tensor  # [seqs, blocks]
    lengths: Tensor  # [seqs, 1]
    most_keys: int


def _groups(paging: PagedAttention) -> Iterator[_Group]:
    """The host and the device sort alike, so the host can cut the device's order with nothing sent or read back."""
    starts, lengths = paging.query_start_loc.long(), paging.seq_lens.long()
    order = (starts.diff() * 2**32 + lengths).argsort(descending=True)
    sizes = sorted(
        zip(paging.query_start_loc_cpu.diff().tolist(), paging.seq_lens_cpu.tolist(), strict=True)
    )[::-1]
    first = 0
    while first < len(sizes) and sizes[first][0]:
        (queries, keys), end = sizes[first], first + 1
        while end < len(sizes) and 2 * sizes[end][0] > queries and 2 * sizes[end][1] > keys:
            gathered = (end + 1 - first) * max(keys, sizes[end][1])
            if gathered > min(_GROUP_KEYS, _GROUP_PAIRS // queries):
                break
            keys, end = max(keys, sizes[end][1]), end + 1
        seqs = order[first:end]
        rows = torch.minimum(
            starts[seqs, None] + torch.arange(queries, device=seqs.device),
            starts[seqs + 1, None] - 1,
        )
        yield _Group(rows, paging.block_tables[seqs].long(), lengths[seqs, None], keys)
        first = end


class ReferenceOps:
    """Only the matmuls run in the weights' dtype. A bare product, such as the logits, stays in it."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    @functools.cached_property
    def _groups(self) -> list[_Group]:
        return list(_groups(self._batch.attention))

    def embed(self, table: DenseMatrix) -> Tensor:
        rows, given = (
            table.stored.index_select(0, self._batch.token_ids).float(),
            self._batch.media_rows,
        )
        if table.scales is not None:
            rows *= table.scales.index_select(0, self._batch.token_ids)[:, None]
        return rows.index_copy_(0, given.long(), self._batch.media) if given.shape[0] else rows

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
            x = _normalize(x, norm)
        y = functional.linear(x.to(matrix.dtype), matrix.weight)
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
        softcap: float | None = None,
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

        attended = q.new_empty(q.shape)
        for group in self._groups:
            at = torch.arange(group.most_keys, device=qkv.device)
            readable = torch.minimum(at, group.lengths - 1)
            gathered = cache[
                group.blocks.gather(1, readable // block_size), readable % block_size
            ].float()
            keys, values = gathered.permute(2, 0, 3, 1, 4)  # [seqs, kv_heads, keys, head_dim]
            queries = (
                q[group.rows].unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4)
            )  # [.., group, queries, ..]
            scores = (queries.flatten(2, 3) * head_dim**-0.5 @ keys.mT).unflatten(
                2, queries.shape[2:4]
            )
            if softcap:
                scores = softcap * (scores / softcap).tanh()
            distance = self._batch.positions[group.rows][:, None, None, :, None] - at
            scores = scores.masked_fill_(
                (distance < 0) | (distance >= (window or group.most_keys)), -torch.inf
            )
            result = (scores.softmax(-1).flatten(2, 3) @ values).view(queries.shape)
            attended[group.rows] = result.permute(0, 3, 1, 2, 4).flatten(2, 3)
        return attended.flatten(1)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._batch.output_rows)

    def reduce(self, x: Tensor, total: Total, add_to: Tensor | None = None) -> Tensor:
        return total(x) if add_to is None else add_to + total(x)


def no_rotation(tokens: int, head_dim: int, device: torch.device) -> Tensor:
    return (torch.arange(head_dim, device=device) < head_dim // 2).float().repeat(tokens, 1)


def attender_of(ops: Any) -> Attender:
    def attend(
        qkv: Tensor, cache: Tensor, head_dim: int, window: int | None, softcap: float | None
    ) -> Tensor:
        rotary = no_rotation(qkv.shape[0], head_dim, qkv.device)
        with launching_on(qkv.device):
            result: Tensor = ops.attention(qkv, rotary, cache, window=window, softcap=softcap)
        return result

    return attend


class ReferenceBackend:
    name = "reference"

    def __init__(self, device: torch.device, int8: bool = False) -> None:
        self.device, self.int8 = device, int8

    def pack(
        self, weights: Sequence[Tensor], bias: Tensor | None = None, *, gated: bool = False
    ) -> DenseMatrix:
        bias = None if bias is None else bias.float().to(self.device)
        stored, scales = torch.cat(list(weights)), None
        if self.int8:
            stored, scales = (each.to(self.device) for each in quantize(stored))
        return DenseMatrix(stored.to(self.device), scales, weights[0].dtype, bias, gated)

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float16

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        return torch.empty(
            blocks, block_size, 2, kv_heads, head_dim, dtype=dtype, device=self.device
        )

    def attender(self, batch: Batch) -> Attender:
        return attender_of(ReferenceOps(batch))

    def compile(self, forward: Callable[[Ops], Tensor]) -> Callable[[Batch], Tensor]:
        return lambda batch: forward(ReferenceOps(batch))
