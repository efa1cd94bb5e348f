"""Phi-3 and Phi-4, which are Llama with fused projections."""

from typing import Any

from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.mlp import MLPNames
from .common import head_dim_of, mlp_of
from .llama_like import llama_like
from .positions import rope_of


def describe(config: Any) -> DecoderSpec:
    mlp = mlp_of(config, NormStyle(config.rms_norm_eps))
    return llama_like(
        config,
        windows=[config.sliding_window] * config.num_hidden_layers,
        rope=rope_of(config, head_dim_of(config), partial=True),
        mlp=mlp._replace(names=MLPNames(gate_up="gate_up_proj")),
        fused_qkv=True,
    )
