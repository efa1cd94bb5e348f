"""LFM2 and LFM3, in which most blocks have a short convolution in place of attention."""

import functools
import math
from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_COUNT, Metadata
from ...weights.gguf.settings import FULL, SLIDING, read_small_experts, read_windows
from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.attention import Attention, AttentionConfig, AttentionNames
from ..layers.experts import Mixture, MixtureConfig
from ..layers.layer import LayerFactory
from ..layers.mlp import GatedMLP, MLPConfig, MLPNames
from ..layers.short_convolution import ShortConvolution, ShortConvolutionConfig
from .common import attention_of, block_prefix, decoder_of, expert_sizes, head_dim_of
from .positions import rope_of
from .support import require, require_attention, require_positive

_CONVOLUTION = "conv"
_MLP = MLPNames("feed_forward", gate="w1", up="w3", down="w2")
_NAMES_2 = AttentionNames(
    "operator_norm", output="out_proj", query_norm="q_layernorm", key_norm="k_layernorm"
)
_NAMES_3 = AttentionNames("operator_norm", post_norm="post_operator_norm")


def describe_2(config: Any) -> DecoderSpec:
    size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
    if config.block_auto_adjust_ff_dim and config.block_ffn_dim_multiplier is not None:
        multiples = math.ceil(
            int(config.block_ffn_dim_multiplier * size) / config.block_multiple_of
        )
        size = multiples * config.block_multiple_of
    return _lfm(config, _attentions_2(config), size)


def describe_2_moe(config: Any) -> DecoderSpec:
    mixture = MixtureConfig(
        sizes=expert_sizes(config, "num_experts", "moe_intermediate_size", "num_experts_per_tok"),
        top_k=config.num_experts_per_tok,
        norms=NormStyle(config.norm_eps),
        normalize=config.norm_topk_prob,
        name="feed_forward",
        norm_name="ffn_norm",
        sigmoid=True,
        choice_bias_name="expert_bias" if config.use_expert_bias else None,
        scale=config.routed_scaling_factor,
    )
    return _lfm(config, _attentions_2(config), config.intermediate_size, mixture=mixture)


def describe_3(config: Any) -> DecoderSpec:
    norms = NormStyle(config.norm_eps)
    attentions = {}
    for kind in {FULL, SLIDING} & set(config.layer_types):
        attentions[kind] = attention_of(
            config, norms, rope_of(config, head_dim_of(config), kind)
        )._replace(
            window=config.sliding_window if kind == SLIDING else None,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            head_gate=config.use_attention_gate,
            post_norm=config.use_sandwich_norm,
            names=_NAMES_3,
        )
    return _lfm(config, attentions, config.intermediate_size, post_norms=config.use_sandwich_norm)


def _attentions_2(config: Any) -> dict[str, AttentionConfig]:
    attention = attention_of(
        config, NormStyle(config.norm_eps), rope_of(config, head_dim_of(config))
    )
    return {FULL: attention._replace(qk_norm=True, names=_NAMES_2)}


def _lfm(
    config: Any,
    attentions: dict[str, AttentionConfig],
    mlp_size: int,
    mixture: MixtureConfig | None = None,
    post_norms: bool = False,
) -> DecoderSpec:
    """`attentions` has the attention of each layer type."""
    require_positive(config, "conv_L_cache", "intermediate_size")
    require_attention(config, *attentions)
    norms = NormStyle(config.norm_eps)
    convolution = ShortConvolutionConfig(
        config.hidden_size, config.conv_L_cache, config.conv_bias, norms, post_norms
    )
    mlp = MLPConfig(
        config.hidden_size,
        mlp_size,
        norms,
        names=_MLP,
        norm_name="ffn_norm",
        post_norm_name="post_ffn_norm" if post_norms else None,
    )

    layers: list[LayerFactory] = []
    for index, kind in enumerate(config.layer_types):
        require("layer type", kind, (_CONVOLUTION, *attentions))
        prefix = block_prefix(index)
        if kind == _CONVOLUTION:
            layers.append(functools.partial(ShortConvolution, prefix=prefix, config=convolution))
        else:
            layers.append(functools.partial(Attention, prefix=prefix, config=attentions[kind]))
        if mixture and index >= config.num_dense_layers:
            layers.append(functools.partial(Mixture, prefix=prefix, config=mixture))
        else:
            layers.append(functools.partial(GatedMLP, prefix=prefix, config=mlp))
    return decoder_of(config, norms, layers)


def from_gguf_2(file: Metadata, tensors: Tensors, config: Json) -> Json:
    blocks = range(config["num_hidden_layers"])
    return {
        "layer_types": [
            _CONVOLUTION if f"blk.{i}.shortconv.conv.weight" in tensors else FULL for i in blocks
        ],
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": file.integer(".shortconv.l_cache", MOST_COUNT),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in tensors),
        "block_auto_adjust_ff_dim": False,
    }


def moe_from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    own = {
        "num_dense_layers": file.integer(".leading_dense_block_count", MOST_COUNT, least=0),
        "use_expert_bias": any(name.endswith("exp_probs_b.bias") for name in tensors),
        "routed_scaling_factor": file.real(".expert_weights_scale", 0.0) or 1.0,
    }
    return from_gguf_2(file, tensors, config) | read_small_experts(file) | own


def from_gguf_3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    own = from_gguf_2(file, tensors, config)
    windows = read_windows(file, config, period=1)
    kinds = zip(own["layer_types"], windows["layer_types"], strict=True)
    local = {"rope_type": "default", "rope_theta": file.real(".rope.freq_base_swa", 10_000.0)}
    return own | {
        "layer_types": [kind if kind == _CONVOLUTION else by_window for kind, by_window in kinds],
        "sliding_window": windows["sliding_window"],
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in tensors,
        "use_attention_gate": any(name.endswith("attn_gate.weight") for name in tensors),
    }
