"""The model's ops on CUDA, for one batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import AllReduce, Batch, Loras, PagedAttention, pages_of
from ..reference.backend import ReferenceOps, side_by_side
from ..reference.matrices import RowMatrix
from ..settings import (
    PLAIN_SCORING,
    SILU,
    Convolution,
    DeltaNet,
    Gate,
    HeadNorms,
    Indexer,
    Norm,
    Routing,
    Scoring,
)
from . import linear, stack, streams
from .attention import OutputPaging, StepAttention
from .chain import aligned
from .convolution import convolve
from .delta_net import run_delta_net
from .experts import mix_experts
from .indexed_attention import attend_to_chosen
from .latent_attention import rope_and_cache_latents
from .loras import TritonPartLoras
from .pointwise import Change, apply_gates, change_values, join_halves
from .rowwise import add_norm, embed, rope_and_cache, rotary_table
from .tile_table import TileTable
from .tiles import Shape


@dataclass
class _Residual:
    """The float32 residual stream, and a term that has yet to be added to it.

    The addition waits so that the next norm's kernel can do it on the way.
    """

    stream: Tensor
    delta: Tensor | None = None


_Activation = Tensor | _Residual


@dataclass
class _Normalized:
    """The latest norm that a matmul asked for. A layer's other matmuls often want it too."""

    source: _Activation
    norm: Norm
    result: Tensor


def as_tensor(x: _Activation) -> Tensor:
    """Returns the value of `x`, first doing any addition that is waiting."""
    if not isinstance(x, _Residual):
        return x
    if x.delta is not None:
        x.stream = x.stream + x.delta
        x.delta = None
    return x.stream


def value_of(x: object) -> object:
    """Returns a copy of an activation as a plain tensor, and anything else as it is."""
    if isinstance(x, _Residual):
        return x.stream.clone() if x.delta is None else x.stream + x.delta
    return x.clone() if isinstance(x, Tensor) else x


def settled(x: object) -> object:
    """Returns an activation as a plain tensor, and anything else as it is."""
    return as_tensor(x) if isinstance(x, _Residual) else x


def _add_later(residual: _Activation | None, delta: Tensor) -> _Activation:
    """Returns `residual + delta` with the addition left waiting, or else just `delta`."""
    if residual is None:
        return delta
    return _Residual(stream=aligned(as_tensor(residual).float()), delta=delta)


def _rms_norm(x: _Activation, norm: Norm, dtype: torch.dtype, groups: int = 1) -> Tensor:
    """Returns the norm of `x`. The same kernel does any addition that is waiting."""
    if not isinstance(x, _Residual):
        return add_norm(aligned(x), None, norm, dtype, groups)
    normalized = add_norm(x.stream, x.delta, norm, dtype, groups)
    x.delta = None
    return normalized


def _vendor_linear(x: Tensor, matrix: RowMatrix, gate: Gate, terms: Tensor | None) -> Tensor:
    bias = None if matrix.bias is None else matrix.bias.to(x.dtype)
    y = functional.linear(x, matrix.stored, bias)
    if terms is not None:
        y += terms
    if matrix.gated:
        return join_halves(y, gate)
    return y


class TritonOps:
    """Implements `Ops`. With no `tiles`, the plain matmuls are those of cuBLAS.

    `tile_rows` makes attention and stacks take the tiles for so many rows, whatever the batch.
    """

    def __init__(
        self,
        batch: Batch,
        references: ReferenceOps,
        tiles: TileTable | None,
        tile_rows: int | None,
        loras: Loras | None,
    ) -> None:
        self._batch = batch
        self._tiles = tiles
        self._tile_rows = tile_rows
        self._loras = loras
        self._copies = references  # for the ops that only move values
        self._attention = StepAttention(batch.attention, tile_rows == stack.TILE_HEIGHTS[0])
        self._latest: _Normalized | None = None
        self._expert_counts: dict[int, Tensor] = {}  # by the number of experts

    @functools.cached_property
    def _output_attention(self) -> StepAttention:
        return StepAttention(cast(PagedAttention, OutputPaging(self._batch)))

    def embed(self, table: list[RowMatrix]) -> Tensor:
        (whole,) = table
        if whole.blocks:
            return self._copies.embed(table)
        rows = embed(self._batch.token_ids, whole.stored, whole.scales)
        return self._copies.with_own_embeddings(rows, table)

    def place_media(self, x: _Activation, part: int) -> _Activation:
        if self._batch.media_rows.shape[0] == 0:
            return x
        self._latest = None
        return self._copies.place_media(as_tensor(x), part)

    def rotary(self, frequencies: Tensor, scale: float, axes: Tensor | None = None) -> Tensor:
        positions = self._batch.positions if axes is None else self._batch.rope_positions
        return rotary_table(positions, frequencies, scale, axes)

    def linear(
        self,
        x: _Activation,
        matrix: list[RowMatrix],
        *,
        norm: Norm | None = None,
        add_to: _Activation | None = None,
        gate: Gate = SILU,
    ) -> _Activation:
        first = matrix[0]
        is_plain = len(matrix) == 1 and not first.gated and not first.is_quantized
        if self._tiles and add_to is not None and is_plain:  # this matmul adds the residual itself
            x = self._input(x, norm, first.dtype)
            tile = self._tiles.tile(Shape.of(first), num_tokens=len(x))
            residual = as_tensor(add_to).float()
            terms = self._lora_terms(x, first)
            return linear.linear(
                x, first.stored, tile, terms=terms, bias=first.bias, residual=residual
            )

        products = [self._product(self._input(x, norm, part.dtype), part, gate) for part in matrix]
        return _add_later(add_to, side_by_side(products))

    def norm(
        self, x: _Activation, norm: Norm, add_to: _Activation | None = None, groups: int = 1
    ) -> _Activation:
        return _add_later(add_to, _rms_norm(x, norm, torch.float32, groups))

    def scale(self, x: _Activation, factor: float) -> Tensor:
        return change_values(as_tensor(x), Change.SCALE, amount=factor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return change_values(x, Change.SOFT_CAP, amount=cap)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return change_values(x, Change.SIGMOID_GATE, gates=gates)

    def gated(self, gates: Tensor, ups: Tensor, gate: Gate) -> Tensor:
        return apply_gates(aligned(gates), aligned(ups), gate)

    def columns(self, x: _Activation, first: int, width: int) -> Tensor:
        return self._copies.columns(as_tensor(x), first, width)

    def to_streams(
        self,
        x: _Activation,
        count: int,
        gates: Tensor | None = None,
        add_to: _Activation | None = None,
    ) -> Tensor:
        residual = None if add_to is None else as_tensor(add_to)
        return streams.to_streams(as_tensor(x), count, gates, residual)

    def mix_streams(self, x: Tensor, gates: Tensor, count: int) -> Tensor:
        return streams.mix_streams(x, gates, count)

    def stream_scores(self, keys: Tensor, queries: Tensor, count: int) -> Tensor:
        return streams.stream_scores(keys, queries, count)

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: Tensor,
        *,
        norms: HeadNorms | None = None,
        scoring: Scoring = PLAIN_SCORING,
    ) -> Tensor:
        paging = self._batch.attention
        qkv = aligned(qkv)
        slots = pages_of(paging, scoring.window).slot_mapping
        positions = self._batch.positions
        rope_and_cache(qkv, rotary, cache, slots, norms, positions, scoring.query_scaling)
        return self._attention.attend(qkv, cache, scoring)

    def shared_attention(
        self, queries: Tensor, rotary: Tensor, cache: Tensor, norm: Norm, scoring: Scoring
    ) -> Tensor:
        # The kernels expect keys and values too. They get zeros, which go to a cache of their own.
        qkv = functional.pad(queries, (0, cache[0, 0].numel()))
        unread = cache.new_empty(len(qkv), 1, *cache.shape[2:])
        slots = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
        rope_and_cache(
            qkv, rotary, unread, slots, HeadNorms(norm, norm), slots, PLAIN_SCORING.query_scaling
        )
        return self._output_attention.attend(qkv, cache, scoring)

    def indexed_attention(
        self,
        qkv: Tensor,
        index: Tensor,
        rotary: Tensor,
        cache: Tensor,
        index_cache: Tensor,
        norms: HeadNorms,
        indexer: Indexer,
    ) -> Tensor:
        batch = self._batch
        qkv = aligned(qkv)
        cache = cache.unflatten(2, (2, -1, len(norms.query.weight)))
        slots = batch.attention.slot_mapping
        rope_and_cache(
            qkv, rotary, cache, slots, norms, batch.positions, PLAIN_SCORING.query_scaling
        )
        return attend_to_chosen(qkv, index, cache, index_cache, indexer, batch)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary: Tensor,
        cache: Tensor,
        norm: Norm,
        scale: float,
    ) -> Tensor:
        queries = aligned(queries)
        slots = self._batch.attention.slot_mapping
        rope_and_cache_latents(queries, latents, rotary, cache, norm, slots)
        return self._attention.attend(queries, cache, Scoring(scale=scale), rotary.shape[1])

    def linear_by_head(self, x: Tensor, matrices: RowMatrix) -> Tensor:
        tile = stack.choose_tile(self._tile_rows or len(x), matrices)
        return stack.multiply_by_head(x.to(matrices.dtype), matrices, tile)

    def experts(
        self,
        x: _Activation,
        logits: Tensor,
        routing: Routing,
        gate_up: RowMatrix,
        down: RowMatrix,
        *,
        norm: Norm | None,
        add_to: _Activation | None = None,
        gate: Gate = SILU,
    ) -> Tensor:
        num_tokens, num_experts = logits.shape
        rows_each = num_tokens * routing.top_k // num_experts
        if num_experts not in self._expert_counts:
            self._expert_counts[num_experts] = logits.new_zeros(num_experts, dtype=torch.int32)
        return mix_experts(
            self._input(x, norm, gate_up.dtype),
            logits,
            routing,
            gate_up,
            down,
            gate=gate,
            residual=None if add_to is None else as_tensor(add_to).float(),
            counts=self._expert_counts[num_experts],
            tile=stack.choose_tile(self._tile_rows or rows_each, gate_up),
            lora_terms=self._expert_terms if self._loras else None,
        )

    def delta_net(self, x: Tensor, layer: DeltaNet, states: Tensor) -> Tensor:
        return run_delta_net(x, layer, states, self._batch)

    def convolve(
        self, x: Tensor, layer: Convolution, states: Tensor, add_to: _Activation | None = None
    ) -> _Activation:
        return _add_later(add_to, convolve(x, layer, states, self._batch))

    def host_rows(self, width: int, look_up: Callable[[Batch], Tensor]) -> Tensor:
        return self._copies.host_rows(width, look_up)

    def load_rows(self, cache: Tensor) -> Tensor:
        return self._copies.load_rows(cache)

    def store_rows(self, x: _Activation, cache: Tensor, *, in_next_slots: bool = False) -> None:
        self._copies.store_rows(as_tensor(x), cache, in_next_slots=in_next_slots)

    def select_outputs(self, x: _Activation) -> Tensor:
        return self._copies.select_outputs(as_tensor(x))

    def reduce(
        self, x: _Activation, all_reduce: AllReduce, add_to: _Activation | None = None
    ) -> _Activation:
        return _add_later(add_to, all_reduce(as_tensor(x)))

    def _product(self, x: Tensor, matrix: RowMatrix, gate: Gate) -> Tensor:
        terms = self._lora_terms(x, matrix)
        if matrix.is_quantized:  # it takes the kernel of stacks, as a stack of one
            tile = stack.choose_tile(self._tile_rows or len(x), matrix)
            alone = matrix.map(lambda tensor: tensor[None])
            return stack.multiply_by_head(x, alone, tile, gate, terms)
        if self._tiles is None:
            return _vendor_linear(x, matrix, gate, terms)
        tile = self._tiles.tile(Shape.of(matrix), num_tokens=len(x))
        return linear.linear(
            x, matrix.stored, tile, terms=terms, bias=matrix.bias, gated=matrix.gated, gate=gate
        )

    def _lora_terms(self, x: Tensor, matrix: RowMatrix) -> Tensor | None:
        """Returns what the rows' adapters add to a matrix's products, if any adapter changes it."""
        loras: TritonPartLoras | None = self._loras.of(matrix) if self._loras else None
        slots = self._copies.lora_slots
        return loras.terms(x, slots) if loras and slots is not None else None

    def _expert_terms(self, x: Tensor, stack: RowMatrix, chosen: Tensor) -> Tensor | None:
        """Does the same for each choice of an expert. `x` has a row for each, or for each token."""
        loras: TritonPartLoras | None = self._loras.of(stack) if self._loras else None
        slots = self._copies.lora_slots
        if loras is None or slots is None:
            return None
        entries = (slots[:, None] * len(stack.stored) + chosen).flatten()
        by_choice = x[:, None].expand(-1, len(entries) // len(x), -1).flatten(0, 1)
        return loras.terms(by_choice, entries)

    def _input(self, x: _Activation, norm: Norm | None, dtype: torch.dtype) -> Tensor:
        """Returns `norm(x)` in a matmul's type."""
        if norm is None:
            return as_tensor(x).to(dtype)
        latest = self._latest
        if not (
            latest and latest.source is x and latest.norm is norm and latest.result.dtype == dtype
        ):
            latest = self._latest = _Normalized(x, norm, _rms_norm(x, norm, dtype))
        return latest.result
