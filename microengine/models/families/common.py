"""Reads the parts of a config that most families have in common."""

import math
from collections.abc import Sequence
from typing import Any

from microengine_kernels.settings import GELU, SILU, Gate

from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.attention import AttentionConfig
from ..layers.expert_weights import ExpertSizes
from ..layers.experts import MixtureConfig
from ..layers.layer import LayerFactory
from ..layers.mamba import MambaConfig
from ..layers.mlp import MLPConfig
from ..layers.rope import Rope
from .positions import max_positions
from .support import require, require_positive

BLOCKS = "model.layers"
_GATES = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU}
MAX_HEAD_DIM = 512


def block_prefix(index: int) -> str:
    return f"{BLOCKS}.{index}"


def gate_of(config: Any, field: str = "hidden_act") -> Gate:
    require(field, getattr(config, field), tuple(_GATES))
    return _GATES[getattr(config, field)]


def head_dim_of(config: Any) -> int:
    require_positive(config, "num_attention_heads")
    default = config.hidden_size // config.num_attention_heads
    head_dim: int = getattr(config, "head_dim", None) or default
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {head_dim}, but must be even and at most {MAX_HEAD_DIM}")
    return head_dim


def attention_of(config: Any, norms: NormStyle, rope: Rope) -> AttentionConfig:
    """Returns plain attention with the config's heads."""
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    require("is_causal", getattr(config, "is_causal", True), (True,))
    return AttentionConfig(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim_of(config),
        norms=norms,
        rope=rope,
    )


def mlp_of(config: Any, norms: NormStyle, activation: str = "hidden_act") -> MLPConfig:
    require_positive(config, "intermediate_size")
    gate = gate_of(config, activation)
    return MLPConfig(config.hidden_size, config.intermediate_size, norms, gate=gate)


def expert_sizes(config: Any, count: str, inner: str, top_k: str) -> ExpertSizes:
    """The arguments name the config's fields."""
    require_positive(config, count, inner, top_k)
    if getattr(config, top_k) > getattr(config, count):
        raise ValueError(f"{top_k} must be at most {count}")
    return ExpertSizes(getattr(config, count), config.hidden_size, getattr(config, inner))


def mixture_of(config: Any, norms: NormStyle, count: str, inner: str) -> MixtureConfig:
    """Returns experts with softmax routing. `count` and `inner` name the config's fields."""
    return MixtureConfig(
        sizes=expert_sizes(config, count, inner, "num_experts_per_tok"),
        top_k=config.num_experts_per_tok,
        norms=norms,
        normalize=getattr(config, "norm_topk_prob", True),
        gate=gate_of(config),
    )


def check_expert_groups(config: Any) -> None:
    require_positive(config, "n_group", "topk_group")
    group_size, left_over = divmod(config.n_routed_experts, config.n_group)
    if left_over or group_size < 2 or config.topk_group * group_size < config.num_experts_per_tok:
        raise ValueError("n_group and topk_group must give equal groups with enough experts")


def check_mamba(config: Any, mamba: MambaConfig) -> None:
    require("time_step_limit", tuple(config.time_step_limit), ((0.0, math.inf),))
    if mamba.heads.num_groups % mamba.groups.num_groups:
        raise ValueError("the number of Mamba's heads must be a multiple of that of its groups")


def sliding_windows(config: Any) -> list[int | None]:
    """Returns each block's window. Without `layer_types`, every block has `sliding_window`."""
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [config.sliding_window] * config.num_hidden_layers
    for kind in kinds:
        require("layer type", kind, ("full_attention", "sliding_attention"))
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def decoder_of(config: Any, norms: NormStyle, layers: Sequence[LayerFactory]) -> DecoderSpec:
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")
    require_positive(config, *sizes)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=max_positions(config),
        norms=norms,
        tied=getattr(config, "tie_word_embeddings", False),
        layers=layers,
    )
