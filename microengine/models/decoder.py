"""The native decoder for the Llama-shaped families, written once against the backend's fused ops."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from microengine_kernels.interface import Activation, Backend, LayerCache, Matrix, Norm, Ops

from ..weights.safetensors import Weights
from ..weights.shard import Shard
from .model import Forward, Model
from .spec import DecoderSpec


class _Layer(NamedTuple):
    attention_norm: Norm
    qkv: Matrix
    qk_norm: tuple[Norm, Norm] | None
    window: int | None
    attention_out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class Decoder(Model):
    path, graphable = "native", True

    def __init__(self, spec: DecoderSpec, weights: Weights, backend: Backend, shard: Shard) -> None:
        self.backend, self.dtype, self.weight_bytes = backend, weights.dtype, weights.size
        self.shard, self._vocab_size, self.media_width = shard, spec.vocab_size, spec.hidden_size
        self.cache_dtype = (
            torch.float32
            if weights.cache_dtype == torch.float32
            else backend.half_cache_dtype(self.dtype)
        )
        hidden, kv_heads = (
            spec.hidden_size,
            len(range(spec.num_kv_heads)[shard.part(spec.num_kv_heads)]),
        )
        self.token_bytes = (
            spec.num_layers * 2 * kv_heads * spec.head_dim * self.cache_dtype.itemsize
        )
        self._heads = kv_heads, spec.head_dim
        # Each as groups of channels that stay on one rank.
        queries, keys = (spec.num_heads, spec.head_dim), (spec.num_kv_heads, spec.head_dim)
        mlp = spec.intermediate_size, 1

        def norm(name: str, width: int = hidden) -> Norm:
            return Norm(weights.read(f"{name}.weight", width).to(backend.device), spec.norm_eps)

        def from_hidden(prefix: str, gated: bool = False, **outputs: tuple[int, int]) -> Matrix:
            def read(name: str, kind: str, *inputs: int) -> Tensor:
                return weights.read(f"{prefix}{name}.{kind}", math.prod(outputs[name]), *inputs)[
                    shard.part(*outputs[name])
                ]

            parts = [read(name, "weight", hidden) for name in outputs]
            biases = [read(name, "bias") for name in outputs if name in spec.biased]
            return backend.pack(parts, torch.cat(biases) if biases else None, gated=gated)

        def to_hidden(prefix: str, name: str, inputs: tuple[int, int]) -> Matrix:
            weight = weights.read(f"{prefix}{name}.weight", hidden, math.prod(inputs))[
                :, shard.part(*inputs)
            ]
            biased = name in spec.biased and shard.rank == 0  # the ranks' results are summed
            return backend.pack(
                [weight.contiguous()],
                weights.read(f"{prefix}{name}.bias", hidden) if biased else None,
            )

        def layer(prefix: str, window: int | None) -> _Layer:
            attention = f"{prefix}self_attn."
            return _Layer(
                attention_norm=norm(f"{prefix}input_layernorm"),
                qkv=from_hidden(attention, q_proj=queries, k_proj=keys, v_proj=keys),
                qk_norm=(
                    norm(f"{attention}q_norm", spec.head_dim),
                    norm(f"{attention}k_norm", spec.head_dim),
                )
                if spec.qk_norm
                else None,
                window=window,
                attention_out=to_hidden(attention, "o_proj", queries),
                mlp_norm=norm(f"{prefix}post_attention_layernorm"),
                gate_up=from_hidden(f"{prefix}mlp.", gated=True, gate_proj=mlp, up_proj=mlp),
                down=to_hidden(f"{prefix}mlp.", "down_proj", mlp),
            )

        # The largest tensors come first, while there is room for a second copy.
        self._embedding, self._head = _embedding_and_head(spec, weights, backend, shard)
        self.layers = [
            layer(f"model.layers.{index}.", window) for index, window in enumerate(spec.windows)
        ]
        self._final_norm = norm("model.norm")
        self._frequencies, self._rope_scale = (
            spec.rope_frequencies.to(backend.device),
            spec.rope_scale,
        )

    def bind(self, num_blocks: int, block_size: int, num_seats: int) -> Forward:
        self.kv_cache = [
            self.backend.new_cache(num_blocks, block_size, *self._heads, self.cache_dtype)
            for _ in self.layers
        ]
        forward = self.backend.compile(functools.partial(self.forward, kv_cache=self.kv_cache))
        return forward if self.shard.size == 1 else functools.partial(self._as_rank, forward)

    def forward(self, ops: Ops, kv_cache: Sequence[LayerCache]) -> Activation:
        hidden = ops.embed(self._embedding)  # [tokens, hidden]
        if self.shard.size > 1:
            hidden = ops.reduce(hidden, self.shard.total)
        rotary = ops.rotary(self._frequencies, self._rope_scale)
        for layer, cache in zip(self.layers, kv_cache, strict=True):
            qkv = ops.linear(hidden, layer.qkv, norm=layer.attention_norm)
            attended = ops.attention(qkv, rotary, cache, qk_norm=layer.qk_norm, window=layer.window)
            if (
                layer is self.layers[-1]
            ):  # the other rows have filled the cache, and nothing else reads them
                hidden, attended = ops.select_outputs(hidden), ops.select_outputs(attended)
            hidden = self._add(ops, attended, layer.attention_out, hidden)
            gated = ops.linear(hidden, layer.gate_up, norm=layer.mlp_norm)
            hidden = self._add(ops, gated, layer.down, hidden)
        return ops.linear(hidden, self._head, norm=self._final_norm)  # [outputs, vocabulary]

    def _add(self, ops: Ops, x: Activation, matrix: Matrix, hidden: Activation) -> Activation:
        if self.shard.size == 1:
            return ops.linear(x, matrix, add_to=hidden)
        return ops.reduce(ops.linear(x, matrix), self.shard.total, add_to=hidden)

    def _as_rank(self, forward: Forward, batch: Any) -> Tensor:
        ids = self.shard.own_ids(batch.token_ids, self._vocab_size)
        media = (
            torch.zeros_like(batch.media) if self.shard.rank else batch.media
        )  # embeddings are summed
        return self.shard.join_logits(
            forward(dataclasses.replace(batch, token_ids=ids, media=media)), self._vocab_size
        )


def _embedding_and_head(
    spec: DecoderSpec, weights: Weights, backend: Backend, shard: Shard
) -> tuple[Matrix, Matrix]:
    """A tied checkpoint may store either tensor or both. Two that differ are both used, as transformers does."""
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    if spec.tied:
        names = [name for name in names if name in weights] or names
    tensors = [weights.read(name, spec.vocab_size, spec.hidden_size) for name in names]
    if spec.tied and len(tensors) == 2 and torch.equal(*tensors):
        tensors.pop()
    packed = [backend.pack([shard.vocabulary(tensors.pop(0))]) for _ in range(len(tensors))]
    return packed[0], packed[-1]
