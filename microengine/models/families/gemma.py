"""Gemma 2, 3 and 4. Most of their blocks have a window, and each result has a norm of its own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.attention import Attention, AttentionConfig
from ..layers.expert_weights import ExpertSizes
from ..layers.gemma4_feed_forward import FeedForwardConfig, Gemma4FeedForward
from ..layers.layer import Layer, LayerFactory
from ..layers.mlp import GatedMLP, MLPConfig
from .common import (
    attention_of,
    block_prefix,
    decoder_of,
    expert_sizes,
    head_dim_of,
    mlp_of,
    sliding_windows,
)
from .positions import rope_of
from .support import require


def describe_2(config: Any) -> DecoderSpec:
    norms = NormStyle(config.rms_norm_eps, offset=1.0)
    require("use_bidirectional_attention", bool(config.use_bidirectional_attention), (False,))
    attention = attention_of(config, norms, rope_of(config, head_dim_of(config)))._replace(
        scale=config.query_pre_attn_scalar**-0.5, softcap=config.attn_logit_softcapping
    )
    attentions = dict.fromkeys(config.layer_types, attention)
    return _gemma(
        config, norms, attentions, functools.partial(GatedMLP, config=_mlp(config, norms))
    )


def describe_3(config: Any) -> DecoderSpec:
    norms = NormStyle(config.rms_norm_eps, offset=1.0)
    require("use_bidirectional_attention", bool(config.use_bidirectional_attention), (False,))
    require("attn_logit_softcapping", config.attn_logit_softcapping, (None,))
    attentions = {}
    for kind in set(config.layer_types):
        attention = attention_of(config, norms, rope_of(config, head_dim_of(config), kind))
        attentions[kind] = attention._replace(
            scale=config.query_pre_attn_scalar**-0.5, qk_norm=True
        )
    return _gemma(
        config, norms, attentions, functools.partial(GatedMLP, config=_mlp(config, norms))
    )


def describe_4(config: Any) -> DecoderSpec:
    require("hidden_size_per_layer_input", config.hidden_size_per_layer_input or 0, (0,))
    if not config.enable_moe_block:
        return describe_4_dense(config)
    experts = expert_sizes(config, "num_experts", "moe_intermediate_size", "top_k_experts")
    return _gemma_4(config, experts, config.top_k_experts)


def describe_4_dense(config: Any) -> DecoderSpec:
    """Gemma 4 12B has a config of its own, with no fields for experts or per-layer inputs."""
    return _gemma_4(config, experts=None, top_k=0)


def _gemma_4(config: Any, experts: ExpertSizes | None, top_k: int) -> DecoderSpec:
    norms = NormStyle(config.rms_norm_eps)
    require("num_kv_shared_layers", config.num_kv_shared_layers, (0,))
    attentions = {}
    for kind in set(config.layer_types):
        own = config.per_layer_config[kind]  # the blocks with no window have wider heads
        attentions[kind] = attention_of(own, norms, rope_of(own, head_dim_of(own), kind))._replace(
            scale=1.0,
            qk_norm=True,
            value_norm=True,
            keys_as_values=config.attention_k_eq_v and kind == "full_attention",
        )

    feed_forward = FeedForwardConfig(_mlp(config, norms), experts, top_k)
    return _gemma(
        config, norms, attentions, functools.partial(Gemma4FeedForward, config=feed_forward)
    )


def _mlp(config: Any, norms: NormStyle) -> MLPConfig:
    return mlp_of(config, norms, "hidden_activation")._replace(
        norm_name="pre_feedforward_layernorm", post_norm_name="post_feedforward_layernorm"
    )


def _gemma(
    config: Any,
    norms: NormStyle,
    attentions: Mapping[str, AttentionConfig],
    feed_forward: Callable[..., Layer],
) -> DecoderSpec:
    """`attentions` has the attention of each layer type."""
    bias = config.attention_bias
    layers: list[LayerFactory] = []
    for index, window in enumerate(sliding_windows(config)):
        prefix = block_prefix(index)
        attention = attentions[config.layer_types[index]]._replace(
            window=window, qkv_bias=bias, output_bias=bias, post_norm=True
        )
        layers.append(functools.partial(Attention, prefix=prefix, config=attention))
        layers.append(functools.partial(feed_forward, prefix=prefix))
    return decoder_of(config, norms, layers)._replace(
        embedding_scale=config.hidden_size**0.5, logit_softcap=config.final_logit_softcapping
    )
