"""DeepSeek-V3: latent attention, and experts that are chosen by groups."""

import functools
import math
from collections.abc import Callable, Container
from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_COUNT, MOST_WIDTH, Metadata
from ...weights.gguf.settings import (
    read_experts,
)
from ...weights.loader import NormStyle
from ..decoder import DecoderSpec, MtpSpec
from ..layers.experts import Mixture, MixtureConfig, SharedExpert
from ..layers.latent_attention import LatentAttention, LatentConfig
from ..layers.layer import Layer, LayerFactory
from ..layers.mlp import GatedMLP, MLPNames
from .common import block_prefix, check_expert_groups, decoder_of, mixture_of, mlp_of
from .positions import rope_of
from .support import UnsupportedConfigError, require, require_positive

_SOFTMAX = 1  # values of GGUF's `expert_gating_func`
SIGMOID = 2
_FLASH_VOCAB_SIZE = 154_880

_MAX_LATENT_WIDTH = 1024


def describe(config: Any) -> DecoderSpec:
    return deepseek_like(config, latent_attention_of(config), range(config.first_k_dense_replace))


def deepseek_like(
    config: Any, attention: Callable[..., Layer], dense: Container[int]
) -> DecoderSpec:
    """Describes a decoder with DeepSeek's experts and MTP head. The `dense` blocks have an MLP."""
    norms = NormStyle(config.rms_norm_eps)

    def block(index: int) -> list[LayerFactory]:
        prefix = block_prefix(index)
        first = functools.partial(attention, prefix=prefix)
        if index in dense:
            return [first, functools.partial(GatedMLP, prefix=prefix, config=mlp_of(config, norms))]
        return [first, functools.partial(Mixture, prefix=prefix, config=_mixture(config, norms))]

    num_blocks = config.num_hidden_layers
    layers = [layer for index in range(num_blocks) for layer in block(index)]

    extra = block_prefix(num_blocks)  # the MTP head is stored as one more block
    mtp = MtpSpec(
        embedding_norm=f"{extra}.enorm",
        hidden_norm=f"{extra}.hnorm",
        projection=f"{extra}.eh_proj",
        final_norm=f"{extra}.shared_head.norm",
        layers=block(num_blocks),
    )
    return decoder_of(config, norms, layers)._replace(mtp=mtp)


def latent_attention_of(config: Any) -> Callable[..., Layer]:
    require("is_causal", getattr(config, "is_causal", True), (True,))
    sizes = ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    require_positive(config, *sizes, "qk_rope_head_dim")
    if config.qk_rope_head_dim % 2:
        raise ValueError("qk_rope_head_dim must be even")
    if config.kv_lora_rank + config.qk_rope_head_dim > _MAX_LATENT_WIDTH:
        raise UnsupportedConfigError(f"its latent is wider than {_MAX_LATENT_WIDTH}")
    latent = LatentConfig(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_rank=config.kv_lora_rank,
        still_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        norms=NormStyle(config.rms_norm_eps),
        rope=rope_of(config, config.qk_rope_head_dim),
        rope_interleaved=config.rope_interleave,
        scale=_score_scale(config),
        bias=config.attention_bias,
    )
    return functools.partial(LatentAttention, config=latent)


def _score_scale(config: Any) -> float:
    """With a stretched RoPE, DeepSeek sharpens every channel, and not only those that turn."""
    scale = 1 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)
    parameters = config.rope_parameters
    strength = parameters.get("mscale_all_dim")
    if parameters["rope_type"] == "default" or not strength or parameters["factor"] <= 1:
        return scale
    sharpening: float = 1 + 0.1 * strength * math.log(parameters["factor"])
    return scale * sharpening**2


def _mixture(config: Any, norms: NormStyle) -> MixtureConfig:
    mixture = mixture_of(config, norms, count="n_routed_experts", inner="moe_intermediate_size")
    check_expert_groups(config)

    shared = None
    if config.n_shared_experts:
        inner_size = config.n_shared_experts * mixture.sizes.inner
        shared = SharedExpert(MLPNames("mlp.shared_experts"), inner_size)
    return mixture._replace(
        shared=shared,
        sigmoid=True,
        num_groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """GLM-4.7-Flash is stored under DeepSeek's name, and has its latent attention."""
    rope = config["rope_parameters"]
    if rope["rope_type"] != "default":
        raise file.fault(".rope.scaling.type", "is not supported with latent attention")
    rope_dim = file.integer(".rope.dimension_count", MOST_COUNT)
    key_dim = file.integer(".attention.key_length_mla", MOST_COUNT)
    query_rank = file.integer(".attention.q_lora_rank", MOST_WIDTH, default=0, least=0)
    # The first files of GLM-4.7-Flash do not name their gating function.
    is_flash = config["vocab_size"] == _FLASH_VOCAB_SIZE
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": rope_dim,
        "rope_parameters": {"rope_type": "default", "rope_theta": rope["rope_theta"]},
        "q_lora_rank": query_rank or None,
        "kv_lora_rank": file.integer(".attention.kv_lora_rank", MOST_COUNT),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": file.integer(".attention.value_length_mla", MOST_COUNT),
        **routing_from_gguf(file, default_gating=SIGMOID if is_flash else _SOFTMAX),
    }


def routing_from_gguf(file: Metadata, default_gating: int) -> Json:
    def count(key: str) -> int:
        return file.integer(key, MOST_COUNT, default=0, least=0)

    if (count(".expert_gating_func") or default_gating) != SIGMOID:
        raise file.fault(".expert_gating_func", f"must be {SIGMOID}, for a sigmoid")
    num_groups = count(".expert_group_count")
    return {
        "first_k_dense_replace": count(".leading_dense_block_count"),
        "moe_intermediate_size": file.integer(".expert_feed_forward_length", MOST_WIDTH),
        "n_shared_experts": count(".expert_shared_count"),
        "n_group": num_groups or 1,
        "topk_group": count(".expert_group_used_count") if num_groups > 1 else 1,
        "norm_topk_prob": file.flag(".expert_weights_norm", False),
        "routed_scaling_factor": file.real(".expert_weights_scale", 0.0) or 1.0,
        **read_experts(file, "n_routed_experts"),
    }
