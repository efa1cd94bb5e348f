"""Nemotron-H, in which each block is one layer: Mamba-2, attention, an MLP or experts."""

import functools
from collections.abc import Callable
from typing import Any

from microengine_kernels.settings import RELU

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_COUNT, MOST_WIDTH, Metadata
from ...weights.gguf.settings import read_experts, read_mamba
from ...weights.loader import NormStyle
from ...weights.shard import Channels
from ..decoder import DecoderSpec
from ..layers.attention import Attention, AttentionNames
from ..layers.experts import Mixture, MixtureConfig, SharedExpert
from ..layers.layer import Layer
from ..layers.mamba import WHY_UNSPLIT, Mamba, MambaConfig
from ..layers.mlp import GatedMLP, MLPConfig, MLPNames
from .common import (
    attention_of,
    block_prefix,
    check_expert_groups,
    check_mamba,
    decoder_of,
    expert_sizes,
    head_dim_of,
)
from .positions import no_rope
from .support import require, require_attention, require_positive

# The tensor that tells each kind of block in a GGUF file. One with none of them has attention.
_GGUF_KINDS = {"ssm_in": "linear_attention", "ffn_gate_inp": "moe", "ffn_up": "mlp"}


def describe(config: Any) -> DecoderSpec:
    require("mlp_hidden_act", config.mlp_hidden_act, ("relu2",))
    require("mamba_hidden_act", config.mamba_hidden_act, ("silu", "swish"))
    require_attention(config, "full_attention")
    norms = NormStyle(config.layer_norm_epsilon)
    kinds = {"linear_attention": _mamba, "full_attention": _attention, "mlp": _mlp, "moe": _mixture}
    layers = [
        functools.partial(kinds[kind](config, norms), prefix=block_prefix(index))
        for index, kind in enumerate(config.layer_types)
    ]
    return decoder_of(config, norms, layers)._replace(why_unsplit=WHY_UNSPLIT)


def _mamba(config: Any, norms: NormStyle) -> Callable[..., Layer]:
    require_positive(
        config, "n_groups", "ssm_state_size", "mamba_num_heads", "mamba_head_dim", "conv_kernel"
    )
    mamba = MambaConfig(
        hidden_size=config.hidden_size,
        groups=Channels(config.n_groups, config.ssm_state_size),
        heads=Channels(config.mamba_num_heads, config.mamba_head_dim),
        num_taps=config.conv_kernel,
        convolution_bias=config.use_conv_bias,
        bias=config.use_bias,
        norms=norms,
        inner_norms=norms,
        name="mixer",
        norm_name="norm",
    )
    check_mamba(config, mamba)
    return functools.partial(Mamba, config=mamba)


def _attention(config: Any, norms: NormStyle) -> Callable[..., Layer]:
    attention = attention_of(config, norms, no_rope(head_dim_of(config)))
    return functools.partial(
        Attention, config=attention._replace(names=AttentionNames("norm", module="mixer"))
    )


def _mlp(config: Any, norms: NormStyle) -> Callable[..., Layer]:
    require_positive(config, "intermediate_size")
    mlp = MLPConfig(
        config.hidden_size,
        config.intermediate_size,
        norms,
        config.mlp_bias,
        gate=RELU,
        names=MLPNames("mixer", gate=None),
        norm_name="norm",
    )
    return functools.partial(GatedMLP, config=mlp)


def _mixture(config: Any, norms: NormStyle) -> Callable[..., Layer]:
    require("mlp_bias", config.mlp_bias, (False,))
    require_positive(config, "moe_shared_expert_intermediate_size")
    check_expert_groups(config)
    mixture = MixtureConfig(
        sizes=expert_sizes(
            config, "n_routed_experts", "moe_intermediate_size", "num_experts_per_tok"
        ),
        top_k=config.num_experts_per_tok,
        norms=norms,
        normalize=config.norm_topk_prob,
        gate=RELU,
        shared=SharedExpert(
            MLPNames("mixer.shared_experts", gate=None), config.moe_shared_expert_intermediate_size
        ),
        name="mixer",
        norm_name="norm",
        gated=False,
        latent_size=config.moe_latent_size,
        sigmoid=True,
        num_groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
    return functools.partial(Mixture, config=mixture)


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    def kind_of(block: int) -> str:
        present = (
            kind for name, kind in _GGUF_KINDS.items() if f"blk.{block}.{name}.weight" in tensors
        )
        return next(present, "full_attention")

    mamba = read_mamba(file, tensors)
    own = {
        "layers_block_type": list(map(kind_of, range(config["num_hidden_layers"]))),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mlp_bias": any(name.endswith("ffn_up.bias") for name in tensors),
        "ssm_state_size": mamba["mamba_d_state"],
        "mamba_num_heads": mamba["mamba_n_heads"],
        "mamba_head_dim": mamba["mamba_d_head"],
        "use_bias": mamba["mamba_proj_bias"],
        **mamba,
    }
    if "moe" not in own["layers_block_type"]:
        return own
    return own | {
        **read_experts(file, "n_routed_experts"),
        "moe_intermediate_size": file.integer(".expert_feed_forward_length", MOST_WIDTH),
        "moe_shared_expert_intermediate_size": file.integer(
            ".expert_shared_feed_forward_length", MOST_WIDTH
        ),
        "moe_latent_size": file.integer(".moe_latent_size", MOST_WIDTH, default=0, least=0) or None,
        "norm_topk_prob": file.flag(".expert_weights_norm", False),
        "routed_scaling_factor": file.real(".expert_weights_scale", 0.0) or 1.0,
        "n_group": file.integer(".expert_group_count", MOST_COUNT, default=1),
        "topk_group": file.integer(".expert_group_used_count", MOST_COUNT, default=1),
    }
