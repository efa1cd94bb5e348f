"""Gemma 2, 3 and 4. Most of their blocks have a window, and each result has a norm of its own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_COUNT, MOST_WIDTH, Metadata
from ...weights.gguf.settings import (
    FULL,
    SLIDING,
    read_small_experts,
    read_windows,
    require_one_rope,
)
from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.attention import Attention, AttentionConfig, SharedAttention
from ..layers.expert_weights import ExpertSizes
from ..layers.gemma4_feed_forward import BlockScale, FeedForwardConfig, Gemma4FeedForward
from ..layers.layer import LayerFactory
from ..layers.mlp import GatedMLP, MLPConfig
from ..layers.per_layer_inputs import PerLayerConfig, PerLayerGate, PerLayerInputs
from .common import (
    attention_of,
    block_prefix,
    decoder_of,
    expert_sizes,
    gate_of,
    head_dim_of,
    mlp_of,
    sliding_windows,
)
from .positions import rope_of
from .support import require

# Keys that only Ollama's converter writes.
_OLLAMA_KEYS = (
    ".rope.global.freq_base",
    ".rope.local.freq_base",
    ".mm.tokens_per_image",
    "tokenizer.ggml.add_padding_token",
)
_GEMMA3_LONG_CONTEXT = 131_072


def describe_2(config: Any) -> DecoderSpec:
    norms = NormStyle(config.rms_norm_eps, offset=1.0)
    require("use_bidirectional_attention", bool(config.use_bidirectional_attention), (False,))
    attention = attention_of(config, norms, rope_of(config, head_dim_of(config)))._replace(
        scale=config.query_pre_attn_scalar**-0.5, softcap=config.attn_logit_softcapping
    )
    attentions = dict.fromkeys(config.layer_types, attention)
    return _gemma(config, norms, attentions, functools.partial(_plain_mlp, _mlp(config, norms)))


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
    return _gemma(config, norms, attentions, functools.partial(_plain_mlp, _mlp(config, norms)))


def describe_4(config: Any) -> DecoderSpec:
    if not config.enable_moe_block:
        return _gemma_4(config, experts=None, top_k=0, per_layer=_per_layer(config))
    experts = expert_sizes(config, "num_experts", "moe_intermediate_size", "top_k_experts")
    return _gemma_4(config, experts, config.top_k_experts, _per_layer(config))


def describe_4_dense(config: Any) -> DecoderSpec:
    """Gemma 4 12B has a config of its own, with no fields for experts or per-layer inputs."""
    return _gemma_4(config, experts=None, top_k=0, per_layer=None)


def _per_layer(config: Any) -> PerLayerConfig | None:
    if not config.hidden_size_per_layer_input:
        return None
    require("vocab_size_per_layer_input", config.vocab_size_per_layer_input, (config.vocab_size,))
    return PerLayerConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_blocks=config.num_hidden_layers,
        width=config.hidden_size_per_layer_input,
        norms=NormStyle(config.rms_norm_eps),
        gate=gate_of(config, "hidden_activation"),
    )


def _gemma_4(
    config: Any, experts: ExpertSizes | None, top_k: int, per_layer: PerLayerConfig | None
) -> DecoderSpec:
    norms = NormStyle(config.rms_norm_eps)
    num_unshared = config.num_hidden_layers - config.num_kv_shared_layers
    if set(config.layer_types[: max(num_unshared, 0)]) != set(config.layer_types):
        raise ValueError("num_kv_shared_layers leaves a layer type with no keys to share")
    attentions = {}
    for kind in set(config.layer_types):
        own = config.per_layer_config[kind]  # the blocks with no window have wider heads
        attentions[kind] = attention_of(own, norms, rope_of(own, head_dim_of(own), kind))._replace(
            scale=1.0,
            qk_norm=True,
            value_norm=True,
            keys_as_values=config.attention_k_eq_v and kind == "full_attention",
        )

    def second_half(index: int) -> list[LayerFactory]:
        prefix = block_prefix(index)
        mlp = _mlp(config, norms)
        if index >= num_unshared and config.use_double_wide_mlp:
            mlp = mlp._replace(intermediate_size=2 * mlp.intermediate_size)
        own = FeedForwardConfig(mlp, experts, top_k)
        layers: list[LayerFactory] = [
            functools.partial(Gemma4FeedForward, prefix=prefix, config=own)
        ]
        if per_layer:
            layers.append(
                functools.partial(PerLayerGate, prefix=prefix, config=per_layer, block=index)
            )
        return [*layers, functools.partial(BlockScale, prefix=prefix)]

    spec = _gemma(config, norms, attentions, second_half, config.num_kv_shared_layers)
    if per_layer is None:
        return spec
    return spec._replace(layers=[functools.partial(PerLayerInputs, config=per_layer), *spec.layers])


def _mlp(config: Any, norms: NormStyle) -> MLPConfig:
    return mlp_of(config, norms, "hidden_activation")._replace(
        norm_name="pre_feedforward_layernorm", post_norm_name="post_feedforward_layernorm"
    )


def _plain_mlp(mlp: MLPConfig, index: int) -> list[LayerFactory]:
    return [functools.partial(GatedMLP, prefix=block_prefix(index), config=mlp)]


def _gemma(
    config: Any,
    norms: NormStyle,
    attentions: Mapping[str, AttentionConfig],
    second_half: Callable[[int], list[LayerFactory]],
    num_shared: int = 0,
) -> DecoderSpec:
    """`attentions` has the attention of each layer type. `second_half` takes a block's index."""
    bias = config.attention_bias
    layers: list[LayerFactory] = []
    for index, window in enumerate(sliding_windows(config)):
        prefix = block_prefix(index)
        attention = attentions[config.layer_types[index]]._replace(
            window=window, qkv_bias=bias, output_bias=bias, post_norm=True
        )
        kind = Attention if index < config.num_hidden_layers - num_shared else SharedAttention
        layers.append(functools.partial(kind, prefix=prefix, config=attention))
        layers += second_half(index)
    return decoder_of(config, norms, layers)._replace(
        embedding_scale=config.hidden_size**0.5, logit_softcap=config.final_logit_softcapping
    )


def from_gguf_2(file: Metadata, tensors: Tensors, config: Json) -> Json:
    require_one_rope(file, config)
    return {
        "query_pre_attn_scalar": _query_scalar(config, blocks_of_27b=46),
        "attn_logit_softcapping": file.real(".attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.real(".final_logit_softcapping", 30.0) or None,
        **read_windows(file, config, period=2),
    }


def from_gguf_3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    own = _two_ropes(file, config)
    if any(key in file for key in _OLLAMA_KEYS):
        _repair_ollama_ropes(file, own["rope_parameters"], config["max_position_embeddings"])
    scalar = _query_scalar(config, blocks_of_27b=62)
    return own | {"query_pre_attn_scalar": scalar}


def _repair_ollama_ropes(file: Metadata, ropes: Json, context: int) -> None:
    """Ollama's files of Gemma 3 have other keys for the bases, and leave the scaling out."""
    if ".rope.freq_base" not in file:
        ropes[FULL]["rope_theta"] = file.real(".rope.global.freq_base", 1_000_000.0)
    if ".rope.freq_base_swa" not in file:
        ropes[SLIDING]["rope_theta"] = file.real(".rope.local.freq_base", 10_000.0)
    if ".rope.scaling.factor" not in file and context >= _GEMMA3_LONG_CONTEXT:
        ropes[FULL] |= {"rope_type": "linear", "factor": 8.0}


def from_gguf_4(file: Metadata, tensors: Tensors, config: Json) -> Json:
    own = _two_ropes(file, config)
    kinds = own["layer_types"]
    by_block = file.for_each_block(".attention.head_count_kv", len(kinds), MOST_COUNT)
    kv_heads = dict(zip(kinds, by_block, strict=True))
    values = {
        f"blk.{i}.attn_{name}.weight"
        for i, kind in enumerate(kinds)
        if kind == FULL
        for name in ("v", "qkv")
    }
    widths = file.for_each_block(".feed_forward_length", len(kinds), MOST_WIDTH)
    own |= {
        "hidden_size_per_layer_input": file.integer(
            ".embedding_length_per_layer_input", MOST_WIDTH, default=0, least=0
        ),
        "vocab_size_per_layer_input": config["vocab_size"],
        "num_kv_shared_layers": file.integer(
            ".attention.shared_kv_layers", len(kinds) - 1, default=0, least=0
        ),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": file.integer(".attention.key_length_swa", MOST_COUNT),
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads.get(FULL),
        "attention_k_eq_v": values.isdisjoint(tensors),
    }
    if file.integer(".expert_count", MOST_COUNT, default=0, least=0):
        own |= read_small_experts(file)
        own |= {"enable_moe_block": True, "top_k_experts": own.pop("num_experts_per_tok")}
    return own


def _two_ropes(file: Metadata, config: Json) -> Json:
    """Returns what Gemma 3 and 4 share. Their blocks with a window have a RoPE of their own."""
    local = {"rope_type": "default", "rope_theta": file.real(".rope.freq_base_swa", 10_000.0)}
    return {
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        "final_logit_softcapping": file.real(".final_logit_softcapping", 0.0) or None,
        **read_windows(file, config, period=6),
    }


def _query_scalar(config: Json, blocks_of_27b: int) -> int:
    """The file lacks it. It is the size of a head in each Gemma but the largest."""
    if config["num_hidden_layers"] == blocks_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])
