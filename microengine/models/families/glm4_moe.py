"""GLM-4.5 and GLM-4.7-Flash, which have DeepSeek-V3's experts and MTP head."""

import functools
from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import Metadata
from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.attention import Attention
from .common import attention_of, head_dim_of
from .deepseek_v3 import SIGMOID, deepseek_like, latent_attention_of, routing_from_gguf
from .positions import rope_of
from .support import require


def describe(config: Any) -> DecoderSpec:
    """GLM-4.5 has plain attention, in which only the start of each head turns."""
    rope = rope_of(config, head_dim_of(config), partial=True)
    attention = attention_of(config, NormStyle(config.rms_norm_eps), rope)._replace(
        qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm
    )
    dense = range(config.first_k_dense_replace)
    return deepseek_like(config, functools.partial(Attention, config=attention), dense)


def describe_lite(config: Any) -> DecoderSpec:
    """GLM-4.7-Flash has DeepSeek's latent attention too."""
    if len(config.mlp_layer_types) < config.num_hidden_layers:
        raise ValueError("mlp_layer_types must have an entry for each layer")
    for kind in config.mlp_layer_types:
        require("MLP layer type", kind, ("dense", "sparse"))
    dense = [index for index, kind in enumerate(config.mlp_layer_types) if kind == "dense"]
    return deepseek_like(config, latent_attention_of(config), dense)


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {
        "attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        # Without this, transformers would turn half of each head.
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
        **routing_from_gguf(file, default_gating=SIGMOID),
    }
