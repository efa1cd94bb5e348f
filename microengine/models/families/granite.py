"""Granite 3 and 4: Llama with four multipliers, and perhaps with experts and Mamba-2.

Granite multiplies each layer's result by `residual_multiplier`. We keep the residual stream divided
by that instead, which costs no op. Only RMS norms read the stream, and they give the same result if
their `eps` is divided by the multiplier's square.
"""

import math
from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_COUNT, MOST_WIDTH, Metadata
from ...weights.gguf.settings import FULL, read_experts, read_mamba
from ...weights.loader import NormStyle
from ...weights.shard import Channels
from ..decoder import DecoderSpec
from ..layers.experts import MixtureConfig, SharedExpert
from ..layers.mamba import MambaConfig
from ..layers.mlp import MLPConfig, MLPNames
from .common import check_mamba, gate_of, head_dim_of, mixture_of
from .llama_like import llama_like
from .positions import no_rope
from .support import require, require_attention, require_positive

_SHARED_MLP = MLPNames("shared_mlp", gate_up="input_linear", down="output_linear")


def describe(config: Any) -> DecoderSpec:
    return _granite(config, mlp_bias=config.mlp_bias)


def describe_moe(config: Any) -> DecoderSpec:
    return _granite(config, mixtures=_mixtures(config, shared_size=0))


def describe_moe_shared(config: Any) -> DecoderSpec:
    return _granite(config, mixtures=_mixtures(config, config.shared_intermediate_size))


def describe_4(config: Any) -> DecoderSpec:
    """Every block has the shared MLP, and the larger models have experts beside it."""
    for kind in config.layer_types:
        require("layer type", kind, ("full_attention", "linear_attention"))
    require_attention(config, "full_attention")
    mambas = [index for index, kind in enumerate(config.layer_types) if kind == "linear_attention"]
    require_positive(config, "shared_intermediate_size")
    size = config.shared_intermediate_size
    mlp = MLPConfig(
        config.hidden_size, size, _norms(config), gate=gate_of(config), names=_SHARED_MLP
    )
    return _granite(
        config,
        mlp=mlp,
        mambas={index: _mamba(config) for index in mambas},
        mixtures=_mixtures(config, size) if config.num_local_experts else None,
        rope=None if config.position_embedding_type == "rope" else no_rope(head_dim_of(config)),
    )


def _mamba(config: Any) -> MambaConfig:
    require("hidden_act", config.hidden_act, ("silu", "swish"))  # the convolution's too
    require_positive(config, "mamba_n_groups", "mamba_d_state", "mamba_n_heads", "mamba_d_conv")
    mamba = MambaConfig(
        hidden_size=config.hidden_size,
        groups=Channels(config.mamba_n_groups, config.mamba_d_state),
        heads=Channels(config.mamba_n_heads, config.mamba_d_head),
        num_taps=config.mamba_d_conv,
        convolution_bias=config.mamba_conv_bias,
        bias=config.mamba_proj_bias,
        norms=_norms(config),
        inner_norms=NormStyle(config.rms_norm_eps),
        name="mamba",
        norm_name="input_layernorm",
    )
    check_mamba(config, mamba)
    return mamba


def _granite(config: Any, **options: Any) -> DecoderSpec:
    """`options` are those of `llama_like`."""
    spec = llama_like(
        config,
        norms=_norms(config),
        scale=_multiplier(config, "attention_multiplier"),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        **options,
    )
    return spec._replace(
        input_scale=_multiplier(config, "embedding_multiplier") / config.residual_multiplier,
        logit_scale=1 / _multiplier(config, "logits_scaling"),
        has_outliers=True,
    )


def _norms(config: Any) -> NormStyle:
    return NormStyle(config.rms_norm_eps / _multiplier(config, "residual_multiplier") ** 2)


def _mixtures(config: Any, shared_size: int) -> dict[int, MixtureConfig]:
    mixture = mixture_of(config, _norms(config), "num_local_experts", "intermediate_size")._replace(
        name="block_sparse_moe",
        router_name="router",
        normalize=True,
        shared=SharedExpert(_SHARED_MLP, shared_size) if shared_size else None,
    )
    return dict.fromkeys(range(config.num_hidden_layers), mixture)


def _multiplier(config: Any, name: str) -> float:
    value = getattr(config, name)
    if value is None or not 0 < value < math.inf:
        raise ValueError(f"{name} is {value}, but must be a positive number")
    return float(value)


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Granite 4 is stored as Granite 3, unless it has Mamba layers."""
    if not file.flag(".rope.scaling.finetuned", True):
        raise file.fault(".rope.scaling.finetuned", "turns RoPE off, which is not supported")
    return _from_gguf(file, tensors, config)


def hybrid_from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    own = _from_gguf(file, tensors, config) | read_mamba(file, tensors)
    blocks = range(config["num_hidden_layers"])
    if "num_local_experts" not in own:
        size = file.integer(
            ".expert_shared_feed_forward_length", MOST_WIDTH, config["intermediate_size"]
        )
        own |= {"num_local_experts": 0, "shared_intermediate_size": size}
    return own | {
        "model_type": "granitemoehybrid",
        "layer_types": [
            "linear_attention" if f"blk.{i}.ssm_a" in tensors else FULL for i in blocks
        ],
        "mamba_expand": own["mamba_n_heads"] * own["mamba_d_head"] // config["hidden_size"],
        "position_embedding_type": "rope" if file.flag(".rope.scaling.finetuned", True) else "nope",
    }


def _from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """A scale of 0 means none."""
    own = {
        "attention_multiplier": file.real(".attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": file.real(".embedding_scale", 0.0) or 1.0,
        "residual_multiplier": file.real(".residual_scale", 0.0) or 1.0,
        "logits_scaling": file.real(".logit_scale"),
    }
    if not file.integer(".expert_count", MOST_COUNT, default=0, least=0):
        return own | {"model_type": "granite", "mlp_bias": "blk.0.ffn_down.bias" in tensors}
    own |= read_experts(file, "num_local_experts")
    shared = file.integer(".expert_shared_feed_forward_length", MOST_WIDTH, default=0, least=0)
    if shared:
        return own | {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
    return own | {"model_type": "granitemoe"}
