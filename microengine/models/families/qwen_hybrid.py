"""Qwen3-Next and Qwen3.5, in which most blocks have Gated DeltaNet in place of attention."""

import functools
from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_COUNT, MOST_WIDTH, Metadata
from ...weights.gguf.settings import (
    FULL,
    read_small_experts,
)
from ...weights.loader import NormStyle
from ...weights.shard import Channels
from ..decoder import DecoderSpec, MtpSpec
from ..layers.attention import Attention
from ..layers.delta_net import DeltaNetConfig, GatedDeltaNet
from ..layers.experts import Mixture, MixtureConfig, SharedExpert
from ..layers.layer import LayerFactory
from ..layers.mlp import GatedMLP, MLPNames
from ..layers.rope import NUM_AXES, Rope
from .common import attention_of, block_prefix, decoder_of, head_dim_of, mlp_of
from .positions import rope_of, with_axes_in_turn
from .qwen3_moe import sparse_blocks
from .support import require, require_positive

_MTP_PREFIX = "mtp.layers.0"


def describe_next(config: Any) -> DecoderSpec:
    return _hybrid(config, rope_of(config, head_dim_of(config), partial=True), by_key_head=True)


def describe_3_5(config: Any) -> DecoderSpec:
    sections = config.rope_parameters.get("mrope_section", [11, 11, 10])
    rope = with_axes_in_turn(rope_of(config, head_dim_of(config), partial=True), sections)
    return _hybrid(config, rope, by_key_head=False)._replace(rope_axes=NUM_AXES)


def _hybrid(config: Any, rope: Rope, by_key_head: bool) -> DecoderSpec:
    norms = NormStyle(config.rms_norm_eps, offset=1.0)
    attention = attention_of(config, norms, rope)._replace(
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        output_gate=True,
    )
    delta_net = delta_net_of(config, norms, by_key_head)
    mixtures = sparse_blocks(config, norms)

    layers: list[LayerFactory] = []
    for index, kind in enumerate(config.layer_types):
        require("layer type", kind, ("full_attention", "linear_attention"))
        prefix = block_prefix(index)
        if kind == "full_attention":
            layers.append(functools.partial(Attention, prefix=prefix, config=attention))
        else:
            layers.append(functools.partial(GatedDeltaNet, prefix=prefix, config=delta_net))
        layers.append(feed_forward_of(config, norms, prefix, mixtures.get(index)))

    mtp = MtpSpec(
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        final_norm="mtp.norm",
        layers=[
            functools.partial(Attention, prefix=_MTP_PREFIX, config=attention),
            feed_forward_of(config, norms, _MTP_PREFIX, mixtures.get(0)),
        ],
    )
    return decoder_of(config, norms, layers)._replace(mtp=mtp)


def delta_net_of(config: Any, norms: NormStyle, by_key_head: bool) -> DeltaNetConfig:
    require("hidden_act", config.hidden_act, ("silu", "swish"))  # the convolution's too
    require_positive(
        config,
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "linear_conv_kernel_dim",
    )
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    return DeltaNetConfig(
        hidden_size=config.hidden_size,
        keys=Channels(config.linear_num_key_heads, config.linear_key_head_dim),
        values=Channels(config.linear_num_value_heads, config.linear_value_head_dim),
        num_taps=config.linear_conv_kernel_dim,
        norms=norms,
        by_key_head=by_key_head,
    )


def feed_forward_of(
    config: Any, norms: NormStyle, prefix: str, mixture: MixtureConfig | None, **changes: Any
) -> LayerFactory:
    """`changes` are fields of the MLP's config, or of the mixture's."""
    if mixture is None:
        return functools.partial(
            GatedMLP, prefix=prefix, config=mlp_of(config, norms)._replace(**changes)
        )
    size = config.shared_expert_intermediate_size
    if size:
        shared = SharedExpert(MLPNames("mlp.shared_expert"), size, "shared_expert_gate")
        mixture = mixture._replace(shared=shared)
    return functools.partial(Mixture, prefix=prefix, config=mixture._replace(**changes))


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    blocks = range(config["num_hidden_layers"])
    value_heads = file.integer(".ssm.time_step_rank", MOST_COUNT)
    sections = file.for_each_block(".rope.dimension_sections", 3, MOST_COUNT)
    rope = {"partial_rotary_factor": 1.0} | config["rope_parameters"] | {"mrope_section": sections}
    return {
        "layer_types": [
            "linear_attention" if f"blk.{i}.ssm_a" in tensors else FULL for i in blocks
        ],
        "rope_parameters": rope,
        "linear_conv_kernel_dim": file.integer(".ssm.conv_kernel", MOST_COUNT),
        "linear_num_key_heads": file.integer(".ssm.group_count", MOST_COUNT),
        "linear_key_head_dim": file.integer(".ssm.state_size", MOST_COUNT),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.integer(".ssm.inner_size", MOST_WIDTH) // value_heads,
    }


def moe_from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    shared = file.integer(".expert_shared_feed_forward_length", MOST_WIDTH)
    own = {"shared_expert_intermediate_size": shared}
    return from_gguf(file, tensors, config) | read_small_experts(file) | own
