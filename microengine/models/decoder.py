"""The native decoder for the Llama-shaped families, written once against the backend's fused ops."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from microengine_kernels.backend import Activation, Backend, LayerCache, Matrix, Norm, Ops

from .model import Forward, Model
from .spec import DecoderSpec
from .weights import Weights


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

    def __init__(self, spec: DecoderSpec, weights: Weights, backend: Backend) -> None:
        self.backend, self.dtype, self.weight_bytes, self.media_width = (
            backend,
            weights.dtype,
            weights.size,
            spec.hidden_size,
        )
        self.cache_dtype = (
            torch.float32 if weights.cache_dtype == torch.float32 else backend.half_cache_dtype(self.dtype)
        )
        self.token_bytes = spec.num_layers * 2 * spec.num_kv_heads * spec.head_dim * self.cache_dtype.itemsize
        self._heads = spec.num_kv_heads, spec.head_dim
        hidden, mlp = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim

        def norm(name: str, width: int = hidden) -> Norm:
            return Norm(weights.read(f"{name}.weight", width).to(backend.device), spec.norm_eps)

        def matrix(prefix: str, inputs: int, gated: bool = False, **outputs: int) -> Matrix:
            parts = [weights.read(f"{prefix}{name}.weight", width, inputs) for name, width in outputs.items()]
            biases = [weights.read(f"{prefix}{name}.bias", outputs[name]) for name in outputs if name in spec.biased]
            return backend.pack(parts, torch.cat(biases) if biases else None, gated=gated)

        def layer(prefix: str, window: int | None) -> _Layer:
            attention = f"{prefix}self_attn."
            return _Layer(
                attention_norm=norm(f"{prefix}input_layernorm"),
                qkv=matrix(attention, hidden, q_proj=queries, k_proj=keys, v_proj=keys),
                qk_norm=(norm(f"{attention}q_norm", spec.head_dim), norm(f"{attention}k_norm", spec.head_dim))
                if spec.qk_norm
                else None,
                window=window,
                attention_out=matrix(attention, queries, o_proj=hidden),
                mlp_norm=norm(f"{prefix}post_attention_layernorm"),
                gate_up=matrix(f"{prefix}mlp.", hidden, gated=True, gate_proj=mlp, up_proj=mlp),
                down=matrix(f"{prefix}mlp.", mlp, down_proj=hidden),
            )

        # The largest tensors come first, while there is room for a second copy.
        self._embedding, self._head = _embedding_and_head(spec, weights, backend)
        self.layers = [layer(f"model.layers.{index}.", window) for index, window in enumerate(spec.windows)]
        self._final_norm = norm("model.norm")
        self._frequencies, self._rope_scale = spec.rope_frequencies.to(backend.device), spec.rope_scale

    def bind(self, num_blocks: int, block_size: int, num_seats: int) -> Forward:
        self.kv_cache = [
            self.backend.new_cache(num_blocks, block_size, *self._heads, self.cache_dtype) for _ in self.layers
        ]
        return self.backend.compile(functools.partial(self.forward, kv_cache=self.kv_cache))

    def forward(self, ops: Ops, kv_cache: Sequence[LayerCache]) -> Activation:
        hidden = ops.embed(self._embedding)  # [tokens, hidden]
        rotary = ops.rotary(self._frequencies, self._rope_scale)
        for layer, cache in zip(self.layers, kv_cache, strict=True):
            qkv = ops.linear(hidden, layer.qkv, norm=layer.attention_norm)
            attended = ops.attention(qkv, rotary, cache, qk_norm=layer.qk_norm, window=layer.window)
            if layer is self.layers[-1]:  # the other rows have filled the cache, and nothing else reads them
                hidden, attended = ops.select_outputs(hidden), ops.select_outputs(attended)
            hidden = ops.linear(attended, layer.attention_out, add_to=hidden)
            gated = ops.linear(hidden, layer.gate_up, norm=layer.mlp_norm)
            hidden = ops.linear(gated, layer.down, add_to=hidden)
        return ops.linear(hidden, self._head, norm=self._final_norm)  # [outputs, vocabulary]


def _embedding_and_head(spec: DecoderSpec, weights: Weights, backend: Backend) -> tuple[Matrix, Matrix]:
    """A tied checkpoint may store either tensor or both. Two that differ are both used, as transformers does."""
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    if spec.tied:
        names = [name for name in names if name in weights] or names
    tensors = [weights.read(name, spec.vocab_size, spec.hidden_size) for name in names]
    if spec.tied and len(tensors) == 2 and torch.equal(*tensors):
        tensors.pop()
    packed = [backend.pack([tensors.pop(0)]) for _ in range(len(tensors))]
    return packed[0], packed[-1]
